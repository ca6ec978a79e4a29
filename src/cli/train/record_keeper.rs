//! Chooses the one rank on each disk that writes a run's records there.

use std::fs::{self, File};
use std::io::ErrorKind;

use crate::Result;
use crate::checkpoint::staging::fresh_id;
use crate::train::{Consensus, LockedFolder};

/// Whether that is this rank, as it is for rank 0. Every rank calls it.
///
/// The lock alone does not tell: a network file system may give it to a rank on each host, or to all.
pub(super) fn keeps_records(folder: &LockedFolder, consensus: &Consensus) -> Result<bool> {
    let is_rank_0 = consensus.world.rank() == 0;
    if consensus.any([folder.holds_lock() && !is_rank_0])? == [false] {
        return Ok(is_rank_0);
    }
    let token = folder.path().join(format!(".keeper-{}", consensus.broadcast(&fresh_id())?));
    let is_taken = || File::create_new(&token).is_err_and(|e| e.kind() == ErrorKind::AlreadyExists);
    let keeps = consensus.in_turn(is_rank_0, || Ok(folder.holds_lock() && !is_taken()));
    fs::remove_file(&token).ok();
    keeps
}
