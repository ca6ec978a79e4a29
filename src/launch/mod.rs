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
#[cfg(feature = "wgpu")]
pub(crate) mod integrated;
pub(crate) mod last_save;
mod sharing;
pub(crate) mod speed;
mod transport;

use std::process::ExitCode;
use std::sync::OnceLock;

pub(crate) use backend::Backend;
pub use choices::{CommsChoice, DeviceChoice};
use gradmesh_comms::{Cluster, Collective, Job, Protocol, Ring, notice};

use crate::accel::{Accelerator, Cpu, threads_of_a_rank};
use crate::{Error, Result};

/// The most ranks that one machine starts. More is surely a typing mistake.
const MOST_LOCAL_RANKS: usize = 256;

/// This process's number, once it is known to be one of several ranks.
static RANK: OnceLock<usize> = OnceLock::new();

/// The first error that this process has reported.
static TOLD: OnceLock<String> = OnceLock::new();

/// What each rank does, written once for every back end and transport.
pub trait RankProgram {
    /// Runs this rank. `world` is the group of all ranks.
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()>;
}

/// How to start a [`RankProgram`]. By default it is one rank, with no process group.
#[derive(Clone, Debug)]
pub struct Launch {
    ranks: usize,
    /// One for all local ranks, or one for each.
    devices: Vec<DeviceChoice>,
    cluster: Cluster,
    comms: CommsChoice,
    threads: Option<usize>,
    tf32: bool,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    fused_attention: bool,
}

impl Default for Launch {
    fn default() -> Self {
        Self {
            ranks: 1,
            devices: vec![DeviceChoice::Auto],
            cluster: Cluster::default(),
            comms: CommsChoice::Auto,
            threads: None,
            tf32: false,
            fused_attention: true,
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
        self.devices([device])
    }

    /// Sets a back end for each rank on this machine.
    #[must_use]
    pub fn devices(self, devices: impl IntoIterator<Item = DeviceChoice>) -> Self {
        Self { devices: devices.into_iter().collect(), ..self }
    }

    /// Places this machine in a job of several, and sets its token, liveness limit and restarts.
    #[must_use]
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster, ..self }
    }

    /// Sets the transport.
    #[must_use]
    pub fn comms(self, comms: CommsChoice) -> Self {
        Self { comms, ..self }
    }

    /// Sets each rank's CPU threads. With `None`, ranks that may use the same cores share them.
    #[must_use]
    pub fn threads(self, threads: impl Into<Option<usize>>) -> Self {
        Self { threads: threads.into(), ..self }
    }

    /// Lets CUDA round the factors of f32 matrix products to TF32, which runs on tensor cores.
    #[must_use]
    pub fn allow_tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Lets CUDA run bf16 attention as fused kernels, as it does by default, rather than on cuBLAS.
    #[must_use]
    pub fn allow_fused_attention(self, fused_attention: bool) -> Self {
        Self { fused_attention, ..self }
    }

    /// Runs `program` on every rank, and gives the status for `main` to return: 0, or 2 for bad
    /// input, or 1 for any other failure. A rank that fails reports its error as a `tracing` event,
    /// or on standard error if no subscriber takes that event.
    pub fn run(&self, program: impl RankProgram) -> ExitCode {
        self.start(program).unwrap_or_else(|error| report(&error))
    }

    pub(crate) fn start(&self, program: impl RankProgram) -> Result<ExitCode> {
        self.start_with(|_| Ok(program))
    }

    /// Makes the program once the ranks have met.
    pub(crate) fn start_with<P: RankProgram>(
        &self,
        program: impl FnOnce(&Ring) -> Result<P>,
    ) -> Result<ExitCode> {
        let (job, Cluster { nodes, node_rank, max_restarts, .. }) =
            (self.cluster.job()?, &self.cluster);
        let Some(job) = job else {
            if *nodes == 1 && self.cluster.master_addr.is_some() {
                notice::warning("with no --nnodes above 1, this machine runs the job alone");
            }
            if (self.ranks, *nodes, *node_rank, *max_restarts) == (1, 1, 0, 0) {
                return self.run_rank(None, program).map(|()| ExitCode::SUCCESS);
            }
            // The ranks would fail alike, and each say so.
            self.choice_for(0, self.ranks)?;
            self.devices.iter().try_for_each(|&choice| Backend::choose(choice).map(drop))?;
            return Ok(self.cluster.relaunch(checked_local_ranks(self.ranks)?)?.into());
        };
        if job.size > 1 {
            RANK.get_or_init(|| job.rank);
        }
        if *max_restarts > 0 && job.launch_id.is_none() && job.rank == 0 {
            notice::note(
                "note: another launcher started the ranks, so restarts are its to make; pass --resume",
            );
        }
        self.run_rank(Some(&job), program).map(|()| ExitCode::SUCCESS)
    }

    /// The back end of the local rank `place`, and how many before it have that one.
    fn choice_for(&self, place: usize, local_ranks: usize) -> Result<(DeviceChoice, usize)> {
        match self.devices[..] {
            [only] => Ok((only, place)),
            ref each if each.len() == local_ranks => Ok((
                each[place],
                each[..place].iter().filter(|&&choice| choice == each[place]).count(),
            )),
            ref each => Err(Error::Input(format!(
                "--device lists {} devices, and the count of ranks here is {local_ranks}; give one \
                 for all, or one for each",
                each.len()
            ))),
        }
    }

    /// Runs `program` in this process, as the rank of `job` or else alone.
    pub(crate) fn run_rank<P: RankProgram>(
        &self,
        job: Option<&Job>,
        program: impl FnOnce(&Ring) -> Result<P>,
    ) -> Result<()> {
        let protocol = match self.comms {
            CommsChoice::Quic => Protocol::Quic,
            CommsChoice::Auto => Protocol::SharedMemory,
            CommsChoice::Tcp | CommsChoice::Nccl => Protocol::Tcp,
        };
        let world = job.map_or(Ok(Ring::single()), |job| Ring::connect_over(protocol, job))?;
        // The rank's own thread may be deep in a long step.
        let own_job = job.cloned();
        world.on_failure(move |error| {
            own_job.inspect(last_save::announce_if_claimed);
            report(&error.clone().into());
        });
        gradmesh_comms::device_watch::limit_waits(&self.cluster, &world)?;
        let program = program(&world)?;
        let (place, local_ranks) = job.map_or((0, 1), |job| (job.local_rank, job.local_size));
        let (choice, place) = self.choice_for(place, local_ranks)?;
        let backend = Backend::choose(choice)?;
        if let Some(caveat) = backend.caveat(choice).filter(|_| place == 0) {
            notice::note(&format!("note: {caveat}"));
        }
        if self.tf32 && backend.name() != "cuda" && place == 0 {
            notice::note("note: TF32 is CUDA's alone, so it has no effect here");
        }
        let ranks_on_cores = sharing::ranks_on_cores(&world, local_ranks)?;
        // Whatever its back end, a rank takes part in sharing out GPUs and in choosing a transport.
        let on_the_ring =
            |world: Ring| transport::tries_nccl(self.comms, &world, false).map(|_| world);
        match backend {
            Backend::Cpu { .. } => {
                sharing::ranks_sharing(&world, &[])?;
                let threads = self.threads.unwrap_or_else(|| threads_of_a_rank(ranks_on_cores));
                start_program(
                    program,
                    Cpu::for_local_ranks(local_ranks, threads)?,
                    on_the_ring(world)?,
                )
            }
            #[cfg(feature = "wgpu")]
            Backend::Wgpu(adapters) => {
                use crate::accel::wgpu::{Wgpu, budget::Sharers};
                let index = place % adapters.len();
                // Each rank may be shown other adapters, and not every driver tells a bus.
                let name = format!("adapter {index} at {}", adapters[index].bus_id());
                let of_adapter = sharing::ranks_sharing_here(&world, &name, local_ranks)?;
                let sharers = Sharers { of_adapter, of_host: local_ranks };
                start_program(
                    program,
                    Wgpu::open_shared(&adapters[index], sharers)?,
                    on_the_ring(world)?,
                )
            }
            #[cfg(feature = "cuda")]
            Backend::Cuda(_) => {
                let cuda = crate::accel::Cuda::for_local_rank(place)?
                    .allow_tf32(self.tf32)
                    .allow_fused_attention(self.fused_attention);
                // Only a UUID tells, since each rank may be shown other cards.
                cuda.share_card_among(sharing::ranks_sharing(&world, &cuda.card_uuid())?)?;
                transport::run_on_cuda(self.comms, cuda, world, program)
            }
        }
    }
}

