//! 2-D max and average pooling.

use super::check_floats;
use crate::Result;
use crate::accel::{AnyBuffer, DType, Pooler, Pooling};
use crate::tensor::Tensor;

fn pooler(winners: Option<&Tensor>) -> Pooler<'_, AnyBuffer> {
    winners.map_or(Pooler::Average, |winners| Pooler::Max { winners: winners.view() })
}

impl Tensor {
    /// The largest in each window of these images, `[batch, channels, height, width]`, or of one
    /// with no batch. A NaN wins, and the first of equals gets the gradient.
    pub fn max_pool2d(&self, options: impl Into<Pooling>) -> Result<Self> {
        self.pooled("max_pool2d", options.into(), true)
    }

    /// The mean of each window of these images, `[batch, channels, height, width]`, or of one with
    /// no batch. Padding counts as zeros.
    pub fn avg_pool2d(&self, options: impl Into<Pooling>) -> Result<Self> {
        self.pooled("avg_pool2d", options.into(), false)
    }

    fn pooled(&self, name: &'static str, options: Pooling, largest: bool) -> Result<Self> {
        if self.ndim() == 3 {
            return self.unsqueeze(0)?.pooled(name, options, largest)?.squeeze(0);
        }
        check_floats(name, &[self])?;
        let shape = options.geometry(name, self.shape())?.output_shape();
        let (x, out) = (self.contiguous()?, self.sibling(&shape)?);
        let winners = largest.then(|| Self::uninitialized(&self.device, DType::U32, &shape));
        let winners = winners.transpose()?;
        self.kernels().pool(pooler(winners.as_ref()), options, x.view(), out.view())?;
        Ok(out.with_gradient(name, &[self], move |dy, inputs| {
            let (dy, op) = (dy.contiguous()?, pooler(winners.as_ref()));
            inputs.accumulate(0, |dx, add| {
                dy.kernels().pool_backward(op, options, dy.view(), dx.target(add))
            })
        }))
    }
}
