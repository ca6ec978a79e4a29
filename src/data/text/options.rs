//! Opens a [`TextDataset`]: finds its files, and takes their tokens from the cache or makes them.

use std::path::Path;

use super::encoder::Encoder;
use super::tokenize::tokenize;
use super::{BUILTIN_TEXT, PreferenceDataset, TextDataset, TokenizeProgress};
use crate::data::Tokenizer;
use crate::data::cache::{Corpus, CorpusWriter, cache_name};
use crate::data::formats::{DataFiles, Format, owned_paths};
use crate::data::records::Columns;
use crate::messages::SettingNames;
use crate::models::Vocabulary;
use crate::{Error, Result};

/// What records are read as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reading {
    Samples,
    Preferences,
    /// Samples as the first release made them, for the resume of a run that it began.
    FirstRelease,
}

/// Opens a [`TextDataset`] with more settings than [`TextDataset::open`] takes.
#[must_use]
pub struct TextOptions<'a> {
    seq_len: usize,
    vocabulary: Option<Vocabulary>,
    on_progress: Box<dyn FnMut(TokenizeProgress) + 'a>,
    columns: Vec<String>,
    reading: Reading,
    names: SettingNames,
}

impl<'a> TextOptions<'a> {
    /// For samples in which the model reads at most `seq_len` tokens.
    pub fn new(seq_len: usize) -> Self {
        Self {
            seq_len,
            vocabulary: None,
            on_progress: Box::new(|_| {}),
            columns: Vec::new(),
            reading: Reading::Samples,
            names: SettingNames::LIBRARY,
        }
    }

    /// Gives the model's vocabulary. Data with a token outside it is then refused, and its first
    /// end token ends each text if the tokenizer's files name no `eos_token`.
    pub fn vocabulary(self, vocabulary: &Vocabulary) -> Self {
        Self { vocabulary: Some(vocabulary.clone()), ..self }
    }

    /// Gives other names for the keys of records and messages. Each entry is `KEY=NAME`, such as
    /// `output=answer`, or `NAME=` for a key to ignore.
    pub fn columns(self, entries: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: entries.into_iter().map(Into::into).collect(), ..self }
    }

    /// Calls `callback` before the files are tokenized, and as that goes on. It is not called if
    /// the tokens are in the cache.
    pub fn on_progress(self, callback: impl FnMut(TokenizeProgress) + 'a) -> Self {
        Self { on_progress: Box::new(callback), ..self }
    }

    /// Reads `paths`, as [`TextDataset::open`] does.
    pub fn open(
        self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        tokenizer: &Tokenizer,
    ) -> Result<TextDataset> {
        let files = DataFiles::find(&owned_paths(paths)?, &[], self.names)?;
        self.open_files(files, tokenizer)
    }

    /// Reads `paths` as preference pairs, as [`PreferenceDataset::open`] does.
    pub fn open_preferences(
        self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        tokenizer: &Tokenizer,
    ) -> Result<PreferenceDataset> {
        let files = DataFiles::find(&owned_paths(paths)?, &[], self.names)?;
        self.open_preference_files(files, tokenizer)
    }

    pub(crate) fn open_preference_files(
        self,
        files: DataFiles,
        tokenizer: &Tokenizer,
    ) -> Result<PreferenceDataset> {
        if files.format == Format::Text {
            return Err(Error::Input(format!(
                "{} is plain text, and {} needs records with `chosen` and `rejected`",
                files.name, self.names.preferences
            )));
        }
        let options = Self { reading: Reading::Preferences, ..self };
        options.open_files(files, tokenizer).map(PreferenceDataset::new)
    }

    /// Gives the samples that the first release made of `files`.
    pub(crate) fn open_as_first_release(
        self,
        files: DataFiles,
        tokenizer: &Tokenizer,
    ) -> Result<TextDataset> {
        let options = Self { reading: Reading::FirstRelease, ..self };
        options.open_files(files, &tokenizer.without_listed_tokens()?)
    }

    pub(crate) fn open_files(
        mut self,
        files: DataFiles,
        tokenizer: &Tokenizer,
    ) -> Result<TextDataset> {
        self.check_seq_len()?;
        let columns = self.parse_columns(&files)?;
        let vocabulary = self.vocabulary.as_ref();
        let encoder = Encoder::new(tokenizer, vocabulary, self.reading, &columns, self.names)?;
        let cache_name = cache_name(&files, &encoder.cache_key())?;
        let corpus = if let Some(corpus) = Corpus::cached(&cache_name, &files.name) {
            tracing::debug!("the tokens of {} are cached as {cache_name}", files.name);
            corpus
        } else {
            tracing::debug!("tokenizing {}, which is not in the cache", files.name);
            let mut writer = CorpusWriter::cached_as(cache_name);
            tokenize(&files, &encoder, &mut writer, &mut self.on_progress)?;
            writer.finish()?
        };
        self.check_ids(&corpus, &files.name, tokenizer)?;
        let dataset = TextDataset::new(corpus, files.name, files.format, self.seq_len, self.names)?;
        Ok(dataset.with_warnings(files.left_out))
    }

    /// Opens the short text that is built into the library.
    pub(crate) fn open_builtin(self, tokenizer: &Tokenizer) -> Result<TextDataset> {
        const NAME: &str = "the built-in text";
        self.check_seq_len()?;
        let mut writer = CorpusWriter::default();
        writer.append_ids(tokenizer.encode(BUILTIN_TEXT)?)?;
        let corpus = writer.finish()?;
        self.check_ids(&corpus, NAME, tokenizer)?;
        TextDataset::new(corpus, NAME.into(), Format::Text, self.seq_len, self.names)
    }

    pub(crate) fn setting_names(self, names: SettingNames) -> Self {
        Self { names, ..self }
    }

    fn parse_columns(&self, files: &DataFiles) -> Result<Columns> {
        let columns = match files.format {
            Format::Text if !self.columns.is_empty() => {
                Err(format!("{} is plain text, which has no keys; drop it", files.name))
            }
            _ => Columns::parse(&self.columns),
        };
        columns.map_err(|problem| {
            Error::Input(format!("cannot use {}: {problem}", self.names.columns))
        })
    }

    fn check_seq_len(&self) -> Result<()> {
        if self.seq_len == 0 {
            return Err(Error::Input(format!("{} is 0; make it 1 or more", self.names.seq_len)));
        }
        Ok(())
    }

    fn check_ids(&self, corpus: &Corpus, data_name: &str, tokenizer: &Tokenizer) -> Result<()> {
        let Some(Vocabulary { size, .. }) = self.vocabulary else { return Ok(()) };
        let id = corpus.footer.largest_id;
        if id < size as u64 {
            return Ok(());
        }
        let hint = if tokenizer.is_bytes() {
            "a model with no tokenizer.json reads bytes, so give it a `vocab_size` of 256"
        } else {
            "use the tokenizer.json that belongs to this model"
        };
        Err(Error::Input(format!(
            "{data_name} gives the token id {id}, but the model's `vocab_size` is {size}; {hint}"
        )))
    }
}
