//! Starts a program's ranks, and gives each its accelerator and its group.
//!
//! ```no_run
//! use gradmesh::launch::{Launch, RankProgram};
//! use gradmesh::{Result, accel::Accelerator, comms::Collective, parallel::DeviceMesh};
//!
//! struct Hello;
//!
//! impl RankProgram for Hello {
//!     fn run<A: Accelerator, C: Collective<A::Buffer>>(self, device: A, world: C) -> Result<()> {
//!         let ranks = world.size();
//!         let mesh = DeviceMesh::new(device, world, [("dp", ranks)])?;
//!         println!("rank {} computes on {}", mesh.rank(), mesh.device().name());
//!         Ok(())
//!     }
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     Launch::new().ranks(2).run(Hello)
//! }
//! ```

mod backend;
mod choices;
mod transport;

use std::io::Write;
use std::process::ExitCode;

pub(crate) use backend::Backend;
pub use choices::{CommsChoice, DeviceChoice};
use gradmesh_comms::{Collective, Job, Ring, relaunch};

use crate::accel::{Accelerator, Cpu};
use crate::{Error, Result};

/// The most ranks that one machine starts. More is surely a typing mistake.
const MOST_LOCAL_RANKS: usize = 256;

/// What each rank does, written once for every back end and transport.
pub trait RankProgram {
    /// Runs this rank. `world` is the group of all ranks.
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()>;
}

/// How to start a [`RankProgram`]. By default it is one rank, with no process group.
#[derive(Clone, Debug)]
pub struct Launch {
    ranks: usize,
    device: DeviceChoice,
    comms: CommsChoice,
    threads: Option<usize>,
    tf32: bool,
}

impl Default for Launch {
    fn default() -> Self {
        Self {
            ranks: 1,
            device: DeviceChoice::Auto,
            comms: CommsChoice::Auto,
            threads: None,
            tf32: false,
        }
    }
}

impl Launch {
    /// The default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts this many copies of the running executable, with its arguments. Under a launcher,
    /// the launcher's variables decide instead.
    #[must_use]
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// Sets the back end.
    #[must_use]
    pub fn device(self, device: DeviceChoice) -> Self {
        Self { device, ..self }
    }

    /// Sets the transport.
    #[must_use]
    pub fn comms(self, comms: CommsChoice) -> Self {
        Self { comms, ..self }
    }

    /// Sets each rank's CPU threads. With `None`, the ranks of a machine share its cores.
    #[must_use]
    pub fn threads(self, threads: Option<usize>) -> Self {
        Self { threads, ..self }
    }

    /// Lets CUDA round the factors of f32 matrix products to TF32, which runs on tensor cores.
    #[must_use]
    pub fn allow_tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Runs `program` on every rank, and gives the status for `main` to return: 0, or 2 for bad
    /// input, or 1 for any other failure. A rank that fails prints its error.
    pub fn run(&self, program: impl RankProgram) -> ExitCode {
        self.start(program).unwrap_or_else(|error| report(&error))
    }

    pub(crate) fn start(&self, program: impl RankProgram) -> Result<ExitCode> {
        let job = Job::from_env()?;
        if job.is_none() && self.ranks != 1 {
            // Every rank would fail alike, and say so.
            Backend::choose(self.device)?;
            return Ok(relaunch(checked_local_ranks(self.ranks)?)?.into());
        }
        self.run_rank(job.as_ref(), program).map(|()| ExitCode::SUCCESS)
    }

    /// Runs `program` in this process, as the rank of `job` or else alone.
    pub(crate) fn run_rank(&self, job: Option<&Job>, program: impl RankProgram) -> Result<()> {
        let world = job.map_or(Ok(Ring::single()), Ring::connect)?;
        let (place, local_ranks) = job.map_or((0, 1), |job| (job.local_rank, job.local_size));
        let backend = Backend::choose(self.device)?;
        if let Some(caveat) = backend.caveat(self.device).filter(|_| place == 0) {
            complain(&format!("note: {caveat}"));
        }
        if self.tf32 && backend.name() != "cuda" && place == 0 {
            complain("note: TF32 is CUDA's alone, so it has no effect here");
        }
        // A rank that is not on CUDA still takes part in the choice of transport.
        let on_the_ring =
            |world: Ring| transport::tries_nccl(self.comms, &world, false).map(|_| world);
        match backend {
            Backend::Cpu => {
                program.run(Cpu::for_local_ranks(local_ranks, self.threads)?, on_the_ring(world)?)
            }
            #[cfg(feature = "wgpu")]
            Backend::Wgpu(adapters) => {
                let adapter = &adapters[place % adapters.len()];
                program.run(
                    crate::accel::Wgpu::open_shared(adapter, local_ranks)?,
                    on_the_ring(world)?,
                )
            }
            #[cfg(feature = "cuda")]
            Backend::Cuda(_) => {
                let cuda = crate::accel::Cuda::for_local_rank(place)?.allow_tf32(self.tf32);
                transport::run_on_cuda(self.comms, cuda, world, program)
            }
        }
    }
}

pub(crate) fn checked_local_ranks(ranks: usize) -> Result<usize> {
    if (1..=MOST_LOCAL_RANKS).contains(&ranks) {
        return Ok(ranks);
    }
    Err(Error::Input(format!(
        "cannot start {ranks} ranks on one machine; use 1 to {MOST_LOCAL_RANKS}"
    )))
}

/// Prints `error`, naming this rank if there are several, and gives the exit status for it.
pub(crate) fn report(error: &Error) -> ExitCode {
    let job = Job::from_env().ok().flatten().filter(|job| job.size > 1);
    let place = job.map(|job| format!(" on rank {}", job.rank)).unwrap_or_default();
    complain(&format!("error{place}: {error}"));
    error.exit_status().into()
}

/// One write, so that the ranks' lines do not interleave. No one is left to tell if it fails.
fn complain(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).ok();
}
