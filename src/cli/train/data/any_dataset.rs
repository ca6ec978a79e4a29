//! One type for every kind of data set that the command line reads.

use std::collections::BTreeSet;

use crate::data::{
    Batch, BatchInfo, DataChange, Dataset, Image, ImageDataset, Mixture, PreferenceDataset,
    PreferencePair, Subset, TextDataset, Tokens, collate_images, collate_pairs, collate_tokens,
};
use crate::{Device, Result};

pub(crate) enum AnyDataset {
    Text(Box<TextDataset>),
    Pairs(Box<PreferenceDataset>),
    Images(Box<ImageDataset>),
    Mixed(Mixture<Subset<AnyDataset>>),
    /// One sample of zeros, for a plan: a text of this length, or with none an image.
    Blank {
        seq_len: Option<usize>,
    },
    /// The same for a preference pair.
    BlankPair {
        seq_len: usize,
    },
}

pub(crate) enum AnySample {
    Text(Tokens),
    Pair(PreferencePair),
    Image(Image),
}

impl AnyDataset {
    /// The sources of a mixture, or else this data set alone.
    pub fn parts(&self) -> Vec<&Self> {
        match self {
            Self::Mixed(mixture) => mixture.sources().map(|(source, _)| source.dataset()).collect(),
            _ => vec![self],
        }
    }

    /// The length of the longest text. `None` for images.
    pub fn max_len(&self) -> Option<usize> {
        match self {
            Self::Text(text) => Some(text.max_len()),
            Self::Pairs(pairs) => Some(pairs.sides().max_len()),
            Self::BlankPair { seq_len } => Some(*seq_len),
            Self::Images(_) => None,
            Self::Mixed(_) => self.parts().into_iter().filter_map(Self::max_len).max(),
            Self::Blank { seq_len } => *seq_len,
        }
    }

    /// Whether all samples have one size.
    pub fn is_uniform(&self) -> bool {
        self.texts().all(TextDataset::is_uniform)
    }

    /// The ids of the tokens that it has, each once and in ascending order.
    pub fn token_ids(&self) -> Vec<u32> {
        Vec::from_iter(BTreeSet::from_iter(self.texts().flat_map(TextDataset::token_ids)))
    }

    fn texts(&self) -> impl Iterator<Item = &TextDataset> {
        self.parts().into_iter().filter_map(|part| match part {
            Self::Text(text) => Some(&**text),
            Self::Pairs(pairs) => Some(pairs.sides()),
            _ => None,
        })
    }

    pub fn summary(&self) -> String {
        match self {
            Self::Text(text) => text.summary(),
            Self::Pairs(pairs) => pairs.summary(),
            Self::Images(images) => images.summary(),
            Self::Mixed(_) => {
                Vec::from_iter(self.parts().into_iter().map(Self::summary)).join("; ")
            }
            Self::Blank { .. } | Self::BlankPair { .. } => String::new(),
        }
    }

    pub fn changes(&self) -> Vec<DataChange> {
        let of_source = |(index, source): (usize, &Self)| {
            source.changes().into_iter().map(move |mut change| {
                change.description.insert_str(0, &format!("in source {}, ", index + 1));
                change
            })
        };
        match self {
            Self::Text(text) => text.changes(),
            Self::Pairs(pairs) => pairs.changes(),
            Self::Mixed(_) => self.parts().into_iter().enumerate().flat_map(of_source).collect(),
            Self::Images(_) | Self::Blank { .. } | Self::BlankPair { .. } => Vec::new(),
        }
    }
}

impl Dataset for AnyDataset {
    type Sample = AnySample;

    fn len(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Pairs(pairs) => pairs.len(),
            Self::Images(images) => images.len(),
            Self::Mixed(mixture) => mixture.len(),
            Self::Blank { .. } | Self::BlankPair { .. } => 1,
        }
    }

    fn sample(&self, index: usize) -> Result<AnySample> {
        match self {
            Self::Text(text) => text.sample(index).map(AnySample::Text),
            Self::Pairs(pairs) => pairs.sample(index).map(AnySample::Pair),
            Self::BlankPair { seq_len } => Ok(AnySample::Pair(PreferencePair {
                chosen: Tokens::blank(*seq_len),
                rejected: Tokens::blank(*seq_len),
            })),
            Self::Images(images) => images.sample(index).map(AnySample::Image),
            Self::Mixed(mixture) => mixture.sample(index),
            Self::Blank { seq_len: Some(len) } => Ok(AnySample::Text(Tokens::blank(*len))),
            Self::Blank { seq_len: None } => Ok(AnySample::Image(Image::blank())),
        }
    }

    fn collate(
        &self,
        device: &Device,
        samples: Vec<AnySample>,
        whole: &BatchInfo,
    ) -> Result<Batch> {
        let (mut texts, mut pairs, mut images) = (Vec::new(), Vec::new(), Vec::new());
        for sample in samples {
            match sample {
                AnySample::Text(tokens) => texts.push(tokens),
                AnySample::Pair(pair) => pairs.push(pair),
                AnySample::Image(image) => images.push(image),
            }
        }
        match whole.max_len {
            Some(max_len) if !pairs.is_empty() => collate_pairs(device, pairs, max_len),
            Some(max_len) => collate_tokens(device, &texts, max_len),
            None => collate_images(device, &images),
        }
    }

    fn batch_info(&self, indices: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
        match self {
            Self::Text(text) => text.batch_info(indices),
            Self::Pairs(pairs) => pairs.batch_info(indices),
            Self::Mixed(mixture) => mixture.batch_info(indices),
            Self::Blank { seq_len: Some(len) } => {
                Ok(BatchInfo::new(len * indices.len()).with_max_len(*len))
            }
            Self::BlankPair { seq_len } => Ok(BatchInfo::new(indices.len()).with_max_len(*seq_len)),
            Self::Images(_) | Self::Blank { seq_len: None } => Ok(BatchInfo::new(indices.len())),
        }
    }

    fn fingerprint(&self) -> String {
        match self {
            Self::Text(text) => text.fingerprint(),
            Self::Pairs(pairs) => pairs.fingerprint(),
            Self::Images(images) => images.fingerprint(),
            Self::Mixed(mixture) => mixture.fingerprint(),
            Self::Blank { .. } | Self::BlankPair { .. } => String::new(),
        }
    }
}
