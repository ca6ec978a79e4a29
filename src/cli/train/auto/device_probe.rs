//! Times a rank's device on miniatures of the run's blocks and output layer.

use std::time::{Duration, Instant};

use super::sample_sizes::SampleSizes;
use crate::accel::{Footprint, HostUse};
use crate::cli::train::inputs::Inputs;
use crate::cli::train::plan::hardware::{MeasuredSpeed, PartSeconds, PassSeconds};
use crate::cli::train::rank::Rank;
use crate::data::Dataset;
use crate::models::Miniature;
use crate::nn::{Layer, Param};
use crate::optim::AdamW;
use crate::parallel::{MixedPrecision, clip_grad_norm};
use crate::train::Precision;
use crate::{DType, Device, Result, Tensor, no_grad};

/// The weights of a miniature for each CPU thread, which then takes a few hundred tokens in a
/// fraction of a second, and for a GPU, which needs a whole block of a large model to be busy.
const WEIGHTS_FOR_A_THREAD: usize = 8 << 20;
const WEIGHTS_FOR_A_GPU: usize = 256 << 20;
/// A weight that trains has a gradient and two averages.
const MOST_BYTES_OF_A_WEIGHT: u64 = 16;
/// A probe may take this much of the host's memory even if the run's weights take less.
const LEAST_HOST_BYTES: u64 = 64 << 20;
const FIRST_TOKENS: usize = 16;
/// No device is faster on a larger micro-batch.
const MOST_TOKENS: usize = 16 << 10;
/// The large micro-batch grows by at most this factor at a time.
const GROWTH: f64 = 4.0;
/// Each size is timed in so many windows, and the middle one counts, so that a passing disturbance
/// does not decide a whole run.
const WINDOWS: u32 = 3;
/// So many passes end a window early, so a tiny model is timed in a moment.
const MOST_PASSES: usize = 8;
/// The parts of the whole time that the blocks, the output layer and the optimizer get.
const TIME_SHARES: [f64; 3] = [0.6, 0.35, 0.05];

/// Takes about `duration`, and at most a part of `memory`. It changes nothing that the run sees.
pub(super) fn time_device(
    rank: &Rank,
    inputs: &Inputs,
    sizes: &SampleSizes,
    memory: u64,
    duration: Duration,
) -> Result<MeasuredSpeed> {
    let (device, real) = (rank.mesh.device(), &inputs.model.layer);
    let (most_weights, most_bytes) = limits(rank, real, memory);
    let probe = Probe {
        device,
        dtype: Precision::from(rank.options.precision).into(),
        is_dpo: inputs.settings.objective.is_dpo(),
        len: sizes.mean_tokens.map_or(1, |tokens| tokens.ceil() as usize),
        batch_size: inputs.settings.config.batch_size,
        most_bytes,
    };
    let [for_blocks, for_output, for_optimizer] = TIME_SHARES.map(|share| duration.mul_f64(share));
    device.without_trace(|| {
        let Some(blocks) = Miniature::of_blocks(real, most_weights)? else {
            return probe.time_classifier(inputs, for_blocks);
        };
        let block = probe.time_part(&blocks, for_blocks)?;
        let optimizer_seconds_per_parameter =
            probe.time_optimizer(&blocks.model.erased(), for_optimizer)?;
        drop(blocks);
        let mut output = match Miniature::of_output_layer(real, most_weights)? {
            Some(output) => probe.time_part(&output, for_output)?,
            None => PartSeconds::default(),
        };
        // A token that is no target gets no logits.
        output.forward.per_token *= sizes.target_share;
        output.backward.per_token *= sizes.target_share;
        Ok(MeasuredSpeed { block, output, optimizer_seconds_per_parameter })
    })
}

/// The most weights in a miniature, and the most bytes that the probe takes.
fn limits(rank: &Rank, real: &Layer, memory: u64) -> (usize, u64) {
    let real_bytes: u64 = real.parameters().iter().map(|param| param.stored_bytes() as u64).sum();
    // The host's pages stay with the process, so the probe stays under what any layout will hold.
    let on_host = (real_bytes / rank.mesh.size() as u64).max(LEAST_HOST_BYTES).min(memory / 2);
    let (weights, bytes) = match rank.host_use {
        HostUse::CoresAndMemory { threads } => (threads * WEIGHTS_FOR_A_THREAD, on_host),
        HostUse::Memory => (WEIGHTS_FOR_A_THREAD, on_host),
        HostUse::Nothing => (WEIGHTS_FOR_A_GPU, memory / 2),
    };
    (weights.min((bytes / MOST_BYTES_OF_A_WEIGHT) as usize), bytes)
}

