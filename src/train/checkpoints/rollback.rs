//! Takes a resumed run back to before it diverged, if its learning rate has been lowered.

use super::dir::CheckpointDir;
use super::notes::SaveNotes;
use crate::Result;
use crate::train::consensus::Consensus;

/// Sets aside the checkpoints of a divergence, given the `notes` of the newest, which is of `step`.
/// Returns whether it did. Every rank calls it.
///
/// At the same rate the run would only diverge again, so it is left its chance to recover.
pub(in crate::train) fn roll_back(
    dir: &CheckpointDir,
    step: u64,
    notes: &SaveNotes,
    learning_rate: f64,
    consensus: &Consensus,
) -> Result<bool> {
    let Some(sign) = notes.health.divergence(step) else { return Ok(false) };
    let steps = consensus.union(dir.steps())?;
    let is_sound = |&&saved: &&u64| Some(saved) <= notes.health.last_sound_step() && saved < step;
    let finding = format!("the run had diverged by step {step}: {sign}");
    let Some(&good) = steps.iter().rfind(is_sound) else {
        consensus.warn(format!("{finding}; it has no checkpoint from before that"));
        return Ok(false);
    };
    if learning_rate >= notes.learning_rate {
        consensus
            .warn(format!("{finding}; a lower learning rate would take it back to step {good}"));
        return Ok(false);
    }
    // The newest goes last, so that after a kill the next resume does the rest.
    let mut later = steps.iter().filter(|&&later| later > good);
    consensus.agree(later.try_for_each(|&later| dir.set_aside(later, "diverged")))?;
    consensus.warn(format!(
        "{finding}; it goes back to step {good}, and the later checkpoints are now named \
         step-N.diverged"
    ));
    Ok(true)
}
