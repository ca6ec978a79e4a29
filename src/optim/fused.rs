//! Batches parameters for the built-in rules, whose kernels update many at once, in place.

use super::rule::{ParamStates, ParamStep, Rule, state_of};
use crate::{Result, Tensor};

/// One parameter's tensors in a kernel call.
pub(super) struct KernelTensors {
    pub value: Tensor,
    pub gradient: Tensor,
    /// The rule's running averages, each shaped like `value`.
    pub moments: Vec<Tensor>,
}

/// The settings that all parameters of one kernel call share.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct StepHyperparameters {
    pub learning_rate: f64,
    pub weight_decay: f64,
    pub gradient_scale: f32,
    /// The count of updates that these parameters have had, this one included.
    pub step: u64,
}

/// Calls `kernel` once for each set of parameters that share their settings and their device. It
/// gets at least one parameter.
pub(super) fn apply_fused(
    rule: &impl Rule,
    steps: &[ParamStep],
    states: &mut ParamStates,
    kernel: impl Fn(StepHyperparameters, &[KernelTensors]) -> Result<()>,
) -> Result<()> {
    let mut calls: Vec<(StepHyperparameters, Vec<KernelTensors>)> = Vec::new();
    for &ParamStep { ref param, learning_rate, weight_decay } in steps {
        let Some((gradient, gradient_scale)) = param.unscaled_grad() else { continue };
        let state = state_of(rule, param, states)?;
        // A state dict may still hold them.
        for moment in state.moments.iter_mut().filter(|moment| !moment.is_exclusive()) {
            *moment = moment.copied()?;
        }
        state.steps += 1;
        let settings =
            StepHyperparameters { learning_rate, weight_decay, gradient_scale, step: state.steps };
        let value = param.local_value_to_update()?;
        let update = KernelTensors { value, gradient, moments: state.moments.clone() };
        let alike = |(other, updates): &&mut (StepHyperparameters, Vec<KernelTensors>)| {
            *other == settings && updates[0].value.device() == param.device()
        };
        match calls.iter_mut().find(alike) {
            Some((_, updates)) => updates.push(update),
            None => calls.push((settings, vec![update])),
        }
    }
    calls.iter().try_for_each(|(settings, updates)| kernel(*settings, updates))
}
