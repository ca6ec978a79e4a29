//! `gradmesh train`.

mod advice;
mod announcement;
mod batches;
mod cluster_options;
mod consensus;
mod course;
mod data;
mod evaluation;
mod events;
mod export;
pub(crate) mod flag_values;
mod inputs;
mod journal;
mod keys;
mod layout;
pub(crate) mod lora_flags;
mod metrics;
mod options;
pub(crate) mod plan;
mod position;
pub(crate) mod preview;
mod profile;
mod progress;
mod record;
mod report;
mod resume;
mod run;
mod run_folder;
mod saver;
mod series;
mod settings;
mod shares;
mod signals;
mod source;
mod step;

use std::cell::Cell;
use std::process::ExitCode;

use advice::MemoryAdvice;
pub(crate) use cluster_options::ClusterOptions;
use consensus::Consensus;
use gradmesh_comms::{Collective, Job};
use inputs::Inputs;
use layout::Layout;
pub(crate) use options::Options;
use run::Run;
pub(crate) use series::Series;
pub(crate) use source::{Origin, Source, find_folder};

use crate::Result;
use crate::accel::{Accelerator, CardSummary, HostUse, leave_room_for_nccl};
use crate::console::note;
use crate::launch::{Backend, Launch, RankProgram};
use crate::parallel::DeviceMesh;

/// Starts the ranks, or is one of them.
pub(crate) fn train(options: &Options) -> Result<ExitCode> {
    let cluster = options.cluster.to_cluster();
    let job = cluster.job()?;
    let gpus = || Backend::choose(options.device[0]).map(|own| own.gpus());
    let local_ranks = job.as_ref().map_or_else(
        || Layout::local_ranks(options, cluster.nodes, gpus),
        |job| Ok(job.local_size),
    )?;
    if job.is_none() && cluster.nodes == 1 {
        // Every rank would fail alike, and say so.
        Layout::choose(options, local_ranks, "--nproc is")?;
    }
    if job.is_none() && cluster.max_restarts > 0 && options.checkpoint_every.is_none() {
        note("warning: without --checkpoint-every, a restart goes back to the run's start");
    }
    let launch =
        Launch::new().ranks(local_ranks).devices(options.device.clone()).comms(options.comms);
    let launch = launch.threads(options.threads).allow_tf32(options.tf32).cluster(cluster);
    let launch = launch.allow_fused_attention(!options.no_fused_attention);
    let failure_shared = &Cell::new(false);
    match launch.start(Rank { options, job: job.as_ref(), failure_shared }) {
        Err(error) if failure_shared.get() => {
            if job.is_none_or(|job| job.local_rank == 0) {
                note(format!("error: {error}"));
            }
            Ok(error.exit_status().into())
        }
        outcome => outcome,
    }
}

struct Rank<'a> {
    options: &'a Options,
    job: Option<&'a Job>,
    failure_shared: &'a Cell<bool>,
}

impl RankProgram for Rank<'_> {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        let Self { options, job, failure_shared } = self;
        let layout = Layout::choose(options, world.size(), "the launcher started")?;
        let (card, host_use) = (CardSummary::of(&accelerator)?, HostUse::of(&accelerator));
        if world.transport() == "nccl" {
            leave_room_for_nccl(&accelerator, layout.groups());
        }
        let mesh = &DeviceMesh::new(accelerator, world, layout.axes())?;
        let memory_advice = &Cell::new(MemoryAdvice::new(layout, host_use, None));
        let consensus = Consensus { world: mesh.world(), failure_shared, memory_advice };
        train_on_rank(Run { options, job, layout, mesh, consensus, card, host_use })
            .map_err(|error| memory_advice.get().add_to(error))
    }
}

/// The model decides whether it is replicated, so the mesh is settled only once that is open.
fn train_on_rank(run: Run) -> Result<()> {
    let is_first_here = run.job.is_none_or(|job| job.local_rank == 0);
    let inputs = &Inputs::open(run.options, run.layout, (run.mesh, &run.consensus), is_first_here)?;
    let carry_out = |run: Run| {
        let advice = MemoryAdvice::new(run.layout, run.host_use, Some(&inputs.batches));
        run.consensus.memory_advice.set(advice);
        run.carry_out(inputs)
    };
    let Some(layout) = plan::replicated_if_it_fits(&run, inputs)? else {
        return carry_out(run);
    };
    let mesh = &run.mesh.rearranged(&layout.axes())?;
    carry_out(Run { layout, mesh, ..run })
}
