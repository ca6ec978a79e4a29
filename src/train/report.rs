//! What a trainer reports of a step and of an evaluation.

use std::collections::BTreeMap;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::shares::ShareAdvice;

/// The means of an objective's metrics, by name.
pub(super) type Metrics = BTreeMap<String, f64>;

/// One step, over all ranks. It serialises as a line of `metrics.jsonl`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's number, from 1.
    pub step: u64,
    /// The mean loss of the batch's targets, before the update.
    pub loss: f32,
    /// The gradient's norm, before clipping.
    pub grad_norm: f32,
    /// The optimizer's learning rate in this step.
    #[serde(rename = "lr")]
    pub learning_rate: f64,
    /// The count of the batch's targets.
    #[serde(rename = "tokens")]
    pub targets: usize,
    /// The count of the batch's inputs, if they are ids: every token that the model read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_tokens: Option<u64>,
    /// The time that the step took on this rank.
    pub step_seconds: f64,
    /// The most memory that any rank's tensors have taken so far.
    pub peak_bytes: u64,
    /// The most that any rank's memory pool holds, if its device tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_bytes: Option<u64>,
    /// What the first rank with the most samples sent, if its transport counts that. In a pipeline,
    /// it is the most of any stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comm_bytes: Option<u64>,
    /// Whether the gradient was not finite, so that no weight changed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// How long training stood still for checkpoints after this step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint_seconds: Option<f64>,
    /// The means of the objective's metrics. They serialise as `train_` and their name.
    #[serde(flatten, serialize_with = "with_train_prefix")]
    pub metrics: BTreeMap<String, f64>,
    /// The evaluation after this step, if there was one.
    #[serde(flatten)]
    pub evaluation: Option<Evaluation>,
    /// In step 1, the [evaluation before it](super::TrainConfig::eval_at_start). Its keys serialise
    /// with `initial_` before them.
    #[serde(flatten, serialize_with = "with_initial_prefix")]
    pub initial_evaluation: Option<Evaluation>,
    /// With an evaluation, a hash of what it measured. Losses with the same hash can be compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) validation_hash: Option<u32>,
    /// Given at most once, in the first steps, if some ranks are much slower than others.
    #[serde(skip)]
    pub share_advice: Option<ShareAdvice>,
}

/// The model's results on data that it does not train on, as means over all targets.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss.
    #[serde(rename = "eval_loss")]
    pub loss: f32,
    /// The means of the objective's metrics. They serialise as `eval_` and their name.
    #[serde(flatten, serialize_with = "with_eval_prefix")]
    pub metrics: BTreeMap<String, f64>,
    /// The count of targets that the means are over.
    #[serde(skip)]
    pub targets: usize,
    /// The count of inputs, if they are ids.
    #[serde(skip)]
    pub input_tokens: Option<u64>,
}

fn with_train_prefix<S: Serializer>(metrics: &Metrics, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(metrics.iter().map(|(name, mean)| (format!("train_{name}"), mean)))
}

fn with_eval_prefix<S: Serializer>(metrics: &Metrics, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(metrics.iter().map(|(name, mean)| (format!("eval_{name}"), mean)))
}

fn with_initial_prefix<S: Serializer>(
    evaluation: &Option<Evaluation>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut map = serializer.serialize_map(None)?;
    if let Some(Evaluation { loss, metrics, .. }) = evaluation {
        map.serialize_entry("initial_eval_loss", loss)?;
        for (name, mean) in metrics {
            map.serialize_entry(&format!("initial_eval_{name}"), mean)?;
        }
    }
    map.end()
}
