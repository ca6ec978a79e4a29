//! Direct preference optimisation.

use super::objective::{Loss, Objective};
use crate::data::Batch;
use crate::error::ensure;
use crate::models::{LanguageModel, is_adapter_parameter};
use crate::nn::{Context, Layer};
use crate::{Result, Tensor, no_grad};

const NAME: &str = "Dpo";

/// Direct preference optimisation, with TRL's sigmoid loss. The model learns to favour each pair's
/// chosen answer over its rejected one by more than a reference model does. Dropout is off.
///
/// One sample of the data set is one pair, and counts as one
/// [target](crate::data::BatchInfo::targets). A batch is one row, `[1, tokens]`, whose
/// [`Context`] has two samples for each pair: the chosen one, and then the rejected one. The
/// targets of a prompt's tokens are [`IGNORED_TARGET`](crate::IGNORED_TARGET).
///
/// An answer's reward is beta times its log-probability less the reference's. The metrics are
/// `chosen_reward`, `rejected_reward`, `reward_margin` and `reward_accuracy`.
#[derive(Clone)]
#[non_exhaustive]
pub struct Dpo {
    beta: f64,
    reference: Option<Layer<dyn LanguageModel>>,
}

impl Dpo {
    pub(crate) const DEFAULT_BETA: f64 = 0.1;

    /// With a beta of 0.1. The reference is the model with its [`Lora`](crate::models::Lora)
    /// adapters off, so a model whose own weights train needs [`reference`](Self::reference).
    pub fn new() -> Self {
        Self { beta: Self::DEFAULT_BETA, reference: None }
    }

    /// Sets how strongly the model is held to the reference. It is above 0.
    #[must_use]
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// Sets the reference: a second model of the same architecture, usually loaded from the same
    /// folder. See [`Objective::reference_model`] for what a trainer does with it.
    #[must_use]
    pub fn reference(self, model: Layer<dyn LanguageModel>) -> Self {
        Self { reference: Some(model), ..self }
    }

    fn reference_log_probs<M: LanguageModel + ?Sized>(
        &self,
        model: &Layer<M>,
        Batch { inputs, targets, .. }: &Batch,
    ) -> Result<Tensor> {
        if let Some(reference) = &self.reference {
            return reference.log_probs(inputs, targets);
        }
        let mut params = model.named_parameters();
        params.retain(|(name, param)| param.is_trainable() && !is_adapter_parameter(name));
        ensure!(
            params.is_empty(),
            NAME,
            "`{}` trains, so the model with its adapters off is no fixed reference; apply LoRA, or \
             give `Dpo::reference` a copy of the initial model",
            params[0].0
        );
        Context::current().without_adapters().scope(|| model.log_probs(inputs, targets))
    }
}

impl Default for Dpo {
    fn default() -> Self {
        Self::new()
    }
}

impl<M: LanguageModel + ?Sized> Objective<M> for Dpo {
    fn loss(&self, model: &Layer<M>, batch: &Batch) -> Result<Loss> {
        let beta = self.beta as f32;
        ensure!(beta.is_finite() && beta > 0.0, NAME, "beta is {}; make it above 0", self.beta);
        let pairs = count_pairs(batch)?;
        let log_ratios = batch.context.clone().without_dropout().scope(|| {
            // The reference goes first, while no activations are held for backward.
            let reference = no_grad(|| self.reference_log_probs(model, batch))?;
            model.log_probs(&batch.inputs, &batch.targets)?.sub(&reference)
        })?;
        // An empty batch may still be one row.
        let rewards = log_ratios.narrow(0, 0, 2 * pairs)?.scale(beta)?.reshape(&[pairs, 2])?;
        let (chosen, rejected) = (rewards.narrow(1, 0, 1)?, rewards.narrow(1, 1, 1)?);
        let margins = chosen.sub(&rejected)?;
        Ok(Loss::from_sum(margins.log_sigmoid()?.sum()?.neg()?)
            .with_metric("chosen_reward", &chosen.sum()?)
            .with_metric("rejected_reward", &rejected.sum()?)
            .with_metric("reward_margin", &margins.sum()?)
            .with_metric("reward_accuracy", &rejected.less(&chosen)?.sum()?))
    }

    fn reference_model(&self) -> Option<Layer> {
        self.reference.as_ref().map(Layer::erased)
    }
}

/// Refuses a batch that is not whole pairs.
fn count_pairs(Batch { inputs, targets, context }: &Batch) -> Result<usize> {
    const FIX: &str = "lay each pair's chosen and rejected tokens end to end, and give their bounds \
                       to `Context::with_samples`";
    let Some(samples) = context.samples() else {
        ensure!(inputs.numel() == 0, NAME, "the batch {inputs:?} has no sample bounds; {FIX}");
        return Ok(0);
    };
    let count = samples.ranges().len();
    ensure!(count.is_multiple_of(2), NAME, "the batch's {samples:?} are not whole pairs; {FIX}");
    ensure!(
        [inputs, targets].iter().all(|ids| ids.shape() == [1, samples.tokens()]),
        NAME,
        "the inputs {inputs:?} and targets {targets:?} are not each one row of {samples:?}; {FIX}"
    );
    Ok(count / 2)
}
