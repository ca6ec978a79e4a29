//! A sample of text, and the tensors that a batch of them makes.

use super::{Batch, Tokenizer};
use crate::messages::harmless;
use crate::nn::{Context, SampleBounds};
use crate::{Device, IGNORED_TARGET, Result, Tensor};

/// This bit is set in a token that the loss ignores. No vocabulary reaches it.
const NOT_A_TARGET: u32 = 1 << 31;

/// One sample of a [`TextDataset`](super::TextDataset): token ids, some of which are targets.
///
/// The model reads every token but the last, and predicts every token but the first. The loss
/// counts only the targets, so a prompt is read but not learnt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokens(Vec<u32>);

/// The text of neighbouring tokens that all are targets, or all are not.
pub(crate) struct TextSpan {
    pub text: String,
    pub is_target: bool,
}

impl Tokens {
    /// The token ids.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = u32> + ExactSizeIterator {
        self.0.iter().map(|token| token & !NOT_A_TARGET)
    }

    /// For each token, whether it is a target. The first never is.
    pub fn target_mask(&self) -> impl ExactSizeIterator<Item = bool> {
        self.0.iter().enumerate().map(|(index, token)| index > 0 && token & NOT_A_TARGET == 0)
    }

    /// The count of targets.
    pub fn target_count(&self) -> usize {
        self.target_mask().filter(|&is_target| is_target).count()
    }

    /// A stand-in with `len` inputs and as many targets, for a plan that has no data.
    pub(crate) fn blank(len: usize) -> Self {
        Self(vec![0; len + 1])
    }

    /// The sample's text, cut where targets start and end, and safe to print.
    pub(crate) fn spans(&self, tokenizer: &Tokenizer) -> Result<Vec<TextSpan>> {
        let ids = Vec::from_iter(self.ids());
        let mask = Vec::from_iter(self.target_mask());
        let mut spans = Vec::new();
        let mut start = 0usize;
        for run in mask.chunk_by(|a, b| a == b) {
            let end = start + run.len();
            // A token's leading space shows only after another token.
            let previous = start.saturating_sub(1);
            let prefix = tokenizer.decode(&ids[previous..start])?;
            let text = match tokenizer.decode(&ids[previous..end])?.strip_prefix(&prefix) {
                Some(text) => text.into(),
                None => tokenizer.decode(&ids[start..end])?,
            };
            spans.push(TextSpan { text: harmless(&text), is_target: run[0] });
            start = end;
        }
        Ok(spans)
    }

    pub(super) fn empty() -> Self {
        Self(Vec::new())
    }

    pub(super) fn from_stored(tokens: Vec<u32>) -> Self {
        Self(tokens)
    }

    /// The form that the cache holds.
    pub(super) fn stored(&self) -> &[u32] {
        &self.0
    }

    pub(super) fn push(&mut self, id: u32, is_target: bool) {
        let flag = if is_target { 0 } else { NOT_A_TARGET };
        self.0.push(id.min(!NOT_A_TARGET) | flag);
    }

    pub(super) fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// The count of tokens that the model reads.
    pub(super) fn input_len(&self) -> usize {
        self.0.len().saturating_sub(1)
    }
}

/// `max_len` is the length of the longest sample in the whole batch. Samples of that length are the
/// rows of a matrix. If any is shorter, all lie end to end in one row.
pub(crate) fn collate_tokens(device: &Device, samples: &[Tokens], max_len: usize) -> Result<Batch> {
    if samples.iter().all(|sample| sample.input_len() == max_len) {
        return to_batch(device, samples, &[samples.len(), max_len]);
    }
    pack_tokens(device, samples, max_len)
}

/// Lays `samples` end to end in one row, with their bounds in the context.
pub(super) fn pack_tokens(device: &Device, samples: &[Tokens], max_len: usize) -> Result<Batch> {
    let bounds =
        SampleBounds::from_lengths(samples.iter().map(Tokens::input_len))?.padded_to(max_len);
    let batch = to_batch(device, samples, &[1, bounds.tokens()])?;
    Ok(batch.with_context(Context::new().with_samples(bounds)))
}

fn to_batch(device: &Device, samples: &[Tokens], shape: &[usize]) -> Result<Batch> {
    let (mut inputs, mut targets) = (Vec::new(), Vec::new());
    for sample in samples {
        inputs.extend(sample.ids().take(sample.input_len()));
        for (id, is_target) in sample.ids().zip(sample.target_mask()).skip(1) {
            targets.push(if is_target { id } else { IGNORED_TARGET });
        }
    }
    Ok(Batch::new(
        Tensor::from_ids(device, &inputs, shape)?,
        Tensor::from_ids(device, &targets, shape)?,
    ))
}
