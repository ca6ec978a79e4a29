//! What the groups of one rank share: the one order in which their calls reach NCCL.

use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::communicator::{Communicator, Launch, in_background};
use super::device::Device;
use super::fate::Fate;
use super::plan::Operation;
use super::{TICK, lock};
use crate::{Result, Ring};

/// How long an abort waits for a launch to return, before it takes it to be stuck.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(1);
/// How long NCCL gets to let go of its communicators.
const END_PATIENCE: Duration = Duration::from_secs(5);

/// Operations that have yet to reach NCCL.
struct Batch {
    communicator: Arc<Communicator>,
    operations: Vec<Operation>,
    launch: Arc<Launch>,
}

pub(super) struct Launcher {
    /// The latest sends and receives. Two ranks that each send first would wait for each other,
    /// unless NCCL gets those together with the receives. The lock is held over every launch.
    held: Mutex<Option<Batch>>,
    /// They are ended together: ending one waits for the whole GPU, and for other ranks.
    communicators: Mutex<Vec<Arc<Communicator>>>,
    device: Device,
    pub fate: Fate,
}

impl Launcher {
    pub fn new(device: Device, fate: Fate) -> Self {
        Self { held: Mutex::new(None), communicators: Mutex::default(), device, fate }
    }

    pub fn connect(&self, ring: &Ring) -> Result<Arc<Communicator>> {
        let communicator = Arc::new(Communicator::connect(ring, &self.device, &self.fate)?);
        lock(&self.communicators).push(communicator.clone());
        Ok(communicator)
    }

    pub fn communicators(&self) -> Vec<Arc<Communicator>> {
        lock(&self.communicators).clone()
    }

    /// Fails if the results of any earlier call may be garbage. The job has failed before anything
    /// is aborted, but NCCL can also stop a kernel by itself.
    pub fn check(&self) -> Result<()> {
        let healthy = lock(&self.communicators).iter().try_for_each(|each| each.check());
        healthy.map_err(|error| self.fate.explain(error))?;
        self.fate.check()
    }

    /// Queues `operations` behind the compute stream's work so far. With `hold`, NCCL gets them at
    /// the next [`flush`](Self::flush), or with the next call that cannot join them.
    ///
    /// # Safety
    ///
    /// Their memory is not used or freed until the launch has been flushed, and is done.
    pub unsafe fn submit(
        &self,
        communicator: &Arc<Communicator>,
        operations: Vec<Operation>,
        hold: bool,
    ) -> Result<Arc<Launch>> {
        let mut held = lock(&self.held);
        let joins = |batch: &Batch| {
            let conflicts = |new| batch.operations.iter().any(|old| old.conflicts_with(new));
            Arc::ptr_eq(&batch.communicator, communicator) && !operations.iter().any(conflicts)
        };
        if !(hold && held.as_ref().is_some_and(joins)) {
            self.launch(held.take())?;
        }
        communicator.stream.follow_compute().map_err(|error| self.fate.fail(error))?;
        let mut batch = match held.take() {
            Some(batch) => batch,
            None => Batch {
                communicator: communicator.clone(),
                operations: Vec::new(),
                launch: Launch::new(&self.device).map_err(|error| self.fate.fail(error))?,
            },
        };
        batch.operations.extend(operations);
        let launch = batch.launch.clone();
        if hold {
            *held = Some(batch);
        } else {
            self.launch(Some(batch))?;
        }
        Ok(launch)
    }

    /// Hands NCCL whatever is held.
    pub fn flush(&self) -> Result<()> {
        let mut held = lock(&self.held);
        self.launch(held.take())
    }

    /// Hands NCCL `launch`, if it is held.
    pub fn release(&self, launch: &Arc<Launch>) -> Result<()> {
        let mut held = lock(&self.held);
        self.launch(held.take_if(|batch| Arc::ptr_eq(&batch.launch, launch)))
    }

    fn launch(&self, batch: Option<Batch>) -> Result<()> {
        let Some(Batch { communicator, operations, launch }) = batch else { return Ok(()) };
        self.fate.check()?;
        // SAFETY: `submit`'s caller vouches for the memory, and `abort` waits for this call.
        unsafe { communicator.launch(&operations, &launch) }.map_err(|error| {
            // Some operations may be running, and the caller is about to release their memory.
            let _ = launch.done.hold_compute();
            self.fate.explain(error)
        })
    }

    /// Stops every kernel of a job that has failed, which wakes a host that waits for one.
    pub fn abort(&self) {
        // No launch starts after the failure, so only the present one can hold the lock for long.
        let start = Instant::now();
        while self.held.try_lock().is_err() && start.elapsed() < LAUNCH_PATIENCE {
            sleep(TICK);
        }
        // Each abort waits for the whole GPU, so all must begin before any can end.
        let abort = |each: Arc<Communicator>| in_background(move || each.abort());
        let aborts: Vec<_> = self.communicators().into_iter().map(abort).collect();
        let deadline = Instant::now() + END_PATIENCE;
        for abort in aborts {
            let _ = abort.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Ends the communicators of a rank that has finished, in the order in which all made theirs.
    pub fn destroy(&self) {
        let communicators = std::mem::take(&mut *lock(&self.communicators));
        let destroyed = in_background(|| communicators.into_iter().for_each(|each| each.destroy()));
        let _ = destroyed.recv_timeout(END_PATIENCE);
    }
}
