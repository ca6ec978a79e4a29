//! The checkpoint that a long run keeps unasked: when it is due, and its removal at the end.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use super::dir::{CHECKPOINTS, CheckpointDir};
use super::notes::rolling_steps;
use crate::Result;
use crate::durable::remove_folder;

/// Training goes on for at least this many times as long as the last save held it up.
const TRAINING_PER_PAUSE: u32 = 40;

/// The times between saves, which double from `first` up to `longest`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RollingIntervals {
    pub first: Duration,
    pub longest: Duration,
}

pub(super) struct RollingTimer {
    interval: Duration,
    longest: Duration,
    last_save: Instant,
    /// How long training has stood still for that save.
    pause: Duration,
}

impl RollingTimer {
    pub fn start(RollingIntervals { first, longest }: RollingIntervals) -> Self {
        Self { interval: first, longest, last_save: Instant::now(), pause: Duration::ZERO }
    }

    pub fn is_due(&self) -> bool {
        self.last_save.elapsed() >= self.interval.max(self.pause.saturating_mul(TRAINING_PER_PAUSE))
    }

    /// A save of any kind is starting.
    pub fn restart(&mut self) {
        let first = self.interval.saturating_mul(2).min(self.longest);
        *self = Self::start(RollingIntervals { first, longest: self.longest });
    }

    pub fn count_pause(&mut self, pause: Duration) {
        self.pause += pause;
    }
}

/// For a `run` whose model has been exported. One rank on each disk calls it.
pub(crate) fn remove_rolling_checkpoints(run: &Path, spared: Option<u64>) -> Result<()> {
    let dir = CheckpointDir::of_run(run);
    let mut steps = rolling_steps(&dir)?;
    steps.retain(|&step| Some(step) != spared);
    let retired = dir.retire(&steps)?;
    retired.iter().try_for_each(|path| remove_folder(path))?;
    // It stays if it holds anything else.
    fs::remove_dir(run.join(CHECKPOINTS)).ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_that_held_training_up_puts_the_next_one_off() {
        let at_once = RollingIntervals { first: Duration::ZERO, longest: Duration::ZERO };
        let mut timer = RollingTimer::start(at_once);
        assert!(timer.is_due());
        timer.count_pause(Duration::from_secs(10));
        assert!(!timer.is_due());
        timer.restart();
        assert!(timer.is_due());
    }
}
