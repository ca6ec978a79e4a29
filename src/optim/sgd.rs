//! Stochastic gradient descent.

use super::Optimizer;
use super::fused::{KernelTensors, StepHyperparameters, apply_fused};
use super::rule::{ParamStates, ParamStep, Rule, check_range};
use crate::accel::{SgdStep, SgdTensors};
use crate::error::ensure;
use crate::nn::Param;
use crate::{Result, Tensor};

/// Stochastic gradient descent. Its weight decay, 0 by default, is added to the gradient.
pub type Sgd = Optimizer<SgdRule>;

pub struct SgdRule {
    momentum: f64,
    nesterov: bool,
}

impl Optimizer<SgdRule> {
    /// With no momentum.
    pub fn new(params: impl IntoIterator<Item = Param>, learning_rate: f64) -> Self {
        let rule = SgdRule { momentum: 0.0, nesterov: false };
        Self::with_rule(rule, params, learning_rate)
    }

    /// Sets the share of the velocity that each step keeps.
    #[must_use]
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule.momentum = momentum;
        self
    }

    /// Uses Nesterov's form of momentum.
    #[must_use]
    pub fn nesterov(mut self) -> Self {
        self.rule.nesterov = true;
        self
    }
}

impl Rule for SgdRule {
    fn check(&self) -> Result<()> {
        let fits = !self.nesterov || self.momentum != 0.0;
        ensure!(fits, "optimizer", "Nesterov's form needs a momentum above 0");
        check_range("the momentum", self.momentum, f64::INFINITY)
    }

    fn moment_names(&self, _: &Param) -> Vec<String> {
        if self.momentum == 0.0 { Vec::new() } else { vec!["momentum_buffer".into()] }
    }

    fn apply(&self, steps: &[ParamStep], states: &mut ParamStates) -> Result<()> {
        apply_fused(self, steps, states, |settings, updates| self.run_kernel(settings, updates))
    }
}

impl SgdRule {
    fn run_kernel(&self, settings: StepHyperparameters, updates: &[KernelTensors]) -> Result<()> {
        let step = SgdStep {
            gradient_scale: settings.gradient_scale,
            l2: settings.weight_decay as f32,
            momentum: self.momentum as f32,
            nesterov: self.nesterov,
            rate: settings.learning_rate as f32,
        };
        let tensors = updates.iter().map(|update| SgdTensors {
            value: update.value.view(),
            gradient: update.gradient.view(),
            velocity: update.moments.first().map(Tensor::view),
        });
        updates[0].value.kernels().sgd(step, &tensors.collect::<Vec<_>>())
    }
}
