//! The one place where a change of placement becomes a collective.

use gradmesh_comms::{Pending, ReduceOp, Sharded};

use super::Axis;
use super::distribution::{Cut, Spread};
use crate::accel::{AnyBuffer, Reduction};
use crate::tensor::{Dims, ShardGroup, ShardMark};
use crate::{Result, Tensor, no_grad};

/// Tensors on their way to a new placement along one axis.
pub(super) struct PendingCollective {
    // Declared first, so that dropping waits for the transfer before the tensors go.
    pending: Pending,
    results: Vec<Tensor>,
    _sources: Vec<Tensor>,
}

/// A collective cuts a flat array, so the cut dimension travels as the first.
fn swap_with_first(tensor: Tensor, dim: usize) -> Result<Tensor> {
    if dim == 0 { Ok(tensor) } else { tensor.transpose(0, dim as isize) }
}

fn with_rows(like: &Tensor, rows: usize) -> Result<Tensor> {
    let mut shape = Dims::from(like.shape());
    shape[0] = rows;
    like.sibling(&shape)
}

fn sharded(axis: &Axis, whole: &Tensor, shard: &Tensor, cut: &Cut) -> Result<Sharded<AnyBuffer>> {
    let row: usize = whole.shape()[1..].iter().product();
    let counts = cut.sizes.iter().map(|rows| rows * row).collect();
    Ok(Sharded { whole: axis.span(whole)?, shard: axis.span(shard)?, counts })
}

