//! Parts of a data set, for training and for evaluation.

use std::sync::Arc;

use super::dataset::check_index;
use super::{Batch, BatchInfo, Dataset};
use crate::{Device, Error, Result};

/// All of a data set, or one side of a [`Split`]. Clones share the data set.
#[derive(Debug)]
pub struct Subset<D> {
    dataset: Arc<D>,
    len: usize,
    part: SubsetKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SubsetKind {
    Whole,
    Training,
    HeldOut,
}

/// The two sides of [`Subset::hold_out`]. Each sample is in exactly one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Split<D> {
    /// The samples to train on.
    pub training: Subset<D>,
    /// The samples to evaluate on.
    pub held_out: Subset<D>,
}

impl<D: Dataset> Subset<D> {
    /// Every sample of `dataset`, with the same fingerprint.
    pub fn whole(dataset: D) -> Self {
        Self { len: dataset.len(), dataset: Arc::new(dataset), part: SubsetKind::Whole }
    }

    /// Holds out `count` samples, spread evenly over `dataset`. No seed is involved.
    ///
    /// It is an error if that leaves none to train on.
    pub fn hold_out(dataset: D, count: usize) -> Result<Split<D>> {
        let total = dataset.len();
        if count >= total {
            return Err(Error::Input(format!(
                "holding out {count} of {total} samples leaves none to train on; hold out fewer, \
                 or use more data"
            )));
        }
        let dataset = Arc::new(dataset);
        Ok(Split {
            training: Self {
                dataset: dataset.clone(),
                len: total - count,
                part: SubsetKind::Training,
            },
            held_out: Self { dataset, len: count, part: SubsetKind::HeldOut },
        })
    }

    /// The data set that the samples come from.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// Whether this is the held-out side of a [`Split`].
    pub fn is_held_out(&self) -> bool {
        self.part == SubsetKind::HeldOut
    }

    /// The underlying data set's index for this subset's sample `index`.
    fn source_index(&self, index: usize) -> Result<usize> {
        check_index(index, self.len)?;
        let (index, len, total) = (index as u128, self.len as u128, self.dataset.len() as u128);
        // Rounding from opposite ends makes each side take exactly the samples that the other skips.
        let source = match self.part {
            SubsetKind::Whole => index,
            SubsetKind::Training => index * total / len,
            SubsetKind::HeldOut => ((index + 1) * total).div_ceil(len) - 1,
        };
        Ok(source as usize)
    }
}

impl<D> Clone for Subset<D> {
    fn clone(&self) -> Self {
        Self { dataset: self.dataset.clone(), len: self.len, part: self.part }
    }
}

impl<D: Dataset + Send> Dataset for Subset<D> {
    type Sample = D::Sample;

    fn len(&self) -> usize {
        self.len
    }

    fn sample(&self, index: usize) -> Result<D::Sample> {
        self.dataset.sample(self.source_index(index)?)
    }

    fn collate(
        &self,
        device: &Device,
        samples: Vec<D::Sample>,
        whole: &BatchInfo,
    ) -> Result<Batch> {
        self.dataset.collate(device, samples, whole)
    }

    fn batch_info(&self, indices: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
        if self.part == SubsetKind::Whole {
            return self.dataset.batch_info(indices);
        }
        let sources = indices.map(|index| self.source_index(index)).collect::<Result<Vec<_>>>()?;
        self.dataset.batch_info(&mut sources.into_iter())
    }

    /// Checkpoints may store this text, so its wording must not change.
    fn fingerprint(&self) -> String {
        let whole = self.dataset.fingerprint();
        match self.part {
            SubsetKind::Whole => whole,
            SubsetKind::Training => format!("{} training samples of {whole}", self.len),
            SubsetKind::HeldOut => format!("{} held-out samples of {whole}", self.len),
        }
    }
}
