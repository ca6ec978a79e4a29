//! What a trainer asks of a data set, and the batch that it gets.

use crate::error::ensure;
use crate::nn::Context;
use crate::{Device, Result, Tensor};

/// Samples that can be read in any order, like a PyTorch `Dataset` with its `collate_fn`.
///
/// Every rank holds the same data set. A trainer decides which samples each rank takes.
pub trait Dataset: Sync {
    /// One sample, in host memory.
    type Sample: Send;

    /// The count of samples.
    fn len(&self) -> usize;

    /// Whether it has no samples.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reads sample `index`. A trainer calls this on another thread, while the model runs.
    fn sample(&self, index: usize) -> Result<Self::Sample>;

    /// Makes the tensors of `samples`, which are one rank's part of the `whole` batch.
    ///
    /// `samples` may be empty, as on a rank that has no part, or at the end of an evaluation. The
    /// tensors then have no rows.
    fn collate(
        &self,
        device: &Device,
        samples: Vec<Self::Sample>,
        whole: &BatchInfo,
    ) -> Result<Batch>;

    /// Describes the batch of the samples `indices`. By default each sample has one target.
    fn batch_info(&self, indices: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
        Ok(BatchInfo { is_assumed: true, ..BatchInfo::new(indices.len()) })
    }

    /// A text that changes when the data does. Ranks compare it, and so does a resumed run.
    fn fingerprint(&self) -> String {
        format!("{} samples", self.len())
    }
}

/// What every rank knows of a step's whole batch, without reading the other ranks' samples.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchInfo {
    /// The count of targets, by which the sum of the losses is divided.
    pub targets: usize,
    /// The length of the longest sample, if the samples are sequences.
    pub max_len: Option<usize>,
    /// Whether it is the default, for a data set that does not count its targets.
    pub(crate) is_assumed: bool,
}

impl BatchInfo {
    /// For a batch with this many `targets`.
    pub fn new(targets: usize) -> Self {
        Self { targets, max_len: None, is_assumed: false }
    }

    /// Sets [`max_len`](Self::max_len).
    #[must_use]
    pub fn with_max_len(self, len: usize) -> Self {
        Self { max_len: Some(len), ..self }
    }
}

/// Samples as a model takes them.
#[derive(Clone)]
#[non_exhaustive]
pub struct Batch {
    /// The model's input.
    pub inputs: Tensor,
    /// What the objective compares the model's output with.
    pub targets: Tensor,
    /// The bounds of packed samples, and any other tensors. It is current while the model runs.
    pub context: Context,
}

impl Batch {
    /// A batch with an empty context.
    pub fn new(inputs: Tensor, targets: Tensor) -> Self {
        Self { inputs, targets, context: Context::new() }
    }

    /// Sets the [`context`](Self::context).
    #[must_use]
    pub fn with_context(self, context: Context) -> Self {
        Self { context, ..self }
    }
}

/// Refuses an `index` that a data set of `len` samples does not have.
pub(super) fn check_index(index: usize, len: usize) -> Result<()> {
    ensure!(index < len, "Dataset", "there is no sample {index} in a data set of {len}");
    Ok(())
}
