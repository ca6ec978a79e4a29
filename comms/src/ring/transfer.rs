//! A group's transfer thread, which runs its calls one after another.

use std::cell::Cell;
use std::future::poll_fn;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc::SyncSender};
use std::task::Poll;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;

use super::array::{Array, Loan, total_bytes};
use super::engine::{CHUNK, Engine, Fault};
use super::header::{Header, Kind};
use super::linger::Linger;
use super::peers::Peers;
use super::schedule::Schedule;
use super::stalls::Stalls;
use crate::Result;
use crate::node::Node;
use crate::node::ledger::End;

/// How long a send runs before it suspects that its peer is sending too.
const SEND_PATIENCE: Duration = Duration::from_millis(2);
/// After a receive, an idle group reads ahead this many messages of the same size.
const READ_AHEAD_MESSAGES: usize = 4;
const READ_AHEAD_BYTES: RangeInclusive<usize> = 1 << 20..=128 << 20;

pub(super) struct Call {
    pub header: Header,
    pub arrays: Vec<Array<Loan>>,
    /// Takes the loans back to the thread that made them.
    pub reply: SyncSender<Outcome>,
}

pub(super) type Outcome = (Vec<Array<Loan>>, Result<()>);

pub(super) struct TransferThread {
    pub node: Arc<Node>,
    pub rank: usize,
    /// The world rank of each rank in the group.
    pub members: Arc<[usize]>,
    pub peers: Peers,
}

impl TransferThread {
    pub async fn run(mut self, mut calls: UnboundedReceiver<Call>, mut stalls: Stalls) {
        let node = self.node.clone();
        let mut scratch = vec![0; CHUNK];
        let mut next = calls.recv().await;
        while let Some(Call { header, mut arrays, reply }) = next {
            let bytes = total_bytes(&arrays);
            let (to, from) = self.partners(header.kind);
            self.peers.ledger.begin_call(header);
            let attempt = async {
                if !node.is_failing() {
                    let outcome = tokio::select! {
                        biased;
                        outcome = self.perform(header, &mut arrays, &mut scratch) => outcome,
                        mismatch = stalls.watch(header, from) => Err(mismatch),
                    };
                    match outcome {
                        Ok(()) => return,
                        Err(error) => node.fail(error),
                    }
                }
                // The error to report is the job's first, once the other ranks know it.
                std::future::pending().await
            };
            let outcome = tokio::select! {
                biased;
                () = attempt => Ok(()),
                error = node.failed() => Err(error),
            };
            self.peers.ledger.end_call();
            // The caller's side goes away first only if it has lent nothing.
            let _ = reply.send((arrays, outcome));
            next = match (Linger::for_call(bytes).on(|| calls.try_recv().ok()), to, from) {
                (Some(call), ..) => Some(call),
                (None, None, Some(from)) => {
                    self.read_ahead_until_call(&mut calls, from, bytes).await
                }
                _ => calls.recv().await,
            };
        }
    }

    /// A rank that has received `bytes` will most likely receive more from the same peer, as a
    /// pipeline's stage does. Reading them now overlaps their transfer with the rank's computing.
    async fn read_ahead_until_call(
        &mut self,
        calls: &mut UnboundedReceiver<Call>,
        from: usize,
        bytes: usize,
    ) -> Option<Call> {
        let limit = (bytes + Header::LEN).saturating_mul(READ_AHEAD_MESSAGES);
        let limit = limit.clamp(*READ_AHEAD_BYTES.start(), *READ_AHEAD_BYTES.end());
        poll_fn(|cx| {
            loop {
                let call = calls.poll_recv(cx);
                if call.is_ready() || !self.peers.read_ahead(cx, from, limit) {
                    return call;
                }
            }
        })
        .await
    }

    async fn perform(
        &mut self,
        header: Header,
        arrays: &mut [Array<Loan>],
        scratch: &mut [u8],
    ) -> Result<()> {
        let (to, from) = self.partners(header.kind);
        if let Some(to) = to {
            self.peers.open_outlet(to).await?;
        }
        if let Some(from) = from {
            self.peers.await_inlet(from).await?;
        }
        let bytes = total_bytes(arrays);
        let views = arrays.iter_mut().map(Array::view).collect::<Result<_>>()?;
        let schedule = schedule_for(header.kind, self.rank, self.members.len());
        let mut engine = Engine::new(header, &schedule, self.members.len(), views, scratch);
        let mut patience = pin!(from.is_none().then(|| tokio::time::sleep(SEND_PATIENCE)));
        let mut linger = Linger::for_call(bytes);
        let lingers = Cell::new(true);
        let transfer = poll_fn(|cx| {
            engine.lingers = lingers.get();
            let (outlet, inlet) = self.peers.links(to, from);
            if let Poll::Ready(outcome) = engine.poll(cx, outlet, inlet) {
                if !matches!(header.kind, Kind::Exchange | Kind::Barrier | Kind::Split) {
                    self.node.bytes_sent.fetch_add(engine.bytes_sent as u64, Ordering::Relaxed);
                }
                return Poll::Ready(Result::Ok(outcome.err()));
            }
            if patience.as_mut().as_pin_mut().is_some_and(|timer| timer.poll(cx).is_ready()) {
                self.peers.absorb(cx)?;
            }
            Poll::Pending
        });
        let stay_awake = async {
            while linger.goes_on() {
                // The runtime looks at its sockets before it comes back.
                tokio::task::yield_now().await;
            }
            // No wake-up is lost: a yield follows every poll that lingers, and after this last one
            // the transfer is polled again and asks to be woken.
            lingers.set(false);
            tokio::task::yield_now().await;
            std::future::pending().await
        };
        let fault = tokio::select! {
            biased;
            fault = transfer => fault?,
            never = stay_awake => never,
        };
        let this_rank = self.node.rank();
        let (to, from) = (to.unwrap_or(this_rank), from.unwrap_or(this_rank));
        Err(match fault {
            None => return Ok(()),
            Some(Fault::Outlet(error)) => self.peers.diagnose(End::Outlet, to, error).await,
            Some(Fault::Inlet(error)) => self.peers.diagnose(End::Inlet, from, error).await,
            Some(Fault::Mismatch(theirs)) => {
                Header::mismatch([(this_rank, header), (from, theirs)])
            }
        })
    }

    /// The world ranks that a call sends to and receives from.
    fn partners(&self, kind: Kind) -> (Option<usize>, Option<usize>) {
        let size = self.members.len();
        let member = |rank: usize| Some(self.members[rank % size]);
        match kind {
            Kind::Send { to } => (member(to), None),
            Kind::Receive { from } => (None, member(from)),
            _ => (member(self.rank + 1), member(self.rank + size - 1)),
        }
    }
}

pub(super) fn schedule_for(kind: Kind, rank: usize, size: usize) -> Schedule {
    match kind {
        Kind::AllReduce(_) => Schedule::all_reduce(rank, size),
        Kind::ReduceScatter(_) => Schedule::reduce_scatter(rank, size),
        Kind::Broadcast { root } => Schedule::broadcast(rank, size, root),
        Kind::Send { .. } => Schedule::send(),
        Kind::Receive { .. } => Schedule::receive(),
        Kind::AllGather | Kind::Exchange | Kind::Barrier | Kind::Split => {
            Schedule::all_gather(rank, size)
        }
    }
}