struct Probe<'a> {
    device: &'a Device,
    dtype: DType,
    is_dpo: bool,
    /// Of the run's average sample.
    len: usize,
    batch_size: usize,
    most_bytes: u64,
}

/// The seconds of a forward and a backward pass that did so much work.
#[derive(Clone, Copy)]
struct Timing {
    work: f64,
    seconds: [f64; 2],
}

impl Probe<'_> {
    /// The seconds of the real part that `miniature` stands for.
    fn time_part(&self, miniature: &Miniature, duration: Duration) -> Result<PartSeconds> {
        let Miniature { model, classes, work, real_work } = miniature;
        MixedPrecision::new(self.dtype).apply(model)?;
        let loss = |[samples, len]: [usize; 2]| {
            let rows = if self.is_dpo { 2 * samples } else { samples };
            let ids = Vec::from_iter((0..rows * len).map(|at| (at * 7 % classes) as u32));
            let ids = &Tensor::from_ids(self.device, &ids, &[rows, len])?;
            if !self.is_dpo {
                return model.loss_sum(ids, ids);
            }
            let reference = no_grad(|| model.log_probs(ids, ids))?;
            model.log_probs(ids, ids)?.sub(&reference)?.sum()
        };
        let timings = self.time_two_sizes(&loss, duration)?.map(|([samples, len], seconds)| {
            Timing { work: (samples * len) as f64 * work.per_token(len), seconds }
        });
        Ok(fit(timings, real_work.weights / work.weights, real_work.per_token(self.len)))
    }

    /// The classifier is small, so it is timed whole. Its blocks count as part of its output layer.
    fn time_classifier(&self, inputs: &Inputs, duration: Duration) -> Result<MeasuredSpeed> {
        let (model, data) = (inputs.source.config.build(self.device)?.layer, &inputs.data.training);
        MixedPrecision::new(self.dtype).apply(&model)?;
        let loss = |[samples, _]: [usize; 2]| {
            let images = (0..samples).map(|_| data.sample(0)).collect::<Result<_>>()?;
            let batch = data.collate(self.device, images, &data.batch_info(&mut (0..1))?)?;
            model.forward(&batch.inputs)?.cross_entropy_each(&batch.targets)?.sum()
        };
        let timings = self.time_two_sizes(&loss, duration)?;
        let timings =
            timings.map(|([samples, _], seconds)| Timing { work: samples as f64, seconds });
        Ok(MeasuredSpeed {
            output: fit(timings, 1.0, 1.0),
            optimizer_seconds_per_parameter: self.time_optimizer(&model, duration / 10)?,
            ..MeasuredSpeed::default()
        })
    }

    /// The shapes of a small and a large micro-batch, each with the seconds of its passes.
    fn time_two_sizes(
        &self,
        loss: &dyn Fn([usize; 2]) -> Result<Tensor>,
        duration: Duration,
    ) -> Result<[([usize; 2], [f64; 2]); 2]> {
        let passes = |shape: [usize; 2]| {
            let (loss, forward) = self.timed(|| loss(shape))?;
            self.timed(|| loss.backward()).map(|((), backward)| [forward, backward])
        };
        let large @ [samples, len] = self.largest_shape(&passes, duration / 3)?;
        let small = if samples > 1 { [1, len] } else { [1, len.div_ceil(4)] };
        if !self.is_cpu() {
            passes(small)?;
        }
        let (mut of_small, mut of_large, window) = (Vec::new(), Vec::new(), duration / WINDOWS);
        for _ in 0..WINDOWS {
            of_large.push(mean_seconds(|| passes(large), window / 2)?);
            of_small.push(mean_seconds(|| passes(small), window / 4)?);
        }
        Ok([(small, median(of_small)), (large, median(of_large))])
    }

    /// The largest micro-batch whose passes take at most about `longest`, within the memory limit.
    fn largest_shape(
        &self,
        passes: &dyn Fn([usize; 2]) -> Result<[f64; 2]>,
        longest: Duration,
    ) -> Result<[usize; 2]> {
        let most_tokens = self.batch_size.saturating_mul(self.len).min(MOST_TOKENS);
        let shape_of = |tokens: usize| [(tokens / self.len).max(1), tokens.min(self.len)];
        let mut shape = shape_of(FIRST_TOKENS.min(most_tokens));
        // The first pass also makes the weights and their gradients.
        passes(shape)?;
        loop {
            if !self.is_cpu() {
                // A GPU compiles and tunes its kernels for each new shape.
                passes(shape)?;
            }
            self.device.reset_peak_memory();
            let seconds: f64 = passes(shape)?.iter().sum();
            let memory = self.device.memory();
            let room = self.most_bytes.saturating_sub(memory.current_bytes as u64) as f64;
            let passing = memory.peak_bytes.saturating_sub(memory.current_bytes).max(1) as f64;
            let growth = GROWTH.min(longest.as_secs_f64() / seconds).min(room / passing);
            let tokens = shape[0] * shape[1];
            let next = shape_of(((tokens as f64 * growth) as usize).clamp(1, most_tokens));
            if 2 * next[0] * next[1] < 3 * tokens {
                return Ok(shape);
            }
            shape = next;
        }
    }

    /// The seconds for each element of the parameters of `model` that train. They have gradients.
    fn time_optimizer(&self, model: &Layer, duration: Duration) -> Result<f64> {
        let params = Vec::from_iter(model.parameters().into_iter().filter(Param::is_trainable));
        let mut optimizer = AdamW::new(params.clone(), 0.0);
        let mut update = || {
            let clip_and_step = || clip_grad_norm(&params, 1.0).and_then(|_| optimizer.step());
            self.timed(clip_and_step).map(|((), seconds)| [seconds])
        };
        // The first step also makes the averages.
        update()?;
        let [seconds] = mean_seconds(update, duration)?;
        Ok(seconds / params.iter().map(Param::numel).sum::<usize>().max(1) as f64)
    }

    fn timed<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let (started, result) = (Instant::now(), work()?);
        self.device.synchronize().map(|()| (result, started.elapsed().as_secs_f64()))
    }

    fn is_cpu(&self) -> bool {
        matches!(self.device.footprint(), Footprint::Cpu { .. })
    }
}

