//! The data set of preference pairs.

use std::fmt;
use std::path::Path;

use super::{DataChange, TextDataset, TextOptions};
use crate::data::dataset::check_index;
use crate::data::tokens::{collate_tokens, pack_tokens};
use crate::data::{Batch, BatchInfo, Dataset, Tokenizer, Tokens};
use crate::{Device, Result};

/// Records with a `prompt`, a `chosen` and a `rejected` answer, tokenized as TRL tokenizes them.
///
/// A sample is one pair, and counts as one [target](BatchInfo::targets). A batch is one row, in
/// which each pair's chosen side comes before its rejected side. Its context has their bounds.
pub struct PreferenceDataset {
    /// Each pair's chosen side, and then its rejected side.
    sides: TextDataset,
}

/// One sample of a [`PreferenceDataset`]. Both sides start with the prompt, which is no target.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PreferencePair {
    /// The prompt and the better answer.
    pub chosen: Tokens,
    /// The prompt and the worse answer.
    pub rejected: Tokens,
}

impl PreferenceDataset {
    /// Reads `paths`, which are files or folders of records. The model reads at most `seq_len`
    /// tokens of each side. [`TextOptions::open_preferences`] has more settings.
    pub fn open(
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        tokenizer: &Tokenizer,
        seq_len: usize,
    ) -> Result<Self> {
        TextOptions::new(seq_len).open_preferences(paths, tokenizer)
    }

    /// One line for people: the files, and the counts of tokens and pairs.
    pub fn summary(&self) -> String {
        self.sides.summary_in(2, "pair")
    }

    /// All that the pairs lack, as in [`TextDataset::changes`].
    pub fn changes(&self) -> Vec<DataChange> {
        self.sides.changes()
    }

    pub(crate) fn sides(&self) -> &TextDataset {
        &self.sides
    }

    pub(super) fn new(sides: TextDataset) -> Self {
        Self { sides }
    }
}

impl Dataset for PreferenceDataset {
    type Sample = PreferencePair;

    fn len(&self) -> usize {
        self.sides.len() / 2
    }

    fn sample(&self, index: usize) -> Result<PreferencePair> {
        check_index(index, self.len())?;
        let (chosen, rejected) = (self.sides.sample(2 * index)?, self.sides.sample(2 * index + 1)?);
        Ok(PreferencePair { chosen, rejected })
    }

    fn collate(
        &self,
        device: &Device,
        pairs: Vec<PreferencePair>,
        whole: &BatchInfo,
    ) -> Result<Batch> {
        collate_pairs(device, pairs, whole.max_len.unwrap_or(self.sides.max_len()))
    }

    fn batch_info(&self, indices: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
        let targets = indices.len();
        let mut sides = Vec::new();
        for index in indices {
            check_index(index, self.len())?;
            sides.extend([2 * index, 2 * index + 1]);
        }
        Ok(BatchInfo { targets, ..self.sides.batch_info(&mut sides.into_iter())? })
    }

    fn fingerprint(&self) -> String {
        format!("pairs of {}", self.sides.fingerprint())
    }
}

impl fmt::Debug for PreferenceDataset {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("PreferenceDataset").field(&self.summary()).finish()
    }
}

/// `max_len` is the length of the longest side in the whole batch.
pub(crate) fn collate_pairs(
    device: &Device,
    pairs: Vec<PreferencePair>,
    max_len: usize,
) -> Result<Batch> {
    let sides = Vec::from_iter(pairs.into_iter().flat_map(|pair| [pair.chosen, pair.rejected]));
    if sides.is_empty() {
        collate_tokens(device, &sides, max_len)
    } else {
        pack_tokens(device, &sides, max_len)
    }
}
