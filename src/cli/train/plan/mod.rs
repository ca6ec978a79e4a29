//! `gradmesh plan` and `gradmesh graph`: the real training step, run on shapes alone.

mod dry_run;
mod memory_check;
mod replication;
mod report;
mod search;
mod timing;

use std::process::ExitCode;

use clap::{Args, ValueEnum};

use self::dry_run::DryRun;
pub(super) use self::memory_check::check_memory;
pub(super) use self::replication::replicated_if_it_fits;
use self::report::{Fitting, Report};
use self::timing::SpeedFlags;
use super::layout::Layout;
use super::options::Options;
use super::settings::Settings;
use super::source::ModelSource;
use crate::accel::{Footprint, GpuKind};
use crate::cli::console::{note, say};
use crate::launch::{Backend, DeviceChoice};
use crate::{Error, Result};

const MOST_RANKS: usize = 1 << 20;

#[derive(Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub(crate) struct PlanOptions {
    #[command(flatten)]
    pub train: Options,
    /// The rank to plan for [default: the first with the most samples]
    #[arg(long, help_heading = "Plan", value_name = "N")]
    rank: Option<usize>,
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
    /// The rank whose step to show [default: the first with the most samples]
    #[arg(long, help_heading = "Graph", value_name = "N")]
    rank: Option<usize>,
    /// How to show it
    #[arg(long, help_heading = "Graph", value_enum, default_value_t = Format::Table)]
    format: Format,
}

pub(crate) fn plan(options: &PlanOptions) -> Result<ExitCode> {
    let mut dry_run = dry_run_of(&options.train, options.rank)?;
    let most = dry_run.largest_micro_batch();
    if options.train.memory.is_some() && most < dry_run.shares().largest() {
        // The search is to find the micro-batch, so its absence is no reason to stop.
        dry_run.settings.config.micro_batch_size.get_or_insert(most);
    }
    if let Some(warning) = dry_run.layout.warning_for(&dry_run.model) {
        note(warning);
    }
    let forecast = dry_run.forecast()?;
    let search = |memory| -> Result<Fitting> {
        let layouts = search::layouts_that_fit(&dry_run, &options.train, memory, &options.speeds)?;
        Ok(Fitting { memory, layouts })
    };
    let report = Report {
        name: options.train.model_name(),
        dry_run: &dry_run,
        forecast,
        speeds: &options.speeds,
        fitting: options.train.memory.map(search).transpose()?,
    };
    say(if options.json { report.to_json().to_string() } else { report.to_text() });
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn graph(options: &GraphOptions) -> Result<ExitCode> {
    let graph = dry_run_of(&options.train, options.rank)?.graph()?;
    let text = match options.format {
        Format::Table => graph.to_table(),
        Format::Text => graph.to_code(),
        Format::Dot => graph.to_dot(),
        Format::Svg => graph.to_svg(),
    };
    say(text.trim_end());
    Ok(ExitCode::SUCCESS)
}

fn dry_run_of(options: &Options, rank: Option<usize>) -> Result<DryRun> {
    let nodes = options.cluster.to_cluster().nodes;
    // The devices in question need not be on this machine.
    let gpus = || Backend::choose(DeviceChoice::Auto).map(|backend| backend.gpus());
    let is_a_gpu = |device: DeviceChoice| match device {
        DeviceChoice::Auto => gpus().map(|count| count > 0),
        other => Ok(other != DeviceChoice::Cpu),
    };
    let local_ranks = Layout::local_ranks(options, nodes, || {
        if is_a_gpu(options.device[0])? { gpus() } else { Ok(0) }
    })?;
    let ranks = local_ranks.saturating_mul(nodes);
    if ranks > MOST_RANKS {
        return Err(Error::Input(format!("{ranks} ranks are past a plan's limit of {MOST_RANKS}")));
    }
    if let Some(rank) = rank.filter(|&rank| rank >= ranks) {
        return Err(Error::Input(format!(
            "--rank {rank} must be less than the count of ranks, {ranks}"
        )));
    }
    let layout = Layout::choose(options, ranks, "the count of ranks is")?;
    let source = ModelSource::config_alone(options)?;
    let (devices, settings) = (&options.device, Settings::new(options, &source)?);
    if ![1, local_ranks].contains(&devices.len()) {
        return Err(Error::Input(format!(
            "--device lists {} devices for the {local_ranks} ranks of a machine; give one for all, or one for each",
            devices.len()
        )));
    }
    let unlike_devices = devices.iter().any(|device| *device != devices[0]);
    let footprint = Footprint::of_cpu(local_ranks, options.threads);
    let gguf = source.gguf().cloned();
    let ModelSource { config, is_bf16, .. } = source;
    let mut dry_run =
        DryRun { model: config, is_bf16, gguf, settings, layout, rank, footprint, unlike_devices };
    // A GPU's memory is known only from --memory.
    let mut capacity = Some(replication::cpu_capacity(local_ranks));
    let device = devices[dry_run.rank() % devices.len()];
    if is_a_gpu(device)? {
        let is_cuda = match device {
            DeviceChoice::Auto => Backend::choose(device)?.name() == "cuda",
            other => other == DeviceChoice::Cuda,
        };
        dry_run.footprint =
            Footprint::Gpu(if is_cuda { cuda_kind(options) } else { GpuKind::Wgpu });
        capacity = None;
    }
    let largest = DryRun { rank: None, ..dry_run.clone() };
    dry_run.layout = replication::replicated(largest, options, capacity).unwrap_or(layout);
    Ok(dry_run)
}

/// On a card whose tensor cores take bf16.
fn cuda_kind(options: &Options) -> GpuKind {
    if options.no_fused_attention { GpuKind::CudaUnfused } else { GpuKind::Cuda }
}
