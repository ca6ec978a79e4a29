//! The beats by which ranks, and launchers too, measure each other's silence.

use std::time::Duration;

use tokio::time::{Interval, MissedTickBehavior, interval};

pub(crate) const LONGEST_BEAT: Duration = Duration::from_secs(1);
/// The share of the liveness limit after which a silent peer is lost. The rest is for telling all.
pub(crate) const SILENT_SHARE: f64 = 0.7;

pub(crate) fn beat_for(liveness: Duration) -> Duration {
    (liveness / 20).min(LONGEST_BEAT)
}

/// Whoever counts its ticks, and not time, wakes up unharmed if the job is suspended as a whole.
pub(crate) fn ticks(period: Duration) -> Interval {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}