/// The mean, and not the best, of as many rounds as fill `duration`. A CPU quota or another program
/// will take its share of the run's time too.
fn mean_seconds<const N: usize>(
    mut round: impl FnMut() -> Result<[f64; N]>,
    duration: Duration,
) -> Result<[f64; N]> {
    let (started, mut sums, mut count) = (Instant::now(), [0.0; N], 0);
    while count == 0 || count < MOST_PASSES && started.elapsed() < duration {
        sums.iter_mut().zip(round()?).for_each(|(sum, seconds)| *sum += seconds);
        count += 1;
    }
    Ok(sums.map(|sum| sum / count as f64))
}

/// The forward and backward seconds whose sum is the middle one.
fn median(mut timings: Vec<[f64; 2]>) -> [f64; 2] {
    timings.sort_by(|a, b| (a[0] + a[1]).total_cmp(&(b[0] + b[1])));
    timings[timings.len() / 2]
}

/// The line through two timings, for a part with `size` times their weights, in which a token is
/// `work_per_token`. Noise makes neither of its terms negative.
fn fit([small, large]: [Timing; 2], size: f64, work_per_token: f64) -> PartSeconds {
    let [of_small, of_large] = [small, large].map(|timing| timing.seconds.iter().sum::<f64>());
    let proportional = (of_small + of_large) / (small.work + large.work);
    let slope = (of_large - of_small) / (large.work - small.work);
    let (fixed, rate) = match slope {
        // A GPU that the large micro-batch does not fill takes as long for both.
        _ if slope <= proportional / 10.0 => (of_large * 0.9, of_large * 0.1 / large.work),
        _ if slope < proportional => (of_large - slope * large.work, slope),
        _ => (0.0, proportional),
    };
    let [forward, backward] = [0, 1].map(|pass| {
        let share = (small.seconds[pass] + large.seconds[pass]) / (of_small + of_large);
        PassSeconds { fixed: share * fixed * size, per_token: share * rate * work_per_token }
    });
    PartSeconds { forward, backward }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fixed seconds and those of a token, after timings of 100 and 400 tokens.
    fn line(small: f64, large: f64, size: f64) -> [f64; 2] {
        let timing = |work, total: f64| Timing { work, seconds: [0.25 * total, 0.75 * total] };
        let PartSeconds { forward, backward } =
            fit([timing(100.0, small), timing(400.0, large)], size, size);
        assert!((backward.for_tokens(7.0) / forward.for_tokens(7.0) - 3.0).abs() < 1e-9);
        [forward.fixed, forward.per_token].map(|seconds| (4e6 * seconds).round() / 1e6)
    }

    #[test]
    fn two_timings_give_a_fixed_part_and_one_for_each_token_and_neither_is_negative() {
        assert_eq!(line(3.0, 6.0, 1.0), [2.0, 0.01]);
        assert_eq!(line(3.0, 6.0, 5.0), [10.0, 0.05]);
        assert_eq!(line(0.5, 4.5, 1.0), [0.0, 0.01]);
        assert_eq!(line(4.5, 4.0, 1.0), [3.6, 0.001]);
    }
}
