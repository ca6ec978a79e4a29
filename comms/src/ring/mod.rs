//! The ring: each rank sends to the next and receives from the one before.

#[cfg(feature = "nvidia")]
pub(crate) mod announce;
mod array;
mod backlog;
mod check;
mod engine;
pub(crate) mod header;
mod linger;
mod peers;
mod preview;
mod queue;
mod raw;
mod reduce;
mod schedule;
mod stalls;
#[cfg(test)]
mod tests;
mod transfer;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use self::array::{Array, Loan, cuts};
use self::header::{Header, Kind, Shape};
use self::preview::Preview;
use self::queue::{InFlight, Queue};
use crate::node::{Mailbox, Membership, Node, WORLD};
use crate::{Access, Collective, ElementType, HostBuffer, Pending, ReduceOp, Sharded, Span};
use crate::{Error, Job, Protocol, Result, Staged, rendezvous, worker};

/// A group of ranks joined in a ring over TCP, QUIC or shared memory, for any buffer that the host
/// can reach.
///
/// Calls run on a thread of the group's own. Any error but [`Error::InvalidCall`] fails every group
/// of every rank for good. Dropping the ring leaves the group, once its calls have been waited for.
pub struct Ring {
    rank: usize,
    size: usize,
    /// A group of one has none.
    queue: Option<Arc<Queue>>,
    collectives_called: AtomicU64,
}

/// The buffer of calls that take none.
pub(crate) enum NoBuffer {}

impl HostBuffer for NoBuffer {
    fn stage(&self, _: std::ops::Range<usize>, _: Access) -> Result<Box<dyn Staged>> {
        match *self {}
    }
}

impl Ring {
    /// Waits for all ranks of `job`, which may start in any order, and joins them over TCP.
    ///
    /// If gradmesh's launcher started this process, it ends from now on when that launcher is killed.
    pub fn connect(job: &Job) -> Result<Self> {
        Self::connect_over(Protocol::Tcp, job)
    }

    /// [`connect`](Self::connect) over another protocol, which every rank names.
    pub fn connect_over(protocol: Protocol, job: &Job) -> Result<Self> {
        protocol.check_is_built()?;
        let Job { rank, size, launcher, liveness, .. } = *job;
        if rank >= size {
            return Err(Error::Config(format!("a job of {size} ranks has no rank {rank}")));
        }
        launcher.map_or(Ok(()), crate::launch::end_with_launcher)?;
        if size == 1 {
            return Ok(Self::single());
        }
        let token = job.token.resolve()?;
        let (host, port) = (&job.master_host, job.master_port);
        tracing::info!(host, port, world_size = size, "waiting for all ranks at the rendezvous");
        let applicant = rendezvous::Applicant { job: job.clone(), token: token.clone(), protocol };
        let (roster, sockets) =
            worker::block_on("gradmesh-meet", async move || applicant.meet().await)?;
        tracing::info!(
            address = roster.addresses.get(rank).map(tracing::field::display),
            "all ranks have met"
        );
        let (node, mailbox) =
            Node::start(Membership { rank, roster, token, liveness, launcher, protocol }, sockets)?;
        node.limit_waits(job.collective_timeout);
        Self::world(node, mailbox, size)
    }

    /// A group of one, which has no socket and no thread.
    pub fn single() -> Self {
        Self::new(0, 1, None)
    }

    /// This rank's number in the group, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The count of ranks in the group.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Calls `listener`, on another thread, as soon as the job fails. A rank that is deep in a
    /// computation can so report at once what its next call will return.
    pub fn on_failure(&self, listener: impl FnOnce(&Error) + Send + 'static) {
        if let Some(node) = self.node() {
            node.on_failure(listener);
        }
    }

    /// `None` in a group of one.
    pub(crate) fn node(&self) -> Option<&Arc<Node>> {
        self.queue.as_ref().map(|queue| &queue.node)
    }

    /// The ring, for the calls that take no buffer.
    pub(crate) fn host(&self) -> &dyn Collective<NoBuffer> {
        self
    }

    pub(crate) fn world(node: Arc<Node>, mailbox: Mailbox, size: usize) -> Result<Self> {
        let rank = node.rank();
        let queue = Queue::start(node, WORLD, mailbox, rank, (0..size).collect())?;
        Ok(Self::new(rank, size, Some(queue)))
    }

