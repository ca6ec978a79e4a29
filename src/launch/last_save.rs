//! Tells the launcher when a rank wants time to save after its job has failed.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use gradmesh_comms::Job;

static CLAIMS: AtomicUsize = AtomicUsize::new(0);

/// While one lives, this process will save if its job fails.
#[cfg(feature = "trainer")]
pub(crate) struct LastSaveClaim(());

#[cfg(feature = "trainer")]
impl LastSaveClaim {
    pub fn new() -> Self {
        CLAIMS.fetch_add(1, SeqCst);
        Self(())
    }
}

#[cfg(feature = "trainer")]
impl Drop for LastSaveClaim {
    fn drop(&mut self) {
        CLAIMS.fetch_sub(1, SeqCst);
    }
}

pub(super) fn announce_if_claimed(job: &Job) {
    if CLAIMS.load(SeqCst) > 0 {
        job.announce_last_save();
    }
}
