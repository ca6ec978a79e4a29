//! `gradmesh plan` and `gradmesh graph`: the real training step, run on shapes alone.

mod dry_run;
pub(super) mod hardware;
mod hardware_flags;
mod json;
mod memory_check;
mod placement;
mod rank_plan;
mod replication;
mod report;
mod search;
mod simulation;
mod stages;
mod step_model;
mod tuning;
mod workload;

use std::process::ExitCode;

use clap::{Args, ValueEnum};

pub(super) use self::dry_run::DryRun;
use self::hardware::Hardware;
use self::hardware_flags::{JobSize, SpeedFlags};
pub(super) use self::memory_check::{check_memory, memory_limit, stages_by_flops};
use self::placement::Placement;
use self::rank_plan::{RankPlan, largest};
pub(super) use self::replication::{free_host_bytes, replicated_if_it_fits};
use self::report::Report;
pub(super) use self::search::{Candidate, Fixed, balanced_stages, best_layouts};
pub(super) use self::step_model::{StepTime, predicted_step};
use super::layout::Layout;
use super::options::Options;
use super::settings::Settings;
use super::source::ModelSource;
use crate::cli::console::{note, say};
use crate::launch::{Backend, DeviceChoice};
use crate::units::counted;
use crate::{Error, Result};

const MOST_LISTED: usize = 4;
const MOST_RANKS: usize = 1 << 20;

#[derive(Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub(crate) struct PlanOptions {
    #[command(flatten)]
    pub train: Options,
    #[command(flatten)]
    choice: RankChoice,
    #[command(flatten)]
    speeds: SpeedFlags,
    /// Print JSON
    #[arg(long, help_heading = "Plan")]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    /// Readable code
    Text,
    Dot,
    Svg,
}

#[derive(Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub(crate) struct GraphOptions {
    #[command(flatten)]
    pub train: Options,
    #[command(flatten)]
    choice: RankChoice,
    /// How to show it
    #[arg(long, help_heading = "Graph", value_enum, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Args)]
struct RankChoice {
    /// The rank to show [default: the one with the highest peak of memory]
    #[arg(long, help_heading = "Plan", value_name = "N")]
    rank: Option<usize>,
    /// Show that rank of this pipeline stage, counted from 0
    #[arg(long, help_heading = "Plan", value_name = "N", conflicts_with = "rank")]
    stage: Option<usize>,
}

impl RankChoice {
    /// `None` if the flags leave it open.
    fn rank(&self, dry_run: &DryRun) -> Result<Option<usize>> {
        let layout = &dry_run.layout;
        let problem = match (self.rank, self.stage) {
            (Some(rank), _) if rank >= layout.ranks() => {
                format!("--rank {rank} must be less than the count of ranks, {}", layout.ranks())
            }
            (_, Some(stage)) if stage >= layout.pp => format!(
                "--stage {stage} is past the layout's {}, counted from 0; --pp or --stages makes \
                 more",
                counted(layout.pp, "stage")
            ),
            (rank, stage) => {
                return Ok(
                    rank.or(stage.map(|stage| layout.largest_rank(stage, &dry_run.shares())))
                );
            }
        };
        Err(Error::Input(problem))
    }
}

pub(crate) fn plan(options: &PlanOptions) -> Result<ExitCode> {
    let PlanOptions { train, choice, speeds, json } = options;
    let (dry_run, hardware) = &described_run(train, speeds)?;
    if let Some(warning) = dry_run.layout.warning_for(&dry_run.model) {
        note(warning);
    }
    let rank = choice.rank(dry_run)?;
    let ranks = RankPlan::of_each_kind(dry_run, hardware)?;
    let chosen = match rank {
        Some(rank) => {
            let placement = Placement::new(&dry_run.layout, &dry_run.shares(), hardware);
            RankPlan::new(dry_run, rank, hardware, &placement)?
        }
        None => largest(&ranks).clone(),
    };
    let search = || search::layouts_that_fit(dry_run, hardware, Fixed::mesh_of(train), MOST_LISTED);
    let report = Report {
        name: train.model_name(),
        dry_run,
        hardware,
        chosen,
        is_of_one_rank: rank.is_some(),
        ranks,
        time: speeds.are_given().then(|| predicted_step(dry_run, hardware)).transpose()?,
        layouts: (!train.memory.is_empty()).then(search).transpose()?,
    };
    say(if *json { report.to_json().to_string() } else { report.to_text() });
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn graph(options: &GraphOptions) -> Result<ExitCode> {
    let (dry_run, hardware) = &described_run(&options.train, &SpeedFlags::default())?;
    let rank = match options.choice.rank(dry_run)? {
        Some(rank) => rank,
        None => largest(&RankPlan::of_each_kind(dry_run, hardware)?).rank,
    };
    let graph = dry_run.on_rank(rank, hardware).graph()?;
    let text = match options.format {
        Format::Table => graph.to_table(),
        Format::Text => graph.to_code(),
        Format::Dot => graph.to_dot(),
        Format::Svg => graph.to_svg(),
    };
    say(text.trim_end());
    Ok(ExitCode::SUCCESS)
}

fn job_size(options: &Options) -> Result<JobSize> {
    let nodes = options.cluster.to_cluster().nodes;
    // The devices in question need not be on this machine.
    let gpus = || match options.device[0] {
        DeviceChoice::Cpu => Ok(0),
        _ => Backend::choose(DeviceChoice::Auto).map(|backend| backend.gpus()),
    };
    let local_ranks = Layout::local_ranks(options, nodes, gpus)?;
    let ranks = local_ranks.saturating_mul(nodes);
    if ranks > MOST_RANKS {
        return Err(Error::Input(format!("{ranks} ranks are past a plan's limit of {MOST_RANKS}")));
    }
    Ok(JobSize { ranks, local_ranks })
}

/// The run that the flags describe, with the layout that `train` would settle on.
pub(super) fn described_run(options: &Options, speeds: &SpeedFlags) -> Result<(DryRun, Hardware)> {
    if options.layout.is_some() {
        note(
            "note: a plan times nothing, so --layout auto has no effect; with --memory, `plan` lists the best layouts",
        );
    }
    let job = job_size(options)?;
    let layout = Layout::choose(options, job.ranks, "the count of ranks is")?;
    let source = ModelSource::config_alone(options)?;
    let settings = Settings::new(options, &source)?;
    let hardware = speeds.hardware(options, job)?;
    let mut dry_run = DryRun {
        gguf: source.gguf().cloned(),
        model: source.config,
        is_bf16: source.is_bf16,
        settings,
        layout,
        mean_tokens: None,
        rank: None,
        footprint: hardware.ranks[0].footprint,
        unlike_devices: options.device.iter().any(|device| *device != options.device[0]),
    };
    Layout::check_stages(options, dry_run.layers()?)?;
    let most = dry_run.most_samples_at_once();
    if !options.memory.is_empty() && most < dry_run.settings.largest_micro_batch(&dry_run.layout) {
        // The search is to find the micro-batch, so its absence is no reason to stop.
        dry_run.settings.config.micro_batch_size.get_or_insert(most);
    }
    dry_run.layout = match replication::replicated_on(&dry_run, options, &hardware, job) {
        Some(layout) => layout,
        None => balanced_stages(&dry_run, &hardware, &Fixed::mesh_of(options))?,
    };
    Ok((dry_run, hardware))
}
