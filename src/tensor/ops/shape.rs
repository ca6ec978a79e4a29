//! Operations that rearrange elements. Most are views, and copy nothing.

use super::check_devices;
use crate::accel::{Binary, DType};
use crate::error::ensure;
use crate::tensor::layout::checked_numel;
use crate::tensor::{Dims, Origin, ShardMark, Tensor, chunk_sizes};
use crate::{Error, Result};

/// Pieces may be empty, so no shape bounds their count, and the list of them must fit in memory.
const MOST_CHUNKS: usize = 1 << 20;

impl Tensor {
    /// The same elements, in row-major order, with another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        if shape == self.shape() {
            return Ok(self.clone());
        }
        let fits = checked_numel("reshape", shape)? == self.numel();
        ensure!(fits, "reshape", "{self:?} does not have the elements of shape {shape:?}");
        let Some(layout) = self.layout.reshaped(shape) else {
            return self.contiguous()?.reshape(shape);
        };
        let original = Dims::from(self.shape());
        Ok(self.with_layout(layout).cut_as_reshaped(self).with_gradient(
            "reshape",
            &[self],
            move |dy, inputs| inputs.add(0, move || dy.reshape(&original)),
        ))
    }

    /// Merges dimension `first` and all after it into one.
    pub fn flatten(&self, first: isize) -> Result<Self> {
        let (kept, merged) = self.shape().split_at(self.layout.resolve("flatten", first)?);
        self.reshape(&[kept, &[merged.iter().product()]].concat())
    }

    /// Adds a dimension of size 1, which is dimension `dim` of the result.
    pub fn unsqueeze(&self, dim: isize) -> Result<Self> {
        self.with_new_dim("unsqueeze", dim)
    }

    fn with_new_dim(&self, name: &'static str, dim: isize) -> Result<Self> {
        let index =
            if dim < 0 { self.ndim().checked_add_signed(dim + 1) } else { Some(dim as usize) };
        let index = index.filter(|&index| index <= self.ndim()).ok_or_else(|| {
            Error::invalid(name, format!("{self:?} has no place for dimension {dim}"))
        })?;
        let mut shape = Dims::from(self.shape());
        shape.insert(index, 1);
        self.reshape(&shape)
    }

    /// Removes dimension `dim`, which has size 1.
    pub fn squeeze(&self, dim: isize) -> Result<Self> {
        let mut shape = Dims::from(self.shape());
        let size = shape.remove(self.layout.resolve("squeeze", dim)?);
        ensure!(size == 1, "squeeze", "dimension {dim} of {self:?} is not of size 1");
        self.reshape(&shape)
    }

    /// Reorders the dimensions: dimension `i` of the result is dimension `order[i]` of this.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        let places = (0..self.ndim()).map(|dim| order.iter().position(|&other| other == dim));
        let inverse = places.collect::<Option<Dims>>().filter(|_| order.len() == self.ndim());
        let inverse = inverse.ok_or_else(|| {
            Error::invalid(
                "permute",
                format!("{order:?} is no order of the dimensions of {self:?}"),
            )
        })?;
        let piece =
            self.piece().map(|piece| ShardMark { dim: inverse[piece.dim], ..piece.clone() });
        let out = self.with_layout(self.layout.permuted(order)).with_piece(piece);
        Ok(out.with_gradient("permute", &[self], move |dy, inputs| {
            inputs.add(0, move || dy.permute(&inverse))
        }))
    }

    /// Swaps two dimensions.
    pub fn transpose(&self, a: isize, b: isize) -> Result<Self> {
        let mut order: Dims = (0..self.ndim()).collect();
        order.swap(self.layout.resolve("transpose", a)?, self.layout.resolve("transpose", b)?);
        self.permute(&order)
    }

    /// Repeats dimensions of size 1, and adds leading ones, to reach `shape`.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        if shape == self.shape() {
            return Ok(self.clone());
        }
        checked_numel("broadcast_to", shape)?;
        let layout = self.layout.broadcast(shape).ok_or_else(|| {
            Error::invalid("broadcast_to", format!("{self:?} does not broadcast to {shape:?}"))
        })?;
        let original = Dims::from(self.shape());
        Ok(self.with_layout(layout).with_gradient("broadcast_to", &[self], move |dy, inputs| {
            inputs.add(0, || dy.sum_to(&original))
        }))
    }

    /// `len` indices of dimension `dim`, from `start` on.
    pub fn narrow(&self, dim: isize, start: usize, len: usize) -> Result<Self> {
        let index = self.layout.resolve("narrow", dim)?;
        let within = start.checked_add(len).is_some_and(|end| end <= self.shape()[index]);
        ensure!(within, "narrow", "{len} from {start} on is past dimension {dim} of {self:?}");
        let piece = self.piece().filter(|piece| piece.dim != index).cloned();
        let out = self.with_layout(self.layout.narrowed(index, start, len)).with_piece(piece);
        Ok(out.with_gradient("narrow", &[self], move |dy, inputs| {
            inputs.accumulate(0, |dx, has_values| {
                if !has_values {
                    dx.write_constant(0.0)?;
                }
                dx.narrow(dim, start, len)?.update(Binary::Add, &dy)
            })
        }))
    }

    /// Cuts dimension `dim` into pieces of `sizes`, which add up to it.
    pub fn split(&self, sizes: &[usize], dim: isize) -> Result<Vec<Self>> {
        let len = self.shape()[self.layout.resolve("split", dim)?];
        let total = sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size));
        ensure!(
            total == Some(len),
            "split",
            "{sizes:?} do not add up to dimension {dim} of {self:?}"
        );
        let mut end = 0;
        let piece = |&size: &usize| {
            end += size;
            self.narrow(dim, end - size, size)
        };
        sizes.iter().map(piece).collect()
    }

    /// Cuts dimension `dim` into exactly `count` pieces, as a shard placement does: each is as
    /// large as the first until nothing is left, so the last ones may be smaller or empty.
    pub fn chunk(&self, count: usize, dim: isize) -> Result<Vec<Self>> {
        ensure!(
            (1..=MOST_CHUNKS).contains(&count),
            "chunk",
            "cannot cut {self:?} into {count} pieces, only into 1 to {MOST_CHUNKS}"
        );
        self.split(&chunk_sizes(self.shape()[self.layout.resolve("chunk", dim)?], count), dim)
    }

    /// Joins tensors along dimension `dim`. They agree in dtype and in every other dimension.
    pub fn cat(tensors: &[Self], dim: isize) -> Result<Self> {
        Self::joined("cat", tensors, dim)
    }

    fn joined(name: &'static str, tensors: &[Self], dim: isize) -> Result<Self> {
        let first = tensors.first().ok_or_else(|| Error::invalid(name, "there are no tensors"))?;
        let index = first.layout.resolve(name, dim)?;
        let operands: Vec<&Self> = tensors.iter().collect();
        check_devices(name, &operands)?;
        for tensor in tensors {
            let mut sizes = tensor.shape().iter().zip(first.shape()).enumerate();
            ensure!(tensor.dtype == first.dtype, name, "{first:?} and {tensor:?} differ in dtype");
            let agree = tensor.ndim() == first.ndim()
                && sizes.all(|(other, (a, b))| other == index || a == b);
            ensure!(agree, name, "{first:?} and {tensor:?} differ outside dimension {dim}");
        }
        let sizes: Vec<usize> = tensors.iter().map(|tensor| tensor.shape()[index]).collect();
        let mut shape = Dims::from(first.shape());
        shape[index] = sizes.iter().copied().fold(0, usize::saturating_add);
        let out = first.sibling(&shape)?;
        for (piece, tensor) in out.split(&sizes, dim)?.iter().zip(tensors) {
            piece.write_from(tensor)?;
        }
        Ok(out.with_gradient(name, &operands, move |dy, inputs| {
            let mut pieces = dy.split(&sizes, dim)?.into_iter().enumerate();
            pieces.try_for_each(|(input, piece)| inputs.add(input, || Ok(piece)))
        }))
    }

    /// Joins tensors of one shape along a new dimension `dim`.
    pub fn stack(tensors: &[Self], dim: isize) -> Result<Self> {
        for (a, b) in tensors.iter().zip(tensors.iter().skip(1)) {
            let agree = (a.dtype, a.shape()) == (b.dtype, b.shape());
            ensure!(agree, "stack", "{a:?} and {b:?} differ in dtype or shape");
        }
        let pieces = tensors.iter().map(|tensor| tensor.with_new_dim("stack", dim));
        Self::joined("stack", &pieces.collect::<Result<Vec<_>>>()?, dim)
    }

    /// Its elements in row-major order in memory, copied only if they are not already.
    pub fn contiguous(&self) -> Result<Self> {
        if self.layout.is_contiguous() {
            return Ok(self.clone());
        }
        let mut out = self.converted("contiguous", self.dtype)?;
        if let Origin::Ids(_) = self.origin {
            out.origin = self.origin.clone();
        }
        Ok(out)
    }

    /// Converts its elements. Floats become ids by rounding toward zero, with no gradient.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        match dtype {
            _ if dtype == self.dtype => Ok(self.clone()),
            DType::U32 => self.copied_as(dtype),
            _ => self.converted("to_dtype", dtype),
        }
    }

    fn converted(&self, name: &'static str, dtype: DType) -> Result<Self> {
        let out = self.copied_as(dtype)?.cut_like(self);
        Ok(out.with_gradient(name, &[self], |dy, inputs| inputs.add(0, || Ok(dy))))
    }
}
