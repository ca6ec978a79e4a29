//! What a trainer minimises.

use std::collections::BTreeMap;

use crate::data::Batch;
use crate::error::ensure;
use crate::models::LanguageModel;
use crate::nn::{Layer, Module};
use crate::{DType, Result, Tensor};

/// Turns a model and a batch into a loss.
pub trait Objective<M: ?Sized> {
    /// The loss of this rank's `batch`, summed over its targets. The trainer divides the sum by the
    /// [targets](crate::data::BatchInfo::targets) of the whole batch, so the result depends on
    /// neither the layout nor the size of a micro-batch.
    ///
    /// Every rank must call the model equally often, also with an empty batch.
    fn loss(&self, model: &Layer<M>, batch: &Batch) -> Result<Loss>;

    /// A second model that [`loss`](Self::loss) calls, with the trained one's architecture. The
    /// default is none.
    ///
    /// A trainer freezes it, puts it in evaluation mode, gives it the trained model's layout and
    /// precision, and counts it in a [`Forecast`](super::Forecast). Checkpoints leave it out.
    fn reference_model(&self) -> Option<Layer> {
        None
    }
}

/// What an [`Objective`] gives for one batch.
#[derive(Clone, Debug)]
pub struct Loss {
    pub(super) sum: Tensor,
    pub(super) metrics: BTreeMap<String, Tensor>,
}

impl Loss {
    /// From a scalar: the sum of the targets' losses.
    pub fn from_sum(sum: Tensor) -> Self {
        Self { sum, metrics: BTreeMap::new() }
    }

    /// Adds another scalar sum over the targets, which is reported as its mean.
    #[must_use]
    pub fn with_metric(mut self, name: impl Into<String>, sum: &Tensor) -> Self {
        self.metrics.insert(name.into(), sum.detach());
        self
    }

    /// Refuses sums that are not scalars, and widens the others to f32.
    pub(super) fn checked(mut self) -> Result<Self> {
        const NAME: &str = "objective";
        ensure!(!self.metrics.contains_key("loss"), NAME, "a metric cannot be named `loss`");
        let metrics = self.metrics.iter_mut().map(|(name, sum)| (name.as_str(), sum));
        for (name, sum) in metrics.chain([("loss", &mut self.sum)]) {
            ensure!(sum.ndim() == 0, NAME, "its `{name}` is {sum:?}; sum it to a scalar");
            if sum.dtype() != DType::F32 {
                *sum = sum.to_dtype(DType::F32)?;
            }
        }
        Ok(self)
    }
}

/// The cross-entropy of the model's output, whose last dimension is the classes. An evaluation also
/// reports the `accuracy`. It is a trainer's default objective.
#[derive(Clone, Copy, Debug, Default)]
pub struct Classification;

impl<M: Module + ?Sized> Objective<M> for Classification {
    fn loss(&self, model: &Layer<M>, batch: &Batch) -> Result<Loss> {
        ensure!(
            !batch.targets.dtype().is_float(),
            "Classification",
            "the targets {:?} are not class ids; for another task, give the trainer an `objective`",
            batch.targets
        );
        let scores = model.forward(&batch.inputs)?;
        let loss = Loss::from_sum(scores.cross_entropy_each(&batch.targets)?.sum()?);
        if model.is_training() {
            return Ok(loss);
        }
        let predictions = scores.argmax(-1)?.to_ids()?;
        let pairs = predictions.into_iter().zip(batch.targets.to_ids()?);
        let correct = pairs.filter(|(prediction, target)| prediction == target).count();
        Ok(loss.with_metric("accuracy", &Tensor::full(scores.device(), correct as f32, &[])?))
    }
}

/// A language model's cross-entropy, computed so that the logits never exist whole.
#[derive(Clone, Copy, Debug, Default)]
pub struct NextToken;

impl<M: LanguageModel + ?Sized> Objective<M> for NextToken {
    fn loss(&self, model: &Layer<M>, batch: &Batch) -> Result<Loss> {
        model.loss_sum(&batch.inputs, &batch.targets).map(Loss::from_sum)
    }
}
