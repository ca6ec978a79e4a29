//! Chooses the next token from the logits.

use crate::error::ensure;
use crate::random::Stream;
use crate::{Error, Result};

/// How the next token is chosen. The default is [`greedy`](Self::greedy).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The logits are divided by this before the draw. 0 takes the likeliest token.
    pub temperature: f32,
    /// Only this many of the likeliest tokens can be drawn.
    pub top_k: Option<usize>,
    /// Only the fewest likeliest tokens whose probabilities reach this sum can be drawn. It applies
    /// after the temperature and `top_k`, as in transformers.
    pub top_p: Option<f32>,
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

    /// Draws among only the likeliest tokens that together have this `probability`.
    #[must_use]
    pub fn top_p(self, probability: f32) -> Self {
        Self { top_p: Some(probability), ..self }
    }

    /// Sets the seed of the draws.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let temperature = self.temperature;
        ensure!(temperature >= 0.0, "Sampling", "the temperature is {temperature}, not 0 or more");
        ensure!(self.top_k != Some(0), "Sampling", "top_k is 0, which leaves no token to draw");
        let top_p = self.top_p.unwrap_or(1.0);
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            "Sampling",
            "top_p is {top_p}, not above 0 and up to 1"
        );
        Ok(())
    }

    pub(super) fn choose(&self, logits: &[f32], position: usize) -> Result<u32> {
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
        let mut weights = Vec::from_iter(candidates.iter().map(weight));
        weights.truncate(self.nucleus_len(&weights));
        let total: f64 = weights.iter().sum();
        let mut remaining = total * f64::from(Stream::new(self.seed, 0).uniform(position as u64));
        for (candidate, weight) in candidates.iter().zip(weights) {
            remaining -= weight;
            if remaining < 0.0 {
                return Ok(candidate.id);
            }
        }
        Ok(best.id)
    }

    /// How many of `weights`, which are in falling order, `top_p` keeps.
    fn nucleus_len(&self, weights: &[f64]) -> usize {
        let Some(top_p) = self.top_p else { return weights.len() };
        let needed = f64::from(top_p) * weights.iter().sum::<f64>();
        let mut sum = 0.0;
        let reaching = weights.iter().position(|weight| {
            sum += weight;
            sum >= needed
        });
        reaching.map_or(weights.len(), |index| index + 1)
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
            let found = shares(Sampling { temperature, top_k, top_p: None, seed: 1 }, &logits);
            assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.03), "{found:?}");
        }
        assert!(Sampling::default().choose(&[0.0, f32::NAN], 0).is_err());
    }

    /// The tokens that transformers' temperature, top-k and top-p warpers leave, in that order.
    #[test]
    fn top_p_keeps_the_tokens_that_transformers_keeps() {
        let logits = [0.5, 2.0, -1.0, 1.0, 0.0];
        for (temperature, top_k, top_p, kept) in [
            (1.0, 5, 0.01, &[1][..]),
            (1.0, 5, 0.6, &[1, 3]),
            (1.0, 5, 0.8, &[0, 1, 3]),
            (0.5, 5, 0.8, &[1]),
            (1.0, 2, 0.7, &[1]),
            (1.0, 5, 1.0, &[0, 1, 2, 3, 4]),
        ] {
            let sampling = Sampling::with_temperature(temperature).top_k(top_k).top_p(top_p);
            let shares = shares(sampling, &logits);
            let drawn = Vec::from_iter((0..5).filter(|&id| shares[id] > 0.0));
            assert_eq!(drawn, kept, "{temperature} {top_k} {top_p}");
        }
        let renormalised = shares(Sampling::with_temperature(1.0).top_p(0.6), &logits);
        assert!((renormalised[1] - 0.731).abs() < 0.03, "{renormalised:?}");
    }
}
