//! Looking up rows by id.

use super::{check_devices, check_floats};
use crate::error::ensure;
use crate::tensor::Tensor;
use crate::{DType, Result};

impl Tensor {
    /// The rows of this `[entries, width]` table that `ids` name. The result has the shape of
    /// `ids`, and then `width`.
    pub fn embed(&self, ids: &Self) -> Result<Self> {
        self.embed_with_padding(ids, None, self.dtype)
    }

    /// Like [`embed`](Self::embed), but in `dtype`, and row `padding` gets no gradient from it.
    pub(crate) fn embed_with_padding(
        &self,
        ids: &Self,
        padding: Option<u32>,
        dtype: DType,
    ) -> Result<Self> {
        check_floats("embed", &[self])?;
        let start = self.check_lookup(ids)?;
        let padding_row = padding.and_then(|id| (id as usize).checked_sub(start));
        self.look_up(ids, start, padding_row, dtype)
    }

    /// Checks that `ids` name rows of the whole table, and returns the id of this piece's first.
    pub(super) fn check_lookup(&self, ids: &Self) -> Result<usize> {
        check_devices("embed", &[self, ids])?;
        ensure!(self.ndim() == 2, "embed", "the table {self:?} is not a matrix");
        // A piece of a table gives zeros for the ids of the other pieces.
        let (start, entries) = self
            .piece_along(0)
            .map_or((0, self.shape()[0]), |piece| (piece.start(), piece.total()));
        ids.check_ids("embed", entries, false)?;
        Ok(start)
    }

    /// The rows of this matrix, whose first has id `start`, or zeros for an id that it lacks. Row
    /// `padding_row` gets no gradient.
    pub(super) fn look_up(
        &self,
        ids: &Self,
        start: usize,
        padding_row: Option<usize>,
        dtype: DType,
    ) -> Result<Self> {
        let shape = [ids.shape(), &self.shape()[1..]].concat();
        let out = Self::uninitialized(&self.device, dtype, &shape)?;
        let (table, ids) = (self.contiguous()?, ids.contiguous()?.reshape(&[ids.numel()])?);
        self.kernels().gather_rows(
            table.view(),
            ids.view(),
            start as u32,
            out.as_rows()?.view(),
        )?;
        let ids = ids.save();
        Ok(out.with_gradient("embed", &[self], move |dy, inputs| {
            inputs.accumulate(0, |dtable, has_values| {
                if !has_values {
                    dtable.write_constant(0.0)?;
                }
                let (dy, ids) = (dy.as_dense_rows()?, ids.get()?);
                let add_to = |first: usize, end: usize| {
                    let rows = dtable.narrow(0, first, end - first)?;
                    let first_id = (start + first) as u32;
                    dy.kernels().scatter_add_rows(dy.view(), ids.view(), first_id, rows.view())
                };
                let entries = dtable.shape()[0];
                match padding_row.filter(|&row| row < entries) {
                    Some(skipped) => add_to(0, skipped).and_then(|()| add_to(skipped + 1, entries)),
                    None => add_to(0, entries),
                }
            })
        }))
    }
}
