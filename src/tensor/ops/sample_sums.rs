//! Sums over samples that lie end to end.

use crate::accel::SampleBounds;
use crate::error::ensure;
use crate::tensor::Tensor;
use crate::{Result, no_grad};

impl Tensor {
    /// A vector with the sum of each of the `samples` in this row, `[1, tokens]`.
    pub(crate) fn sum_by_sample(&self, samples: &SampleBounds) -> Result<Self> {
        const NAME: &str = "sum_by_sample";
        let shape = [1, samples.tokens()];
        ensure!(self.shape() == shape, NAME, "{self:?} is not one row of {samples:?}");
        let sums = self.sibling(&[samples.ranges().len()])?;
        let mut sample_of_token = Vec::with_capacity(samples.tokens());
        for (sample, tokens) in samples.ranges().enumerate() {
            // A reduction rounds less than a scatter, which may add a long sample's terms in turn.
            let sum = no_grad(|| self.narrow(1, tokens.start, tokens.len())?.sum())?;
            sums.narrow(0, sample, 1)?.write_from(&sum.reshape(&[1])?)?;
            sample_of_token.resize(tokens.end, sample as u32);
        }
        Ok(sums.with_gradient(NAME, &[self], move |dy, inputs| {
            inputs.add(0, || dy.unsqueeze(1)?.gather_rows(&sample_of_token)?.reshape(&shape))
        }))
    }
}
