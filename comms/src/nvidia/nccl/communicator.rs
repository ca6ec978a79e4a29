//! One group's NCCL communicator, and the launches that its GPU has yet to finish.
//!
//! NCCL may go on with a call after it has returned. Nothing else may be asked of any of the rank's
//! communicators until [`Communicator::is_ready`].

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::api::{IN_PROGRESS, UniqueId};
use super::config::Config;
use super::device::{Device, Event, Stream};
use super::lock;
use super::plan::Operation;
use super::session::Turn;
use crate::nvidia::stream::Handle;
use crate::ring::announce::Kind;
use crate::{Error, Result, Ring};

/// How long a launch is in flight before the driver is asked whether its turn has come.
const LONG_FLIGHT: Duration = Duration::from_millis(250);

/// Operations that are launched together.
pub(super) struct Launch {
    pub done: Event,
    /// Until the event is recorded, it passes for one that has happened.
    recorded: AtomicBool,
    /// The end of the compute stream's work that comes before it.
    computed: Mutex<Option<Event>>,
    is_behind_compute: AtomicBool,
}

impl Launch {
    pub fn new(device: &Device) -> Result<Arc<Self>> {
        let (recorded, computed, is_behind_compute) = Default::default();
        Ok(Arc::new(Self { done: device.event()?, recorded, computed, is_behind_compute }))
    }

    pub fn follow(&self, computed: Event) {
        *lock(&self.computed) = Some(computed);
    }

    /// Only once NCCL has put the operations on `stream`, or never will.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        let recorded = self.done.record(stream);
        self.recorded.store(true, SeqCst);
        recorded
    }
}

/// Calls that NCCL matches in order with those of other ranks, which are named by world rank.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Series {
    Collectives,
    SendsTo(usize),
    ReceivesFrom(usize),
}

/// A series, and a place in it from 1.
pub(super) type Call = (Series, u64);

/// A launch that is not known to be done.
#[derive(Clone)]
pub(super) struct Flight {
    /// Its place among the launches of all the rank's communicators.
    pub number: u64,
    pub since: Instant,
    pub calls: Vec<Call>,
}

#[derive(Default)]
struct Log {
    launched: HashMap<Series, u64>,
    in_flight: VecDeque<(Flight, Arc<Launch>)>,
}

pub(super) struct Communicator {
    /// `None` before it has begun to join, and once it has been aborted or destroyed.
    handle: Mutex<Option<Handle>>,
    log: Mutex<Log>,
    /// The ranks that it has sent to or received from.
    greeted: Mutex<HashSet<c_int>>,
    pub stream: Arc<Stream>,
    /// The number by which all members know the group.
    pub group: u64,
    /// The world ranks of the group's members, and of those but this one.
    members: Vec<usize>,
    pub others: Vec<usize>,
    device: Device,
}

impl Communicator {
    pub fn new(ring: &Ring, stream: Arc<Stream>, device: Device) -> Self {
        let (handle, log, greeted) = Default::default();
        let (group, members) = ring.membership();
        Self { handle, log, greeted, stream, group, members, others: ring.others(), device }
    }

    /// Begins to join the ranks of `ring`, on the GPU of this thread's context.
    pub fn join(&self, _: &Turn, ring: &Ring, id: UniqueId, mut config: Config) -> Result<()> {
        let (api, rank, size) = (self.device.api, ring.rank() as c_int, ring.size() as c_int);
        let mut handle = Handle::NULL;
        // SAFETY: it writes one handle and copies the config, both before it returns.
        let status =
            unsafe { (api.nccl.ncclCommInitRankConfig)(&mut handle, size, id, rank, &mut config) };
        // Even after an error there may be one to abort.
        *lock(&self.handle) = Some(handle).filter(|handle| !handle.0.is_null());
        api.nccl("join the other ranks", status)
    }

    /// Notes a launch of calls of `kinds`, before NCCL gets it.
    pub fn log(&self, number: u64, kinds: &[Kind], launch: Arc<Launch>) {
        let mut log = lock(&self.log);
        let call = |kind: &Kind| {
            let series = match *kind {
                Kind::Send { to } => Series::SendsTo(self.members[to]),
                Kind::Receive { from } => Series::ReceivesFrom(self.members[from]),
                _ => Series::Collectives,
            };
            (series, *log.launched.entry(series).and_modify(|count| *count += 1).or_insert(1))
        };
        let calls = kinds.iter().map(call).collect();
        log.in_flight.push_back((Flight { number, since: Instant::now(), calls }, launch));
    }

    /// Hands `operations` to NCCL as one group. They are on the stream once it is ready.
    ///
    /// # Safety
    ///
    /// Their memory is not used or freed before the stream has run them, or an abort has ended.
    pub unsafe fn launch(&self, turn: &Turn, operations: &[Operation]) -> Result<()> {
        let (api, action) = (self.device.api, "start a collective");
        let handle = self.handle(turn, action)?;
        let greetings = self.greet_new_peers(operations);
        // SAFETY: it takes no argument.
        api.nccl(action, unsafe { (api.nccl.ncclGroupStart)() })?;
        let enqueued = greetings.iter().chain(operations).try_for_each(|operation| {
            // SAFETY: the caller vouches for the memory, and the turn keeps the communicator alive.
            api.nccl(action, unsafe { operation.enqueue(&api.nccl, handle, self.stream.handle) })
        });
        // SAFETY: it ends the group that this thread started, which it must even after an error.
        enqueued.and(api.nccl(action, unsafe { (api.nccl.ncclGroupEnd)() }))
    }

