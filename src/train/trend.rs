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
/// Hard samples make a few steps high, and a run that has gone wrong all of them.
const LEAST_HIGH_STEPS: u64 = 5;
/// Until the loss has been calm after so many steps, its lowest value may be mere luck.
const SETTLING_STEPS: u64 = 10;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LossTrend {
    /// The count of losses, in all and up to `calm_step`.
    counted: u64,
    counted_when_calm: u64,
    latest: f64,
    smoothed: f64,
    lowest_smoothed: f64,
    /// The mean change of the loss from one step to the next.
    jitter: f64,
    /// That of `calm_step`, so that the swings of a run that is going wrong do not widen its margin.
    calm_jitter: f64,
    /// The latest step whose loss was near the lowest.
    calm_step: u64,
    has_risen: bool,
}

/// Moves `mean` to its `count`th value. It is the plain mean until `weight` is the larger share.
fn add_to_mean(mean: &mut f64, value: f64, count: u64, weight: f64) {
    *mean += weight.max((count as f64).recip()) * (value - *mean);
}

impl LossTrend {
    pub fn counted(&self) -> u64 {
        self.counted
    }

    pub fn count(&mut self, step: u64, loss: f64) {
        let is_first = self.counted == 0;
        if !is_first {
            let change = (loss - self.latest).abs();
            add_to_mean(&mut self.jitter, change, self.counted, JITTER_SMOOTHING);
        }
        (self.counted, self.latest) = (self.counted + 1, loss);
        add_to_mean(&mut self.smoothed, loss, self.counted, LOSS_SMOOTHING);

        let margin = LEAST_RISE
            .max(LEAST_RELATIVE_RISE * self.lowest_smoothed.abs())
            .max(LEAST_RISE_IN_JITTERS * self.calm_jitter);
        let [rise, smoothed_rise] = [loss, self.smoothed].map(|value| value - self.lowest_smoothed);
        let is_settled = self.counted_when_calm >= SETTLING_STEPS;
        let is_back = smoothed_rise <= margin / 2.0 && rise <= margin;
        // One easy sample does not undo a rise.
        let is_low = rise <= margin / 2.0 && !(self.has_risen && is_settled);
        if is_first || is_back || is_low {
            self.lowest_smoothed =
                if is_settled { self.lowest_smoothed.min(self.smoothed) } else { self.smoothed };
            (self.calm_step, self.counted_when_calm) = (step, self.counted);
            (self.calm_jitter, self.has_risen) = (self.jitter, false);
        }
        let high_steps = self.counted - self.counted_when_calm;
        self.has_risen |= smoothed_rise > margin && high_steps >= LEAST_HIGH_STEPS;
    }

    /// The latest step whose weights are from before the high losses, if the latest loss is one.
    pub fn step_before_high_losses(&self) -> Option<u64> {
        // A step's loss is that of the weights which the step before it left.
        (self.counted > self.counted_when_calm).then(|| self.calm_step.saturating_sub(1))
    }

    /// The same once they amount to a rise.
    pub fn step_before_rise(&self) -> Option<u64> {
        self.step_before_high_losses().filter(|_| self.has_risen)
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
            (keys::CALM_JITTER, self.calm_jitter.into()),
            (keys::COUNTED, self.counted.cast_signed().into()),
            (keys::COUNTED_WHEN_CALM, self.counted_when_calm.cast_signed().into()),
            (keys::CALM_STEP, self.calm_step.cast_signed().into()),
            (keys::HAS_RISEN, self.has_risen.into()),
        ])
    }

    pub fn from_state(state: &State) -> Option<Self> {
        let float = |key| state.get(key).and_then(State::as_float).ok().copied();
        let count = |key| u64::try_from(*state.get(key).and_then(State::as_integer).ok()?).ok();
        let (calm_step, jitter) = (count(keys::CALM_STEP)?, float(keys::JITTER)?);
        let has_risen = *state.get(keys::HAS_RISEN).and_then(State::as_bool).ok()?;
        // Earlier releases stored neither the counts nor the calm jitter.
        let counted = count(keys::COUNTED).unwrap_or(calm_step + u64::from(has_risen));
        Some(Self {
            counted,
            counted_when_calm: count(keys::COUNTED_WHEN_CALM).unwrap_or(calm_step).min(counted),
            latest: float(keys::LATEST_LOSS)?,
            smoothed: float(keys::SMOOTHED_LOSS)?,
            lowest_smoothed: float(keys::LOWEST_LOSS)?,
            calm_jitter: float(keys::CALM_JITTER).unwrap_or(jitter),
            jitter,
            calm_step,
            has_risen,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::RngExt;
    use proptest::test_runner::{RngAlgorithm, TestRng};

    use super::*;

    /// It is stored and read back after each step, as if the run were resumed there.
    fn after(losses: impl IntoIterator<Item = f64>) -> LossTrend {
        (1..).zip(losses).fold(LossTrend::default(), |mut trend, (step, loss)| {
            trend.count(step, loss);
            LossTrend::from_state(&trend.to_state()).unwrap()
        })
    }

    #[test]
    fn a_blow_up_in_the_first_steps_lasts_until_the_loss_is_back() {
        let blown_up = [0.2, 11.0, 9.0, 4.0, 6.0, 2.6].into_iter().chain([2.5; 50]);
        assert_eq!(after(blown_up.clone()).step_before_rise(), Some(0));
        assert_eq!(after(blown_up.chain([0.3])).rise(), None);
    }

    #[test]
    fn a_slow_rise_names_one_step_from_its_first_sign_on() {
        let up_to = |steps: u32| after((0..steps).map(|step| 0.3 + f64::from(step) / 200.0));
        let first_sign = (1..300).map(up_to).find(|trend| trend.counted > trend.counted_when_calm);
        let first_sign = first_sign.unwrap();
        assert_eq!(first_sign.step_before_rise(), None);
        assert_eq!(up_to(300).step_before_rise(), first_sign.step_before_high_losses());
    }

    #[test]
    fn hard_samples_among_easy_ones_are_no_rise() {
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]);
        for share in [0.02, 0.1, 0.25, 0.6].repeat(10) {
            let losses = (0..300).map(|_| if random.random_bool(share) { 6.0 } else { 0.02 });
            assert_eq!(after(losses).rise(), None, "{share}");
        }
    }

    #[test]
    fn a_doubt_that_an_earlier_release_stored_goes_on() {
        let State::Map(mut stored) = after([[0.2; 20], [3.0; 20]].concat()).to_state() else {
            panic!("a trend is a map");
        };
        for key in [keys::COUNTED, keys::COUNTED_WHEN_CALM, keys::CALM_JITTER] {
            stored.remove(key).unwrap();
        }
        let trend = LossTrend::from_state(&State::Map(stored)).unwrap();
        assert_eq!(trend.step_before_rise(), Some(19));
    }
}
