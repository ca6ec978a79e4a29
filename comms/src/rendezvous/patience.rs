//! How long the steps of a rendezvous wait, and when they say so.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Job, notice};

/// Enough for TCP to send a lost first packet again, which it does after a second.
const SHORTEST_PROBE: Duration = Duration::from_millis(1500);
const FIRST_NOTE: Duration = Duration::from_secs(10);

/// Each limit leaves the one before it time to report.
pub(super) struct Limits {
    /// For a port to answer.
    pub probe: Duration,
    /// For a rank to report on the ports.
    pub report: Duration,
    /// For the coordinator to say anything.
    pub silence: Duration,
}

impl Limits {
    pub fn of(job: &Job) -> Self {
        let probe = job.liveness.mul_f64(0.4).max(SHORTEST_PROBE);
        Self { probe, report: probe * 3 / 2, silence: probe * 2 }
    }
}

/// `None` if `work` takes over `limit`. It counts naps, so a job that is suspended loses only one.
pub(super) async fn patiently<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    const NAPS: u32 = 20;
    let napping = async {
        for _ in 0..NAPS {
            sleep(limit / NAPS).await;
        }
    };
    tokio::select! { biased; outcome = work => Some(outcome), () = napping => None }
}

/// Tells the user of a long wait, ever less often, and once for each machine.
pub(super) struct Reminder {
    started: Instant,
    due: Duration,
}

impl Reminder {
    pub fn new(job: &Job) -> Self {
        let speaks = job.local_rank == 0;
        let first = FIRST_NOTE.min(job.join_timeout / 2);
        Self { started: Instant::now(), due: if speaks { first } else { Duration::MAX } }
    }

    pub fn waiting_for(&mut self, whom: impl std::fmt::Display) {
        let waited = self.started.elapsed();
        if waited >= self.due {
            self.due = waited * 3;
            notice::note(&format!("waiting for {whom}, after {} s", waited.as_secs()));
        }
    }
}
