//! One group's NCCL communicator, its stream, and the launches that its GPU has yet to finish.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use super::api::UniqueId;
use super::device::{Device, Event, Stream};
use super::fate::{Fate, Vigil};
use super::plan::Operation;
use super::{TICK, lock};
use crate::nvidia::stream::Handle;
use crate::{Error, Result, Ring};

/// Operations that are launched together.
pub(super) struct Launch {
    pub done: Event,
    /// Until the event is recorded, it passes for one that has happened.
    recorded: AtomicBool,
}

impl Launch {
    pub fn new(device: &Device) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { done: device.event()?, recorded: AtomicBool::new(false) }))
    }
}

pub(super) struct Communicator {
    /// `None` once it has been aborted or destroyed.
    handle: Mutex<Option<Handle>>,
    in_flight: Mutex<VecDeque<(Instant, Arc<Launch>)>>,
    pub stream: Stream,
    /// The world ranks of the group's other members.
    pub others: Vec<usize>,
    device: Device,
}

impl Communicator {
    /// Collective. Any error has failed the job.
    pub fn connect(ring: &Ring, device: &Device, fate: &Fate) -> Result<Self> {
        let (api, rank, size) = (device.api, ring.rank() as c_int, ring.size() as c_int);
        let stream = device.stream().map_err(|error| fate.fail(error))?;
        let mut id = UniqueId([0; 128]);
        if rank == 0 {
            // SAFETY: it writes one id.
            let status = unsafe { (api.nccl.ncclGetUniqueId)(&mut id) };
            api.nccl("start NCCL", status).map_err(|error| fate.fail(error))?;
        }
        let ids = ring.host().exchange(&id.0)?;
        let id = ids[0][..].try_into().map(UniqueId);
        let id = id.map_err(|cause| fate.fail(Error::system("read NCCL's id", cause)))?;

        // Nothing can interrupt this call, so if a rank is lost its thread is left behind.
        let entered = device.clone();
        let joining = in_background(move || {
            entered.enter()?;
            let mut handle = Handle::NULL;
            // SAFETY: it writes one handle.
            let status = unsafe { (api.nccl.ncclCommInitRank)(&mut handle, size, id, rank) };
            api.nccl("join the other ranks", status).map(|()| handle)
        });
        let (others, mut vigil) = (ring.others(), Vigil::new(Instant::now()));
        let handle = loop {
            match joining.recv_timeout(TICK) {
                Ok(joined) => break joined.map_err(|error| fate.explain(error))?,
                Err(RecvTimeoutError::Timeout) => vigil.keep(fate, &others),
                Err(cause) => return Err(fate.fail(Error::system("start a thread", cause))),
            }
            fate.check()?;
        };
        let (handle, in_flight) = (Mutex::new(Some(handle)), Mutex::default());
        Ok(Self { handle, in_flight, stream, others, device: device.clone() })
    }

    /// Hands `operations` to NCCL as one group. That returns at once, unless NCCL has yet to
    /// connect the ranks for them.
    ///
    /// # Safety
    ///
    /// The operations' memory is not used or freed before `launch` is done. The communicator is
    /// not ended meanwhile, unless by an abort that frees this call from a wait inside NCCL.
    pub unsafe fn launch(&self, operations: &[Operation], launch: &Arc<Launch>) -> Result<()> {
        let (api, action) = (self.device.api, "start a collective");
        let handle = lock(&self.handle).ok_or_else(|| Error::system(action, "NCCL has stopped"))?;
        self.device.enter()?;
        // SAFETY: it takes no argument.
        api.nccl(action, unsafe { (api.nccl.ncclGroupStart)() })?;
        lock(&self.in_flight).push_back((Instant::now(), launch.clone()));
        let enqueued = operations.iter().try_for_each(|operation| {
            // SAFETY: the caller vouches for the memory and the communicator.
            api.nccl(action, unsafe { operation.enqueue(&api.nccl, handle, self.stream.handle) })
        });
        // SAFETY: it ends the group that this thread started, which it must even after an error.
        let ended = api.nccl(action, unsafe { (api.nccl.ncclGroupEnd)() });
        let recorded = launch.done.record(&self.stream);
        launch.recorded.store(true, SeqCst);
        enqueued.and(ended).and(recorded)
    }

    /// When the oldest launch that is not known to be done began.
    pub fn busy_since(&self) -> Option<Instant> {
        lock(&self.in_flight).front().map(|(since, _)| *since)
    }

    /// NCCL's error for the launches in flight. With none, a peer's exit is no fault.
    pub fn check(&self) -> Result<()> {
        let (api, handle) = (self.device.api, lock(&self.handle));
        let Some(handle) = handle.filter(|_| self.busy_since().is_some()) else { return Ok(()) };
        let mut error = 0;
        // SAFETY: the lock keeps the communicator alive, and any thread may ask this.
        let status = unsafe { (api.nccl.ncclCommGetAsyncError)(handle, &mut error) };
        api.nccl("finish a collective", if status == 0 { error } else { status })
    }

    /// Forgets the launches that have ended well. Only one thread calls it.
    pub fn retire(&self) -> Result<()> {
        loop {
            let oldest = lock(&self.in_flight).front().map(|(_, launch)| launch.clone());
            match oldest {
                Some(launch) if launch.recorded.load(SeqCst) && launch.done.has_happened()? => {
                    self.check()?;
                    lock(&self.in_flight).pop_front();
                }
                _ => return Ok(()),
            }
        }
    }

    /// Stops its kernels, whose results are then garbage. It may wait for other communicators'.
    pub fn abort(&self) {
        self.end(self.device.api.nccl.ncclCommAbort);
    }

    /// It may wait for the other ranks on this machine to do the same.
    pub fn destroy(&self) {
        self.end(self.device.api.nccl.ncclCommDestroy);
    }

    fn end(&self, function: unsafe extern "C" fn(Handle) -> c_int) {
        let Some(handle) = lock(&self.handle).take() else { return };
        let _ = self.device.enter();
        // SAFETY: the handle was taken, so it is ended once and no later call finds it.
        unsafe { function(handle) };
    }
}

/// Runs a call that may never return. The channel closes if its thread cannot start.
pub(super) fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Receiver<T> {
    let (report, outcome) = channel();
    // Creating a communicator can take more than the usual 2 MiB of stack.
    let _ =
        thread::Builder::new().name("gradmesh-nccl".into()).stack_size(16 << 20).spawn(move || {
            let _ = report.send(work());
        });
    outcome
}
