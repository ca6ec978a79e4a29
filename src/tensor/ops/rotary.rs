//! The rotary embedding of attention's queries and keys.

use super::check_floats;
use crate::Result;
use crate::error::ensure;
use crate::tensor::Tensor;

impl Tensor {
    /// Rotary position embedding of `[batch, positions, heads, width]`, which rotates the pair of
    /// elements `i` and `i + width/2` of each head, as transformers does.
    ///
    /// `cos_sin` is a constant `[positions, 2, width/2]`: each position's cosines, then its sines.
    pub fn rotary(&self, cos_sin: &Self) -> Result<Self> {
        check_floats("rotary", &[self, cos_sin])?;
        let fits = matches!((self.shape(), cos_sin.shape()),
            (&[_, positions, _, width], &[rows, 2, half]) if (positions, width) == (rows, 2 * half));
        ensure!(fits, "rotary", "{cos_sin:?} is not [positions, 2, width/2] for {self:?}");
        ensure!(
            !cos_sin.requires_grad(),
            "rotary",
            "it has no gradient for its angles; detach them"
        );
        let rotated = |x: &Self, cos_sin: &Self, inverse: bool| {
            let (x, out) = (x.contiguous()?, x.sibling(x.shape())?.cut_like(x));
            x.kernels().rotary(inverse, x.view(), cos_sin.contiguous()?.view(), out.view())?;
            Ok(out)
        };
        let saved = cos_sin.save();
        Ok(rotated(self, cos_sin, false)?.with_gradient("rotary", &[self], move |dy, inputs| {
            inputs.add(0, || rotated(&dy, &saved.get()?, true))
        }))
    }
}
