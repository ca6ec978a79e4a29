//! Which samples each rank takes at each step.

use std::ops::Range;

use super::settings::Settings;
use super::shares::Shares;
use crate::data::{SampleOrder, TokenStream};
use crate::{Device, Error, Result, Tensor};

/// The most tokens that a rank takes at once. No device has room for more.
pub(super) const MOST_TOKENS: usize = 1 << 26;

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
    pub shares: Shares,
    own: Vec<Range<usize>>,
}

impl Batches {
    /// For rank `rank` of the `ranks` that work on different data.
    pub fn new(text: TokenStream, settings: &Settings, rank: usize, ranks: usize) -> Result<Self> {
        let &Settings { batch_size, seq_len, micro_batch_size, .. } = settings;
        let order =
            SampleOrder::new(text.windows(seq_len)?, settings.shuffle.then_some(settings.seed));
        let shares = settings.shares_among(ranks);
        let own = shares.micro_batches(rank, micro_batch_size);
        let samples = shares.largest().min(micro_batch_size.unwrap_or(batch_size));
        if samples.saturating_mul(seq_len) > MOST_TOKENS {
            return Err(Error::Input(format!(
                "a rank would hold {samples} samples of {seq_len} tokens, past the limit of \
                 {MOST_TOKENS} tokens; lower --micro-batch-size"
            )));
        }
        Ok(Self { text, order, batch_size, seq_len, shares, own })
    }

    pub fn text(&self) -> &TokenStream {
        &self.text
    }

    /// The count of targets in a step, over all ranks.
    pub fn targets(&self) -> usize {
        self.batch_size * self.seq_len
    }

    /// Keeps the first and the last micro-batch, and of the others one of each size. Gives how many
    /// each stands for.
    pub fn abridge(&mut self) -> Vec<u64> {
        let (mut kept, last): (Vec<(Range<usize>, u64)>, _) = (Vec::new(), self.own.len() - 1);
        for (index, range) in self.own.drain(..).enumerate() {
            match kept
                .iter_mut()
                .skip(1)
                .find(|(other, _)| index < last && other.len() == range.len())
            {
                Some((_, repeats)) => *repeats += 1,
                None => kept.push((range, 1)),
            }
        }
        let repeats;
        (self.own, repeats) = kept.into_iter().unzip();
        repeats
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