    /// NCCL connects the directions that a group uses, and fails or hangs unless the peer's group
    /// asks for just those. Two ranks need not group their calls alike, so each asks for both.
    fn greet_new_peers(&self, operations: &[Operation]) -> Vec<Operation> {
        let mut greeted = lock(&self.greeted);
        let peers = operations.iter().filter_map(Operation::peer);
        peers.filter(|&peer| greeted.insert(peer)).flat_map(Operation::greetings).collect()
    }

    /// Begins to flush what it shares with other ranks.
    pub fn finalize(&self, turn: &Turn, action: &str) -> Result<()> {
        let (api, handle) = (self.device.api, self.handle(turn, action)?);
        // SAFETY: the turn keeps the communicator alive.
        api.nccl(action, unsafe { (api.nccl.ncclCommFinalize)(handle) })
    }

    /// Whether NCCL has finished the last call, which was made in order to `action`.
    pub fn is_ready(&self, turn: &Turn, action: &str) -> Result<bool> {
        let (api, state) = (self.device.api, self.state(turn, action)?);
        if state == IN_PROGRESS {
            return Ok(false);
        }
        api.nccl(action, state)?;
        // Older versions keep a call's state in the calling thread, for all communicators, and
        // reset it only at this communicator's next use. Any query counts as one.
        let (handle, mut size) = (self.handle(turn, action)?, 0);
        // SAFETY: the turn keeps the communicator alive, and it writes one integer.
        api.nccl(action, unsafe { (api.nccl.ncclCommCount)(handle, &mut size) }).map(|()| true)
    }

    pub fn is_in_progress(&self, turn: &Turn) -> bool {
        matches!(self.state(turn, "poll NCCL"), Ok(IN_PROGRESS))
    }

    /// NCCL's error for the launches in flight. With none, a peer's exit is no fault.
    pub fn check(&self, turn: &Turn) -> Result<()> {
        let action = "finish a collective";
        match self.busy_since() {
            Some(_) => self.device.api.nccl(action, self.state(turn, action)?),
            None => Ok(()),
        }
    }

    fn state(&self, turn: &Turn, action: &str) -> Result<c_int> {
        let (api, handle, mut state) = (self.device.api, self.handle(turn, action)?, 0);
        // SAFETY: the turn keeps the communicator alive, and it writes one integer.
        let status = unsafe { (api.nccl.ncclCommGetAsyncError)(handle, &mut state) };
        Ok(if status == 0 { state } else { status })
    }

    fn handle(&self, _: &Turn, action: &str) -> Result<Handle> {
        lock(&self.handle).ok_or_else(|| Error::system(action, "NCCL has stopped"))
    }

    /// For whoever ends it. No later call finds it.
    pub fn take_handle(&self) -> Option<Handle> {
        lock(&self.handle).take()
    }

    pub fn oldest_flight(&self) -> Option<Flight> {
        lock(&self.log).in_flight.front().map(|(flight, _)| flight.clone())
    }

    /// When the oldest launch that is not known to be done began.
    pub fn busy_since(&self) -> Option<Instant> {
        lock(&self.log).in_flight.front().map(|(flight, _)| flight.since)
    }

    /// Whether this rank makes `call` only after its launch `number`, which is in flight.
    pub fn makes_after(&self, call @ (series, place): Call, number: u64) -> bool {
        let log = lock(&self.log);
        let mut later = log.in_flight.iter().filter(|(flight, _)| flight.number > number);
        place > log.launched.get(&series).copied().unwrap_or(0)
            || later.any(|(flight, _)| flight.calls.contains(&call))
    }

    /// Whether the GPU has ended the oldest launch in flight, well or not.
    pub fn oldest_has_ended(&self) -> Result<bool> {
        let oldest = lock(&self.log).in_flight.front().map(|(_, launch)| launch.clone());
        match oldest {
            Some(launch) if launch.recorded.load(SeqCst) => launch.done.has_happened(),
            _ => Ok(false),
        }
    }

    /// Finds out for [`is_behind_compute`](Self::is_behind_compute), which may not call the driver.
    pub fn look_behind_oldest(&self) -> Result<()> {
        let oldest = (lock(&self.log).in_flight.front())
            .filter(|(flight, _)| flight.since.elapsed() > LONG_FLIGHT)
            .map(|(_, launch)| launch.clone());
        let Some(launch) = oldest else { return Ok(()) };
        let is_computed = lock(&launch.computed).as_ref().map_or(Ok(true), Event::has_happened)?;
        launch.is_behind_compute.store(!is_computed, SeqCst);
        Ok(())
    }

    /// Whether the oldest launch in flight is known to wait for this GPU's own work.
    pub fn is_behind_compute(&self) -> bool {
        let log = lock(&self.log);
        log.in_flight.front().is_some_and(|(_, launch)| launch.is_behind_compute.load(SeqCst))
    }

    pub fn forget_oldest(&self) {
        let oldest = lock(&self.log).in_flight.pop_front();
        // Destroying its event is a call to the driver, which must not hold up the lock.
        drop(oldest);
    }
}
