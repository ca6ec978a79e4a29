//! A trainer's optimizer, whatever its rule.

use super::config::TrainConfig;
use crate::Result;
use crate::checkpoint::{State, load_optimizer_state, optimizer_state};
use crate::nn::{Layer, Param};
use crate::optim::{AdamW, Optimizer, ParamGroup, Rule};

/// An [`Optimizer`] with its rule's type forgotten.
pub(super) trait AnyOptimizer {
    /// Takes a step at `rate_factor` times the base learning rate, and returns that product.
    fn step_at(&mut self, rate_factor: f64) -> Result<f64>;

    fn base_rate(&self) -> f64;

    fn params(&self) -> Vec<Param>;

    fn state(&self, model: &Layer) -> Result<State>;

    /// Loads the running averages of `saved`. The rates and decays stay the program's.
    fn load_state(&mut self, model: &Layer, saved: &State) -> Result<()>;
}

impl<R: Rule> AnyOptimizer for Optimizer<R> {
    fn step_at(&mut self, rate_factor: f64) -> Result<f64> {
        self.set_rate_factor(rate_factor);
        self.step()?;
        Ok(self.learning_rate() * rate_factor)
    }

    fn base_rate(&self) -> f64 {
        self.learning_rate()
    }

    fn params(&self) -> Vec<Param> {
        self.parameters()
    }

    fn state(&self, model: &Layer) -> Result<State> {
        optimizer_state(model, self)
    }

    fn load_state(&mut self, model: &Layer, saved: &State) -> Result<()> {
        let groups = optimizer_state(model, self)?.get("param_groups")?.clone();
        let merged = State::map([("state", saved.get("state")?.clone()), ("param_groups", groups)]);
        load_optimizer_state(model, self, &merged)
    }
}

/// AdamW as language models use it. Norms and biases do not decay.
pub(super) fn default_optimizer(params: &[Param], config: &TrainConfig) -> AdamW {
    let (matrices, vectors): (Vec<_>, Vec<_>) =
        params.iter().cloned().partition(|param| param.shape().len() >= 2);
    AdamW::new(matrices, config.learning_rate)
        .betas(config.adam_beta1, config.adam_beta2)
        .eps(config.adam_eps)
        .weight_decay(config.weight_decay)
        .group(ParamGroup::new(vectors).weight_decay(0.0))
}
