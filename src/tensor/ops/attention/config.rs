//! The settings of an attention.

use crate::accel::{AttentionOptions, SampleBounds};

/// Which keys each query sees in [`Tensor::attention_with`](crate::Tensor::attention_with), and how
/// it weighs them.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionConfig {
    pub(super) causal: bool,
    pub(super) scale: Option<f32>,
    pub(super) dropout: f32,
    pub(super) options: AttentionOptions,
}

impl AttentionConfig {
    /// If `causal`, the queries are the last positions of the keys' sequence, and each sees the
    /// keys up to its own. If not, each sees every key.
    pub fn new(causal: bool) -> Self {
        Self { causal, scale: None, dropout: 0.0, options: AttentionOptions::default() }
    }

    /// A causal query sees only the last `window` keys, its own included.
    #[must_use]
    pub fn window(mut self, window: impl Into<Option<usize>>) -> Self {
        self.options.window = window.into();
        self
    }

    /// The batch is one row of these `samples`, and a query sees only keys of its own.
    #[must_use]
    pub fn samples<'a>(mut self, samples: impl Into<Option<&'a SampleBounds>>) -> Self {
        self.options.samples = samples.into().cloned();
        self
    }

    /// The factor on each dot product, in place of `1/√width`.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Each scaled score `s` becomes `cap·tanh(s / cap)`.
    #[must_use]
    pub fn soft_cap(mut self, cap: impl Into<Option<f32>>) -> Self {
        self.options.soft_cap = cap.into();
        self
    }

    /// Applies [`dropout`](crate::Tensor::dropout) to the weights.
    #[must_use]
    pub fn dropout(self, probability: f32) -> Self {
        Self { dropout: probability, ..self }
    }
}
