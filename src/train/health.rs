//! Tells whether a run is diverging, and up to which step its weights were sound.

use super::checkpoints::keys;
use super::consensus::Consensus;
use super::report::StepReport;
use super::trend::LossTrend;
use crate::checkpoint::State;
use crate::nn::Param;
use crate::{DType, Result, Tensor};

/// The first steps of a run, whose mean loss later ones are judged by.
const BASELINE_STEPS: u64 = 10;
/// A loss has exploded once it is above the baseline by the baseline again, and by this at least.
const LEAST_LOSS_RISE: f64 = 5.0;
/// It must also be so many times that of an untrained model, since new data may well cost that.
const UNTRAINED_LOSS_FACTOR: f64 = 2.0;
/// For a model with no vocabulary.
const ASSUMED_VOCABULARY_SIZE: usize = 100_000;
/// Fewer bad steps in a row are a spike.
const DIVERGING_STEPS: u64 = 3;
/// Weights have exploded once their RMS has grown by this factor, and past `LEAST_EXPLODED_RMS`.
const WEIGHT_GROWTH: f64 = 100.0;
const LEAST_EXPLODED_RMS: f64 = 10.0;

/// The same on every rank. Checkpoints store it, so a resume goes on judging alike.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Health {
    baseline_loss: f64,
    baseline_steps: u64,
    /// The first of the latest steps, if these were all skipped or had an exploded loss.
    first_bad_step: Option<u64>,
    skipped_steps: u64,
    /// The latest step at which the weights were measured and had not exploded, and their RMS.
    sound_weights: Option<(u64, f64)>,
    /// The latest measure of the weights, if they had exploded.
    exploded_rms: Option<f64>,
    pub trend: LossTrend,
}

impl Health {
    pub fn count_step(&mut self, report: &StepReport, vocabulary_size: Option<usize>) {
        let (step, loss) = (report.step, f64::from(report.loss));
        let is_first = self.baseline_steps == 0;
        let rise = if is_first { 0.0 } else { loss - self.baseline_loss };
        let rise_limit = LEAST_LOSS_RISE.max(self.baseline_loss.abs());
        let untrained_loss = (vocabulary_size.unwrap_or(ASSUMED_VOCABULARY_SIZE) as f64).ln();
        let ceiling = (self.baseline_loss + rise_limit).max(UNTRAINED_LOSS_FACTOR * untrained_loss);
        let is_void = report.skipped || !loss.is_finite();
        self.skipped_steps += u64::from(report.skipped);
        let is_bad = is_void || !is_first && loss > ceiling;
        self.first_bad_step = is_bad.then(|| self.first_bad_step.unwrap_or(step));
        if is_void || report.targets == 0 {
            return;
        }
        // A loss on its way up must not take the baseline with it.
        if self.trend.counted() < BASELINE_STEPS && rise < rise_limit / 2.0 {
            self.baseline_steps += 1;
            self.baseline_loss += (loss - self.baseline_loss) / self.baseline_steps as f64;
        }
        // One huge spike must not leave a doubt for hundreds of steps.
        self.trend.count(step, if is_first { loss } else { loss.min(ceiling) });
    }

    pub fn has_measured_weights(&self) -> bool {
        self.sound_weights.is_some()
    }

    /// Notes the weights' `rms` after `step`. A run that started with a NaN is judged by its losses alone.
    pub fn count_weights(&mut self, step: u64, rms: f64) {
        let has_exploded = |(_, earlier): (u64, f64)| {
            earlier.is_finite()
                && (rms.is_nan() || rms > LEAST_EXPLODED_RMS.max(WEIGHT_GROWTH * earlier))
        };
        self.exploded_rms = self.sound_weights.is_some_and(has_exploded).then_some(rms);
        if self.exploded_rms.is_none() {
            self.sound_weights = Some((step, rms));
        }
    }

    /// Whether training has made a weight infinite or NaN, or so large that its square is.
    pub fn has_infinite_weights(&self) -> bool {
        self.exploded_rms.is_some_and(|rms| !rms.is_finite())
    }

    /// The latest step whose weights are known to be sound, if later ones show signs of divergence.
    pub fn last_sound_step(&self) -> Option<u64> {
        // A step's loss is that of the weights which the step before it left.
        let by_loss = self.first_bad_step.map(|step| step.saturating_sub(2));
        let by_weights = self.exploded_rms.and(self.sound_weights).map(|(step, _)| step);
        by_loss.into_iter().chain(by_weights).min()
    }

