//! Generates text with a language model, one token at a time.
//!
//! ```no_run
//! use gradmesh::data::Tokenizer;
//! use gradmesh::generate::{Generator, Sampling};
//! use gradmesh::models::{Llama, ModelConfig};
//!
//! # let device = gradmesh::Device::new(gradmesh::accel::Cpu::with_threads(1)?);
//! let folder = gradmesh::hub::download_model("HuggingFaceTB/SmolLM2-135M")?;
//! let tokenizer = Tokenizer::from_folder(&folder)?;
//! let model = Llama::load(&folder, &device)?;
//! let generator = Generator::new(&model, &tokenizer, model.config().vocabulary())
//!     .sampling(Sampling::with_temperature(0.8).top_k(40));
//! println!("{}", generator.generate("The otter", 50)?);
//! # Ok::<(), gradmesh::Error>(())
//! ```

mod sampling;

pub use sampling::Sampling;

use crate::data::Tokenizer;
use crate::messages::SettingNames;
use crate::models::{KvCache, LanguageModel, Vocabulary};
use crate::nn::Layer;
use crate::parallel::{Axis, DeviceMesh, check_same, first_failure};
use crate::{Error, Result, Tensor};

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model chose an end token.
    EndToken,
    /// It added `max_tokens` tokens.
    MaxTokens,
    /// The model can read no more positions.
    LastPosition,
    /// `emit` returned `false`, on this rank or another.
    Interrupted,
}

/// Continues a prompt with a model, which keeps its keys and values in a [`KvCache`].
///
/// Generation ends at an end token, after `max_tokens`, or at the model's last position if it has
/// one. The model is in evaluation mode meanwhile, and then each layer returns to its own mode.
pub struct Generator<'a, M: ?Sized = dyn LanguageModel> {
    model: &'a Layer<M>,
    tokenizer: &'a Tokenizer,
    vocabulary: Vocabulary,
    sampling: Sampling,
    /// The ranks that generate together, if there are others.
    ranks: Option<Axis>,
    names: SettingNames,
}

impl<'a, M: LanguageModel + ?Sized> Generator<'a, M> {
    /// A greedy generator. `vocabulary` is the model's, and gives the end tokens.
    pub fn new(model: &'a Layer<M>, tokenizer: &'a Tokenizer, vocabulary: Vocabulary) -> Self {
        Self {
            model,
            tokenizer,
            vocabulary,
            sampling: Sampling::greedy(),
            ranks: None,
            names: SettingNames::LIBRARY,
        }
    }

    /// Sets how each token is chosen.
    #[must_use]
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// Adds end tokens, such as a chat template's
    /// [`end_token`](crate::data::ChatTemplate::end_token).
    #[must_use]
    pub fn stop_at(mut self, tokens: impl IntoIterator<Item = u32>) -> Self {
        self.vocabulary.ends.extend(tokens);
        self
    }

    /// Generates together with the other ranks of `mesh`, as a sharded model must.
    ///
    /// Every rank then makes the same call with the same prompt. All take the token that rank 0
    /// draws, and all stop as soon as one does, such as when its `emit` returns `false`. A wrong
    /// setting or a failed draw on one rank is an error on all.
    #[must_use]
    pub fn across(self, mesh: &DeviceMesh) -> Self {
        Self { ranks: Some(mesh.world().clone()), ..self }
    }

    /// The text that follows `prompt`, which gets the tokenizer's start token.
    pub fn generate(&self, prompt: &str, max_tokens: usize) -> Result<String> {
        let mut text = String::new();
        self.stream(&self.fail_together(self.prompt_ids(prompt))?, max_tokens, |part| {
            text.push_str(part);
            true
        })?;
        Ok(text)
    }

    /// Gives `emit` the text that follows the ids of `prompt`, as it is generated. `emit` returns
    /// whether to go on.
    ///
    /// A part holds only whole characters, so it may be empty. Special tokens give no text. One
    /// last call gives what was held back, even after `emit` has returned `false`.
    pub fn stream(
        &self,
        prompt: &[u32],
        max_tokens: usize,
        emit: impl FnMut(&str) -> bool,
    ) -> Result<()> {
        self.stream_with_reason(prompt, max_tokens, emit).map(drop)
    }

