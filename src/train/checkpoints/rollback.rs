//! Takes a resumed run back to before it went wrong, if its learning rate has been lowered.

use super::dir::CheckpointDir;
use super::notes::SaveNotes;
use crate::Result;
use crate::train::consensus::Consensus;

/// Sets aside the checkpoints of a divergence, given the `notes` of the newest, which is of `step`.
/// Returns whether it did. Every rank calls it.
///
/// At the same rate the run would only diverge again, so it is left its chance to recover. A loss
/// that has merely risen may be due to the data, so it counts only if the rate had been raised.
pub(in crate::train) fn roll_back(
    dir: &CheckpointDir,
    step: u64,
    notes: &SaveNotes,
    learning_rate: f64,
    consensus: &Consensus,
) -> Result<bool> {
    let (health, divergence) = (&notes.health, notes.health.divergence(step));
    let diverged =
        divergence.as_ref().map(|sign| format!("the run had diverged by step {step}: {sign}"));
    let Some(finding) = diverged.or(health.trend.rise()) else { return Ok(false) };
    let steps = consensus.union(dir.steps())?;
    let newest_up_to = |sound: Option<u64>| {
        steps.iter().copied().rfind(|&saved| Some(saved) <= sound && saved < step)
    };
    let before_rise = newest_up_to(health.trend.step_before_rise());
    let earlier =
        before_rise.map(|good| SaveNotes::read(&dir.path(good), consensus)).transpose()?;
    // The checkpoints of earlier releases have no rate.
    let was_raised = earlier
        .is_some_and(|good| 0.0 < good.learning_rate && good.learning_rate < notes.learning_rate);
    let before_divergence = newest_up_to(divergence.and(health.last_sound_step()));
    let Some(good) = before_rise.filter(|_| was_raised).or(before_divergence) else {
        consensus.warn(match before_rise {
            Some(good) => format!(
                "{finding}; to go back to step {good}, move the later checkpoints away and resume"
            ),
            None => format!("{finding}; the run has no checkpoint from before that"),
        });
        return Ok(false);
    };
    if learning_rate >= notes.learning_rate {
        consensus
            .warn(format!("{finding}; a lower learning rate would take it back to step {good}"));
        return Ok(false);
    }
    // A disk that missed a rollback returns with the old saves, while the others have gone on well.
    let is_of_new_try = |saved: u64| {
        SaveNotes::on_this_disk(&dir.path(saved)).is_some_and(|own| {
            own.learning_rate < notes.learning_rate && own.health.sound_steps().is_empty()
        })
    };
    // The newest goes last, so that after a kill the next resume does the rest.
    let mut later = steps.iter().filter(|&&later| later > good && !is_of_new_try(later));
    consensus.agree(later.try_for_each(|&later| dir.set_aside(later, "diverged")))?;
    let newest = consensus.union(dir.steps())?.pop().unwrap_or(good);
    consensus.warn(format!(
        "{finding}; it goes back to step {newest}, and the later checkpoints are now named \
         step-N.diverged"
    ));
    Ok(true)
}
