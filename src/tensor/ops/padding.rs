//! Constant padding.

use crate::error::ensure;
use crate::tensor::{Dims, Tensor};
use crate::{DType, Error, Result};

const NAME: &str = "pad";

impl Tensor {
    /// Surrounds it with `value`, as PyTorch's `pad` does in constant mode.
    ///
    /// `padding` holds a count before and a count after for the last dimension, then for the one
    /// before it, and so on: `[left, right, top, bottom]` for images. A negative count crops.
    ///
    /// For a tensor of ids, `value` is any u32, such as [`IGNORED_TARGET`](crate::IGNORED_TARGET).
    /// The result counts as computed on the device, so checking its ids' range reads it back.
    pub fn pad(&self, padding: &[isize], value: impl Into<f64>) -> Result<Self> {
        let (pairs, unpaired) = padding.as_chunks::<2>();
        ensure!(
            unpaired.is_empty() && pairs.len() <= self.ndim(),
            NAME,
            "{padding:?} is not a pair of counts for each of the last dimensions of {self:?}"
        );
        let mismatch = |why: &str| Error::invalid(NAME, format!("{self:?} by {padding:?}: {why}"));

        let mut kept = self.clone();
        let mut shape = Dims::from(self.shape());
        let mut starts = vec![0; self.ndim()];
        for (dim, &counts) in (0..self.ndim()).rev().zip(pairs) {
            if counts != [0, 0] && self.is_sharded_along(dim) {
                return Err(mismatch("a sharded dimension cannot be padded"));
            }
            let [cropped_before, cropped_after] = counts.map(|count| count.min(0).unsigned_abs());
            let [added_before, added_after] = counts.map(|count| count.max(0).unsigned_abs());
            let len = shape[dim].checked_sub(cropped_before.saturating_add(cropped_after));
            let len = len.ok_or_else(|| mismatch("it crops more than there is"))?;
            if len < shape[dim] {
                kept = kept.narrow(dim as isize, cropped_before, len)?;
            }
            starts[dim] = added_before;
            shape[dim] = len.saturating_add(added_before).saturating_add(added_after);
        }

        let out = self.sibling(&shape)?;
        fill(&out, value.into())?;
        let sizes = Dims::from(kept.shape());
        if kept.numel() > 0 {
            interior(&out, &starts, &sizes)?.write_from(&kept)?;
        }
        Ok(out.cut_as_resized(self).with_gradient(NAME, &[&kept], move |dy, inputs| {
            inputs.add(0, || {
                if sizes.contains(&0) {
                    return dy.sibling(&sizes);
                }
                interior(&dy, &starts, &sizes)
            })
        }))
    }
}

/// Sets every element of `out`. The fill kernel takes an f32, which cannot hold every id.
fn fill(out: &Tensor, value: f64) -> Result<()> {
    match out.dtype() {
        DType::F32 | DType::BF16 => out.write_constant(value as f32),
        DType::U32 => {
            let id = value as u32;
            ensure!(f64::from(id) == value, NAME, "ids are padded with a u32, not {value}");
            out.write_from(&Tensor::from_ids(out.device(), &[id], &[])?.broadcast_to(out.shape())?)
        }
    }
}

/// The view of `padded` that has `sizes` and begins at `starts`.
fn interior(padded: &Tensor, starts: &[usize], sizes: &[usize]) -> Result<Tensor> {
    let mut view = padded.detach();
    for (dim, (&start, &len)) in starts.iter().zip(sizes).enumerate() {
        view = view.narrow(dim as isize, start, len)?;
    }
    Ok(view)
}
