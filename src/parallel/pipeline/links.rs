//! A stage's transfers to and from its two neighbours.

use std::cell::{Cell, RefCell};

use gradmesh_comms::Pending;

use super::order::{Pass, Transfers, Turn, joins_receive};
use crate::error::ensure;
use crate::parallel::{Axis, DeviceMesh};
use crate::{Result, Tensor};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Neighbour {
    Previous,
    Next,
}

/// The groups that lead to one neighbour.
struct Hop {
    outgoing: Axis,
    incoming: Axis,
    /// The neighbour's rank in both.
    peer: usize,
}

/// A send that has not been waited for.
struct Send {
    to: Neighbour,
    /// `None` outside a schedule.
    pass: Option<Pass>,
    joins_receive: bool,
    tensors: Vec<Tensor>,
    /// `None` until it has started.
    pending: Option<Pending>,
}

/// Shared by all models of a pipeline.
pub(super) struct Links {
    pub axis: Axis,
    pub transfers: Transfers,
    previous: Option<Hop>,
    next: Option<Hop>,
    sends: RefCell<Vec<Send>>,
    /// Present while a schedule runs.
    pass: Cell<Option<Pass>>,
    has_failed: Cell<bool>,
}

thread_local! {
    static IS_IN_A_SCHEDULE: Cell<bool> = const { Cell::new(false) };
}

impl Links {
    /// Every rank of the job calls it.
    pub fn new(mesh: &DeviceMesh, name: &str) -> Result<Self> {
        let axis = mesh.axis(name)?;
        let (stage, stages) = (axis.rank(), axis.size());
        let transfers = if axis.is_nccl() { Transfers::InOrder } else { Transfers::Independent };
        let hop_to = |peer: usize| Hop { outgoing: axis.clone(), incoming: axis.clone(), peer };
        let mut previous = stage.checked_sub(1).map(hop_to);
        let mut next = (stage + 1 < stages).then(|| hop_to(stage + 1));
        if transfers == Transfers::Independent {
            // A split puts each rank in one group, so every other hop is made at once.
            for first in 0..2.min(stages - 1) {
                let (forward, backward) = (mesh.pairs(name, first)?, mesh.pairs(name, first)?);
                match (forward.size(), forward.rank()) {
                    (2, 0) => next = Some(Hop { outgoing: forward, incoming: backward, peer: 1 }),
                    (2, _) => {
                        previous = Some(Hop { outgoing: backward, incoming: forward, peer: 0 });
                    }
                    _ => {}
                }
            }
        }
        let (sends, pass, has_failed) = Default::default();
        Ok(Self { axis, transfers, previous, next, sends, pass, has_failed })
    }

    pub fn is_scheduled(&self) -> bool {
        self.pass.get().is_some()
    }

    /// Notes that this stage has stopped halfway, so that its next message could be taken for another.
    pub fn fail(&self) {
        self.has_failed.set(self.axis.size() > 1);
    }

    pub fn check_in_step(&self) -> Result<()> {
        ensure!(
            !self.has_failed.get(),
            "Pipeline",
            "an earlier pass stopped halfway, so the stages may be out of step; fix the cause of \
             that error and start the job again"
        );
        ensure!(
            self.is_scheduled() || !IS_IN_A_SCHEDULE.get(),
            "Pipeline",
            "another pipeline is running its micro-batches; apply that one to both models"
        );
        Ok(())
    }

    /// Calls `work` for each turn's pass.
    pub fn run(&self, turns: &[Turn], mut work: impl FnMut(Pass) -> Result<()>) -> Result<()> {
        self.check_in_step()?;
        ensure!(!self.is_scheduled(), "Pipeline", "it is already running its micro-batches");
        IS_IN_A_SCHEDULE.set(true);
        let result = turns.iter().try_for_each(|turn| {
            self.pass.set(Some(turn.pass));
            work(turn.pass)?;
            self.complete(|send| send.pass.is_some_and(|pass| turn.completes(pass)), Vec::new)
        });
        IS_IN_A_SCHEDULE.set(false);
        self.pass.set(None);
        result.and_then(|()| self.complete_all()).inspect_err(|_| self.fail())
    }

    /// Sends contiguous `tensors` as one message, and does not wait.
    pub fn send(&self, to: Neighbour, tensors: Vec<Tensor>) -> Result<()> {
        if tensors.is_empty() {
            return Ok(());
        }
        let pass = self.pass.get();
        let is_first = self.sends.borrow().iter().all(|earlier| earlier.pass != pass);
        let joins_receive = pass.is_none_or(|pass| joins_receive(pass, is_first));
        let mut send = Send { to, pass, joins_receive, tensors, pending: None };
        if self.transfers == Transfers::Independent {
            send.pending = Some(self.start(&send)?);
        }
        self.sends.borrow_mut().push(send);
        Ok(())
    }

    /// Overwrites new `tensors` with the neighbour's next message.
    pub fn receive(&self, from: Neighbour, tensors: &[Tensor]) -> Result<()> {
        if tensors.is_empty() {
            return Ok(());
        }
        let Hop { incoming, peer, .. } = self.hop(from)?;
        let joins = |send: &Send| send.to == from && send.pending.is_none() && send.joins_receive;
        self.complete(joins, || vec![incoming.start_receive(tensors, *peer)])
    }

    pub fn complete_all(&self) -> Result<()> {
        self.complete(|_| true, Vec::new)
    }

    /// Starts the sends that are `due` and then the `others`, and only then waits for any.
    fn complete(
        &self,
        due: impl Fn(&Send) -> bool,
        others: impl FnOnce() -> Vec<Result<Pending>>,
    ) -> Result<()> {
        let sends = Vec::from_iter(self.sends.borrow_mut().extract_if(.., |send| due(send)));
        let started = |mut send: Send| send.pending.take().map_or_else(|| self.start(&send), Ok);
        let mut calls = Vec::from_iter(sends.into_iter().map(started));
        calls.extend(others());
        calls.into_iter().try_for_each(|call| Ok(call?.wait()?))
    }

    fn start(&self, send: &Send) -> Result<Pending> {
        let Hop { outgoing, peer, .. } = self.hop(send.to)?;
        outgoing.start_send(&send.tensors, *peer)
    }

    fn hop(&self, neighbour: Neighbour) -> Result<&Hop> {
        let hop = if neighbour == Neighbour::Next { &self.next } else { &self.previous };
        hop.as_ref().ok_or_else(|| crate::Error::invalid("Pipeline", "it has no such stage"))
    }
}
