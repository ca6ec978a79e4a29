//! The arithmetic of batch normalisation, in f32, on `[batch, channels, …]`.

use std::rc::Rc;

use crate::accel::{DType, Reduction};
use crate::tensor::{ShardGroup, Tensor};
use crate::{Result, no_grad};

/// The mean and the biased variance of each channel, each `[channels]`.
#[derive(Clone)]
pub(crate) struct ChannelStatistics {
    pub mean: Tensor,
    pub variance: Tensor,
    /// The batch that they describe, or `None` if they do not depend on the input.
    pub batch: Option<GlobalBatch>,
}

/// A batch of which this rank holds a part.
#[derive(Clone)]
pub(crate) struct GlobalBatch {
    /// The count of values in each channel over all ranks, as a scalar.
    pub count: Tensor,
    /// The ranks that hold the rest, along each axis.
    peers: Vec<Rc<dyn ShardGroup>>,
}

impl GlobalBatch {
    /// The mean over the whole batch, from this rank's sums. It is 0 for an empty batch.
    fn mean(&self, local_sums: Tensor) -> Result<Tensor> {
        self.divided_by_count(&sum_over_ranks(&self.peers, local_sums)?)
    }

    fn divided_by_count(&self, sums: &Tensor) -> Result<Tensor> {
        sums.div(&self.count.clamp(1.0, f32::MAX)?)
    }
}

fn sum_over_ranks(peers: &[Rc<dyn ShardGroup>], local: Tensor) -> Result<Tensor> {
    peers.iter().try_fold(local, |sum, axis| axis.reduce(sum, Reduction::Sum))
}

/// `x` as f32 `[batch, channels, positions]`, with no gradient.
fn by_channel(x: &Tensor) -> Result<Tensor> {
    let shape = [x.shape()[0], x.shape()[1], x.shape()[2..].iter().product()];
    x.detach().with_piece(None).to_dtype(DType::F32)?.reshape(&shape)
}

/// A `[channels]` vector as `[channels, 1]`, which broadcasts against [`by_channel`].
fn column(vector: &Tensor) -> Result<Tensor> {
    vector.detach().reshape(&[vector.numel(), 1])
}

/// The `[channels]` sums of `[batch, channels, positions]`.
fn channel_sums(x: &Tensor) -> Result<Tensor> {
    let channels = x.shape()[1];
    x.sum_to(&[channels, 1])?.reshape(&[channels])
}

impl Tensor {
    /// The statistics of the batch that this tensor and those of `peers` make up. All of them call
    /// it, with gradients disabled.
    pub(crate) fn channel_statistics(
        &self,
        peers: Vec<Rc<dyn ShardGroup>>,
    ) -> Result<ChannelStatistics> {
        let x = by_channel(self)?;
        let [samples, channels, positions] = [0, 1, 2].map(|dim| x.shape()[dim]);
        let local_count = Self::full(&self.device, samples as f32 * positions as f32, &[1])?;
        let totals = sum_over_ranks(&peers, Self::cat(&[channel_sums(&x)?, local_count], 0)?)?;
        let batch = GlobalBatch { count: totals.narrow(0, channels, 1)?.reshape(&[])?, peers };
        let mean = batch.divided_by_count(&totals.narrow(0, 0, channels)?)?;
        // A second pass, since E[x²] − E[x]² cancels where the mean is large.
        let variance = batch.mean(channel_sums(&x.sub(&column(&mean)?)?.square()?)?)?;
        Ok(ChannelStatistics { mean, variance, batch: Some(batch) })
    }

    /// `(self − mean) / √(variance + eps) · weight + bias`, in this tensor's dtype.
    ///
    /// The input's gradient is that of the sum of all ranks' losses. Those of `weight` and `bias`
    /// are this rank's terms, which the layout reduces as it does any parameter's.
    pub(crate) fn batch_norm(
        &self,
        weight: &Self,
        bias: &Self,
        statistics: ChannelStatistics,
        eps: f32,
    ) -> Result<Self> {
        let ChannelStatistics { mean, variance, batch } = statistics;
        let mean = column(&mean)?;
        let inverse_std = no_grad(|| column(&variance)?.affine(1.0, eps)?.sqrt()?.recip())?;
        let out = no_grad(|| {
            let scale = inverse_std.mul(&column(weight)?)?;
            let out = by_channel(self)?.sub(&mean)?.mul(&scale)?.add(&column(bias)?)?;
            out.to_dtype(self.dtype)?.reshape(self.shape())
        })?;
        let (saved_input, saved_weight) = (self.save(), weight.save());
        let operands = [self, weight, bias];
        Ok(out.cut_like(self).with_gradient("batch_norm", &operands, move |dy, inputs| {
            // Both may issue gathers, which must come before the sum over the ranks.
            let (x, weight) = (saved_input.get()?, saved_weight.get()?);
            let dy = by_channel(&dy)?;
            let normalised = by_channel(&x)?.sub(&mean)?.mul(&inverse_std)?;
            let (dweight, dbias) = (channel_sums(&dy.mul(&normalised)?)?, channel_sums(&dy)?);
            inputs.add(0, || {
                let mut dx = dy;
                if let Some(batch) = batch {
                    let means = batch.mean(Self::stack(&[dbias.clone(), dweight.clone()], 0)?)?;
                    let through_mean = column(&means.narrow(0, 0, 1)?)?;
                    let through_variance = normalised.mul(&column(&means.narrow(0, 1, 1)?)?)?;
                    dx = dx.sub(&through_mean)?.sub(&through_variance)?;
                }
                dx.mul(&inverse_std.mul(&column(&weight)?)?)?.reshape(x.shape())
            })?;
            inputs.add(1, || Ok(dweight))?;
            inputs.add(2, || Ok(dbias))
        }))
    }
}
