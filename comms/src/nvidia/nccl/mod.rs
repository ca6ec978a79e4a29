//! Collectives on NCCL. The ring beside it carries each call's header, and all host data.

mod api;
mod communicator;
mod config;
mod deadlock;
mod device;
mod fate;
mod launcher;
mod obstacle;
mod plan;
mod session;
mod watchdog;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use self::api::Api;
use self::communicator::{Communicator, Launch};
use self::device::Device;
use self::fate::Fate;
use self::launcher::Launcher;
use self::plan::Operation;
use self::session::Session;
use self::watchdog::Watchdog;
use super::{ComputeStream, CudaMemory, Library};
use crate::locking::lock;
use crate::ring::NoBuffer;
use crate::ring::announce::{Announcer, Checked, Kind};
use crate::{Collective, Error, Pending, ReduceOp, Result, Ring, Sharded, Span, Transfer};

/// How often a wait looks for a failure.
const TICK: Duration = Duration::from_millis(10);

/// A group of ranks, each on a GPU of its own, that move device memory with NCCL.
///
/// A call runs beside the compute stream, after the work that this has been given so far.
/// [`Pending::wait`] holds up the compute stream and not the host, so it can return before a call
/// fails. The call's results are then garbage, and every later call of every group fails.
///
/// Ranks make the calls of all their groups in one order, as NCCL requires. A send needs its
/// receive, so two ranks that send to each other start their receives before they wait.
pub struct Nccl(Arc<Group>);

/// The rank leaves the group when the `Nccl` and all its calls in flight have let go of this.
struct Group {
    /// Dropped first, so that the watchdog still runs while it waits.
    announcer: Announcer,
    /// `None` if this rank was split off alone.
    communicator: Option<Arc<Communicator>>,
    watchdog: Arc<Watchdog>,
}

impl Nccl {
    /// Why these ranks cannot use NCCL, in the same words on each. Every rank calls it, with `None`
    /// if it is not on CUDA.
    pub fn obstacle(world: &Ring, stream: Option<&ComputeStream>) -> Result<Option<String>> {
        obstacle::find(world, stream)
    }

    /// Joins the ranks of `world`, which all call it. An [`obstacle`](Self::obstacle) is an error.
    pub fn connect(world: Ring, stream: ComputeStream) -> Result<Self> {
        if let Some(obstacle) = Self::obstacle(&world, Some(&stream))? {
            return Err(Error::Config(format!("cannot use NCCL: {obstacle}")));
        }
        let device = Device { api: Api::get().map_err(Error::Config)?, compute: stream };
        let watchdog = Watchdog::start(Launcher::new(Session::new(device, Fate::of(&world))))?;
        if let Some(node) = world.node() {
            node.stop_sharing_memory();
        }
        let everyone = [(0..world.size()).collect()];
        let ring = Collective::<NoBuffer>::split(&world, &everyone)?;
        // Even a job of one rank gets a communicator, as only that shows whether NCCL starts.
        let communicator = watchdog.launcher.connect(&ring)?;
        let fate = &watchdog.launcher.session.fate;
        obstacle::check_files(world.rank()).map_err(|error| fate.fail(error))?;
        Ok(Self::form(ring, Some(communicator), Arc::new(watchdog)))
    }

    /// This rank's number in the group, from 0.
    pub fn rank(&self) -> usize {
        self.ring().rank()
    }

    /// The count of ranks in the group.
    pub fn size(&self) -> usize {
        self.ring().size()
    }