/// Runs `program`, after logging the device and the transport that were chosen for it.
fn start_program<A: Accelerator, C: Collective<A::Buffer>>(
    program: impl RankProgram,
    accelerator: A,
    world: C,
) -> Result<()> {
    tracing::info!(
        device = accelerator.name(),
        transport = world.transport(),
        world_size = world.size(),
        "starting the program"
    );
    program.run(accelerator, world)
}

pub(crate) fn checked_local_ranks(ranks: usize) -> Result<usize> {
    if (1..=MOST_LOCAL_RANKS).contains(&ranks) {
        return Ok(ranks);
    }
    Err(Error::Input(format!(
        "cannot start {ranks} ranks on one machine; use 1 to {MOST_LOCAL_RANKS}"
    )))
}

/// This process's rank, once it is known to be one of several.
pub(crate) fn rank_among_several() -> Option<usize> {
    RANK.get().copied()
}

#[cfg(feature = "cli")]
pub(crate) fn has_reported_error() -> bool {
    TOLD.get().is_some()
}

/// Reports `error`, naming this rank if there are several, and gives the exit status for it.
pub(crate) fn report(error: &Error) -> ExitCode {
    let place = rank_among_several().map(|rank| format!(" on rank {rank}")).unwrap_or_default();
    let line = format!("error{place}: {error}");
    // A job's failure is told as it happens, and then comes back from a call.
    if TOLD.set(line.clone()).is_ok() || TOLD.get() != Some(&line) {
        notice::failure(&line);
    }
    error.exit_status().into()
}
