//! The interface between an [`Optimizer`](super::Optimizer) and its arithmetic.

use std::collections::HashMap;

use crate::error::ensure;
use crate::nn::Param;
use crate::{Result, Tensor};

/// The arithmetic of one kind of optimizer. It is for bounds, as in `Optimizer<impl Rule>`.
///
/// To write a rule, implement [`UpdateRule`](super::UpdateRule), which gives a type this trait.
pub trait Rule {
    #[doc(hidden)]
    fn check(&self) -> Result<()>;

    /// The names of the tensors that it keeps for `param`.
    #[doc(hidden)]
    fn moment_names(&self, param: &Param) -> Vec<String>;

    /// Updates the parameter of each step, and its state. All ranks have the same steps in order.
    #[doc(hidden)]
    fn apply(&self, steps: &[ParamStep], states: &mut ParamStates) -> Result<()>;
}

/// A parameter that has a gradient, with the settings of its group.
pub struct ParamStep {
    pub(super) param: Param,
    /// With the schedule's factor.
    pub(super) learning_rate: f64,
    pub(super) weight_decay: f64,
}

/// An optimizer's state for one parameter.
#[derive(Default)]
pub struct ParamState {
    pub(crate) steps: u64,
    /// One for each of [`Rule::moment_names`], shaped like this rank's shard.
    pub(crate) moments: Vec<Tensor>,
}

/// By the parameters' ids.
pub type ParamStates = HashMap<*const (), ParamState>;

/// The state of `param`. At its first step, that is made with moments of zeros.
pub(super) fn state_of<'a>(
    rule: &impl Rule,
    param: &Param,
    states: &'a mut ParamStates,
) -> Result<&'a mut ParamState> {
    let state = states.entry(param.id()).or_default();
    for _ in state.moments.len()..rule.moment_names(param).len() {
        state.moments.push(Tensor::zeros(param.device(), &param.local_shape())?);
    }
    Ok(state)
}

pub(super) fn check_range(name: &str, value: f64, end: f64) -> Result<()> {
    ensure!((0.0..end).contains(&value), "optimizer", "{name} is {value}, outside [0, {end})");
    Ok(())
}
