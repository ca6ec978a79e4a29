//! How a batch is divided among the data-parallel ranks, and how it could be divided better.

use std::ops::Range;
use std::time::Duration;

use super::config::TrainConfig;

/// Advice must save this share of a pass, and this much time, or it may be only noise.
const LEAST_GAIN: f64 = 0.2;
const LEAST_SECONDS_SAVED: f64 = 0.01;

/// Shares of the batch that would make a step much faster on ranks of unequal speed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ShareAdvice {
    /// The data-parallel rank that keeps the others waiting.
    pub slowest_rank: usize,
    /// A value for [`TrainConfig::shares`].
    pub shares: Vec<usize>,
    /// The time that the slowest rank computes in a step.
    pub seconds_now: f64,
    /// An estimate of that time with these shares.
    pub seconds_then: f64,
}

/// The count of a batch's samples that each data-parallel rank takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shares(Vec<usize>);

impl Shares {
    /// Those that `config` gives to so many data-parallel `ranks`.
    pub fn of(config: &TrainConfig, ranks: usize) -> Self {
        let weights = if config.shares.is_empty() { &vec![1; ranks] } else { &config.shares };
        Self::divide(config.batch_size, weights)
    }

    /// In proportion to `weights`, which are not all 0. What does not divide goes to the shares that
    /// were rounded down the most, and among equals to the first.
    fn divide(batch: usize, weights: &[usize]) -> Self {
        let total: usize = weights.iter().sum();
        let mut samples: Vec<usize> = weights.iter().map(|weight| batch * weight / total).collect();
        let mut order: Vec<usize> = (0..weights.len()).collect();
        order.sort_by_key(|&share| std::cmp::Reverse(batch * weights[share] % total));
        let left = batch - samples.iter().sum::<usize>();
        order[..left].iter().for_each(|&share| samples[share] += 1);
        Self(samples)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn samples_of(&self, share: usize) -> usize {
        self.0[share]
    }

    /// The first of the shares with the most samples.
    pub fn index_of_largest(&self) -> usize {
        let largest = self.largest();
        self.0.iter().position(|&samples| samples == largest).unwrap_or_default()
    }

    pub fn largest(&self) -> usize {
        self.0.iter().copied().max().unwrap_or_default()
    }

    /// The micro-batches of `share`, as ranges of the batch. Every share has as many, so that ranks
    /// stay in step, and its samples are spread evenly over them.
    pub fn micro_batches(&self, share: usize, max_size: Option<usize>) -> Vec<Range<usize>> {
        let first: usize = self.0[..share].iter().sum();
        let count = max_size.map_or(1, |size| self.largest().div_ceil(size));
        let start_of = |index: usize| first + (index * self.0[share]).div_ceil(count);
        (0..count).map(|index| start_of(index)..start_of(index + 1)).collect()
    }

    /// The samples of a `batch` for each rank, so that all end soonest if each sample has these `costs`.
    pub fn by_costs(batch: usize, costs: &[f64]) -> Vec<usize> {
        let speed: f64 = costs.iter().map(|cost| cost.recip()).sum();
        let mut shares: Vec<usize> =
            costs.iter().map(|cost| (batch as f64 / speed / cost) as usize).collect();
        for _ in shares.iter().sum()..batch {
            let end = |&share: &usize| (shares[share] + 1) as f64 * costs[share];
            let soonest = (0..costs.len()).min_by(|a, b| end(a).total_cmp(&end(b)));
            shares[soonest.unwrap_or_default()] += 1;
        }
        shares
    }

    /// Other shares, if they would do much better than these, which each computed for `busy`.
    pub(super) fn advice(&self, busy: &[Duration]) -> Option<ShareAdvice> {
        let seconds = |share: usize| busy[share].as_secs_f64();
        // The speed of a share with no samples is not known, so it stays without.
        let costs: Vec<f64> =
            (0..self.count()).map(|share| seconds(share) / self.0[share] as f64).collect();
        let shares = Self::by_costs(self.0.iter().sum(), &costs);
        let slowest_rank = (0..self.count()).max_by_key(|&share| busy[share])?;
        let times = shares.iter().zip(&costs).map(|(&samples, cost)| samples as f64 * cost);
        let (seconds_now, seconds_then) = (seconds(slowest_rank), times.fold(0.0, f64::max));
        let saved = seconds_now - seconds_then;
        let is_worth_it = saved > LEAST_GAIN * seconds_now && saved > LEAST_SECONDS_SAVED;
        is_worth_it.then_some(ShareAdvice { slowest_rank, shares, seconds_now, seconds_then })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_the_batch_once_in_equal_counts_of_micro_batches() {
        let all_weights: [&[usize]; 5] = [&[1], &[1; 5], &[2, 1], &[0, 3, 1], &[100, 1, 1]];
        for (batch, weights) in (1..12).flat_map(|batch| all_weights.map(|list| (batch, list))) {
            for most in [None, Some(1), Some(2), Some(100)] {
                let shares = Shares::divide(batch, weights);
                let all: Vec<_> =
                    (0..weights.len()).map(|at| shares.micro_batches(at, most)).collect();
                assert!(all.iter().all(|ranges| ranges.len() == all[0].len()));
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
    fn advice_comes_only_if_other_shares_would_help() {
        let advise = |shares: &[usize], busy: &[u64]| {
            Shares(shares.into())
                .advice(&Vec::from_iter(busy.iter().copied().map(Duration::from_millis)))
        };
        let advice = advise(&[4, 4, 0], &[400, 1200, 9]).unwrap();
        assert_eq!((advice.slowest_rank, &advice.shares[..]), (1, &[6, 2, 0][..]));
        let times = [advice.seconds_now, advice.seconds_then];
        assert_eq!(times.map(|seconds| (seconds * 1e3).round()), [1200.0, 600.0]);
        assert_eq!(
            [advise(&[6, 2], &[600, 640]), advise(&[2, 1], &[200, 100]), advise(&[4, 4], &[1, 3])],
            [None, None, None]
        );
    }
}
