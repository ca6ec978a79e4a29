//! The config of a language model of any family.

use std::any::Any;
use std::fmt::Debug;
use std::path::Path;

use super::LanguageModel;
use crate::nn::Layer;
use crate::{Device, Result};

/// The tokens that a language model reads and writes, and how many it can take.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vocabulary {
    /// The number of token ids.
    pub size: usize,
    /// The token that starts a text.
    pub start: Option<u32>,
    /// The tokens that end generation.
    pub ends: Vec<u32>,
    /// The longest sequence that the model was made for.
    pub positions: usize,
    /// Whether a longer sequence is an error, as with learned position embeddings.
    pub positions_are_fixed: bool,
}

impl Vocabulary {
    /// A vocabulary with no start or end token, whose `positions` are not a hard limit.
    pub fn new(size: usize, positions: usize) -> Self {
        Self { size, start: None, ends: Vec::new(), positions, positions_are_fixed: false }
    }

    /// Sets the start and end tokens, leaving out ids that are past the vocabulary's size.
    pub(super) fn with_special_tokens(self, start: Option<u32>, ends: &[u32]) -> Self {
        let is_known = |id: &u32| (*id as usize) < self.size;
        let ends = ends.iter().copied().filter(is_known).collect();
        Self { start: start.filter(is_known), ends, ..self }
    }
}

/// The shape and settings of a [`LanguageModel`], from which the model is built.
///
/// A [`Registry`](super::Registry) reads one from a folder. An implementation must be `Clone`, and
/// a `Box<dyn ModelConfig>` is `Clone` too.
pub trait ModelConfig: Any + CloneBoxed + Debug + Send + Sync {
    /// A model with random weights. See [`Device::set_seed`].
    fn build(&self, device: &Device) -> Result<Layer<dyn LanguageModel>>;

    /// The text of a `config.json`, with the `model_type` that the family is registered under.
    fn to_json(&self) -> String;

    /// The tokens that the model reads and writes.
    fn vocabulary(&self) -> Vocabulary;

    /// A model with the safetensors weights in `folder`.
    ///
    /// Names and shapes are checked now. A parameter is read at its first use, so after a layout
    /// has been applied each rank reads only its own part. Buffers are read now, and one that the
    /// files lack keeps its initial value, with a warning.
    fn load(&self, folder: &Path, device: &Device) -> Result<Layer<dyn LanguageModel>> {
        self.build(device)?.with_weights_of(folder)
    }
}

/// Clones a [`ModelConfig`] whose type is erased. Every config that is `Clone` has it.
pub trait CloneBoxed {
    #[doc(hidden)]
    fn clone_boxed(&self) -> Box<dyn ModelConfig>;
}

impl<C: ModelConfig + Clone> CloneBoxed for C {
    fn clone_boxed(&self) -> Box<dyn ModelConfig> {
        Box::new(self.clone())
    }
}

impl Clone for Box<dyn ModelConfig> {
    fn clone(&self) -> Self {
        (**self).clone_boxed()
    }
}
