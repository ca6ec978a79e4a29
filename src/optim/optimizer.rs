//! What all optimizers share: groups of parameters, and a state for each.

use std::collections::HashSet;

use super::rule::{ParamState, ParamStates, ParamStep, Rule, check_range};
use crate::Result;
use crate::error::ensure;
use crate::nn::{Param, sync_replicas};
use crate::tensor::{Phase, Scope};

/// Parameters with a learning rate or weight decay of their own.
#[derive(Clone, Debug)]
pub struct ParamGroup {
    params: Vec<Param>,
    learning_rate: Option<f64>,
    weight_decay: Option<f64>,
}

impl ParamGroup {
    /// A group with the optimizer's settings. It may be empty, and holds a repeated parameter once.
    pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
        let mut seen = HashSet::new();
        let params = params.into_iter().filter(|param| seen.insert(param.id())).collect();
        Self { params, learning_rate: None, weight_decay: None }
    }

    /// Overrides the optimizer's learning rate.
    #[must_use]
    pub fn learning_rate(self, rate: f64) -> Self {
        Self { learning_rate: Some(rate), ..self }
    }

    /// Overrides the optimizer's weight decay.
    #[must_use]
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: Some(decay), ..self }
    }
}

/// Updates parameters from their gradients. It is made as an [`Sgd`](super::Sgd), an
/// [`Adam`](super::Adam) or an [`AdamW`](super::AdamW), or [`with_rule`](Self::with_rule).
pub struct Optimizer<R> {
    pub(super) rule: R,
    /// The first has the parameters that the optimizer was made with.
    groups: Vec<ParamGroup>,
    learning_rate: f64,
    weight_decay: f64,
    rate_factor: f64,
    states: ParamStates,
}

impl<R: Rule> Optimizer<R> {
    /// An optimizer that updates `params` by an [`UpdateRule`](super::UpdateRule). Its weight decay
    /// is 0 by default.
    pub fn with_rule(rule: R, params: impl IntoIterator<Item = Param>, learning_rate: f64) -> Self {
        let (groups, states) = (vec![ParamGroup::new(params)], ParamStates::new());
        Self { rule, groups, learning_rate, weight_decay: 0.0, rate_factor: 1.0, states }
    }

    /// The base learning rate, before the schedule's factor: the one that the optimizer was made
    /// with, or that a loaded state gave those parameters. Other groups may have other rates.
    pub fn learning_rate(&self) -> f64 {
        self.groups[0].learning_rate.unwrap_or(self.learning_rate)
    }

    /// The parameters of all groups, in order. Frozen ones are included.
    pub fn parameters(&self) -> Vec<Param> {
        self.groups.iter().flat_map(|group| &group.params).cloned().collect()
    }

    /// Sets the weight decay of the groups that have none of their own.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Adds a group of parameters that are in no other group.
    #[must_use]
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// From now on, multiplies every group's learning rate by `factor` in place of the last one.
    /// This is how a [`Schedule`](super::Schedule) is applied.
    pub fn set_rate_factor(&mut self, factor: f64) {
        self.rate_factor = factor;
    }

    /// Clears the gradients of its parameters.
    pub fn zero_grad(&self) {
        self.groups.iter().flat_map(|group| &group.params).for_each(Param::zero_grad);
    }

    /// Updates each parameter that has a gradient. The others neither move nor decay.
    ///
    /// Every rank calls it: a custom rule may gather, and unlike devices keep their copies equal.
    pub fn step(&mut self) -> Result<()> {
        self.check()?;
        let _scope = Scope::outside_layers(Phase::Update).enter();
        let mut steps = Vec::new();
        for group in &self.groups {
            let (learning_rate, weight_decay) = self.rate_and_decay(group);
            for param in group.params.iter().filter(|param| param.unscaled_grad().is_some()) {
                steps.push(ParamStep { param: param.clone(), learning_rate, weight_decay });
            }
        }
        self.rule.apply(&steps, &mut self.states)?;
        let updated = steps
            .iter()
            .map(|param_step| Ok((&param_step.param, param_step.param.stored_value()?)));
        sync_replicas(updated.collect::<Result<Vec<_>>>()?)
    }

    /// On unlike devices, gives all replicas the moments of the rank that owns each element.
    pub(crate) fn sync_states(&self) -> Result<()> {
        let mut moments = Vec::new();
        for param in self.groups.iter().flat_map(|group| &group.params) {
            if let Some(state) = self.param_state(param) {
                moments.extend(state.moments.iter().map(|moment| (param, moment.clone())));
            }
        }
        sync_replicas(moments)
    }

    /// Each group's parameters, with its learning rate before the schedule and its weight decay.
    pub(crate) fn groups(&self) -> impl Iterator<Item = (&[Param], [f64; 2])> {
        self.groups.iter().map(|group| {
            let rate = group.learning_rate.unwrap_or(self.learning_rate);
            (&group.params[..], [rate, group.weight_decay.unwrap_or(self.weight_decay)])
        })
    }

    pub(crate) fn rate_factor(&self) -> f64 {
        self.rate_factor
    }

    pub(crate) fn moment_names(&self, param: &Param) -> Vec<String> {
        self.rule.moment_names(param)
    }

    pub(crate) fn param_state(&self, param: &Param) -> Option<&ParamState> {
        self.states.get(&param.id())
    }

    /// `settings` are as [`groups`](Self::groups) gives them.
    pub(crate) fn restore(&mut self, settings: &[[f64; 2]], states: Vec<(Param, ParamState)>) {
        for (group, &[rate, decay]) in self.groups.iter_mut().zip(settings) {
            (group.learning_rate, group.weight_decay) = (Some(rate), Some(decay));
        }
        self.states = states.into_iter().map(|(param, state)| (param.id(), state)).collect();
    }

    fn rate_and_decay(&self, group: &ParamGroup) -> (f64, f64) {
        let rate = group.learning_rate.unwrap_or(self.learning_rate) * self.rate_factor;
        (rate, group.weight_decay.unwrap_or(self.weight_decay))
    }

    fn check(&self) -> Result<()> {
        self.rule.check()?;
        let mut seen = HashSet::new();
        for group in &self.groups {
            let (rate, decay) = self.rate_and_decay(group);
            check_range("the learning rate", rate, f64::INFINITY)?;
            check_range("the weight decay", decay, f64::INFINITY)?;
            for param in &group.params {
                ensure!(seen.insert(param.id()), "optimizer", "{param:?} is in two groups");
                let moment = self.param_state(param).and_then(|state| state.moments.first());
                let same_box =
                    moment.is_none_or(|moment| moment.shape() == &param.local_shape()[..]);
                ensure!(same_box, "optimizer", "{param:?} was sharded after its first step");
            }
        }
        ensure!(!seen.is_empty(), "optimizer", "it was given no parameters");
        Ok(())
    }
}