    fn new(rank: usize, size: usize, queue: Option<Arc<Queue>>) -> Self {
        Self { rank, size, queue, collectives_called: AtomicU64::new(0) }
    }

    /// Numbers a call. Even one that proves invalid counts, or this rank's next call could pass
    /// for the one that its peers are making.
    fn begin(&self, kind: Kind) -> Result<Header> {
        if let Some(failure) = self.queue.as_ref().and_then(|queue| queue.node.failure()) {
            return Err(failure);
        }
        let is_collective = kind.is_collective();
        let sequence = self.collectives_called.fetch_add(is_collective.into(), Ordering::Relaxed);
        Ok(Header { sequence, kind, shape: Shape::default() })
    }

    /// Starts a call on `spans`, each cut evenly into `pieces`.
    fn move_spans<B: HostBuffer>(
        &self,
        mut header: Header,
        spans: Vec<Span<B>>,
        pieces: usize,
        access: Access,
    ) -> Result<Pending> {
        check::spans(&spans)?;
        let Some(queue) = &self.queue else { return Ok(Pending::done()) };
        let stage = |span: &Span<B>| {
            let Span { element, len, .. } = *span;
            header.shape.add_buffer(element, &[len]);
            let cut =
                |piece: usize| (len / pieces * piece + piece.min(len % pieces)) * element.size();
            let (cuts, whole) = ((0..=pieces).map(cut).collect(), Loan::stage(span, access)?);
            Ok(Array { element, cuts, whole, shard: Loan::EMPTY })
        };
        let arrays = spans.iter().map(stage).collect::<Result<_>>().map_err(|e| queue.fail(e))?;
        Ok(Pending::new(InFlight { ticket: queue.submit(header, arrays), _buffers: spans }))
    }

    fn move_sharded<B: HostBuffer>(
        &self,
        mut header: Header,
        sharded: Vec<Sharded<B>>,
        [whole_access, shard_access]: [Access; 2],
    ) -> Result<Pending> {
        check::sharded(&sharded, self.rank, self.size)?;
        let stage = |Sharded { whole, shard, counts }: &Sharded<B>| {
            header.shape.add_buffer(whole.element, counts);
            Ok(Array {
                element: whole.element,
                cuts: cuts(counts, whole.element.size()),
                whole: Loan::stage(whole, whole_access)?,
                shard: Loan::stage(shard, shard_access)?,
            })
        };
        let arrays = sharded.iter().map(stage).collect::<Result<Vec<_>>>();
        let Some(queue) = &self.queue else {
            arrays?.into_iter().try_for_each(|array| copy_alone(header.kind, array))?;
            return Ok(Pending::done());
        };
        let arrays = arrays.map_err(|error| queue.fail(error))?;
        Ok(Pending::new(InFlight { ticket: queue.submit(header, arrays), _buffers: sharded }))
    }

    /// Gives the ranks' bytes end to end, where each rank has its entry of `lens`.
    fn gather_bytes(&self, header: Header, local_bytes: &[u8], lens: &[usize]) -> Result<Vec<u8>> {
        let Some(queue) = &self.queue else { return Ok(local_bytes.to_vec()) };
        let total = lens.iter().fold(0usize, |total, &len| total.saturating_add(len));
        let mut whole = Vec::new();
        let room = whole.try_reserve_exact(total);
        room.map_err(|cause| queue.fail(Error::system("hold the ranks' messages", cause)))?;
        whole.resize(total, 0);
        let (whole, shard) = (Loan::Owned(whole), Loan::Owned(local_bytes.to_vec()));
        let array = Array { element: ElementType::U32, cuts: cuts(lens, 1), whole, shard };
        let gathered = queue.submit(header, vec![array]).redeem()?.pop();
        Ok(gathered.map(|array| array.whole.into_owned()).unwrap_or_default())
    }

    /// Returns once every rank has made the call `header`.
    fn meet(&self, header: Header) -> Result<()> {
        self.gather_bytes(header, &[0], &vec![1; self.size]).map(drop)
    }
}

