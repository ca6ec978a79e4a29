//! What all optimizers share: groups of parameters, and a state for each.

use std::collections::{HashMap, HashSet};

use crate::error::ensure;
use crate::nn::{Param, sync_replicas};
use crate::tensor::{Phase, Scope};
use crate::{Result, Tensor};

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

/// One parameter's part in a step.
pub struct Update {
    pub value: Tensor,
    pub gradient: Tensor,
    /// The rule's running averages, each shaped like `value`.
    pub moments: Vec<Tensor>,
}

/// What is the same for all [`Update`]s of one kernel call.
#[derive(Clone, Copy, PartialEq)]
pub struct Settings {
    pub learning_rate: f64,
    pub weight_decay: f64,
    pub gradient_scale: f32,
    /// The count of updates that these parameters have had, this one included.
    pub step: u64,
}

/// The arithmetic of one kind of optimizer. It is for bounds, as in `Optimizer<impl Rule>`: no other
/// crate can implement it.
pub trait Rule {
    #[doc(hidden)]
    fn check(&self) -> Result<()>;

    /// PyTorch's names for its running averages.
    #[doc(hidden)]
    fn moment_names(&self) -> &'static [&'static str];

    /// `updates` are on one device, and there is at least one.
    #[doc(hidden)]
    fn apply(&self, settings: Settings, updates: &[Update]) -> Result<()>;
}

/// What an optimizer remembers of one parameter.
#[derive(Default)]
pub(crate) struct History {
    pub steps: u64,
    pub moments: Vec<Tensor>,
}

/// Updates parameters from their gradients. It is made as an [`Sgd`](super::Sgd), an
/// [`Adam`](super::Adam) or an [`AdamW`](super::AdamW).
pub struct Optimizer<R> {
    pub(super) rule: R,
    groups: Vec<ParamGroup>,
    learning_rate: f64,
    weight_decay: f64,
    rate_factor: f64,
    states: HashMap<*const (), History>,
}

impl<R: Rule> Optimizer<R> {
    pub(super) fn with_rule(
        rule: R,
        first: ParamGroup,
        learning_rate: f64,
        weight_decay: f64,
    ) -> Self {
        let (groups, states) = (vec![first], HashMap::new());
        Self { rule, groups, learning_rate, weight_decay, rate_factor: 1.0, states }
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
    /// In a job of unlike devices every rank calls it, since it keeps their copies equal.
    pub fn step(&mut self) -> Result<()> {
        self.check()?;
        let _scope = Scope::outside_layers(Phase::Update).enter();
        let mut calls: Vec<(Settings, Vec<Update>)> = Vec::new();
        let mut updated = Vec::new();
        for group in &self.groups {
            let (learning_rate, weight_decay) = self.rate_and_decay(group);
            for param in &group.params {
                let Some((gradient, gradient_scale)) = param.unscaled_grad() else { continue };
                let state = self.states.entry(param.id()).or_default();
                while state.moments.len() < self.rule.moment_names().len() {
                    state.moments.push(Tensor::zeros(param.device(), gradient.shape())?);
                }
                // A state dict may still hold them.
                for moment in state.moments.iter_mut().filter(|moment| !moment.is_exclusive()) {
                    *moment = moment.copied()?;
                }
                state.steps += 1;
                let settings =
                    Settings { learning_rate, weight_decay, gradient_scale, step: state.steps };
                let value = param.local_value_to_update()?;
                updated.push((param, value.clone()));
                let update = Update { value, gradient, moments: state.moments.clone() };
                let alike = |(other, updates): &&mut (Settings, Vec<Update>)| {
                    *other == settings && updates[0].value.device() == param.device()
                };
                match calls.iter_mut().find(alike) {
                    Some((_, updates)) => updates.push(update),
                    None => calls.push((settings, vec![update])),
                }
            }
        }
        calls.iter().try_for_each(|(settings, updates)| self.rule.apply(*settings, updates))?;
        sync_replicas(updated)
    }

    /// Gives all replicas the averages of each element's owner, the only ones that have any effect.
    pub(crate) fn sync_histories(&self) -> Result<()> {
        let params = self.groups.iter().flat_map(|group| &group.params);
        let known = params.filter_map(|param| Some((param, self.history(param)?)));
        sync_replicas(
            known.flat_map(|(param, own)| own.moments.iter().map(move |own| (param, own.clone()))),
        )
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

    pub(crate) fn moment_names(&self) -> &'static [&'static str] {
        self.rule.moment_names()
    }

    pub(crate) fn history(&self, param: &Param) -> Option<&History> {
        self.states.get(&param.id())
    }

    /// `settings` are as [`groups`](Self::groups) gives them.
    pub(crate) fn restore(&mut self, settings: &[[f64; 2]], histories: Vec<(Param, History)>) {
        for (group, &[rate, decay]) in self.groups.iter_mut().zip(settings) {
            (group.learning_rate, group.weight_decay) = (Some(rate), Some(decay));
        }
        self.states = histories.into_iter().map(|(param, own)| (param.id(), own)).collect();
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
                let moment = self.states.get(&param.id()).and_then(|state| state.moments.first());
                let same_box =
                    moment.is_none_or(|moment| moment.shape() == &param.local_shape()[..]);
                ensure!(same_box, "optimizer", "{param:?} was sharded after its first step");
            }
        }
        ensure!(!seen.is_empty(), "optimizer", "it was given no parameters");
        Ok(())
    }
}

pub(super) fn check_range(name: &str, value: f64, end: f64) -> Result<()> {
    ensure!((0.0..end).contains(&value), "optimizer", "{name} is {value}, outside [0, {end})");
    Ok(())
}
