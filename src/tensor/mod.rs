//! Tensors, their operations, and reverse-mode differentiation.

mod autograd;
mod context;
mod host;
mod layout;
mod ops;
mod piece;
mod storage;

use std::fmt;
use std::rc::Rc;

pub(crate) use autograd::{
    BackwardObserver, KeptInput, Leaf, Scope, Source, is_grad_enabled, is_recomputing, recomputed,
    reused_in_recomputation, sum_gradients, will_be_recomputed,
};
pub use autograd::{Gradients, Phase, Saved, no_grad};
pub use context::Context;
use layout::Layout;
pub(crate) use layout::{Dims, chunk_sizes};
pub use ops::{AttentionConfig, IGNORED_TARGET, TopK};
pub(crate) use ops::{
    BlockColumns, BlockMatrix, ChannelStatistics, LinearTerm, OutputWeight, ReplacedRows, Weight,
};
pub(crate) use piece::{ShardGroup, ShardMark};

use crate::accel::{AnyBuffer, DType, Device, View};

/// An array of numbers on a device.
///
/// A tensor never changes. Cloning one, and reshaping, narrowing or transposing it, shares its
/// memory. One that is computed from a [`Param`](crate::nn::Param) records how, so that
/// [`backward`](Self::backward) can find the gradients. A negative dimension counts from the last.
#[derive(Clone)]
pub struct Tensor {
    buffer: AnyBuffer,
    device: Device,
    dtype: DType,
    layout: Layout,
    origin: Origin,
    piece: Option<Rc<ShardMark>>,
    edge: Option<autograd::Edge>,
}

/// What is known of the whole buffer, and so of every view of it.
#[derive(Clone)]
enum Origin {
    Computed,
    /// Ids from the host, summarised so that checking their range needs no read from the device.
    Ids(host::IdSummary),
    /// A parameter's value, which backward can get again instead of keeping it.
    Source(Rc<dyn Source>),
}

impl Tensor {
    /// The size of each dimension. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The count of dimensions.
    pub fn ndim(&self) -> usize {
        self.shape().len()
    }

    /// The count of elements.
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether gradients flow through it to a parameter.
    pub fn requires_grad(&self) -> bool {
        self.edge.is_some()
    }

    /// The same values, cut off from how they were computed.
    pub fn detach(&self) -> Self {
        let mut detached = self.with_layout(self.layout.clone());
        if let Origin::Source(_) = detached.origin {
            detached.origin = Origin::Computed;
        }
        detached
    }

    /// Another view of the buffer, with no gradient.
    fn with_layout(&self, layout: Layout) -> Self {
        let (buffer, device) = (Rc::clone(&self.buffer), self.device.clone());
        let (origin, piece) =
            (self.origin.clone(), self.piece.clone().filter(|_| layout == self.layout));
        Self { buffer, device, dtype: self.dtype, layout, origin, piece, edge: None }
    }

    /// Whether both are clones of one tensor.
    pub(crate) fn is(&self, other: &Self) -> bool {
        let edges = [self, other].map(|tensor| tensor.edge.as_ref().map(autograd::Edge::address));
        Rc::ptr_eq(&self.buffer, &other.buffer)
            && self.layout == other.layout
            && edges[0] == edges[1]
    }

    /// The index of dimension `dim`, which may count from the last.
    pub(crate) fn resolve_dim(&self, operation: &'static str, dim: isize) -> crate::Result<usize> {
        self.layout.resolve(operation, dim)
    }

    /// A tensor of what `view` shows.
    pub(crate) fn from_view(device: &Device, view: View<AnyBuffer>) -> Self {
        let layout =
            Layout { offset: view.offset, shape: view.shape.into(), strides: view.strides.into() };
        let (buffer, device, dtype) = (Rc::clone(view.buffer), device.clone(), view.dtype);
        Self { buffer, device, dtype, layout, origin: Origin::Computed, piece: None, edge: None }
    }

    pub(crate) fn view(&self) -> View<'_, AnyBuffer> {
        let Layout { offset, shape, strides } = &self.layout;
        View { buffer: &self.buffer, dtype: self.dtype, offset: *offset, shape, strides }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {:?})", self.dtype, self.shape())
    }
}
