//! Looking up rows by id.

use super::{check_devices, check_floats};
use crate::Result;
use crate::error::ensure;
use crate::tensor::Tensor;

impl Tensor {
    /// The rows of this `[entries, width]` table that `ids` name. The result has the shape of
    /// `ids`, and then `width`.
    pub fn embed(&self, ids: &Self) -> Result<Self> {
        self.embed_with_padding(ids, None)
    }

    /// Like [`embed`](Self::embed), but row `padding` gets no gradient from it.
    pub(crate) fn embed_with_padding(&self, ids: &Self, padding: Option<u32>) -> Result<Self> {
        check_floats("embed", &[self])?;
        check_devices("embed", &[self, ids])?;
        ensure!(self.ndim() == 2, "embed", "the table {self:?} is not a matrix");
        ids.check_ids("embed", self.shape()[0], false)?;
        let out = self.sibling(&[ids.shape(), &self.shape()[1..]].concat())?;
        let (table, ids) = (self.contiguous()?, ids.contiguous()?.reshape(&[ids.numel()])?);
        self.kernels().gather_rows(table.view(), ids.view(), 0, out.as_rows()?.view())?;
        let ids = ids.save();
        Ok(out.with_gradient("embed", &[self], move |dy, inputs| {
            inputs.accumulate(0, |dtable, has_values| {
                if !has_values {
                    dtable.write_constant(0.0)?;
                }
                let (dy, ids) = (dy.as_dense_rows()?, ids.get()?);
                let add_to = |first: usize, end: usize| {
                    let rows = dtable.narrow(0, first, end - first)?;
                    dy.kernels().scatter_add_rows(dy.view(), ids.view(), first as u32, rows.view())
                };
                let entries = dtable.shape()[0];
                match padding.map(|id| id as usize).filter(|&id| id < entries) {
                    Some(skipped) => add_to(0, skipped).and_then(|()| add_to(skipped + 1, entries)),
                    None => add_to(0, entries),
                }
            })
        }))
    }
}
