//! A rank's communicators from their start to their end, with one thread inside NCCL at a time.

use std::ffi::c_int;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use super::api::UniqueId;
use super::communicator::Communicator;
use super::config::{Config, Order};
use super::device::{Device, Stream};
use super::fate::{Fate, Vigil};
use super::{TICK, lock};
use crate::locking::try_lock;
use crate::nvidia::stream::Handle;
use crate::{Error, Result, Ring};

/// How long an abort waits for its turn. No call should stay inside NCCL, but one that does would
/// stay for ever without the abort.
const TURN_PATIENCE: Duration = Duration::from_secs(5);
/// How long NCCL gets for each stage of letting go of its communicators.
const END_PATIENCE: Duration = Duration::from_secs(5);
/// How long a wait polls without sleeping. A launch to connected ranks takes less.
const SPIN: Duration = Duration::from_millis(1);
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// After this, the job is told of a wait.
const SHORT_WAIT: Duration = Duration::from_millis(50);
/// The first version in which aborts can form a group.
const ABORTS_IN_GROUPS: c_int = 22_200;

/// The right to call NCCL. Its holder calls nothing else that can block, such as the driver.
pub(super) struct Turn(());

pub(super) struct Session {
    turn: Mutex<Turn>,
    /// They are ended together: ending one waits for the whole GPU, and for other ranks.
    communicators: Mutex<Vec<Arc<Communicator>>>,
    aborted: Once,
    pub device: Device,
    pub fate: Fate,
}

impl Session {
    pub fn new(device: Device, fate: Fate) -> Self {
        let (turn, communicators) = (Mutex::new(Turn(())), Mutex::default());
        Self { turn, communicators, aborted: Once::new(), device, fate }
    }

