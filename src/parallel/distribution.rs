//! How a global tensor is spread over the axes of a mesh.

use std::any::Any;
use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use super::pipeline::Holders;
use super::{Axis, DTensor};
use crate::error::ensure;
use crate::nn::{Param, ShardedParam};
use crate::tensor::{Dims, ShardMark};
use crate::{Result, Tensor};

/// What the ranks along one axis hold of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// Each holds all of it.
    Replicate,
    /// Each holds a piece of this dimension, cut as by [`Tensor::chunk`].
    Shard(usize),
    /// Each holds a term, and the tensor is their sum.
    Partial,
}

/// One dimension in pieces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Cut {
    pub dim: usize,
    /// Each rank's length. They add up to what earlier cuts left of the dimension.
    pub sizes: Rc<[usize]>,
}

impl Cut {
    /// The dimension, first index and length of `rank`'s piece.
    pub fn piece(&self, rank: usize) -> (usize, usize, usize) {
        (self.dim, self.sizes[..rank].iter().sum(), self.sizes[rank])
    }

    /// The mark for a tensor that is this rank's piece.
    pub fn marking(&self, axis: &Axis) -> ShardMark {
        let (sizes, peers) = (Rc::clone(&self.sizes), Rc::new(axis.clone()));
        ShardMark { dim: self.dim, sizes, index: axis.rank(), peers }
    }

    pub fn total(&self) -> usize {
        self.sizes.iter().sum()
    }
}

/// A [`Placement`] with its cut points.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Spread {
    Replicate,
    Shard(Cut),
    Partial,
}

impl Spread {
    /// The gradient of a sum's term is that of the sum, so where a tensor is partial its gradient
    /// is replicated. Elsewhere the gradient is placed as the tensor is.
    pub fn of_gradient(&self) -> Self {
        if *self == Self::Partial { Self::Replicate } else { self.clone() }
    }

    pub fn placement(&self) -> Placement {
        match self {
            Self::Replicate => Placement::Replicate,
            Self::Shard(cut) => Placement::Shard(cut.dim),
            Self::Partial => Placement::Partial,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Distribution {
    pub shape: Dims,
    /// In the order applied: a later cut of a dimension cuts the piece that an earlier one left.
    /// An axis that is not here replicates.
    pub spreads: Vec<(Axis, Spread)>,
    /// In a pipeline, the stages on which `spreads` hold.
    pub holders: Option<Holders>,
}

impl Distribution {
    pub fn replicated(shape: &[usize]) -> Self {
        Self { shape: shape.into(), spreads: Vec::new(), holders: None }
    }

    pub fn of(param: &Param) -> Self {
        let known = param
            .scattered()
            .and_then(|scattered| (scattered as Rc<dyn Any>).downcast::<Self>().ok());
        known.map_or_else(|| Self::replicated(param.shape()), Rc::unwrap_or_clone)
    }

    pub fn along(&self, axis: &Axis) -> &Spread {
        let found = self.spreads.iter().find(|(placed, _)| placed == axis);
        found.map_or(&Spread::Replicate, |(_, spread)| spread)
    }

    pub fn cuts(&self) -> impl Iterator<Item = (&Axis, &Cut)> {
        self.spreads.iter().filter_map(|(axis, spread)| match spread {
            Spread::Shard(cut) => Some((axis, cut)),
            _ => None,
        })
    }

    /// On a stage that holds it.
    pub fn local_shape(&self) -> Dims {
        let mut shape = self.shape.clone();
        self.cuts().for_each(|(axis, cut)| shape[cut.dim] = cut.sizes[axis.rank()]);
        shape
    }

    /// An even cut of what this rank holds of dimension `dim`.
    pub fn even_cut(&self, axis: &Axis, dim: usize) -> Result<Cut> {
        let shape = self.local_shape();
        ensure!(dim < shape.len(), "shard", "shape {:?} has no dimension {dim}", self.shape);
        Ok(Cut { dim, sizes: axis.even_sizes(shape[dim]) })
    }

    /// Applies `placement` along an axis that replicates so far.
    pub fn push(&mut self, axis: &Axis, placement: Placement) -> Result<()> {
        let spread = match placement {
            Placement::Replicate => return Ok(()),
            Placement::Shard(dim) => Spread::Shard(self.even_cut(axis, dim)?),
            Placement::Partial => Spread::Partial,
        };
        self.spreads.iter().try_for_each(|(other, _)| other.check_crosses("DTensor", axis))?;
        self.spreads.push((axis.clone(), spread));
        Ok(())
    }

    /// How `rows` of the tensor are spread.
    fn of_rows(&self, mut rows: Range<usize>) -> Self {
        let mut slab = self.clone();
        slab.shape[0] = rows.len();
        for (axis, spread) in &mut slab.spreads {
            if let Spread::Shard(cut @ Cut { dim: 0, .. }) = spread {
                // Each rank's part of the rows, counted from the start of its piece.
                let part_of = |rank: usize| {
                    let (_, start, len) = cut.piece(rank);
                    let local = |row: usize| row.saturating_sub(start).min(len);
                    local(rows.start)..local(rows.end)
                };
                let sizes = (0..axis.size()).map(|rank| part_of(rank).len()).collect();
                rows = part_of(axis.rank());
                cut.sizes = sizes;
            }
        }
        slab
    }

    /// Makes `param` store only this rank's piece of `cut`.
    pub fn shard_param(param: &Param, axis: &Axis, cut: &Cut) -> Result<()> {
        let mut distribution = Self::of(param);
        distribution.spreads.push((axis.clone(), Spread::Shard(cut.clone())));
        param.keep_only(cut.piece(axis.rank()), Rc::new(distribution))
    }

    /// Makes only `holders` store `param`. They read it while their model `is_in_a_call`.
    pub fn stage_param(
        param: &Param,
        holders: &Holders,
        is_in_a_call: Rc<Cell<bool>>,
    ) -> Result<()> {
        let distribution = Self { holders: Some(holders.clone()), ..Self::of(param) };
        param.set_stage(holders.include_this_rank(), Rc::new(distribution), is_in_a_call)
    }
}

impl ShardedParam for Distribution {
    fn all_gather(&self, local: Tensor) -> Result<Tensor> {
        DTensor::new(local, self.clone()).full()
    }

    fn gather(&self, local: Tensor) -> Result<Tensor> {
        let whole = self.all_gather(local)?;
        // On NCCL an aborted gather leaves garbage, and only the next call says so.
        whole.device().synchronize()?;
        self.cuts().try_for_each(|(axis, _)| axis.barrier())?;
        self.holders.iter().try_for_each(Holders::confirm_transfers)?;
        Ok(whole)
    }

    fn gather_rows(
        &self,
        local: Tensor,
        rows: Range<usize>,
        are_wanted: bool,
    ) -> Result<Option<Tensor>> {
        let mut slab = self.of_rows(rows);
        let Some(holders) = slab.holders.take() else { return slab.gather(local).map(Some) };
        let whole = match holders.include_this_rank() {
            true => slab.gather(local)?.contiguous()?,
            false => local.sibling(&slab.shape)?,
        };
        holders.deliver(&whole, are_wanted)?;
        Ok(are_wanted.then_some(whole))
    }
}