/// An all-gather or a reduce-scatter in a group of one.
fn copy_alone(kind: Kind, mut array: Array<Loan>) -> Result<()> {
    let Array { whole, shard, .. } = array.view()?;
    let (source, mut target) =
        if kind == Kind::AllGather { (shard, whole) } else { (whole, shard) };
    target.bytes_mut().copy_from_slice(source.bytes());
    array.finish()
}

impl<B: HostBuffer> Collective<B> for Ring {
    fn transport(&self) -> &'static str {
        self.node().map_or(Protocol::Tcp.name(), |node| node.transport())
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn bytes_sent(&self) -> Option<u64> {
        Some(self.node().map_or(0, |node| node.bytes_sent.load(Ordering::Relaxed)))
    }

    fn all_reduce(&self, spans: Vec<Span<B>>, op: ReduceOp) -> Result<Pending> {
        self.move_spans(self.begin(Kind::AllReduce(op))?, spans, self.size, Access::Update)
    }

    fn all_gather(&self, arrays: Vec<Sharded<B>>) -> Result<Pending> {
        self.move_sharded(self.begin(Kind::AllGather)?, arrays, [Access::Write, Access::Read])
    }

    fn reduce_scatter(&self, arrays: Vec<Sharded<B>>, op: ReduceOp) -> Result<Pending> {
        // With two ranks the only step is the last, which writes to the shard alone.
        let whole = if self.size > 2 { Access::Scratch } else { Access::Read };
        self.move_sharded(self.begin(Kind::ReduceScatter(op))?, arrays, [whole, Access::Write])
    }

    fn broadcast(&self, spans: Vec<Span<B>>, root: usize) -> Result<Pending> {
        let header = self.begin(Kind::Broadcast { root })?;
        check::member(root, self.size)?;
        self.move_spans(
            header,
            spans,
            1,
            if root == self.rank { Access::Read } else { Access::Write },
        )
    }

    fn send(&self, spans: Vec<Span<B>>, to: usize) -> Result<Pending> {
        let header = self.begin(Kind::Send { to })?;
        check::peer(to, self.rank, self.size)?;
        self.move_spans(header, spans, 1, Access::Read)
    }

    fn receive(&self, spans: Vec<Span<B>>, from: usize) -> Result<Pending> {
        let header = self.begin(Kind::Receive { from })?;
        check::peer(from, self.rank, self.size)?;
        self.move_spans(header, spans, 1, Access::Write)
    }

    fn exchange(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let header = self.begin(Kind::Exchange)?;
        let local = Preview::of(message);
        let previews = self.gather_bytes(header, &local.0, &vec![Preview::LEN; self.size])?;
        let previews = || previews.as_chunks().0.iter().copied().map(Preview);
        if let Some(messages) = previews().map(|preview| preview.whole_message()).collect() {
            return Ok(messages);
        }
        let lens: Vec<_> = previews().map(|preview| preview.message_len()).collect();
        let messages = self.gather_bytes(header, message, &lens)?;
        Ok(cuts(&lens, 1).windows(2).map(|cut| messages[cut[0]..cut[1]].to_vec()).collect())
    }

    fn barrier(&self) -> Result<()> {
        self.meet(self.begin(Kind::Barrier)?)
    }

    fn split(&self, groups: &[Vec<usize>]) -> Result<Self> {
        let mut header = self.begin(Kind::Split)?;
        let (local_group, rank) = check::partition(groups, self.rank, self.size)?;
        let Some(parent) = &self.queue else { return Ok(Self::single()) };
        groups.iter().for_each(|group| header.shape.add_list(group));
        // The mailbox is open before any rank gets past the meeting and dials it.
        let group = header::mix(parent.group, header.sequence);
        let mailbox = parent.node.open_mailbox(group);
        self.meet(header)?;
        if local_group.len() == 1 {
            return Ok(Self::single());
        }
        let members = local_group.iter().map(|&rank| parent.members[rank]).collect();
        let queue = Queue::start(parent.node.clone(), group, mailbox, rank, members);
        Ok(Self::new(rank, local_group.len(), Some(queue.map_err(|error| parent.fail(error))?)))
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Ring").field("rank", &self.rank).field("size", &self.size).finish()
    }
}
