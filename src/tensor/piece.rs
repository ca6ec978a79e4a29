//! A tensor's place in a larger one that is cut along one dimension.
//!
//! A layout marks tensors with it, and operations that keep the dimension pass it on. Dropout reads
//! it to find each element's global position, and the embedding and the loss to find their ids.

use std::rc::Rc;

use super::Tensor;
use crate::Result;
use crate::accel::Reduction;

/// The ranks that hold the other pieces of a sharded tensor or batch.
pub(crate) trait ShardGroup {
    /// The name of their axis.
    fn name(&self) -> &str;

    /// Whether their devices may be of several kinds.
    fn are_unlike(&self) -> bool;

    /// The reduction of every holder's `local`, with no gradient.
    fn reduce(&self, local: Tensor, op: Reduction) -> Result<Tensor>;

    /// The whole of which `local` is the piece at `mark`, for work that differs between holders:
    /// their gradients are summed.
    fn gather(&self, local: &Tensor, mark: &ShardMark) -> Result<Tensor>;
}

#[derive(Clone)]
pub(crate) struct ShardMark {
    pub dim: usize,
    /// The lengths of all pieces, in order.
    pub sizes: Rc<[usize]>,
    pub index: usize,
    pub peers: Rc<dyn ShardGroup>,
}

impl ShardMark {
    pub fn start(&self) -> usize {
        self.sizes[..self.index].iter().sum()
    }

    pub fn total(&self) -> usize {
        self.sizes.iter().sum()
    }

    /// The same cut after a reshape that splits the last dimension, or that leaves it alone. In any
    /// other, a rank whose piece has length 1 could not tell which dimension had gone where.
    fn reshaped(&self, from: &[usize], to: &[usize]) -> Option<Self> {
        let (dim, leading) = (self.dim, from.split_last()?.1);
        let split = to.strip_prefix(leading).and_then(|rest| rest.get(1..)).unwrap_or_default();
        if dim != leading.len() {
            return None;
        } else if split.is_empty() {
            return (to.last() == from.last()).then(|| Self { dim: to.len() - 1, ..self.clone() });
        }
        let block = Some(split.iter().product::<usize>()).filter(|&block| block > 0)?;
        let blocks = self.sizes.iter().map(|size| size.is_multiple_of(block).then(|| size / block));
        let sizes: Rc<[usize]> = blocks.collect::<Option<_>>()?;
        (sizes[self.index] == to[dim]).then(|| Self { sizes, ..self.clone() })
    }
}

impl Tensor {
    /// Tells the device's tap which piece it is, if it is one.
    pub(crate) fn note_cut(&self) {
        if let Some(piece) = &self.piece {
            self.device.note(crate::accel::tap::Event::Cut(
                &self.buffer,
                piece.dim,
                piece.peers.name(),
                self.shape(),
            ));
        }
    }

    pub(crate) fn piece(&self) -> Option<&ShardMark> {
        self.piece.as_deref()
    }

    /// The shard mark, if it is on dimension `dim`.
    pub(crate) fn piece_along(&self, dim: usize) -> Option<&ShardMark> {
        self.piece().filter(|piece| piece.dim == dim)
    }

    /// Whether other ranks hold parts of dimension `dim`.
    pub(crate) fn is_sharded_along(&self, dim: usize) -> bool {
        self.piece_along(dim).is_some_and(|piece| piece.sizes.len() > 1)
    }

    pub(crate) fn with_piece(self, piece: Option<ShardMark>) -> Self {
        Self { piece: piece.map(Rc::new), ..self }
    }

    /// The same tensor, cut as `input` is if that has the same leading dimensions.
    pub(super) fn cut_like(mut self, input: &Self) -> Self {
        let carries_over = |piece: &Rc<ShardMark>| {
            self.ndim() == input.ndim() && self.shape()[..=piece.dim] == input.shape()[..=piece.dim]
        };
        let inherited = input.piece.clone().filter(carries_over);
        self.piece = self.piece.or(inherited);
        self
    }

    /// The same tensor, cut as `input` is if the cut dimension has kept its size. It is for an
    /// operation that moves no dimension, but may resize the others.
    pub(super) fn cut_as_resized(mut self, input: &Self) -> Self {
        let carries_over =
            |piece: &Rc<ShardMark>| self.shape()[piece.dim] == input.shape()[piece.dim];
        let inherited = input.piece.clone().filter(carries_over);
        self.piece = self.piece.or(inherited);
        self
    }

    /// The same tensor, cut as the `original` that it is a reshape of.
    pub(super) fn cut_as_reshaped(self, original: &Self) -> Self {
        let piece =
            original.piece().and_then(|piece| piece.reshaped(original.shape(), self.shape()));
        self.with_piece(piece)
    }
}
