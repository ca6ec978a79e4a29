//! How a batch is divided among the data-parallel ranks, and how it could be divided better.

use std::ops::Range;
use std::time::Duration;

/// A hint must save this share of a pass, and this much time, or it may be only noise.
const LEAST_GAIN: f64 = 0.2;
const LEAST_SECONDS_SAVED: f64 = 0.01;

/// The samples of a batch that each share takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Shares(Vec<usize>);

impl Shares {
    /// In proportion to `weights`, which are not all 0. What does not divide goes to the shares that
    /// were rounded down the most, and among equals to the first.
    pub fn divide(batch: usize, weights: &[usize]) -> Self {
        let total: usize = weights.iter().sum();
        let mut samples: Vec<usize> = weights.iter().map(|own| batch * own / total).collect();
        let mut order: Vec<usize> = (0..weights.len()).collect();
        order.sort_by_key(|&share| std::cmp::Reverse(batch * weights[share] % total));
        let left = batch - samples.iter().sum::<usize>();
        order[..left].iter().for_each(|&share| samples[share] += 1);
        Self(samples)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The first of those with the most samples.
    pub fn index_of_largest(&self) -> usize {
        let largest = self.largest();
        self.0.iter().position(|&own| own == largest).unwrap_or_default()
    }

    pub fn largest(&self) -> usize {
        self.0.iter().copied().max().unwrap_or_default()
    }

    /// The micro-batches of `share`, as ranges of the batch. Every share has as many, so that ranks
    /// stay in step, and its samples are spread evenly over them.
    pub fn micro_batches(&self, share: usize, most: Option<usize>) -> Vec<Range<usize>> {
        let (first, own): (usize, _) = (self.0[..share].iter().sum(), self.0[share]);
        let count = most.map_or(1, |most| self.largest().div_ceil(most));
        let cut = |index: usize| first + (index * own).div_ceil(count);
        (0..count).map(|index| cut(index)..cut(index + 1)).collect()
    }

    /// Words for a user whose shares each computed for `busy`, if others would do much better.
    pub fn hint(&self, busy: &[Duration]) -> Option<String> {
        let seconds = |share: usize| busy[share].as_secs_f64();
        // The speed of a share with no samples is not known, so it stays without.
        let costs: Vec<f64> =
            (0..self.count()).map(|share| seconds(share) / self.0[share] as f64).collect();
        let (batch, speed) =
            (self.0.iter().sum::<usize>(), costs.iter().map(|own| own.recip()).sum::<f64>());
        let mut better: Vec<usize> =
            costs.iter().map(|own| (batch as f64 / speed / own) as usize).collect();
        for _ in better.iter().sum()..batch {
            let end = |&share: &usize| (better[share] + 1) as f64 * costs[share];
            let soonest = (0..self.count()).min_by(|a, b| end(a).total_cmp(&end(b)))?;
            better[soonest] += 1;
        }
        let slowest = (0..self.count()).max_by_key(|&share| busy[share])?;
        let then =
            better.iter().zip(&costs).map(|(&own, cost)| own as f64 * cost).fold(0.0, f64::max);
        let saved = seconds(slowest) - then;
        let is_worth_it = saved > LEAST_GAIN * seconds(slowest) && saved > LEAST_SECONDS_SAVED;
        is_worth_it.then(|| {
            format!(
                "hint: data-parallel rank {slowest} keeps the others waiting; `--shares {}` should \
                 cut a step's computing from {:.0} ms to about {:.0} ms",
                Vec::from_iter(better.iter().map(usize::to_string)).join(","),
                1e3 * seconds(slowest),
                1e3 * then
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_the_batch_once_in_equal_counts_of_micro_batches() {
        let all_weights: [&[usize]; 5] = [&[1], &[1; 5], &[2, 1], &[0, 3, 1], &[100, 1, 1]];
        for (batch, weights) in (1..12).flat_map(|batch| all_weights.map(|own| (batch, own))) {
            for most in [None, Some(1), Some(2), Some(100)] {
                let shares = Shares::divide(batch, weights);
                let all: Vec<_> =
                    (0..weights.len()).map(|at| shares.micro_batches(at, most)).collect();
                assert!(all.iter().all(|own| own.len() == all[0].len()));
                assert!(all.iter().flatten().all(|range| range.len() <= most.unwrap_or(batch)));
                assert!(all.into_iter().flatten().flatten().eq(0..batch));
            }
        }
        assert_eq!(
            [Shares::divide(7, &[1; 3]).0, Shares::divide(8, &[2, 1]).0],
            [vec![3, 2, 2], vec![5, 3]]
        );
    }

    #[test]
    fn a_hint_comes_only_if_other_shares_would_help() {
        let hint = |shares: &[usize], busy: &[u64]| {
            Shares(shares.into())
                .hint(&Vec::from_iter(busy.iter().copied().map(Duration::from_millis)))
        };
        let words = hint(&[4, 4, 0], &[400, 1200, 9]).unwrap();
        assert!(words.contains("rank 1 keeps") && words.contains("--shares 6,2,0`"), "{words}");
        assert!(words.contains("from 1200 ms to about 600 ms"), "{words}");
        assert_eq!(
            [hint(&[6, 2], &[600, 640]), hint(&[2, 1], &[200, 100]), hint(&[4, 4], &[1, 3])],
            [None, None, None]
        );
    }
}
