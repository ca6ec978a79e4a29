//! Adam and AdamW.

use super::Optimizer;
use super::fused::{KernelTensors, StepHyperparameters, apply_fused};
use super::rule::{ParamStates, ParamStep, Rule, check_range};
use crate::Result;
use crate::accel::{AdamStep, AdamTensors};
use crate::nn::Param;

/// Adam. Its weight decay, 0 by default, is added to the gradient.
pub type Adam = Optimizer<AdamRule<false>>;

/// Adam with decoupled weight decay, 0.01 by default.
pub type AdamW = Optimizer<AdamRule<true>>;

pub struct AdamRule<const DECOUPLED: bool> {
    beta1: f64,
    beta2: f64,
    eps: f64,
}

impl<const DECOUPLED: bool> Optimizer<AdamRule<DECOUPLED>> {
    /// With betas 0.9 and 0.999, and eps 1e-8.
    pub fn new(params: impl IntoIterator<Item = Param>, learning_rate: f64) -> Self {
        let rule = AdamRule { beta1: 0.9, beta2: 0.999, eps: 1e-8 };
        let decay = if DECOUPLED { 0.01 } else { 0.0 };
        Self::with_rule(rule, params, learning_rate).weight_decay(decay)
    }

    /// Sets the decay rates of the moving averages of the gradient and of its square.
    #[must_use]
    pub fn betas(mut self, beta1: f64, beta2: f64) -> Self {
        (self.rule.beta1, self.rule.beta2) = (beta1, beta2);
        self
    }

    /// Sets the term added to the denominator.
    #[must_use]
    pub fn eps(mut self, eps: f64) -> Self {
        self.rule.eps = eps;
        self
    }
}

impl<const DECOUPLED: bool> Rule for AdamRule<DECOUPLED> {
    fn check(&self) -> Result<()> {
        check_range("beta1", self.beta1, 1.0)?;
        check_range("beta2", self.beta2, 1.0)?;
        check_range("eps", self.eps, f64::INFINITY)
    }

    fn moment_names(&self, _: &Param) -> Vec<String> {
        vec!["exp_avg".into(), "exp_avg_sq".into()]
    }

    fn apply(&self, steps: &[ParamStep], states: &mut ParamStates) -> Result<()> {
        apply_fused(self, steps, states, |settings, updates| self.run_kernel(settings, updates))
    }
}

impl<const DECOUPLED: bool> AdamRule<DECOUPLED> {
    fn run_kernel(&self, settings: StepHyperparameters, updates: &[KernelTensors]) -> Result<()> {
        let StepHyperparameters { learning_rate, weight_decay, gradient_scale, step } = settings;
        let correction = |beta: f64| 1.0 - beta.powf(step as f64);
        let step = AdamStep {
            gradient_scale,
            l2: if DECOUPLED { 0.0 } else { weight_decay as f32 },
            one_minus_beta1: (1.0 - self.beta1) as f32,
            beta2: self.beta2 as f32,
            one_minus_beta2: (1.0 - self.beta2) as f32,
            decay: if DECOUPLED { (1.0 - learning_rate * weight_decay) as f32 } else { 1.0 },
            step_size: (learning_rate / correction(self.beta1)) as f32,
            root_correction: correction(self.beta2).sqrt().recip() as f32,
            eps: self.eps as f32,
        };
        let tensors = updates.iter().map(|update| AdamTensors {
            value: update.value.view(),
            gradient: update.gradient.view(),
            mean: update.moments[0].view(),
            mean_square: update.moments[1].view(),
        });
        updates[0].value.kernels().adam(step, &tensors.collect::<Vec<_>>())
    }
}
