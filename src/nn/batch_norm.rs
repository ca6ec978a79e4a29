//! Batch normalisation, over all data-parallel ranks.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{Buffer, Init, Layer, Module, Param};
use crate::error::ensure;
use crate::tensor::{ChannelStatistics, ShardGroup, reused_in_recomputation};
use crate::{DType, Device, Result, Tensor, no_grad, parts};

const NAME: &str = "BatchNorm";

/// Normalises each channel of `[batch, channels, …]` to a mean of 0 and a variance of 1, and then
/// applies a weight that starts at 1 and a bias that starts at 0. It serves as PyTorch's
/// `BatchNorm1d`, `BatchNorm2d` and `SyncBatchNorm`.
///
/// In training mode it uses the batch's statistics, and moves its running statistics towards them.
/// In evaluation mode it uses the running statistics. A batch with fewer than two values in each
/// channel has no variance to learn from, and leaves the running statistics as they are. A channel
/// also keeps them if its statistics in the batch are not finite.
///
/// Under [`Ddp`](crate::parallel::Ddp) and [`Fsdp`](crate::parallel::Fsdp), the batch is that of all
/// ranks together, and a rank may hold any count of samples, or none. In training mode, `forward`
/// and its backward are then collectives, so **all ranks must run the same layers of the model**.
#[non_exhaustive]
pub struct BatchNorm {
    /// `[channels]`
    pub weight: Param,
    /// `[channels]`
    pub bias: Param,
    /// The moving average of the batches' means, `[channels]`.
    pub running_mean: Buffer,
    /// The moving average of the batches' unbiased variances, `[channels]`.
    pub running_var: Buffer,
    /// The count of calls in training mode, as a u32 scalar. It stops at 2²⁴.
    pub num_batches_tracked: Buffer,
    eps: f32,
    momentum: f32,
    training: Cell<bool>,
    /// The ranks along each data-parallel axis.
    data_parallel: RefCell<Vec<Rc<dyn ShardGroup>>>,
}

impl BatchNorm {
    /// With PyTorch's defaults: `eps` is `1e-5` and `momentum` is 0.1.
    pub fn new(device: &Device, channels: usize) -> Result<Layer<Self>> {
        Self::with_options(device, channels, 1e-5, 0.1)
    }

    /// `eps` is added to the variance. `momentum`, from 0 to 1, is the weight of each new batch in
    /// the running statistics.
    pub fn with_options(
        device: &Device,
        channels: usize,
        eps: f32,
        momentum: f32,
    ) -> Result<Layer<Self>> {
        ensure!(eps >= 0.0, NAME, "eps is {eps}, and must be 0 or more");
        ensure!((0.0..=1.0).contains(&momentum), NAME, "momentum is {momentum}, outside [0, 1]");
        Ok(Layer::new(Self {
            weight: Param::new(device, &[channels], Init::Constant(1.0)),
            bias: Param::new(device, &[channels], Init::Constant(0.0)),
            running_mean: Buffer::new(&Tensor::zeros(device, &[channels])?),
            running_var: Buffer::new(&Tensor::full(device, 1.0, &[channels])?),
            num_batches_tracked: Buffer::new(&Tensor::from_ids(device, &[0], &[])?),
            eps,
            momentum,
            training: Cell::new(true),
            data_parallel: RefCell::default(),
        }))
    }

    /// From now on, the batch spans the ranks along each of `axes`.
    pub(crate) fn synchronize_over(&self, axes: Vec<Rc<dyn ShardGroup>>) {
        self.data_parallel.replace(axes);
    }

    /// The statistics to normalise `input` with. In training mode it updates the running ones.
    fn statistics(&self, input: &Tensor) -> Result<ChannelStatistics> {
        if !self.training.get() {
            let (mean, variance) = (self.running_mean.stored(), self.running_var.stored());
            return Ok(ChannelStatistics { mean, variance, batch: None });
        }
        let mut peers = self.data_parallel.borrow().clone();
        // Sequence parallelism gives other ranks the rest of each sample.
        if let Some(piece) = input.piece() {
            peers.push(Rc::clone(&piece.peers));
        }
        let statistics = input.channel_statistics(peers)?;
        self.track(&statistics)?;
        Ok(statistics)
    }

    /// Moves the running statistics towards a batch's.
    fn track(&self, statistics: &ChannelStatistics) -> Result<()> {
        let ChannelStatistics { mean, variance, batch: Some(batch) } = statistics else {
            return Ok(());
        };
        // The count is known only on the device, so a small batch gets a weight of 0 there.
        let one = Tensor::full(mean.device(), 1.0, &[])?;
        let new_weight = one.less(&batch.count)?.scale(self.momentum)?;
        let old_weight = one.sub(&new_weight)?;
        let correction = batch.count.div(&batch.count.sub(&one)?.maximum(&one)?)?;
        let unbiased = variance.mul(&correction)?;
        // Where the mean is not finite, neither is the variance.
        let is_finite = unbiased.less(&Tensor::full(mean.device(), f32::MAX, &[])?)?;
        for (running, new) in [(&self.running_mean, mean), (&self.running_var, &unbiased)] {
            let old = running.stored();
            let moved = old.mul(&old_weight)?.add(&new.mul(&new_weight)?)?;
            running.assign(&moved.select(&is_finite, &old)?)?;
        }
        let calls = self.num_batches_tracked.stored().to_dtype(DType::F32)?.add(&one)?;
        self.num_batches_tracked.assign(&calls.to_dtype(DType::U32)?)
    }
}

impl Module for BatchNorm {
    parts!(weight, bias, running_mean, running_var, num_batches_tracked);

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let channels = self.weight.numel();
        ensure!(input.dtype().is_float(), NAME, "{input:?} holds ids; use to_dtype first");
        ensure!(
            !input.is_sharded_along(1),
            NAME,
            "the channels of {input:?} are sharded; ask the style before it for a replicated output"
        );
        ensure!(
            input.shape().get(1) == Some(&channels),
            NAME,
            "{input:?} is not [batch, {channels}, …]"
        );
        ensure!(input.device() == self.weight.device(), NAME, "{input:?} is on another device");
        // Read first, so that every rank has issued the same gathers before the statistics' sums.
        let (weight, bias) = (self.weight.value()?, self.bias.value()?);
        // Ranks may end a recomputation at different layers, so it must issue no collective.
        let key = std::ptr::from_ref(self).cast();
        let statistics = reused_in_recomputation(key, || no_grad(|| self.statistics(input)))?;
        input.batch_norm(&weight, &bias, statistics, self.eps)
    }

    fn settings(&self) -> String {
        format!("channels={}, eps={:e}, momentum={}", self.weight.numel(), self.eps, self.momentum)
    }

    fn set_training(&self, training: bool) {
        self.training.set(training);
    }
}
