//! Continues a text with a model, one token at a time.

use crate::data::Tokenizer;
use crate::models::KvCache;
use crate::models::any::{AnyLanguageModel, Vocabulary};
use crate::random::Stream;
use crate::{Device, Error, Result, Tensor};

/// How the next token is chosen.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// Only this many of the likeliest tokens can be drawn.
    pub top_k: Option<usize>,
    pub seed: u64,
}

impl Sampling {
    fn choose(&self, logits: &[f32], position: usize) -> Result<u32> {
        if logits.iter().any(|logit| !logit.is_finite()) {
            let problem = "the model's output is not finite; check that its weights are";
            return Err(Error::Input(problem.into()));
        }
        let mut ranked: Vec<(f32, u32)> = logits.iter().copied().zip(0..).collect();
        let likelier_first =
            |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let kept = if self.temperature == 0.0 { 1 } else { self.top_k.unwrap_or(usize::MAX) };
        if kept < ranked.len() {
            ranked.select_nth_unstable_by(kept, likelier_first);
            ranked.truncate(kept);
        }
        ranked.sort_unstable_by(likelier_first);
        let (largest, likeliest) = ranked[0];
        let weight = |logit: f32| (f64::from(logit - largest) / f64::from(self.temperature)).exp();
        let total: f64 = ranked.iter().map(|&(logit, _)| weight(logit)).sum();
        let mut left = total * f64::from(Stream::new(self.seed, 0).uniform(position as u64));
        let drawn = ranked.iter().find(|&&(logit, _)| {
            left -= weight(logit);
            left < 0.0
        });
        Ok(drawn.map_or(likeliest, |&(_, id)| id))
    }
}

/// A model with what it needs to read and write text.
pub(crate) struct Writer<'a> {
    pub model: &'a AnyLanguageModel,
    pub vocabulary: Vocabulary,
    pub tokenizer: &'a Tokenizer,
    pub device: &'a Device,
    pub sampling: Sampling,
    /// Turns this rank's choice of a token into every rank's, or into `None` to stop.
    pub agree: &'a dyn Fn(Result<u32>) -> Result<Option<u32>>,
}

impl Writer<'_> {
    /// Gives `emit` the text that follows `prompt`, until an end token, `most_tokens`, the model's
    /// last position, or `emit` returns `false`.
    pub fn write(
        &self,
        prompt: &[u32],
        most_tokens: usize,
        emit: &mut dyn FnMut(&str) -> bool,
    ) -> Result<()> {
        let (room, mut ids) = (self.room_after(prompt)?, prompt.to_vec());
        let (mut decoder, mut cache) = (self.tokenizer.decoder(), KvCache::default());
        decoder.prime(&ids)?;
        self.model.eval();
        for _ in 0..most_tokens.min(room) {
            let input = Tensor::from_ids(self.device, &ids, &[1, ids.len()])?;
            let logits = self.model.next_logits(&input, &mut cache)?.to_vec()?;
            match (self.agree)(self.sampling.choose(&logits, cache.positions()))? {
                Some(id) if !self.vocabulary.ends.contains(&id) && emit(&decoder.push(id)?) => {
                    ids = vec![id]
                }
                _ => break,
            }
        }
        emit(&decoder.finish());
        Ok(())
    }

    pub fn prompt_ids(&self, prompt: &str) -> Result<Vec<u32>> {
        let mut ids = self.tokenizer.encode_prompt(prompt)?;
        if ids.is_empty() && !self.tokenizer.is_bytes() {
            ids.extend(self.vocabulary.start);
        }
        Ok(ids)
    }

    /// The most tokens that the model can add to `prompt`, if it can read that at all.
    fn room_after(&self, prompt: &[u32]) -> Result<usize> {
        let Vocabulary { size, positions, positions_are_fixed, .. } = self.vocabulary;
        Err(Error::Input(match prompt.iter().max() {
            None => "the prompt is empty; give --prompt some text".into(),
            Some(&id) if id as usize >= size => format!(
                "the prompt gives the token id {id}, but the model's `vocab_size` is {size}; use the \
                 tokenizer.json that belongs to this model"
            ),
            _ if !positions_are_fixed => return Ok(usize::MAX),
            _ if prompt.len() <= positions => return Ok(positions + 1 - prompt.len()),
            _ => format!(
                "the prompt has {} tokens, and the model reads at most {positions}; shorten it",
                prompt.len()
            ),
        }))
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
