//! Which samples this rank takes at each step, and reading them ahead of the model.

use std::ops::Range;
use std::sync::mpsc::sync_channel;
use std::thread;

use super::config::TrainConfig;
use super::layout::MeshAxes;
use super::shares::Shares;
use crate::data::{BatchInfo, Dataset, SampleOrder};
use crate::{Error, Result};

/// The samples of one forward pass on this rank, still in host memory.
pub(super) struct MicroBatch<S> {
    pub samples: Vec<S>,
    /// The place of its first sample in the whole batch.
    pub first_sample: usize,
    pub batch_info: BatchInfo,
}

/// Micro-batches in the order of their use.
pub(super) type MicroBatches<'a, S> = dyn Iterator<Item = Result<MicroBatch<S>>> + 'a;

/// Reads this rank's part of each batch of a data set.
pub(super) struct DataLoader<'d, D> {
    pub dataset: &'d D,
    pub shares: Shares,
    order: SampleOrder,
    batch_size: usize,
    /// This rank's micro-batches, as ranges of the batch.
    ranges: Vec<Range<usize>>,
}

impl<'d, D: Dataset> DataLoader<'d, D> {
    pub fn for_training(dataset: &'d D, config: &TrainConfig, axes: &MeshAxes) -> Result<Self> {
        if dataset.is_empty() {
            return Err(Error::Input("the data set has no samples".into()));
        }
        let shares = Shares::of(config, axes.data_parallel_size());
        let micro_batch_size = config.micro_batch_size_in(axes.stages(), shares.largest());
        Ok(Self {
            dataset,
            order: SampleOrder::new(dataset.len(), config.shuffle.then_some(config.seed)),
            batch_size: config.batch_size,
            ranges: shares.micro_batches(axes.data_parallel_rank(), micro_batch_size),
            shares,
        })
    }

    pub fn for_evaluation(dataset: &'d D, config: &TrainConfig, axes: &MeshAxes) -> Result<Self> {
        let loader = Self::for_training(dataset, config, axes)?;
        Ok(Self { order: SampleOrder::new(dataset.len(), None), ..loader })
    }

    /// The count of micro-batches in a step, which is the same on every rank.
    pub fn micro_batch_count(&self) -> usize {
        self.ranges.len()
    }

    pub fn batches_in_epoch(&self) -> usize {
        self.dataset.len().div_ceil(self.batch_size)
    }

    /// The micro-batches of every step, from that which follows `samples_taken` on, without end.
    pub fn steps_after(
        &self,
        samples_taken: u64,
    ) -> impl Iterator<Item = Result<MicroBatch<D::Sample>>> + Send {
        let starts = (samples_taken..).step_by(self.batch_size);
        starts.flat_map(|start| self.batch(start, self.batch_size))
    }

    /// The micro-batches of one pass over the data set, whose last batch may be short.
    pub fn one_epoch(&self) -> impl Iterator<Item = Result<MicroBatch<D::Sample>>> + Send {
        let len = self.dataset.len();
        let starts = (0..len).step_by(self.batch_size);
        starts.flat_map(move |start| self.batch(start as u64, self.batch_size.min(len - start)))
    }

    /// This rank's part of the `len` samples that follow the run's first `start`.
    fn batch(
        &self,
        start: u64,
        len: usize,
    ) -> impl Iterator<Item = Result<MicroBatch<D::Sample>>> + Send {
        let index_at = move |place: usize| self.order.sample(start + place as u64);
        let batch_info = self.dataset.batch_info(&mut (0..len).map(index_at));
        self.ranges.iter().map(move |range| {
            let places = range.start..range.end.min(len);
            let samples = places.map(|place| self.dataset.sample(index_at(place)));
            Ok(MicroBatch {
                batch_info: batch_info.clone()?,
                samples: samples.collect::<Result<_>>()?,
                first_sample: range.start,
            })
        })
    }

    /// For a plan: keeps the `leading` micro-batches and the last, and of the others one of each size.
    /// Returns how many each stands for.
    pub fn drop_repeated_micro_batches(&mut self, leading: usize) -> Vec<u64> {
        let last = self.ranges.len() - 1;
        let (mut kept, mut repeats) = (Vec::<Range<usize>>::new(), Vec::new());
        for (index, range) in self.ranges.drain(..).enumerate() {
            let alike =
                (leading..kept.len()).find(|&at| index < last && kept[at].len() == range.len());
            if let Some(at) = alike {
                repeats[at] += 1;
            } else {
                kept.push(range);
                repeats.push(1);
            }
        }
        self.ranges = kept;
        repeats
    }
}

/// Gives `consume` the items of `source`, while another thread reads one ahead.
pub(super) fn prefetched<S: Send, T>(
    mut source: impl Iterator<Item = Result<MicroBatch<S>>> + Send,
    consume: impl FnOnce(&mut MicroBatches<S>) -> Result<T>,
) -> Result<T> {
    thread::scope(|scope| {
        let (sender, receiver) = sync_channel(0);
        // The reader ends when the receiver is dropped.
        let read = move || source.try_for_each(|item| sender.send(item)).is_ok();
        let reader = thread::Builder::new().name("gradmesh-data".into()).spawn_scoped(scope, read);
        let reader = reader.map_err(|cause| {
            Error::Io(format!("cannot start a thread to read data: {cause}")).with_source(cause)
        })?;
        let result = consume(&mut receiver.into_iter());
        // A panic has already failed `consume`, unless it was in a sample that is never used.
        reader.join().ok();
        result
    })
}
