//! The rotary embedding of attention's queries and keys.

use super::check_floats;
use crate::Result;
use crate::error::ensure;
use crate::tensor::Tensor;

impl Tensor {
    /// Rotary position embedding of `[batch, positions, heads, width]`, which turns the pair of
    /// elements `i` and `i + width/2` of each head, as transformers does.
    ///
    /// `turns` is a constant `[positions, 2, width/2]`: each position's cosines, then its sines.
    pub fn rotary(&self, turns: &Self) -> Result<Self> {
        check_floats("rotary", &[self, turns])?;
        let fits = matches!((self.shape(), turns.shape()),
            (&[_, positions, _, width], &[rows, 2, half]) if (positions, width) == (rows, 2 * half));
        ensure!(fits, "rotary", "{turns:?} is not [positions, 2, width/2] for {self:?}");
        ensure!(!turns.requires_grad(), "rotary", "it has no gradient for its angles; detach them");
        let turned = |x: &Self, turns: &Self, inverse: bool| {
            let (x, out) = (x.contiguous()?, x.sibling(x.shape())?.cut_like(x));
            x.kernels().rotary(inverse, x.view(), turns.contiguous()?.view(), out.view())?;
            Ok(out)
        };
        let saved = turns.save();
        Ok(turned(self, turns, false)?.with_gradient("rotary", &[self], move |dy, inputs| {
            inputs.add(0, || turned(&dy, &saved.get()?, true))
        }))
    }
}