    /// The steps to which the run may have to go back: from before a divergence, and before a rise.
    pub fn sound_steps(&self) -> Vec<u64> {
        self.last_sound_step().into_iter().chain(self.trend.step_before_rise()).collect()
    }

    /// The sign, in words, that the run has diverged by `step`.
    pub fn divergence(&self, step: u64) -> Option<String> {
        let is_lasting = |&first: &u64| {
            let bad_steps = (step + 1).saturating_sub(first);
            bad_steps >= DIVERGING_STEPS || 2 * bad_steps > step
        };
        if self.has_infinite_weights() {
            Some(format!("the weights are not finite after step {step}"))
        } else if 2 * self.skipped_steps > step {
            Some(format!("no gradient was finite in {} of the {step} steps", self.skipped_steps))
        } else if let Some(first) = self.first_bad_step.filter(is_lasting) {
            Some(format!(
                "from step {first} on, the loss was far above the {:.4} of the first steps, or no \
                 gradient was finite",
                self.baseline_loss
            ))
        } else {
            let ((since, earlier), rms) = self.sound_weights.zip(self.exploded_rms)?;
            Some(format!(
                "the weights' RMS has grown from {earlier:.2e} at step {since} to {rms:.2e}"
            ))
        }
    }

    pub fn to_state(self) -> State {
        let count = |count: u64| State::Integer(count.cast_signed());
        let entries = [
            (keys::BASELINE_LOSS, Some(self.baseline_loss.into())),
            (keys::BASELINE_STEPS, Some(count(self.baseline_steps))),
            (keys::FIRST_BAD_STEP, self.first_bad_step.map(count)),
            (keys::SKIPPED_STEPS, Some(count(self.skipped_steps))),
            (keys::WEIGHTS_STEP, self.sound_weights.map(|(step, _)| count(step))),
            (keys::WEIGHTS_RMS, self.sound_weights.map(|(_, rms)| rms.into())),
            (keys::EXPLODED_RMS, self.exploded_rms.map(State::Float)),
            (keys::TREND, Some(self.trend.to_state())),
        ];
        State::map(entries.into_iter().filter_map(|(key, value)| Some((key, value?))))
    }

    /// What `state` lacks is as at the start of a run.
    pub fn from_state(state: &State) -> Self {
        let count =
            |key| u32::try_from(*state.get(key).ok()?.as_integer().ok()?).ok().map(u64::from);
        let float = |key| state.get(key).ok()?.as_float().ok().copied();
        Self {
            baseline_loss: float(keys::BASELINE_LOSS).unwrap_or_default(),
            baseline_steps: count(keys::BASELINE_STEPS).unwrap_or_default(),
            first_bad_step: count(keys::FIRST_BAD_STEP),
            skipped_steps: count(keys::SKIPPED_STEPS).unwrap_or_default(),
            sound_weights: count(keys::WEIGHTS_STEP).zip(float(keys::WEIGHTS_RMS)),
            exploded_rms: float(keys::EXPLODED_RMS),
            trend: state.get(keys::TREND).ok().and_then(LossTrend::from_state).unwrap_or_default(),
        }
    }
}

/// The root mean square of the values that all ranks store of `params`. Every rank calls it.
pub(super) fn rms_over_ranks(params: &[Param], consensus: &Consensus) -> Result<f64> {
    let local = consensus.agree(squares_and_count(params))?;
    let all = consensus.world.exchange(bytemuck::bytes_of(&local))?;
    let sums = all.iter().filter_map(|bytes| bytemuck::try_pod_read_unaligned(bytes).ok());
    Ok(root_mean(sums.fold([0.0; 2], |[squares, count], [more_squares, more]: [f64; 2]| {
        [squares + more_squares, count + more]
    })))
}

/// The same for this rank's values alone.
pub(super) fn local_rms(params: &[Param]) -> Result<f64> {
    squares_and_count(params).map(root_mean)
}

fn root_mean([squares, count]: [f64; 2]) -> f64 {
    (squares / count.max(1.0)).sqrt()
}

fn squares_and_count(params: &[Param]) -> Result<[f64; 2]> {
    let mut values = params.iter().map(Param::local_value).collect::<Result<Vec<_>>>()?;
    values.retain(|value| value.numel() > 0);
    let Some(device) = values.first().map(Tensor::device) else { return Ok([0.0; 2]) };
    let sum = Tensor::uninitialized(device, DType::F32, &[])?;
    device.kernels().sum_squares(&Vec::from_iter(values.iter().map(Tensor::view)), sum.view())?;
    Ok([sum.item()?.into(), values.iter().map(Tensor::numel).sum::<usize>() as f64])
}
