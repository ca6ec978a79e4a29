//! Running sums.

use crate::Result;
use crate::accel::{Binary, DType};
use crate::tensor::Tensor;

#[derive(Clone, Copy)]
enum Direction {
    FromFirst,
    FromLast,
}

impl Tensor {
    /// The running sum along dimension `dim` of a float tensor, in the same shape and dtype.
    ///
    /// It adds in f32 and in a tree, so the last bits may differ from those of a sum made in order.
    /// A NaN or an infinity affects only the sums from its position on.
    pub fn cumsum(&self, dim: isize) -> Result<Self> {
        let axis = self.resolve_whole_dim("cumsum", dim)?;
        let sums = running_sums(self, axis, Direction::FromFirst)?;
        let out = sums.to_dtype(self.dtype)?.cut_like(self);
        Ok(out.with_gradient("cumsum", &[self], move |dy, inputs| {
            inputs.add(0, || running_sums(&dy, axis, Direction::FromLast))
        }))
    }
}

/// Hillis and Steele's scan, in f32 and with no gradient. Each pass doubles the span of every sum.
///
/// A product with a triangle of ones would take quadratic memory, and turn `0·∞` into NaN.
fn running_sums(x: &Tensor, axis: usize, direction: Direction) -> Result<Tensor> {
    let sums = x.copied_as(DType::F32)?;
    if sums.numel() == 0 {
        return Ok(sums);
    }
    let (dim, length) = (axis as isize, x.shape()[axis]);
    let mut span = 1;
    while span < length {
        let (from, to) = match direction {
            Direction::FromFirst => (0, span),
            Direction::FromLast => (span, 0),
        };
        // Copied, since a kernel's input may not overlap its output.
        let terms = sums.narrow(dim, from, length - span)?.copied()?;
        sums.narrow(dim, to, length - span)?.update(Binary::Add, &terms)?;
        span *= 2;
    }
    Ok(sums)
}
