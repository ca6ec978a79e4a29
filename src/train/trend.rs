//! Tells whether a run's loss has risen and stayed up. New data does that too, so it is only a doubt.

use super::checkpoints::keys;
use crate::checkpoint::State;

/// The weights of a new step in the smoothed loss and in the jitter.
const LOSS_SMOOTHING: f64 = 0.1;
const JITTER_SMOOTHING: f64 = 0.02;
/// A rise counts once it passes all of these: an amount, a part of the lowest loss, and so many jitters.
const LEAST_RISE: f64 = 0.5;
const LEAST_RELATIVE_RISE: f64 = 0.25;
const LEAST_RISE_IN_JITTERS: f64 = 2.5;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LossTrend {
    latest: f64,
    smoothed: f64,
    lowest_smoothed: f64,
    /// The mean change of the loss from one step to the next.
    jitter: f64,
    /// The latest step whose loss was near the lowest.
    calm_step: u64,
    has_risen: bool,
}

impl LossTrend {
    /// Counts one of the run's first steps, whose `count` losses have that `mean`.
    pub fn start(&mut self, step: u64, loss: f64, count: u64, mean: f64) {
        let jitter = match count {
            0 | 1 => 0.0,
            _ => self.jitter + ((loss - self.latest).abs() - self.jitter) / (count - 1) as f64,
        };
        let (smoothed, lowest_smoothed) = (mean, mean);
        *self = Self {
            latest: loss,
            smoothed,
            lowest_smoothed,
            jitter,
            calm_step: step,
            has_risen: false,
        };
    }

    pub fn count(&mut self, step: u64, loss: f64) {
        let margin = LEAST_RISE
            .max(LEAST_RELATIVE_RISE * self.lowest_smoothed.abs())
            .max(LEAST_RISE_IN_JITTERS * self.jitter);
        self.smoothed += LOSS_SMOOTHING * (loss - self.smoothed);
        self.lowest_smoothed = self.lowest_smoothed.min(self.smoothed);
        let rise = self.smoothed - self.lowest_smoothed;
        if rise <= margin / 2.0 && loss - self.lowest_smoothed <= margin {
            (self.calm_step, self.has_risen) = (step, false);
        }
        self.has_risen |= rise > margin;
        // The swings of a run that is going wrong must not widen its margin.
        if !self.has_risen {
            let change = (loss - self.latest).abs().min(margin);
            self.jitter += JITTER_SMOOTHING * (change - self.jitter);
        }
        self.latest = loss;
    }

    /// The latest step whose weights are from before the rise, while that lasts.
    pub fn step_before_rise(&self) -> Option<u64> {
        // A step's loss is that of the weights which the step before it left.
        self.has_risen.then(|| self.calm_step.saturating_sub(1))
    }

    /// The rise in words, while it lasts.
    pub fn rise(&self) -> Option<String> {
        let Self { calm_step, smoothed, lowest_smoothed, .. } = self;
        self.has_risen.then(|| {
            format!(
                "the loss has been high since step {calm_step} (smoothed: {smoothed:.4}, up from \
                 {lowest_smoothed:.4})"
            )
        })
    }

    pub fn to_state(self) -> State {
        State::map([
            (keys::LATEST_LOSS, State::Float(self.latest)),
            (keys::SMOOTHED_LOSS, self.smoothed.into()),
            (keys::LOWEST_LOSS, self.lowest_smoothed.into()),
            (keys::JITTER, self.jitter.into()),
            (keys::CALM_STEP, self.calm_step.cast_signed().into()),
            (keys::HAS_RISEN, self.has_risen.into()),
        ])
    }

    pub fn from_state(state: &State) -> Option<Self> {
        let float = |key| state.get(key).and_then(State::as_float).ok().copied();
        let calm_step = *state.get(keys::CALM_STEP).and_then(State::as_integer).ok()?;
        Some(Self {
            latest: float(keys::LATEST_LOSS)?,
            smoothed: float(keys::SMOOTHED_LOSS)?,
            lowest_smoothed: float(keys::LOWEST_LOSS)?,
            jitter: float(keys::JITTER)?,
            calm_step: calm_step.try_into().ok()?,
            has_risen: *state.get(keys::HAS_RISEN).and_then(State::as_bool).ok()?,
        })
    }
}
