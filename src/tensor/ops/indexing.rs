//! Making indices, and reading and adding to the elements that they name.

use super::{check_devices, check_floats};
use crate::accel::{DType, Device};
use crate::error::ensure;
use crate::tensor::{Dims, Tensor};
use crate::{Error, Result};

/// f32 holds every integer up to this one. Kernels have no other arithmetic for indices.
pub(super) const LARGEST_EXACT_INTEGER: usize = 1 << 24;

impl Tensor {
    /// The u32 vector `0, 1, …, end − 1`, where `end` is below 2³².
    ///
    /// [`narrow`](Self::narrow) gives another start. For floats at any step, use
    /// [`to_dtype`](Self::to_dtype) and then [`affine`](Self::affine).
    pub fn arange(device: &Device, end: usize) -> Result<Self> {
        let too_long = |reason| Error::invalid("arange", format!("shape [{end}] {reason}"));
        let end_id = u32::try_from(end).map_err(|_| too_long("is not shorter than 2³²"))?;
        let mut ids: Vec<u32> = Vec::new();
        ids.try_reserve_exact(end).map_err(|_| too_long("is larger than the host's memory"))?;
        ids.extend(0..end_id);
        Self::from_ids(device, &ids, &[end])
    }

    /// The elements of this float tensor that `index` names along dimension `dim`. For a matrix and
    /// `dim` 1, `out[i][j]` is `self[i][index[i][j]]`.
    ///
    /// `index` is u32, has as many dimensions as this tensor, and is no larger in any but `dim`.
    /// The result has its shape. An index that was computed on the device is read back to check its
    /// range, which waits for the device.
    ///
    /// On WGPU its backward pass is slow for large inputs.
    pub fn gather(&self, dim: isize, index: &Self) -> Result<Self> {
        const NAME: &str = "gather";
        let axis = self.resolve_whole_dim(NAME, dim)?;
        check_devices(NAME, &[self, index])?;
        ensure!(
            index.ndim() == self.ndim(),
            NAME,
            "the index {index:?} must have as many dimensions as {self:?}"
        );
        if let (Some(piece), Some(index_piece)) = (self.piece(), index.piece()) {
            ensure!(
                piece.dim == index_piece.dim,
                NAME,
                "{self:?} and the index {index:?} are sharded along different dimensions"
            );
        }
        let mut reached = self.clone();
        for other in (0..self.ndim()).filter(|&other| other != axis) {
            let (wanted, size) = (index.shape()[other], self.shape()[other]);
            ensure!(
                wanted <= size,
                NAME,
                "the index {index:?} is larger than {self:?} outside dimension {dim}"
            );
            if wanted < size {
                ensure!(
                    !self.is_sharded_along(other) && !index.is_sharded_along(other),
                    NAME,
                    "dimension {other} is sharded across ranks, so the index {index:?} must be as \
                     large there as {self:?}"
                );
                reached = reached.narrow(other as isize, 0, wanted)?;
            }
        }
        index.check_ids(NAME, self.shape()[axis], false)?;
        Ok(reached.gather_unchecked(NAME, dim, index)?.cut_as_resized(index))
    }

    /// [`gather`](Self::gather) for an `index` that is in range, and has this shape outside `dim`.
    pub(super) fn gather_unchecked(
        &self,
        name: &'static str,
        dim: isize,
        index: &Self,
    ) -> Result<Self> {
        let input = self.transpose(dim, -1)?.contiguous()?;
        let index = index.transpose(dim, -1)?.contiguous()?;
        let out = self.sibling(index.shape())?;
        for_each_group_of_rows([&input, &index, &out], |[table, ids, picked]| {
            table.kernels().gather_rows(table.view(), ids.view(), 0, picked.view())
        })?;
        let index = index.save();
        let out = out.with_gradient(name, &[&input], move |dy, inputs| {
            inputs.accumulate(0, |dx, has_values| {
                if !has_values {
                    dx.write_constant(0.0)?;
                }
                let (index, dy) = (index.get()?, dy.contiguous()?);
                for_each_group_of_rows([dx, &index, &dy], |[table, ids, terms]| {
                    table.kernels().scatter_add_rows(terms.view(), ids.view(), 0, table.view())
                })
            })
        });
        Ok(out.transpose(dim, -1)?.cut_as_resized(self))
    }

