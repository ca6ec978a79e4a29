//! `gradmesh train`.

mod batches;
mod consensus;
mod course;
mod inputs;
mod journal;
mod layout;
mod metrics;
pub(crate) mod options;
mod position;
mod progress;
mod record;
mod resume;
mod run;
mod run_folder;
mod saver;
mod series;
mod settings;
mod signals;
mod source;
mod step;

use std::cell::Cell;
use std::process::ExitCode;

use consensus::Consensus;
use gradmesh_comms::{Collective, Job};
use layout::Layout;
pub(crate) use options::Options;
use run::Run;
pub(crate) use series::Series;
pub(crate) use source::find_folder;

use crate::accel::Accelerator;
use crate::console::{bytes, note};
use crate::launch::{Launch, RankProgram};
use crate::parallel::DeviceMesh;
use crate::{Error, Result};

/// Starts the ranks, or is one of them.
pub(crate) fn train(options: &Options) -> Result<ExitCode> {
    let job = Job::from_env()?;
    let layout = Layout::choose(options, job.as_ref().map(|job| job.size))?;
    let launch =
        Launch::new().ranks(layout.ranks()).threads(options.threads).allow_tf32(options.tf32);
    let failure_shared = &Cell::new(false);
    let rank = Rank { options, layout, failure_shared };
    match launch.device(options.device).comms(options.comms).start(rank) {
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
    layout: Layout,
    failure_shared: &'a Cell<bool>,
}

impl RankProgram for Rank<'_> {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        let Self { options, layout, failure_shared } = self;
        let mesh = &DeviceMesh::new(accelerator, world, layout.axes())?;
        let consensus = Consensus { world: mesh.world(), failure_shared };
        Run { options, layout, mesh, consensus }.carry_out().map_err(with_memory_advice)
    }
}

fn with_memory_advice(error: Error) -> Error {
    let Error::OutOfMemory { device, requested, in_use } = error else { return error };
    Error::Device(format!(
        "{device} is out of memory: {} more is needed, with {} in use; lower --micro-batch-size \
         or --seq-len, or shard the model over more devices with --fsdp",
        bytes(requested as u64),
        bytes(in_use as u64)
    ))
}