    /// [`stream`](Self::stream), which also tells why the text ended.
    pub fn stream_with_reason(
        &self,
        prompt: &[u32],
        max_tokens: usize,
        mut emit: impl FnMut(&str) -> bool,
    ) -> Result<FinishReason> {
        let room =
            self.fail_together(self.sampling.check().and_then(|()| self.room_after(prompt)))?;
        if let Some(ranks) = &self.ranks {
            let checksum = crc32fast::hash(bytemuck::cast_slice(prompt));
            let summary = format!("{} tokens with the checksum {checksum:08x}", prompt.len());
            check_same(ranks, "prompt", &[summary])?;
        }
        let decode = || self.decode_loop(prompt, max_tokens.min(room), &mut emit);
        Ok(match self.model.in_eval_mode(decode)? {
            FinishReason::MaxTokens if room < max_tokens => FinishReason::LastPosition,
            reason => reason,
        })
    }

    pub(crate) fn setting_names(self, names: SettingNames) -> Self {
        Self { names, ..self }
    }

    /// An empty prompt becomes the model's start token.
    pub(crate) fn prompt_ids(&self, prompt: &str) -> Result<Vec<u32>> {
        let mut ids = self.tokenizer.encode_prompt(prompt)?;
        if ids.is_empty() && !self.tokenizer.is_bytes() {
            ids.extend(self.vocabulary.start);
        }
        Ok(ids)
    }

    fn decode_loop(
        &self,
        prompt: &[u32],
        max_tokens: usize,
        emit: &mut dyn FnMut(&str) -> bool,
    ) -> Result<FinishReason> {
        let device = match self.model.parameters().first() {
            Some(param) => param.device().clone(),
            None => return Err(Error::invalid("Generator", "the model has no parameters")),
        };
        let mut decoder = self.tokenizer.stream_decoder();
        decoder.prime(prompt)?;
        let mut cache = KvCache::default();
        let mut new_ids = prompt.to_vec();
        let (mut goes_on, mut reason) = (true, FinishReason::Interrupted);
        for index in 0..=max_tokens {
            if !self.all_ranks(goes_on && index < max_tokens)? {
                if goes_on && index == max_tokens {
                    reason = FinishReason::MaxTokens;
                }
                break;
            }
            let input = Tensor::from_ids(&device, &new_ids, &[1, new_ids.len()])?;
            let logits = self.model.next_logits(&input, &mut cache)?.to_vec()?;
            let choice = self.sampling.choose(&logits, prompt.len() + index);
            let id = self.first_ranks_token(choice)?;
            if self.vocabulary.ends.contains(&id) {
                reason = FinishReason::EndToken;
            }
            goes_on = reason != FinishReason::EndToken && emit(&decoder.push(id)?);
            new_ids = vec![id];
        }
        emit(&decoder.finish());
        Ok(reason)
    }

    /// `local`, unless any rank has an error.
    fn fail_together<T>(&self, local: Result<T>) -> Result<T> {
        let Some(ranks) = &self.ranks else { return local };
        first_failure(ranks, local.as_ref().err())?.map_or(local, Err)
    }

    /// Whether `holds` is true on every rank.
    fn all_ranks(&self, holds: bool) -> Result<bool> {
        let Some(ranks) = &self.ranks else { return Ok(holds) };
        Ok(ranks.exchange(&[u8::from(holds)])?.iter().all(|answer| answer == &[1]))
    }

    fn first_ranks_token(&self, choice: Result<u32>) -> Result<u32> {
        let id = self.fail_together(choice)?;
        let Some(ranks) = &self.ranks else { return Ok(id) };
        match ranks.exchange(&id.to_le_bytes())?.first().and_then(|bytes| bytes.first_chunk()) {
            Some(bytes) => Ok(u32::from_le_bytes(*bytes)),
            None => Err(Error::invalid("Generator", "rank 0 is not generating with this rank")),
        }
    }

    /// The most tokens that the model can add to `prompt`. It is an error if it cannot read that.
    pub(crate) fn room_after(&self, prompt: &[u32]) -> Result<usize> {
        let Vocabulary { size, positions, positions_are_fixed, .. } = self.vocabulary;
        let Some(&largest_id) = prompt.iter().max() else {
            let setting = self.names.prompt;
            return Err(Error::Input(format!("the prompt is empty; give {setting} some text")));
        };
        if largest_id as usize >= size {
            return Err(Error::Input(format!(
                "the prompt gives the token id {largest_id}, but the model's `vocab_size` is \
                 {size}; use the tokenizer.json that belongs to this model"
            )));
        }
        if !positions_are_fixed {
            return Ok(usize::MAX);
        }
        if prompt.len() > positions {
            return Err(Error::Input(format!(
                "the prompt has {} tokens, and the model reads at most {positions}; shorten it",
                prompt.len()
            )));
        }
        // The last token that is generated is never read.
        Ok(positions - prompt.len() + 1)
    }
}
