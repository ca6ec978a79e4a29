//! Which samples each rank takes at each step.

use std::ops::Range;

use super::settings::Settings;
use super::shares::Shares;
use crate::data::{Collated, Sample, SampleOrder, Size, Subset, collate};
use crate::models::any::Model;
use crate::{Device, Error, Result, Tensor};

/// The most tokens that a rank takes at once. No device has room for more.
pub(super) const MOST_TOKENS: usize = 1 << 26;

/// The samples of all ranks in one step.
pub(super) struct Batch {
    /// The count of samples before it.
    first: u64,
    len: usize,
    pub size: Size,
}

pub(super) struct MicroBatch {
    /// The place of its first sample in the whole batch.
    pub first_sample: usize,
    pub samples: Vec<Sample>,
    tensors: Collated,
}

impl MicroBatch {
    /// The sum of its targets' losses, and a classifier's score for each class.
    pub fn loss_sum(&self, model: &Model) -> Result<(Tensor, Option<Tensor>)> {
        let Collated { inputs, targets, context } = &self.tensors;
        context.scope(|| model.loss_sum(inputs, targets))
    }
}

pub(super) struct Batches {
    pub samples: Subset,
    order: SampleOrder,
    pub shares: Shares,
    own: Vec<Range<usize>>,
}

impl Batches {
    /// For rank `rank` of the `ranks` that work on different data.
    pub fn new(
        samples: Subset,
        settings: &Settings,
        (rank, ranks): (usize, usize),
    ) -> Result<Self> {
        let &Settings { batch_size, micro_batch_size, .. } = settings;
        let order = SampleOrder::new(samples.len, settings.shuffle.then_some(settings.seed));
        let shares = settings.shares_among(ranks);
        let own = shares.micro_batches(rank, micro_batch_size);
        let (held, longest) = (
            shares.largest().min(micro_batch_size.unwrap_or(batch_size)),
            samples.dataset.longest(),
        );
        if held.saturating_mul(longest) > MOST_TOKENS {
            let flag = if longest > MOST_TOKENS { "--seq-len" } else { "--micro-batch-size" };
            return Err(Error::Input(format!(
                "a rank would hold {held} samples of {longest} tokens, past the limit of \
                 {MOST_TOKENS} tokens; lower {flag}"
            )));
        }
        Ok(Self { samples, order, shares, own })
    }

    /// The most samples that this rank holds at once.
    pub fn largest_micro_batch(&self) -> usize {
        self.own.iter().map(Range::len).max().unwrap_or(0)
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

    /// The `len` samples that follow the run's `first`. It is at most the batch size.
    pub fn batch(&self, first: u64, len: usize) -> Result<Batch> {
        Ok(Batch { first, len, size: self.samples.size(self.indices(first, 0..len))? })
    }

    pub fn micro_batch(&self, device: &Device, batch: &Batch, index: usize) -> Result<MicroBatch> {
        let Range { start, end } = self.own[index];
        let own = self.indices(batch.first, start..end.min(batch.len));
        let samples = own.map(|index| self.samples.sample(index)).collect::<Result<Vec<_>>>()?;
        let tensors = collate(device, &samples, batch.size.positions)?;
        Ok(MicroBatch { first_sample: start, samples, tensors })
    }

    fn indices(&self, first: u64, places: Range<usize>) -> impl ExactSizeIterator<Item = usize> {
        places.map(move |at| self.order.sample(first + at as u64))
    }
}
