//! Redistributes activations as they enter and leave a layer.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::Layout;
use crate::error::ensure;
use crate::nn::CallHook;
use crate::parallel::Axis;
use crate::parallel::distribution::{Cut, Distribution, Spread};
use crate::parallel::redistribute::redistributed_with;
use crate::tensor::is_grad_enabled;
use crate::{Result, Tensor};

const NAME: &str = "parallelize";

/// A layout, with the sizes of the pieces where a parameter's cut fixes them.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Side {
    pub layout: Layout,
    pub sizes: Option<Rc<[usize]>>,
}

impl From<Layout> for Side {
    fn from(layout: Layout) -> Self {
        Self { layout, sizes: None }
    }
}

pub(super) struct Boundary {
    pub axis: Axis,
    /// The layer's name.
    pub name: String,
    pub given: Layout,
    /// What the layer computes on. If that is replicated, its gradient is partial.
    pub needed: Side,
    pub made: Side,
    pub wanted: Layout,
    pub siblings: Option<Rc<Siblings>>,
    /// How many of its plan's layers are being called.
    pub open: Rc<Cell<usize>>,
}

impl Boundary {
    /// How `x`, which is laid out as `side`, is spread. `other` may know the sizes of its pieces.
    fn present(&self, x: &Tensor, side: &Side, other: &Side) -> Result<Spread> {
        let Layout::Shard(dim) = side.layout else { return Ok(plain(side.layout)) };
        let dim = x.resolve_dim(NAME, dim)?;
        let same_cut = matches!(other.layout, Layout::Shard(other_dim) if x.resolve_dim(NAME, other_dim).ok() == Some(dim));
        let known = side.sizes.as_ref().or(other.sizes.as_ref().filter(|_| same_cut));
        let marked = x.piece_along(dim).filter(|piece| piece.sizes.len() == self.axis.size());
        let sizes = match (known, marked) {
            (Some(sizes), _) => sizes.clone(),
            (None, Some(piece)) => piece.sizes.clone(),
            (None, None) => self.ask_sizes(x.shape()[dim])?,
        };
        ensure!(
            sizes[self.axis.rank()] == x.shape()[dim],
            NAME,
            "{} got {x:?}, but takes pieces {sizes:?} of dimension {dim}; check its style's input \
             layout and blocks",
            self.name
        );
        Ok(Spread::Shard(Cut { dim, sizes }))
    }

    fn ask_sizes(&self, local_size: usize) -> Result<Rc<[usize]>> {
        let all = self.axis.group().exchange(&(local_size as u64).to_le_bytes())?;
        Ok(all.iter().map(|size| bytemuck::pod_read_unaligned::<u64>(size) as usize).collect())
    }

    /// How `x`, now spread as `from`, is to be spread to be laid out as `side`.
    fn target(&self, x: &Tensor, from: &Spread, side: &Side) -> Result<Spread> {
        let Layout::Shard(dim) = side.layout else { return Ok(plain(side.layout)) };
        let dim = x.resolve_dim(NAME, dim)?;
        let cut = match (from, &side.sizes) {
            (Spread::Shard(cut), _) if cut.dim == dim => return Ok(from.clone()),
            (_, Some(sizes)) => Cut { dim, sizes: sizes.clone() },
            (_, None) => Distribution::replicated(x.shape()).even_cut(&self.axis, dim)?,
        };
        let (name, width) = (&self.name, cut.total());
        let fits = width == x.shape()[dim];
        ensure!(
            fits,
            NAME,
            "{name} takes a width of {width}, not {x:?}; check its style's input layout"
        );
        Ok(Spread::Shard(cut))
    }

    fn convert(
        &self,
        x: &Tensor,
        from: &Side,
        to: &Side,
        partial_gradient: bool,
    ) -> Result<Tensor> {
        let from = self.present(x, from, to)?;
        let to = self.target(x, &from, to)?;
        let gradient = if partial_gradient { Spread::Partial } else { to.of_gradient() };
        let converted = match from == to && !partial_gradient {
            true => x.clone(),
            false => redistributed_with(x, &self.axis, &from, &to, gradient)?.contiguous()?,
        };
        let cut = if let Spread::Shard(cut) = &to { Some(cut.marking(&self.axis)) } else { None };
        Ok(converted.with_piece(cut))
    }
}

fn plain(layout: Layout) -> Spread {
    if layout == Layout::Partial { Spread::Partial } else { Spread::Replicate }
}

impl CallHook for Boundary {
    fn before(self: Rc<Self>, input: Tensor) -> Result<Tensor> {
        let whole = self.needed.layout == Layout::Replicate;
        let ids_stay = whole && self.given == Layout::Replicate && !input.dtype().is_float();
        let prepare = || self.convert(&input, &self.given.into(), &self.needed, whole && !ids_stay);
        let prepared = match self.siblings.as_ref().filter(|_| whole) {
            Some(siblings) => siblings.prepared(&input, self.given, prepare),
            None => prepare(),
        };
        prepared.inspect(|_| self.open.set(self.open.get() + 1))
    }

    fn after(self: Rc<Self>, output: Result<Tensor>) -> Result<Tensor> {
        self.open.set(self.open.get() - 1);
        let output = output?;
        // A fused loss has already been summed over the pieces of the vocabulary.
        if output.ndim() == 0 && self.made.sizes.is_some() {
            return Ok(output);
        }
        self.convert(&output, &self.made, &self.wanted.into(), false)
    }

    fn after_loss(self: Rc<Self>, losses: Result<Tensor>) -> Result<Tensor> {
        if self.made.sizes.is_none() {
            return self.after(losses);
        }
        self.open.set(self.open.get() - 1);
        losses
    }
}

/// The input that one layer's column-wise parts last prepared, for as long as its call lasts.
#[derive(Default)]
pub(super) struct Siblings {
    open_calls: Cell<usize>,
    last: RefCell<Option<(Tensor, Layout, Tensor)>>,
}

impl Siblings {
    fn prepared(
        &self,
        input: &Tensor,
        given: Layout,
        prepare: impl Fn() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let tracked = input.requires_grad() && is_grad_enabled();
        if let Some((earlier, layout, prepared)) = &*self.last.borrow()
            && earlier.is(input)
            && (*layout, prepared.requires_grad()) == (given, tracked)
        {
            return Ok(prepared.clone());
        }
        let prepared = prepare()?;
        self.last
            .replace((self.open_calls.get() > 0).then(|| (input.clone(), given, prepared.clone())));
        Ok(prepared)
    }
}

impl CallHook for Siblings {
    fn before(self: Rc<Self>, input: Tensor) -> Result<Tensor> {
        self.open_calls.set(self.open_calls.get() + 1);
        Ok(input)
    }

    fn after(self: Rc<Self>, output: Result<Tensor>) -> Result<Tensor> {
        self.open_calls.set(self.open_calls.get() - 1);
        self.last.take();
        output
    }
}