    /// The version of the library, such as `2.27.3`, or why it cannot be used.
    pub fn version() -> std::result::Result<&'static str, String> {
        Ok(&Api::get()?.version)
    }

    /// The functions that collectives call in each library.
    #[doc(hidden)]
    pub fn symbols() -> [(Library, &'static [&'static str]); 2] {
        [(Library::Nccl, api::Collectives::NAMES), (Library::Driver, api::Driver::NAMES)]
    }

    fn form(ring: Ring, communicator: Option<Arc<Communicator>>, watchdog: Arc<Watchdog>) -> Self {
        Self(Arc::new(Group { announcer: Announcer::new(ring), communicator, watchdog }))
    }

    fn ring(&self) -> &Ring {
        &self.0.announcer.ring
    }

    fn launcher(&self) -> &Launcher {
        &self.0.watchdog.launcher
    }

    fn session(&self) -> &Session {
        &self.launcher().session
    }

    fn move_spans<B: CudaMemory>(&self, kind: Kind, spans: Vec<Span<B>>) -> Result<Pending> {
        self.session().check()?;
        let call = self.0.announcer.check_spans(kind, &spans)?;
        let operations = plan::spans(kind, &spans, self.size())?;
        self.start(kind, call, operations, spans)
    }

    fn move_sharded<B: CudaMemory>(&self, kind: Kind, arrays: Vec<Sharded<B>>) -> Result<Pending> {
        self.session().check()?;
        let call = self.0.announcer.check_sharded(kind, &arrays)?;
        let operations = plan::sharded(kind, &arrays, self.rank(), self.size())?;
        self.start(kind, call, operations, arrays)
    }

    fn start<T: 'static>(
        &self,
        kind: Kind,
        call: Checked,
        operations: Vec<Operation>,
        buffers: T,
    ) -> Result<Pending> {
        // The header goes first, since NCCL may wait for a call that its peers are not making.
        self.0.announcer.announce(call);
        if operations.is_empty() {
            return Ok(Pending::done());
        }
        let Some(communicator) = &self.0.communicator else {
            self.launcher().flush()?;
            let Session { device, fate, .. } = self.session();
            // SAFETY: the operations lie within `buffers`, which only the compute stream uses.
            let copied = operations.iter().try_for_each(|each| unsafe { each.run_alone(device) });
            copied.map_err(|error| fate.fail(error))?;
            return Ok(Pending::new(InFlight {
                launch: None,
                group: self.0.clone(),
                _buffers: buffers,
            }));
        };
        // SAFETY: the operations lie within `buffers`, which are held until the compute stream,
        // where any other use of them is queued, has been made to wait for the launch.
        let launch = unsafe { self.launcher().submit(communicator, kind, operations) }?;
        Ok(Pending::new(InFlight {
            launch: Some(launch),
            group: self.0.clone(),
            _buffers: buffers,
        }))
    }

    /// Makes a call that blocks the host.
    fn on_ring<T>(&self, call: impl FnOnce(&Ring) -> Result<T>) -> Result<T> {
        self.session().check()?;
        self.launcher().flush()?;
        call(self.ring())
    }
}

impl<B: CudaMemory> Collective<B> for Nccl {
    fn transport(&self) -> &'static str {
        "nccl"
    }

    fn rank(&self) -> usize {
        self.ring().rank()
    }

    fn size(&self) -> usize {
        self.ring().size()
    }

    fn all_reduce(&self, spans: Vec<Span<B>>, op: ReduceOp) -> Result<Pending> {
        self.move_spans(Kind::AllReduce(op), spans)
    }

    fn all_gather(&self, arrays: Vec<Sharded<B>>) -> Result<Pending> {
        self.move_sharded(Kind::AllGather, arrays)
    }

    fn reduce_scatter(&self, arrays: Vec<Sharded<B>>, op: ReduceOp) -> Result<Pending> {
        self.move_sharded(Kind::ReduceScatter(op), arrays)
    }

    fn broadcast(&self, spans: Vec<Span<B>>, root: usize) -> Result<Pending> {
        self.move_spans(Kind::Broadcast { root }, spans)
    }

    fn send(&self, spans: Vec<Span<B>>, to: usize) -> Result<Pending> {
        self.move_spans(Kind::Send { to }, spans)
    }

    fn receive(&self, spans: Vec<Span<B>>, from: usize) -> Result<Pending> {
        self.move_spans(Kind::Receive { from }, spans)
    }

    fn exchange(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.on_ring(|ring| ring.host().exchange(message))
    }

    fn barrier(&self) -> Result<()> {
        self.on_ring(|ring| ring.host().barrier())
    }

    fn split(&self, groups: &[Vec<usize>]) -> Result<Self> {
        let ring = self.on_ring(|ring| Collective::<NoBuffer>::split(ring, groups))?;
        let communicator = (ring.size() > 1).then(|| self.launcher().connect(&ring)).transpose()?;
        Ok(Self::form(ring, communicator, self.0.watchdog.clone()))
    }
}

impl fmt::Debug for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Nccl").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

/// A call in flight, with the buffers that it uses.
struct InFlight<T> {
    launch: Option<Arc<Launch>>,
    /// Dropped before the buffers: freeing one may wait for a call that only leaving gives up on.
    group: Arc<Group>,
    _buffers: T,
}

impl<T> InFlight<T> {
    fn hold_compute(&mut self) -> Result<()> {
        let Some(launch) = self.launch.take() else { return Ok(()) };
        let launcher = &self.group.watchdog.launcher;
        let released = launcher.release(&launch);
        launch.done.hold_compute().map_err(|error| launcher.session.fate.fail(error))?;
        released
    }
}

impl<T> Transfer for InFlight<T> {
    fn wait(mut self: Box<Self>) -> Result<()> {
        self.hold_compute()?;
        self.group.watchdog.launcher.session.fate.check()
    }
}

impl<T> Drop for InFlight<T> {
    fn drop(&mut self) {
        // An error has failed the job, so the next call gives it.
        let _ = self.hold_compute();
    }
}
