//! Which keys a query sees, and how its scores are bent, beyond plain causal attention.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::error::ensure;

/// Where each sample lies, among samples that are laid end to end with no padding.
#[derive(Clone, PartialEq, Eq)]
pub struct SampleBounds {
    /// Each sample's first token, and then the count of all tokens.
    starts: Arc<[usize]>,
    padded_len: usize,
}

impl SampleBounds {
    /// For samples of these lengths, in order. None is 0.
    pub fn from_lengths(lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        let (mut starts, mut longest) = (vec![0usize], 0);
        for len in lengths {
            let (index, start) = (starts.len() - 1, starts[starts.len() - 1]);
            ensure!(len > 0, "SampleBounds", "sample {index} has no tokens");
            let end = start.saturating_add(len);
            ensure!(end <= i32::MAX as usize, "SampleBounds", "the samples pass 2³¹ tokens");
            starts.push(end);
            longest = longest.max(len);
        }
        Ok(Self { starts: starts.into(), padded_len: longest })
    }

    /// The tokens of each sample.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        self.starts.windows(2).map(|pair| pair[0]..pair[1])
    }

    /// The count of tokens in all samples.
    pub fn tokens(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    /// The length of the padded batch whose numbers these samples give: the longest, unless it was
    /// raised. Attention's dropout and rotations that scale with the length go by it.
    pub(crate) fn padded_len(&self) -> usize {
        self.padded_len
    }

    /// For a part of a batch whose longest sample has `len` tokens.
    pub(crate) fn padded_to(self, len: usize) -> Self {
        Self { padded_len: self.padded_len.max(len), ..self }
    }
}

impl fmt::Debug for SampleBounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} samples of {} tokens in all", self.ranges().len(), self.tokens())
    }
}

/// What [`attention_with_options`](super::Accelerator::attention_with_options) adds to attention.
#[derive(Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// A query sees only the last so many keys up to its own, at least 1. Attention is then causal.
    pub window: Option<usize>,
    /// A query sees only keys of its own sample. The batch is then 1, and the queries and the keys
    /// are these tokens.
    ///
    /// Dropout takes the weights as those of a padded batch, `[samples, heads·n, n]`, where `n` is
    /// the mask's `row_pitch`, and queries and keys are counted from their sample's start.
    pub samples: Option<SampleBounds>,
    /// Each scaled score `s` becomes `cap·tanh(s / cap)` before the softmax. It is positive.
    pub soft_cap: Option<f32>,
}

impl AttentionOptions {
    /// The keys that `query` sees, all counted within one sample of `queries` and `keys`.
    pub(crate) fn visible_keys(
        &self,
        query: usize,
        [queries, keys]: [usize; 2],
        causal: bool,
    ) -> Range<usize> {
        let end = if causal { query + 1 + keys - queries } else { keys };
        self.window.map_or(0, |window| end.saturating_sub(window))..end
    }
}

impl fmt::Debug for AttentionOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = [
            self.window.map(|window| format!("window={window}")),
            self.samples.as_ref().map(|samples| format!("samples={}", samples.ranges().len())),
            self.soft_cap.map(|cap| format!("soft_cap={cap}")),
        ];
        write!(f, "Options({})", Vec::from_iter(settings.into_iter().flatten()).join(", "))
    }
}