    /// There is none once the job has failed, so no call can meet the abort.
    pub fn turn(&self) -> Result<MutexGuard<'_, Turn>> {
        let turn = lock(&self.turn);
        self.fate.check().map(|()| turn)
    }

    pub fn communicators(&self) -> Vec<Arc<Communicator>> {
        lock(&self.communicators).clone()
    }

    /// Collective. Any error has failed the job.
    pub fn connect(&self, ring: &Ring) -> Result<Arc<Communicator>> {
        // Read for each group, since NCCL's own files add to the environment when the first joins.
        // Only the later ones choose a stream, and the variable overrides the first one's config.
        let order = Order::for_version(self.device.api.version_code);
        let stream = self.stream_for_new_group(order).map_err(|error| self.fate.fail(error))?;
        let id = self.agree_on_id(ring).map_err(|error| self.fate.fail(error))?;
        let communicator = Arc::new(Communicator::new(ring, stream, self.device.clone()));
        lock(&self.communicators).push(communicator.clone());
        let join = || {
            self.device.enter()?;
            communicator.join(&*self.turn()?, ring, id, Config::non_blocking(order))?;
            let mut vigil = Vigil::new(Instant::now());
            self.poll("joining a group", || {
                vigil.keep(&self.fate, &communicator.others);
                communicator.is_ready(&*self.turn()?, "join the other ranks")
            })
        };
        join().map_err(|error| self.abandon(error))?;
        Ok(communicator)
    }

    /// Repeats `is_done` until it is true or fails, while NCCL is at `work`.
    pub fn poll(&self, work: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let (start, mut wait) = (Instant::now(), None);
        while !is_done()? {
            if start.elapsed() < SPIN {
                thread::yield_now()
            } else {
                sleep(POLL_INTERVAL)
            }
            if start.elapsed() > SHORT_WAIT {
                wait.get_or_insert_with(|| self.fate.begin_wait(format!("NCCL, {work}")));
            }
        }
        Ok(())
    }

    fn stream_for_new_group(&self, order: Order) -> Result<Arc<Stream>> {
        match self.communicators().first() {
            Some(first) if order == Order::OneStream => Ok(first.stream.clone()),
            _ => self.device.urgent_stream().map(Arc::new),
        }
    }

    fn agree_on_id(&self, ring: &Ring) -> Result<UniqueId> {
        let (api, mut id) = (self.device.api, UniqueId([0; 128]));
        if ring.rank() == 0 {
            self.device.enter()?;
            let _turn = self.turn()?;
            // SAFETY: it writes one id.
            api.nccl("start NCCL", unsafe { (api.nccl.ncclGetUniqueId)(&mut id) })?;
        }
        let ids = ring.host().exchange(&id.0)?;
        ids[0][..].try_into().map(UniqueId).map_err(|cause| Error::system("read NCCL's id", cause))
    }

    /// Fails if the results of any earlier call may be garbage. The job has failed before anything
    /// is aborted, but NCCL can also stop a kernel by itself.
    pub fn check(&self) -> Result<()> {
        self.check_in(lock(&self.turn))
    }

    /// Leaves NCCL out if another thread is inside it.
    pub fn check_without_waiting(&self) -> Result<()> {
        try_lock(&self.turn).map_or_else(|| self.fate.check(), |turn| self.check_in(turn))
    }

    fn check_in(&self, turn: MutexGuard<Turn>) -> Result<()> {
        self.fate.check()?;
        let healthy = self.communicators().iter().try_for_each(|each| each.check(&turn));
        drop(turn);
        healthy.map_err(|error| self.fate.explain(error))?;
        self.fate.check()
    }

    /// Fails the job during a call that NCCL may still be working on. That work uses the caller's
    /// buffers, and in older versions its thread's own storage, so this waits for the abort.
    pub fn abandon(&self, error: Error) -> Error {
        let failure = self.fate.explain(error);
        self.abort();
        failure
    }

    /// Stops every kernel and connection attempt, which wakes a host that waits for one. A second
    /// caller waits for the first.
    pub fn abort(&self) {
        self.aborted.call_once(|| {
            let handles = self.take_handles();
            // Each abort waits for the whole GPU, so all must begin before any can end.
            let together = self.device.api.version_code >= ABORTS_IN_GROUPS;
            let batches = handles.chunks(if together { usize::MAX } else { 1 });
            let abort = |batch: &[Handle]| {
                let (device, batch) = (self.device.clone(), batch.to_vec());
                // SAFETY: the handles were taken, so each is ended once.
                in_background(move || unsafe { abort_together(&device, &batch) })
            };
            let (aborts, start) = (Vec::from_iter(batches.map(abort)), Instant::now());
            for abort in aborts {
                let _ = abort.recv_timeout(END_PATIENCE.saturating_sub(start.elapsed()));
            }
        });
    }

    /// Waits until no thread is inside NCCL. Those that are in progress come last, since aborting
    /// one waits for NCCL's own thread, which may wait for another's kernel.
    fn take_handles(&self) -> Vec<Handle> {
        let (start, mut turn) = (Instant::now(), try_lock(&self.turn));
        while turn.is_none() && start.elapsed() < TURN_PATIENCE {
            sleep(TICK / 10);
            turn = try_lock(&self.turn);
        }
        let mut communicators = self.communicators();
        if let Some(turn) = &turn {
            communicators.sort_by_cached_key(|each| each.is_in_progress(turn));
        }
        communicators.iter().filter_map(|each| each.take_handle()).collect()
    }

    /// Ends the communicators of a rank that has finished, in the order in which all made theirs.
    /// That needs the other ranks on its machine, so it aborts if they are long in coming.
    pub fn close(&self) {
        let (action, start) = ("leave the other ranks", Instant::now());
        let finalize = |communicator: &Arc<Communicator>| {
            self.device.enter()?;
            communicator.finalize(&*self.turn()?, action)?;
            self.poll("leaving a group", || {
                match communicator.is_ready(&*self.turn()?, action)? {
                    false if start.elapsed() > END_PATIENCE => {
                        Err(Error::system(action, "timed out"))
                    }
                    is_ready => Ok(is_ready),
                }
            })
        };
        if self.communicators().iter().try_for_each(finalize).is_err() {
            return self.abort();
        }
        let (device, handles) = (self.device.clone(), self.take_handles());
        let destroyed = in_background(move || {
            let _ = device.enter();
            for handle in handles {
                // SAFETY: the handle was taken, so it is ended once. Whatever this returns, the
                // communicator is gone and may not be polled.
                unsafe { (device.api.nccl.ncclCommDestroy)(handle) };
            }
        });
        let _ = destroyed.recv_timeout(END_PATIENCE);
    }
}

/// # Safety
///
/// Nothing else uses the communicators, now or later.
unsafe fn abort_together(device: &Device, handles: &[Handle]) {
    let nccl = &device.api.nccl;
    let _ = device.enter();
    // SAFETY: the caller vouches for the handles, and this thread ends the group that it starts.
    // An abort blocks even a non-blocking communicator's caller, so there is nothing to poll.
    unsafe {
        if let [only] = *handles {
            (nccl.ncclCommAbort)(only);
            return;
        }
        (nccl.ncclGroupStart)();
        for &handle in handles {
            (nccl.ncclCommAbort)(handle);
        }
        (nccl.ncclGroupEnd)();
    }
}

/// Runs a call that may never return. The channel closes when it does, or if no thread can start.
fn in_background(work: impl FnOnce() + Send + 'static) -> Receiver<()> {
    let (running, ended) = channel();
    // NCCL expects a C thread's stack, which is larger than Rust's.
    let thread = thread::Builder::new().name("gradmesh-nccl".into()).stack_size(16 << 20);
    let _ = thread.spawn(move || {
        work();
        drop(running);
    });
    ended
}
