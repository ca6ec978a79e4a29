//! Starts the ranks of `gradmesh train` or `eval`, and sets up each one's mesh.

use std::cell::Cell;
use std::process::ExitCode;
use std::rc::Rc;

use gradmesh_comms::{Collective, Job};

use super::advice::MemoryAdvice;
use super::auto::{Role, settle_layout};
use super::inputs::Inputs;
use super::layout::{Layout, fit_mesh};
use super::options::Options;
use super::rank::Rank;
use super::run::run;
use crate::accel::{Accelerator, CardSummary, HostUse, leave_room_for_nccl};
use crate::cli::console::note;
use crate::launch::{Backend, Launch, RankProgram};
use crate::parallel::DeviceMesh;
use crate::train::Consensus;
use crate::units::counted;
use crate::{Error, Result};

/// A run resumes by itself, so a link that breaks is worth dialling again.
const LINK_RESTARTS: u32 = 3;

/// What each rank does once its inputs are open.
type Work<'a> = &'a dyn Fn(&Rank, &Inputs) -> Result<()>;

pub(crate) fn train(options: &Options) -> Result<ExitCode> {
    on_ranks(options, &run)
}

/// Starts the ranks, or is one of them.
pub(super) fn on_ranks(options: &Options, work: Work) -> Result<ExitCode> {
    let mut cluster = options.cluster.to_cluster();
    cluster.link_restarts = LINK_RESTARTS;
    let job = cluster.job()?;
    let fitted = job.as_ref().and_then(|job| fit_to_launcher(options, job));
    let options = fitted.as_ref().unwrap_or(options);
    let gpus = || Backend::choose(options.device[0]).map(|backend| backend.gpus());
    let local_ranks = match &job {
        Some(job) => job.local_size,
        None => Layout::local_ranks(options, cluster.nodes, gpus)?,
    };
    if cluster.min_nodes.is_some() && options.memory.len() > 1 {
        return Err(Error::Input(
            "a list for --memory needs a fixed --nnodes; give each machine its own amount".into(),
        ));
    }
    if job.is_none() && cluster.nodes == 1 {
        // Every rank would fail alike, and say so.
        Layout::choose(options, local_ranks, "--nproc is")?;
    }
    let may_restart = cluster.max_restarts > 0 || cluster.min_nodes.is_some();
    let never_saves = options.checkpoint_every.is_none() && options.checkpoint_minutes == Some(0.0);
    if job.is_none() && may_restart && never_saves {
        note("warning: with --checkpoint-minutes 0, a restart may go back to the run's start");
    }
    let launch = Launch::new()
        .ranks(local_ranks)
        .devices(options.device.clone())
        .comms(options.comms)
        .threads(options.threads)
        .allow_tf32(options.tf32)
        .allow_fused_attention(!options.no_fused_attention)
        .cluster(cluster);
    let failure_shared = Rc::new(Cell::new(false));
    let program =
        TrainProgram { options, work, job: job.as_ref(), failure_shared: failure_shared.clone() };
    match launch.start(program) {
        // An error that all ranks have is printed once on each machine.
        Err(error) if failure_shared.get() => {
            if job.is_none_or(|job| job.local_rank == 0) {
                note(format!("error: {error}"));
            }
            Ok(error.exit_status().into())
        }
        outcome => outcome,
    }
}

/// Says which flags the ranks that were started overrule. Gives `options` with another mesh, if the
/// machines that are there need one.
fn fit_to_launcher(options: &Options, job: &Job) -> Option<Options> {
    let tell = |line: String| (job.rank == 0).then(|| note(line));
    if let Some(asked) = options.nproc.filter(|&asked| asked != job.local_size) {
        let started = counted(job.local_size, "rank");
        tell(format!(
            "note: the launcher has started {started} here, so --nproc {asked} is ignored"
        ));
    }
    let (fitted, change) = job.is_elastic.then(|| fit_mesh(options, job.size))??;
    tell(format!("note: on {}, the run takes {change}", counted(job.size, "rank")));
    Some(fitted)
}

struct TrainProgram<'a> {
    options: &'a Options,
    work: Work<'a>,
    job: Option<&'a Job>,
    failure_shared: Rc<Cell<bool>>,
}

impl RankProgram for TrainProgram<'_> {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        let Self { options, work, job, failure_shared } = self;
        let layout = Layout::choose(options, world.size(), "the launcher started")?;
        let is_auto = options.layout.is_some();
        let (card, host_use) = (CardSummary::of(&accelerator)?, HostUse::of(&accelerator));
        if world.transport() == "nccl" {
            let possible =
                if is_auto { layout.alternatives(world.size()) } else { vec![layout.clone()] };
            leave_room_for_nccl(
                &accelerator,
                possible.iter().map(Layout::groups).max().unwrap_or(0),
            );
        }
        // Until the layout has been chosen, the ranks need no group but their world.
        let axes = if is_auto { vec![("auto", world.size())] } else { layout.axes().to_vec() };
        let mesh = DeviceMesh::new(accelerator, world, axes)?;
        let advice = Rc::new(Cell::new(MemoryAdvice::new(&layout, host_use)));
        let current_advice = advice.clone();
        let add_advice = Rc::new(move |error| current_advice.get().add_to(error));
        let consensus = Consensus { world: mesh.world().clone(), failure_shared, add_advice };
        let joined = with_jobs_resume(options, job, &consensus)?;
        let rank = Rank {
            options: joined.as_ref().unwrap_or(options),
            job,
            layout,
            layout_record: None,
            out: options.out.clone(),
            mesh,
            consensus,
            card,
            host_use,
        };
        work_on_rank(rank, &advice, work).map_err(|error| advice.get().add_to(error))
    }
}

/// `options` with the same `--resume` on all ranks, if a machine has joined with or without that
/// flag. The run goes on either way, by its marks.
fn with_jobs_resume(
    options: &Options,
    job: Option<&Job>,
    consensus: &Consensus,
) -> Result<Option<Options>> {
    if !job.is_some_and(|job| job.is_elastic && job.is_restarted) {
        return Ok(None);
    }
    let [some_resume, some_do_not, some_overwrite] =
        consensus.any([options.resume, !options.resume, options.overwrite])?;
    let mut alike = options.clone();
    alike.resume = !some_overwrite;
    Ok((some_resume && some_do_not).then_some(alike))
}

/// The layout depends on the model, so the mesh is settled only once that is open.
fn work_on_rank(mut rank: Rank, advice: &Cell<MemoryAdvice>, work: Work) -> Result<()> {
    let mut inputs = Inputs::open(&rank)?;
    let Role::Works { idle_ranks_wait_in } = settle_layout(&mut rank, &mut inputs)? else {
        return Ok(());
    };
    let micro_batch_size = inputs.settings.micro_batch_size_on(&rank.layout, rank.mesh.rank());
    let seq_len = inputs.data.training.dataset().max_len();
    advice.set(
        MemoryAdvice::new(&rank.layout, rank.host_use).with_batches(micro_batch_size, seq_len),
    );
    work(&rank, &inputs)?;
    idle_ranks_wait_in.map_or(Ok(()), |everyone| everyone.barrier())
}
