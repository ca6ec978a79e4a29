//! Batches parameters for the built-in rules, whose kernels update many at once, in place.

use super::rule::{Histories, Rule, Task, history_of};
use crate::{Result, Tensor};

/// One parameter's tensors in a kernel call.
pub(super) struct Update {
    pub value: Tensor,
    pub gradient: Tensor,
    /// The rule's running averages, each shaped like `value`.
    pub moments: Vec<Tensor>,
}

/// The settings that all [`Update`]s of one kernel call share.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Settings {
    pub learning_rate: f64,
    pub weight_decay: f64,
    pub gradient_scale: f32,
    /// The count of updates that these parameters have had, this one included.
    pub step: u64,
}

/// Calls `kernel` once for each set of tasks that share their settings and their device. It gets at
/// least one update.
pub(super) fn apply_fused(
    rule: &impl Rule,
    tasks: &[Task],
    histories: &mut Histories,
    kernel: impl Fn(Settings, &[Update]) -> Result<()>,
) -> Result<()> {
    let mut calls: Vec<(Settings, Vec<Update>)> = Vec::new();
    for &Task { ref param, learning_rate, weight_decay } in tasks {
        let Some((gradient, gradient_scale)) = param.unscaled_grad() else { continue };
        let history = history_of(rule, param, histories)?;
        // A state dict may still hold them.
        for moment in history.moments.iter_mut().filter(|moment| !moment.is_exclusive()) {
            *moment = moment.copied()?;
        }
        history.steps += 1;
        let settings =
            Settings { learning_rate, weight_decay, gradient_scale, step: history.steps };
        let value = param.local_value_to_update()?;
        let update = Update { value, gradient, moments: history.moments.clone() };
        let alike = |(other, updates): &&mut (Settings, Vec<Update>)| {
            *other == settings && updates[0].value.device() == param.device()
        };
        match calls.iter_mut().find(alike) {
            Some((_, updates)) => updates.push(update),
            None => calls.push((settings, vec![update])),
        }
    }
    calls.iter().try_for_each(|(settings, updates)| kernel(*settings, updates))
}