impl PendingCollective {
    /// Shard to replicate: an all-gather.
    pub fn gather<'a>(
        axis: &Axis,
        shards: impl IntoIterator<Item = (Tensor, &'a Cut)>,
    ) -> Result<Self> {
        let (mut arrays, mut results, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        for (shard, cut) in shards {
            let shard = swap_with_first(shard.detach(), cut.dim)?.contiguous()?;
            let whole = with_rows(&shard, cut.total())?;
            arrays.push(sharded(axis, &whole, &shard, cut)?);
            results.push(swap_with_first(whole, cut.dim)?);
            sources.push(shard);
        }
        Ok(Self { pending: axis.group().all_gather(arrays)?, results, _sources: sources })
    }

    /// Partial to shard: a reduce-scatter.
    pub fn scatter<'a>(
        axis: &Axis,
        terms: impl IntoIterator<Item = (Tensor, &'a Cut)>,
        op: ReduceOp,
    ) -> Result<Self> {
        let (mut arrays, mut results) = (Vec::new(), Vec::new());
        for (term, cut) in terms {
            let whole = no_grad(|| swap_with_first(term, cut.dim))?.into_exclusive()?;
            let shard = with_rows(&whole, cut.sizes[axis.rank()])?;
            arrays.push(sharded(axis, &whole, &shard, cut)?);
            results.push(swap_with_first(shard, cut.dim)?);
        }
        Ok(Self {
            pending: axis.group().reduce_scatter(arrays, op)?,
            results,
            _sources: Vec::new(),
        })
    }

    /// Partial to replicate: an all-reduce.
    pub fn reduce(axis: &Axis, terms: Vec<Tensor>, op: ReduceOp) -> Result<Self> {
        let results = terms.into_iter().map(Tensor::into_exclusive).collect::<Result<Vec<_>>>()?;
        let spans = results.iter().map(|term| axis.span(term)).collect::<Result<_>>()?;
        Ok(Self { pending: axis.group().all_reduce(spans, op)?, results, _sources: Vec::new() })
    }

    pub fn wait(self) -> Result<Vec<Tensor>> {
        self.pending.wait()?;
        Ok(self.results)
    }

    fn wait_for_one(self) -> Result<Tensor> {
        Ok(self.wait()?.remove(0))
    }
}

/// A rank's tensor after a change of placement along `axis`, with no gradient.
pub(super) fn moved(local: Tensor, axis: &Axis, from: &Spread, to: &Spread) -> Result<Tensor> {
    let local_piece = |whole: &Tensor, cut: &Cut| {
        let (dim, start, len) = cut.piece(axis.rank());
        whole.narrow(dim as isize, start, len)
    };
    let zeros = |shape: &[usize]| {
        let zeros = local.sibling(shape)?;
        zeros.write_constant(0.0).map(|()| zeros)
    };
    match (from, to) {
        _ if from == to || axis.size() == 1 => Ok(local),
        (Spread::Shard(cut), Spread::Replicate) => {
            PendingCollective::gather(axis, [(local, cut)])?.wait_for_one()
        }
        (Spread::Shard(cut), Spread::Partial) => {
            let mut shape = Dims::from(local.shape());
            shape[cut.dim] = cut.total();
            let padded = zeros(&shape)?;
            local_piece(&padded, cut)?.write_from(&local)?;
            Ok(padded)
        }
        (Spread::Shard(_), Spread::Shard(cut)) => {
            local_piece(&moved(local, axis, from, &Spread::Replicate)?, cut)?.copied()
        }
        (Spread::Partial, Spread::Shard(cut)) => {
            PendingCollective::scatter(axis, [(local, cut)], ReduceOp::Sum)?.wait_for_one()
        }
        (Spread::Partial, _) => {
            PendingCollective::reduce(axis, vec![local], ReduceOp::Sum)?.wait_for_one()
        }
        // A copy, so that the whole can be freed.
        (Spread::Replicate, Spread::Shard(cut)) => local_piece(&local, cut)?.copied(),
        (Spread::Replicate, _) if axis.rank() == 0 => Ok(local),
        (Spread::Replicate, _) => zeros(local.shape()),
    }
}

/// [`moved`] as an operation.
pub(super) fn redistributed(
    local: &Tensor,
    axis: &Axis,
    from: &Spread,
    to: &Spread,
) -> Result<Tensor> {
    redistributed_with(local, axis, from, to, to.of_gradient())
}

/// Like [`redistributed`], where the result's gradient will be spread as `gradient`.
pub(super) fn redistributed_with(
    local: &Tensor,
    axis: &Axis,
    from: &Spread,
    to: &Spread,
    gradient: Spread,
) -> Result<Tensor> {
    let result = moved(local.detach().with_piece(None), axis, from, to)?;
    let (axis, from) = (axis.clone(), from.of_gradient());
    Ok(result.with_gradient("redistribute", &[local], move |dy, inputs| {
        inputs.add(0, || moved(dy, &axis, &gradient, &from))
    }))
}

/// A replicated tensor, for work that differs along `axis`.
pub(super) fn with_summed_gradient(local: &Tensor, axis: &Axis) -> Tensor {
    let axis = axis.clone();
    // Not detached, so that a parameter stays one that backward can gather again.
    local.clone().with_gradient("to_local", &[local], move |dy, inputs| {
        inputs.add(0, || moved(dy, &axis, &Spread::Partial, &Spread::Replicate))
    })
}

impl ShardGroup for Axis {
    fn name(&self) -> &str {
        Axis::name(self)
    }

    fn are_unlike(&self) -> bool {
        self.has_unlike_devices()
    }

    fn reduce(&self, local: Tensor, op: Reduction) -> Result<Tensor> {
        let op = match op {
            Reduction::Sum => ReduceOp::Sum,
            Reduction::Max => ReduceOp::Max,
            Reduction::Min => ReduceOp::Min,
        };
        PendingCollective::reduce(self, vec![local], op)?.wait_for_one()
    }

    fn gather(&self, local: &Tensor, mark: &ShardMark) -> Result<Tensor> {
        let cut = Cut { dim: mark.dim, sizes: mark.sizes.clone() };
        redistributed_with(local, self, &Spread::Shard(cut), &Spread::Replicate, Spread::Partial)
    }
}
