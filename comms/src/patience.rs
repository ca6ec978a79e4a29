//! The length of a wait, and when to speak of it.

use std::time::Duration;

const LONGEST_TICK: Duration = Duration::from_secs(1);
const LATEST_FIRST_NOTE: Duration = Duration::from_secs(60);

/// It counts ticks and not time, so a process that is suspended has not waited meanwhile.
pub(crate) struct Patience {
    tick: Duration,
    waited: Duration,
    next_note: Duration,
}

impl Patience {
    /// For a wait that may fail after `limit`.
    pub fn new(limit: Duration) -> Self {
        let tick = (limit / 20).clamp(Duration::from_millis(1), LONGEST_TICK);
        Self { tick, waited: Duration::ZERO, next_note: (limit / 2).clamp(tick, LATEST_FIRST_NOTE) }
    }

    pub fn tick(&self) -> Duration {
        self.tick
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Tells whether a note is due, as it is each time that the wait has doubled.
    pub fn count_tick(&mut self) -> bool {
        self.waited += self.tick;
        let is_due = self.waited >= self.next_note;
        if is_due {
            self.next_note *= 2;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_come_at_growing_intervals() {
        let mut patience = Patience::new(Duration::from_secs(600));
        let seconds = Vec::from_iter((1..=1000).filter(|_| patience.count_tick()));
        assert_eq!(seconds, [60, 120, 240, 480, 960]);
    }
}
