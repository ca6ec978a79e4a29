//! How the learning rate changes over a run.

/// A linear warm-up, and then a constant or falling rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    warmup: u64,
    /// The step at which the cosine ends, if there is one.
    last: Option<u64>,
}

impl Schedule {
    /// Rises to the full rate at step `warmup`, and stays there.
    pub fn constant(warmup: u64) -> Self {
        Self { warmup, last: None }
    }

    /// Rises to the full rate at step `warmup`. From the next step it falls along half a cosine, to
    /// a tenth at step `steps`.
    pub fn cosine(warmup: u64, steps: u64) -> Self {
        Self { warmup, last: Some(steps) }
    }

    /// The share of the full rate at `step`, counted from 1.
    pub fn factor(&self, step: u64) -> f64 {
        if step <= self.warmup {
            return step as f64 / self.warmup.max(1) as f64;
        }
        let Some(last) = self.last else { return 1.0 };
        let span = last.saturating_sub(self.warmup + 1).max(1);
        let progress = ((step - self.warmup - 1) as f64 / span as f64).min(1.0);
        0.1 + 0.45 * (1.0 + (std::f64::consts::PI * progress).cos())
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
}
