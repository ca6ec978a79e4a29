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
        self.partial_rotary(cos_sin)
    }

    /// Like [`rotary`](Self::rotary) on the first `2·half` elements of each head, where `cos_sin` is
    /// `[positions, 2, half]`. The rest pass through.
    pub(crate) fn partial_rotary(&self, cos_sin: &Self) -> Result<Self> {
        check_floats("rotary", &[self, cos_sin])?;
        let fits = matches!((self.shape(), cos_sin.shape()),
            (&[_, positions, _, width], &[rows, 2, half]) if positions == rows && 2 * half <= width);
        ensure!(fits, "rotary", "{cos_sin:?} is not [positions, 2, at most width/2] for {self:?}");
        ensure!(
            !cos_sin.requires_grad(),
            "rotary",
            "it has no gradient for its angles; detach them"
        );
        let saved = cos_sin.save();
        Ok(rotated(self, cos_sin, false)?.with_gradient("rotary", &[self], move |dy, inputs| {
            inputs.add(0, || rotated(&dy, &saved.get()?, true))
        }))
    }
}

fn rotated(x: &Tensor, cos_sin: &Tensor, inverse: bool) -> Result<Tensor> {
    let (width, rotated_width) = (x.shape()[3], 2 * cos_sin.shape()[2]);
    let out = x.sibling(x.shape())?.cut_like(x);
    if rotated_width == width {
        let (x, cos_sin) = (x.contiguous()?, cos_sin.contiguous()?);
        x.kernels().rotary(inverse, x.view(), cos_sin.view(), out.view())?;
        return Ok(out);
    }
    // The kernel takes whole, contiguous heads, so the rotated part is copied out and back.
    let widths = [rotated_width, width - rotated_width];
    let (parts, out_parts) = (x.detach().split(&widths, 3)?, out.split(&widths, 3)?);
    out_parts[0].write_from(&rotated(&parts[0], cos_sin, inverse)?)?;
    out_parts[1].write_from(&parts[1])?;
    Ok(out)
}
