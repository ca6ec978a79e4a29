//! The caller's side of a transfer thread: handing calls over, and getting their loans back.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::array::{Array, Loan, total_bytes};
use super::header::Header;
use super::linger::Linger;
use super::peers::Peers;
use super::stalls::Stalls;
use super::transfer::{Call, Outcome, TransferThread};
use crate::node::{Awaited, Mailbox, Node};
use crate::worker::Worker;
use crate::{Error, Result, Transfer};

/// How long a call that was dropped unwaited gets to finish. Its peers may never make it.
const DROP_PATIENCE: Duration = Duration::from_secs(30);
/// The same during a panic, when the job is most likely lost anyway.
const PANIC_PATIENCE: Duration = Duration::from_secs(1);
/// After this, the node is told of a wait.
const SHORT_WAIT: Duration = Duration::from_millis(50);

/// The rank leaves the group when the ring and all its calls in flight have let go of this.
pub(super) struct Queue {
    /// Closing it ends the worker, so it is dropped first.
    calls: UnboundedSender<Call>,
    _worker: Worker,
    pub node: Arc<Node>,
    pub group: u64,
    /// The world rank of each rank in the group.
    pub members: Arc<[usize]>,
}

impl Queue {
    pub fn start(
        node: Arc<Node>,
        group: u64,
        mailbox: Mailbox,
        rank: usize,
        members: Arc<[usize]>,
    ) -> Result<Arc<Self>> {
        let (calls, queued) = unbounded_channel();
        let (shared, ranks) = (node.clone(), members.clone());
        let _worker = Worker::spawn("gradmesh-ring", move || {
            let ledger = shared.open_ledger(group, rank, ranks.clone());
            let stalls = Stalls::new(shared.clone(), ledger.clone(), mailbox.notes);
            let peers = Peers::new(shared.clone(), shared.protocol, ledger, mailbox.links);
            TransferThread { node: shared, rank, members: ranks, peers }.run(queued, stalls)
        })?;
        Ok(Arc::new(Self { calls, _worker, node, group, members }))
    }

    pub fn submit(self: &Arc<Self>, header: Header, arrays: Vec<Array<Loan>>) -> Ticket {
        let ((reply, outcome), bytes) = (sync_channel(1), total_bytes(&arrays));
        // If the thread is gone, the ticket finds out.
        let _ = self.calls.send(Call { header, arrays, reply });
        Ticket { header, bytes, outcome: Some(outcome), queue: self.clone() }
    }

    /// Fails the job for a reason of this rank's own, since its peers would wait for it.
    pub fn fail(&self, error: Error) -> Error {
        self.node.fail(error.clone());
        error
    }
}

/// The claim to a call's loans.
pub(super) struct Ticket {
    header: Header,
    bytes: usize,
    outcome: Option<Receiver<Outcome>>,
    queue: Arc<Queue>,
}

impl Ticket {
    /// Lets a call that has no loans run on unwatched.
    #[cfg(feature = "nvidia")]
    pub fn abandon(mut self) {
        self.outcome = None;
    }

    pub fn redeem(&mut self) -> Result<Vec<Array<Loan>>> {
        let linger = Linger::for_call(self.bytes);
        let receive = |from: Receiver<_>| {
            let soon = linger.on(|| from.try_recv().ok());
            soon.or_else(|| from.recv_timeout(SHORT_WAIT).ok()).or_else(|| {
                let _wait = self.queue.node.begin_wait(Awaited::Ring(self.queue.group));
                from.recv().ok()
            })
        };
        match self.outcome.take().and_then(receive) {
            Some((arrays, outcome)) => outcome.map(|()| arrays),
            None => Err(self.queue.fail(Error::System("a transfer thread panicked".into()))),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let Some(outcome) = self.outcome.take() else { return };
        let patience = if std::thread::panicking() { PANIC_PATIENCE } else { DROP_PATIENCE };
        if let Err(RecvTimeoutError::Timeout) = outcome.recv_timeout(patience) {
            let reason = format!("it gave up on {}", self.header);
            self.queue.fail(Error::RankLost { rank: self.queue.node.rank(), reason });
            let _ = outcome.recv();
        }
    }
}

/// A call in flight, with the buffers that its loans came from.
pub(super) struct InFlight<T> {
    /// Dropped first, so that no loan outlives its buffer.
    pub ticket: Ticket,
    pub _buffers: T,
}

impl<T> Transfer for InFlight<T> {
    fn wait(mut self: Box<Self>) -> Result<()> {
        let finished = self.ticket.redeem()?.into_iter().try_for_each(Array::finish);
        finished.map_err(|error| self.ticket.queue.fail(error))
    }
}
