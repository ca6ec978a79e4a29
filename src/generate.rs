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

use crate::data::Tokenizer;
use crate::error::ensure;
use crate::messages::SettingNames;
use crate::models::{KvCache, LanguageModel, Vocabulary};
use crate::nn::Layer;
use crate::parallel::{Axis, DeviceMesh, check_same, first_failure};
use crate::random::Stream;
use crate::{Error, Result, Tensor};

/// How the next token is chosen. The default is [`greedy`](Self::greedy).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The logits are divided by this before the draw. 0 takes the likeliest token.
    pub temperature: f32,
    /// Only this many of the likeliest tokens can be drawn.
    pub top_k: Option<usize>,
    /// Each draw depends only on this and on the token's position.
    pub seed: u64,
}

struct Candidate {
    id: u32,
    logit: f32,
}

impl Sampling {
    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self::default()
    }

    /// Draws among all tokens at this [`temperature`](Self::temperature), with seed 0.
    pub fn with_temperature(temperature: f32) -> Self {
        Self { temperature, ..Self::default() }
    }

    /// Draws among only the `count` likeliest tokens.
    #[must_use]
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: Some(count), ..self }
    }

    /// Sets the seed of the draws.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    fn check(&self) -> Result<()> {
        let temperature = self.temperature;
        ensure!(temperature >= 0.0, "Sampling", "the temperature is {temperature}, not 0 or more");
        ensure!(self.top_k != Some(0), "Sampling", "top_k is 0, which leaves no token to draw");
        Ok(())
    }

    fn choose(&self, logits: &[f32], position: usize) -> Result<u32> {
        ensure!(!logits.is_empty(), "Sampling", "the model gives no logits");
        if logits.iter().any(|logit| !logit.is_finite()) {
            let problem = "the model's output is not finite; check its weights for NaN or infinity";
            return Err(Error::Input(problem.into()));
        }
        let candidates = self.likeliest(logits);
        let best = &candidates[0];
        if self.temperature == 0.0 {
            return Ok(best.id);
        }
        let weight = |candidate: &Candidate| {
            (f64::from(candidate.logit - best.logit) / f64::from(self.temperature)).exp()
        };
        let total: f64 = candidates.iter().map(weight).sum();
        let mut remaining = total * f64::from(Stream::new(self.seed, 0).uniform(position as u64));
        for candidate in &candidates {
            remaining -= weight(candidate);
            if remaining < 0.0 {
                return Ok(candidate.id);
            }
        }
        Ok(best.id)
    }

    /// The tokens that may be drawn, likeliest first. Of equal tokens, the lower id comes first.
    fn likeliest(&self, logits: &[f32]) -> Vec<Candidate> {
        let mut candidates: Vec<_> =
            logits.iter().zip(0..).map(|(&logit, id)| Candidate { id, logit }).collect();
        let order =
            |a: &Candidate, b: &Candidate| b.logit.total_cmp(&a.logit).then(a.id.cmp(&b.id));
        let count = if self.temperature == 0.0 { 1 } else { self.top_k.unwrap_or(usize::MAX) };
        if count < candidates.len() {
            candidates.select_nth_unstable_by(count, order);
            candidates.truncate(count);
        }
        candidates.sort_unstable_by(order);
        candidates
    }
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
        mut emit: impl FnMut(&str) -> bool,
    ) -> Result<()> {
        let room =
            self.fail_together(self.sampling.check().and_then(|()| self.room_after(prompt)))?;
        if let Some(ranks) = &self.ranks {
            let checksum = crc32fast::hash(bytemuck::cast_slice(prompt));
            let summary = format!("{} tokens with the checksum {checksum:08x}", prompt.len());
            check_same(ranks, "prompt", &[summary])?;
        }
        self.model.in_eval_mode(|| self.decode_loop(prompt, max_tokens.min(room), &mut emit))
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
    ) -> Result<()> {
        let device = match self.model.parameters().first() {
            Some(param) => param.device().clone(),
            None => return Err(Error::invalid("Generator", "the model has no parameters")),
        };
        let mut decoder = self.tokenizer.stream_decoder();
        decoder.prime(prompt)?;
        let mut cache = KvCache::default();
        let mut new_ids = prompt.to_vec();
        let mut goes_on = true;
        for index in 0..=max_tokens {
            if !self.all_ranks(goes_on && index < max_tokens)? {
                break;
            }
            let input = Tensor::from_ids(&device, &new_ids, &[1, new_ids.len()])?;
            let logits = self.model.next_logits(&input, &mut cache)?.to_vec()?;
            let choice = self.sampling.choose(&logits, prompt.len() + index);
            let id = self.first_ranks_token(choice)?;
            goes_on = !self.vocabulary.ends.contains(&id) && emit(&decoder.push(id)?);
            new_ids = vec![id];
        }
        emit(&decoder.finish());
        Ok(())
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
    fn room_after(&self, prompt: &[u32]) -> Result<usize> {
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

#[cfg(test)]
mod tests {
    use super::Sampling;

    fn shares(sampling: Sampling, logits: &[f32]) -> Vec<f32> {
        let mut counts = vec![0.0; logits.len()];
        (0..4000).for_each(|at| counts[sampling.choose(logits, at).unwrap() as usize] += 1.0);
        counts.into_iter().map(|count| count / 4000.0).collect()
    }

    #[test]
    fn tokens_are_drawn_as_often_as_temperature_and_top_k_say() {
        let logits = [1f32.ln(), 9f32.ln(), 4f32.ln()];
        for (temperature, top_k, expected) in [
            (0.0, None, [0.0, 1.0, 0.0]),
            (2.0, None, [1.0 / 6.0, 0.5, 1.0 / 3.0]),
            (2.0, Some(2), [0.0, 0.6, 0.4]),
        ] {
            let found = shares(Sampling { temperature, top_k, seed: 1 }, &logits);
            assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.03), "{found:?}");
        }
        assert!(Sampling::default().choose(&[0.0, f32::NAN], 0).is_err());
    }
}