    /// A copy of this float tensor, with slice `i` of `source` along dimension `dim` added to slice
    /// `index[i]`. The slices of a repeated index add up.
    ///
    /// `index` is a u32 vector, or a scalar for one slice, and is checked as in
    /// [`gather`](Self::gather). `source` has this tensor's dtype, and its shape outside `dim`.
    pub fn index_add(&self, dim: isize, index: &Self, source: &Self) -> Result<Self> {
        const NAME: &str = "index_add";
        let axis = self.resolve_whole_dim(NAME, dim)?;
        check_devices(NAME, &[self, index, source])?;
        ensure!(source.dtype == self.dtype, NAME, "{self:?} and {source:?} differ in dtype");
        ensure!(index.ndim() <= 1, NAME, "the index {index:?} is not a vector");
        let mut needed = Dims::from(self.shape());
        needed[axis] = index.numel();
        ensure!(
            source.shape() == &needed[..],
            NAME,
            "the index {index:?} into dimension {dim} of {self:?} takes a source of shape \
             {needed:?}, not {source:?}"
        );
        source.resolve_whole_dim(NAME, dim)?;
        index.check_ids(NAME, self.shape()[axis], false)?;

        // The kernels index whole rows, so the dimension goes first.
        let (input, source) = (self.transpose(0, dim)?, source.transpose(0, dim)?);
        let ids = index.contiguous()?.reshape(&[index.numel()])?;
        let out = input.copied()?;
        let (terms, table) = (slices_as_rows(&source)?, slices_as_rows(&out)?);
        self.kernels().scatter_add_rows(terms.view(), ids.view(), 0, table.view())?;

        let (ids, source_shape) = (ids.save(), Dims::from(source.shape()));
        let out = out.with_gradient(NAME, &[&input, &source], move |dy, inputs| {
            inputs.add(1, || {
                let (ids, dsource) = (ids.get()?, dy.sibling(&source_shape)?);
                let (table, picked) = (slices_as_rows(&dy)?, slices_as_rows(&dsource)?);
                dy.kernels().gather_rows(table.view(), ids.view(), 0, picked.view())?;
                Ok(dsource)
            })?;
            inputs.add(0, || Ok(dy))
        });
        Ok(out.transpose(0, dim)?.cut_like(self))
    }

    /// The index of dimension `dim` of a float tensor, unless other ranks hold parts of that
    /// dimension: positions and sums within one part would pass for those of the whole.
    pub(super) fn resolve_whole_dim(&self, name: &'static str, dim: isize) -> Result<usize> {
        check_floats(name, &[self])?;
        let axis = self.layout.resolve(name, dim)?;
        ensure!(
            !self.is_sharded_along(axis),
            name,
            "dimension {dim} of {self:?} is sharded across ranks"
        );
        Ok(axis)
    }
}

/// A contiguous matrix with a row for each index of the first dimension, and no gradient. It is a
/// view if `tensor` is contiguous.
fn slices_as_rows(tensor: &Tensor) -> Result<Tensor> {
    let width: usize = tensor.shape()[1..].iter().product();
    tensor.detach().contiguous()?.reshape(&[tensor.shape()[0], width])
}

/// Lets a kernel that indexes rows index the last dimension of `table`. All three tensors are
/// contiguous, and `picked` has the shape of `index`.
///
/// `kernel` gets parts of `table` and `picked` as single columns, with the ids that link them. Each
/// part is small enough for its ids to be exact.
fn for_each_group_of_rows(
    [table, index, picked]: [&Tensor; 3],
    kernel: impl Fn([&Tensor; 3]) -> Result<()>,
) -> Result<()> {
    if index.numel() == 0 {
        return Ok(());
    }
    let (table, index, picked) = (table.as_rows()?, index.as_rows()?, picked.as_rows()?);
    let (rows, width) = (table.shape()[0], table.shape()[1]);
    let rows_per_group = (LARGEST_EXACT_INTEGER / width).max(1);
    for first in (0..rows).step_by(rows_per_group) {
        let count = rows_per_group.min(rows - first);
        let as_column = |matrix: &Tensor| -> Result<Tensor> {
            let group = matrix.detach().narrow(0, first, count)?;
            group.reshape(&[group.numel(), 1])
        };
        let ids = flat_ids(&index.narrow(0, first, count)?, width)?;
        kernel([&as_column(&table)?, &ids, &as_column(&picked)?])?;
    }
    Ok(())
}

/// The row-major positions, in a matrix `width` wide, of the columns that `index` names in each row.
fn flat_ids(index: &Tensor, width: usize) -> Result<Tensor> {
    let rows = index.shape()[0];
    if rows == 1 {
        // No arithmetic is needed, so a row may be longer than f32 can count.
        return index.reshape(&[index.numel()]);
    }
    let row_numbers = Tensor::arange(index.device(), rows)?.to_dtype(DType::F32)?;
    let row_starts = row_numbers.scale(width as f32)?.reshape(&[rows, 1])?;
    let positions = index.to_dtype(DType::F32)?.add(&row_starts)?;
    positions.to_dtype(DType::U32)?.reshape(&[index.numel()])
}
