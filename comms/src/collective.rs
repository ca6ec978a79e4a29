//! The interface that every transport implements.

use crate::Result;

/// The type of the elements that a collective moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ElementType {
    /// 32-bit floats.
    F32,
    /// bfloat16.
    BF16,
    /// 32-bit unsigned integers. Sums wrap, and a mean rounds down.
    U32,
}

impl ElementType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::BF16 => 2,
        }
    }
}

/// How a reduction combines the ranks' values. A NaN on any rank gives NaN, except that NCCL's
/// `Max` and `Min` may pass over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The sum divided by the size of the group.
    Mean,
    /// The largest value.
    Max,
    /// The smallest value.
    Min,
}

/// Consecutive elements of a buffer.
#[derive(Clone, Debug)]
pub struct Span<B> {
    /// The buffer, held until the call has been waited for.
    pub buffer: B,
    /// The type of its elements.
    pub element: ElementType,
    /// The index of the first element.
    pub offset: usize,
    /// The count of elements, which may be zero.
    pub len: usize,
}

/// An array cut into one consecutive piece for each rank.
#[derive(Clone, Debug)]
pub struct Sharded<B> {
    /// All pieces, in rank order.
    pub whole: Span<B>,
    /// This rank's piece. It does not overlap `whole`.
    pub shard: Span<B>,
    /// The elements in each rank's piece. They may differ, and may be zero.
    pub counts: Vec<usize>,
}

/// A transport's side of a [`Pending`] call. Dropping it keeps all later work off its buffers until
/// they are out of use.
pub trait Transfer {
    /// Makes the call's results visible to all later work on its buffers.
    fn wait(self: Box<Self>) -> Result<()>;
}

/// A collective in flight. It owns the call's buffers until [`wait`](Self::wait).
#[must_use = "a collective's results are not in its buffers until `wait` returns"]
pub struct Pending(Option<Box<dyn Transfer>>);

impl Pending {
    /// A call that `transfer` completes.
    pub fn new(transfer: impl Transfer + 'static) -> Self {
        Self(Some(Box::new(transfer)))
    }

    /// A call that had nothing to do.
    pub fn done() -> Self {
        Self(None)
    }

    /// Makes the call's results visible to all later work on its buffers, and releases them.
    pub fn wait(self) -> Result<()> {
        self.0.map_or(Ok(()), Transfer::wait)
    }
}

/// A group of ranks that move buffers of type `B` among themselves.
///
/// Every rank makes the same calls in the same order. A call takes several buffers, returns at
/// once, and runs after the group's earlier calls. Reductions add in a fixed order, and give every
/// rank the same bits. Ranks in arguments are numbered within this group.
pub trait Collective<B>: 'static {
    /// A description for people, such as `tcp`.
    fn transport(&self) -> &'static str;

    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The count of ranks.
    fn size(&self) -> usize;

    /// The bytes of buffers that this rank has sent in the finished calls of all its groups, if the
    /// transport counts them.
    fn bytes_sent(&self) -> Option<u64> {
        None
    }

    /// Replaces each span with its reduction over all ranks.
    fn all_reduce(&self, spans: Vec<Span<B>>, op: ReduceOp) -> Result<Pending>;

    /// Fills each `whole` with every rank's `shard`.
    fn all_gather(&self, arrays: Vec<Sharded<B>>) -> Result<Pending>;

    /// Fills each `shard` with this rank's piece of the reduction of `whole`, which is left with
    /// unspecified values.
    fn reduce_scatter(&self, arrays: Vec<Sharded<B>>, op: ReduceOp) -> Result<Pending>;

    /// Gives every rank the values of `root`.
    fn broadcast(&self, spans: Vec<Span<B>>, root: usize) -> Result<Pending>;

    /// Sends to the one rank that calls [`receive`](Self::receive) for it.
    fn send(&self, spans: Vec<Span<B>>, to: usize) -> Result<Pending>;

    /// Receives what rank `from` sends.
    fn receive(&self, spans: Vec<Span<B>>, from: usize) -> Result<Pending>;

    /// Gives every rank each rank's `message`, in rank order. It is for small host data of any
    /// length, and waits for the result.
    fn exchange(&self, message: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Returns once every rank has called it.
    fn barrier(&self) -> Result<()> {
        self.exchange(&[]).map(drop)
    }

    /// Divides the ranks into `groups`, and returns the one that this rank is in.
    ///
    /// Every rank passes the same lists, which hold each rank exactly once. A rank's place in its
    /// list is its new number. The new group has links and a queue of its own. On NCCL, ranks must
    /// still make the calls of all their groups in one order.
    fn split(&self, groups: &[Vec<usize>]) -> Result<Self>
    where
        Self: Sized;
}
