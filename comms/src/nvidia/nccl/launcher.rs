//! What the groups of one rank share: the one order in which their calls reach NCCL.

use std::sync::{Arc, Mutex};

use super::communicator::{Communicator, Launch};
use super::lock;
use super::plan::Operation;
use super::session::Session;
use crate::locking::try_lock;
use crate::ring::announce::Kind;
use crate::{Error, Result, Ring};

/// Calls of one group that NCCL gets together.
struct Batch {
    communicator: Arc<Communicator>,
    kinds: Vec<Kind>,
    operations: Vec<Operation>,
    launch: Arc<Launch>,
}

impl Batch {
    fn can_take(&self, communicator: &Arc<Communicator>, operations: &[Operation]) -> bool {
        let conflicts = |new| self.operations.iter().any(|old| old.conflicts_with(new));
        Arc::ptr_eq(&self.communicator, communicator) && !operations.iter().any(conflicts)
    }
}

#[derive(Default)]
struct Queue {
    /// The latest sends and receives. Two ranks that each send first would wait for each other,
    /// unless NCCL gets those together with the receives.
    held: Option<Batch>,
    /// What NCCL has been given, and may not have put on its stream yet. The host goes on meanwhile,
    /// but a second launch could overtake it.
    in_progress: Option<Batch>,
    launches: u64,
}

pub(super) struct Launcher {
    queue: Mutex<Queue>,
    pub session: Session,
}

impl Launcher {
    pub fn new(session: Session) -> Self {
        Self { queue: Mutex::default(), session }
    }

    /// Collective. Any error has failed the job.
    pub fn connect(&self, ring: &Ring) -> Result<Arc<Communicator>> {
        let mut queue = lock(&self.queue);
        self.settle(&mut queue)?;
        self.session.connect(ring)
    }

    /// Queues `operations` behind the compute stream's work so far. NCCL gets those of a send or a
    /// receive at the next [`flush`](Self::flush), or with the next call that cannot join them.
    ///
    /// # Safety
    ///
    /// Their memory is not used or freed until the launch has been released, and is done.
    pub unsafe fn submit(
        &self,
        communicator: &Arc<Communicator>,
        kind: Kind,
        operations: Vec<Operation>,
    ) -> Result<Arc<Launch>> {
        let Session { device, fate, .. } = &self.session;
        let is_held = matches!(kind, Kind::Send { .. } | Kind::Receive { .. });
        let mut queue = lock(&self.queue);
        let joins = |batch: &Batch| is_held && batch.can_take(communicator, &operations);
        if !queue.held.as_ref().is_some_and(joins) {
            self.launch_held(&mut queue)?;
        }
        // Otherwise the earlier launch could land behind this wait.
        self.settle(&mut queue)?;
        let computed = communicator.stream.follow_compute().map_err(|error| fate.fail(error))?;
        let mut batch = match queue.held.take() {
            Some(batch) => batch,
            None => Batch {
                communicator: communicator.clone(),
                kinds: Vec::new(),
                operations: Vec::new(),
                launch: Launch::new(device).map_err(|error| fate.fail(error))?,
            },
        };
        batch.launch.follow(computed);
        batch.kinds.push(kind);
        batch.operations.extend(operations);
        let launch = batch.launch.clone();
        queue.held = Some(batch);
        if !is_held {
            self.launch_held(&mut queue)?;
        }
        Ok(launch)
    }

    /// Hands NCCL whatever is held.
    pub fn flush(&self) -> Result<()> {
        self.launch_held(&mut lock(&self.queue))
    }

    /// Returns once `launch` is on its stream with its event behind it, or never will be.
    pub fn release(&self, launch: &Arc<Launch>) -> Result<()> {
        let is_it = |batch: &Batch| Arc::ptr_eq(&batch.launch, launch);
        let mut queue = lock(&self.queue);
        if queue.held.as_ref().is_some_and(is_it) {
            self.launch_held(&mut queue)?;
        }
        if queue.in_progress.as_ref().is_some_and(is_it) {
            self.settle(&mut queue)?;
        }
        Ok(())
    }

    /// Forgets the launches that have ended well. Only one thread calls it.
    pub fn retire(&self) -> Result<()> {
        if let Some(mut queue) = try_lock(&self.queue) {
            self.try_settle(&mut queue)?;
        }
        let retire = |communicator: &Arc<Communicator>| {
            while communicator.oldest_has_ended()? {
                communicator.check(&*self.session.turn()?)?;
                communicator.forget_oldest();
            }
            communicator.look_behind_oldest()
        };
        let retired = self.session.communicators().iter().try_for_each(retire);
        retired.map_err(|error| self.session.fate.explain(error))
    }

    fn launch_held(&self, queue: &mut Queue) -> Result<()> {
        let Some(batch) = queue.held.take() else { return Ok(()) };
        self.settle(queue)?;
        queue.launches += 1;
        let Batch { communicator, kinds, operations, launch } = &batch;
        communicator.log(queue.launches, kinds, launch.clone());
        let launched = self.session.device.enter().and_then(|()| {
            // SAFETY: `submit`'s caller vouches for the memory.
            unsafe { communicator.launch(&*self.session.turn()?, operations) }
        });
        launched.map_err(|error| self.abandon(&batch, error))?;
        queue.in_progress = Some(batch);
        Ok(())
    }

    /// Waits until NCCL has put the launch in progress on its stream. The first between two ranks
    /// connects them, and so waits for the other's call.
    fn settle(&self, queue: &mut Queue) -> Result<()> {
        self.session.poll("connecting a call to its ranks", || self.try_settle(queue))
    }

    fn try_settle(&self, queue: &mut Queue) -> Result<bool> {
        let Some(batch) = queue.in_progress.take() else { return Ok(true) };
        let Batch { communicator, launch, .. } = &batch;
        let record_if_ready = || {
            let is_ready = communicator.is_ready(&*self.session.turn()?, "start a collective")?;
            if is_ready {
                self.session.device.enter()?;
                launch.record(&communicator.stream)?;
            }
            Ok(is_ready)
        };
        let is_ready = record_if_ready().map_err(|error| self.abandon(&batch, error))?;
        queue.in_progress = (!is_ready).then_some(batch);
        Ok(is_ready)
    }

    fn abandon(&self, batch: &Batch, error: Error) -> Error {
        let failure = self.session.abandon(error);
        // Some operations may still be running, and the caller is about to release their memory.
        let Batch { communicator, launch, .. } = batch;
        let _ = launch.record(&communicator.stream).and_then(|()| launch.done.hold_compute());
        failure
    }
}
