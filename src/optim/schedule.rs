//! How the learning rate changes over a run.

/// A linear warm-up, and then a constant or falling rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    warmup: u64,
    decay: Decay,
    /// The share of the full rate that the decay falls to. As bits, so that the type is `Eq`.
    floor_bits: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Decay {
    None,
    Cosine { last_step: u64 },
    Linear { steps_before: u64, length: u64 },
}

impl Schedule {
    /// Rises to the full rate at step `warmup`, and stays there.
    pub fn constant(warmup: u64) -> Self {
        Self { warmup, decay: Decay::None, floor_bits: 0f64.to_bits() }
    }

    /// Rises to the full rate at step `warmup`. From the next step it falls along half a cosine, to
    /// a tenth at step `steps`.
    pub fn cosine(warmup: u64, steps: u64) -> Self {
        Self { decay: Decay::Cosine { last_step: steps }, ..Self::constant(warmup) }.min_factor(0.1)
    }

    /// Rises to the full rate at step `warmup`. From the next step it falls along a line that
    /// reaches 0 just after step `steps`, as in transformers.
    pub fn linear(warmup: u64, steps: u64) -> Self {
        Self::warmup_stable_decay(warmup, steps, steps)
    }

    /// Stays at the full rate after the warm-up, and falls as [`linear`](Self::linear) does over the
    /// last `decay_steps` of the `steps`. The decay never starts within the warm-up.
    pub fn warmup_stable_decay(warmup: u64, decay_steps: u64, steps: u64) -> Self {
        let length = decay_steps.min(steps.saturating_sub(warmup));
        let decay = Decay::Linear { steps_before: steps - length, length };
        Self { decay, ..Self::constant(warmup) }
    }

    /// Sets the share of the full rate that the decay falls to.
    #[must_use]
    pub fn min_factor(self, factor: f64) -> Self {
        Self { floor_bits: factor.to_bits(), ..self }
    }

    /// The share of the full rate at `step`, counted from 1.
    pub fn factor(&self, step: u64) -> f64 {
        if step <= self.warmup {
            return step as f64 / self.warmup.max(1) as f64;
        }
        let floor = f64::from_bits(self.floor_bits);
        let progress = |taken: u64, span: u64| (taken as f64 / span.max(1) as f64).min(1.0);
        match self.decay {
            Decay::None => 1.0,
            Decay::Cosine { last_step } => {
                let span = last_step.saturating_sub(self.warmup + 1);
                let angle = std::f64::consts::PI * progress(step - self.warmup - 1, span);
                floor + 0.5 * (1.0 - floor) * (1.0 + angle.cos())
            }
            Decay::Linear { steps_before, length } => {
                1.0 - (1.0 - floor) * progress((step - 1).saturating_sub(steps_before), length)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Schedule;

    #[test]
    fn cosine_runs_from_the_full_rate_after_warmup_to_a_tenth() {
        let factors = [1, 2, 3, 4, 5, 9].map(|step| Schedule::cosine(2, 5).factor(step));
        for (factor, expected) in factors.into_iter().zip([0.5, 1.0, 1.0, 0.55, 0.1, 0.1]) {
            assert!((factor - expected).abs() < 1e-12, "{factors:?}");
        }
        assert_eq!(Schedule::cosine(0, 1).factor(1), 1.0);
        assert_eq!(Schedule::constant(0).factor(100), 1.0);
    }

    /// Steps 3 to 10 of transformers' `get_linear_schedule_with_warmup`, `get_wsd_schedule` with a
    /// linear decay, and `get_cosine_with_min_lr_schedule_with_warmup` for one step fewer.
    #[test]
    fn the_decays_are_those_of_transformers() {
        let wsd = Schedule::warmup_stable_decay(2, 4, 10).min_factor(0.2);
        let cosine = Schedule::cosine(2, 10).min_factor(0.5);
        for (schedule, expected) in [
            (Schedule::linear(2, 10), [1.0, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125]),
            (wsd, [1.0, 1.0, 1.0, 1.0, 1.0, 0.8, 0.6, 0.4]),
            (cosine, [1.0, 0.975242, 0.905872, 0.80563, 0.69437, 0.594128, 0.524758, 0.5]),
        ] {
            for (step, expected) in (3..).zip(expected) {
                assert!((schedule.factor(step) - expected).abs() < 1e-6, "{schedule:?} at {step}");
            }
        }
        assert_eq!(Schedule::warmup_stable_decay(2, 99, 10), Schedule::linear(2, 10));
    }
}
