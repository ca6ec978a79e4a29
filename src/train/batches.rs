//! Which samples each rank takes at each step.

use std::ops::Range;

use super::settings::Settings;
use crate::data::{SampleOrder, TokenStream};
use crate::{Device, Error, Result, Tensor};

/// The most tokens that a rank takes at once. No device has room for more.
const MOST_TOKENS: usize = 1 << 26;

/// A rank's micro-batches, as ranges of the batch. Shares differ by at most one sample, and every
/// rank has the same count of micro-batches, of which the last may be empty.
fn micro_batches(
    batch: usize,
    most: Option<usize>,
    rank: usize,
    ranks: usize,
) -> Vec<Range<usize>> {
    let edge = |rank: usize| rank * (batch / ranks) + rank.min(batch % ranks);
    let (first, end, largest_share) = (edge(rank), edge(rank + 1), batch.div_ceil(ranks));
    let size = most.unwrap_or(largest_share);
    let cut = |index: usize| (first + index * size).min(end);
    (0..largest_share.div_ceil(size)).map(|index| cut(index)..cut(index + 1)).collect()
}

/// Inputs and targets, `[samples, positions]`.
pub(super) struct MicroBatch {
    /// The place of its first sample in the whole batch.
    pub first_sample: usize,
    pub ids: Tensor,
    pub targets: Tensor,
}

pub(super) struct Batches {
    text: TokenStream,
    order: SampleOrder,
    batch_size: usize,
    seq_len: usize,
    own: Vec<Range<usize>>,
}

impl Batches {
    /// For rank `rank` of the `ranks` that work on different data.
    pub fn new(text: TokenStream, settings: &Settings, rank: usize, ranks: usize) -> Result<Self> {
        let &Settings { batch_size, seq_len, micro_batch_size, .. } = settings;
        let order =
            SampleOrder::new(text.windows(seq_len)?, settings.shuffle.then_some(settings.seed));
        let own = micro_batches(batch_size, micro_batch_size, rank, ranks);
        let samples = batch_size.div_ceil(ranks).min(micro_batch_size.unwrap_or(batch_size));
        if samples.saturating_mul(seq_len) > MOST_TOKENS {
            return Err(Error::Input(format!(
                "a rank would hold {samples} samples of {seq_len} tokens, past the limit of \
                 {MOST_TOKENS} tokens; lower --micro-batch-size"
            )));
        }
        Ok(Self { text, order, batch_size, seq_len, own })
    }

    pub fn text(&self) -> &TokenStream {
        &self.text
    }

    /// The count of targets in a step, over all ranks.
    pub fn targets(&self) -> usize {
        self.batch_size * self.seq_len
    }

    pub fn micro_batch_count(&self) -> usize {
        self.own.len()
    }

    /// Micro-batch `index` of the batch that follows the run's `first` samples.
    pub fn micro_batch(&self, device: &Device, first: u64, index: usize) -> Result<MicroBatch> {
        let own = self.own[index].clone();
        let shape = [own.len(), self.seq_len];
        let windows =
            own.map(|at| self.text.window(self.order.sample(first + at as u64), shape[1]));
        let shifted = |by: usize| {
            let ids = windows.clone().flat_map(|window| &window[by..by + self.seq_len]);
            Tensor::from_ids(device, &ids.copied().collect::<Vec<_>>(), &shape)
        };
        Ok(MicroBatch {
            first_sample: self.own[index].start,
            ids: shifted(0)?,
            targets: shifted(1)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::micro_batches;

    #[test]
    fn ranks_cover_the_batch_once_in_equal_counts_of_micro_batches() {
        for (batch, ranks) in (1..12).flat_map(|batch| (1..6).map(move |ranks| (batch, ranks))) {
            for most in [None, Some(1), Some(2), Some(100)] {
                let all: Vec<_> =
                    (0..ranks).map(|at| micro_batches(batch, most, at, ranks)).collect();
                assert!(all.iter().all(|own| own.len() == all[0].len()));
                assert!(all.iter().flatten().all(|range| range.len() <= most.unwrap_or(batch)));
                assert!(all.into_iter().flatten().flatten().eq(0..batch));
            }
        }
    }
}
