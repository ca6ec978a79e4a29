//! Repeated measurements, and what is reported of them.

use serde::{Deserialize, Serialize};

use crate::Result;

/// One figure from each round, in the order of the rounds.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    /// The value with this share of the others below it.
    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let place = share * (sorted.len() - 1) as f64;
        let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
        below + (above - below) * place.fract()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Half of the interquartile range, as a share of the median.
    pub fn spread(&self) -> f64 {
        (self.quantile(0.75) - self.quantile(0.25)) / 2.0 / self.median()
    }

    /// The count of rounds in which it is larger than `other`.
    pub fn wins_against(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).filter(|(ours, other)| ours > other).count()
    }
}

/// Measures each of `rivals` once a round, so that a machine whose speed drifts slows all alike.
/// Each round starts with another, so that none always runs first.
pub fn interleaved<T>(
    rounds: usize,
    rivals: &mut [T],
    mut measure: impl FnMut(&mut T) -> Result<f64>,
) -> Result<Vec<Samples>> {
    let mut samples = vec![Samples::default(); rivals.len()];
    for round in 0..rounds {
        for turn in 0..rivals.len() {
            let index = (round + turn) % rivals.len();
            samples[index].0.push(measure(&mut rivals[index])?);
        }
    }
    Ok(samples)
}
