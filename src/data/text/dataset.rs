//! The data set of tokenized text.

use std::fmt;
use std::path::Path;

use super::TextOptions;
use super::samples::{RecordSamples, SampleSpan};
use crate::data::cache::Corpus;
use crate::data::dataset::check_index;
use crate::data::formats::Format;
use crate::data::tokens::{Tokens, collate_tokens};
use crate::data::{Batch, BatchInfo, Dataset, Tokenizer};
use crate::messages::SettingNames;
use crate::units::{counted, quantity};
use crate::{Device, Error, Result};

/// Plain text, or records of texts, completions and conversations, as samples of [`Tokens`].
///
/// Plain text is cut into windows of one length. A record is one sample, unless it is too long.
/// Large data is tokenized once, cached on disk, and read from there as it is needed.
///
/// A batch's inputs and targets are ids of one shape. That is `[samples, max_len]` if every sample
/// has the batch's [`max_len`](BatchInfo::max_len). Otherwise the samples lie end to end as
/// `[1, tokens]`, and the batch's context has their bounds. A token that is not a target is
/// [`IGNORED_TARGET`](crate::IGNORED_TARGET) among the targets.
pub struct TextDataset {
    corpus: Corpus,
    /// What messages call the files.
    name: String,
    seq_len: usize,
    samples: Samples,
    names: SettingNames,
    warnings: Vec<String>,
}

enum Samples {
    /// Each window of a plain text starts at the last token of the one before.
    Windows {
        count: usize,
    },
    Records(RecordSamples),
}

/// One way in which a [`TextDataset`]'s samples differ from the records in its files.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataChange {
    /// A line for people, such as `2 records dropped, with nothing to learn`.
    pub description: String,
    /// Whether some of the data is never trained on, which is worth a warning.
    pub loses_data: bool,
}

impl TextDataset {
    /// Reads `paths`, which are files or folders, into samples in which the model reads at most
    /// `seq_len` tokens. [`TextOptions`] has more settings.
    ///
    /// JSON, JSON Lines, Parquet, CSV and TSV files hold records, and others hold plain text. The
    /// two kinds cannot be mixed. A file may be compressed with gzip or zstd.
    pub fn open(
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        tokenizer: &Tokenizer,
        seq_len: usize,
    ) -> Result<Self> {
        TextOptions::new(seq_len).open(paths, tokenizer)
    }

    /// The count of tokens that the model reads in the longest sample.
    pub fn max_len(&self) -> usize {
        match &self.samples {
            Samples::Windows { .. } => self.seq_len,
            Samples::Records(records) => records.max_len,
        }
    }

    /// Whether the samples are windows of plain text, which all have one length. This is false for
    /// records, even if their lengths happen to be equal.
    pub fn is_uniform(&self) -> bool {
        matches!(self.samples, Samples::Windows { .. })
    }

    /// One line for people: the files, and the counts of tokens and samples.
    pub fn summary(&self) -> String {
        self.summary_in(1, "sample")
    }

    /// For records that each give `group` samples, which together are a `unit`.
    pub(super) fn summary_in(&self, group: usize, unit: &str) -> String {
        let name = &self.name;
        let tokens = quantity(self.corpus.footer.tokens as f64);
        let samples = counted(self.len() / group, unit);
        let Samples::Records(RecordSamples { counts, .. }) = &self.samples else {
            return format!("{name}: {tokens} tokens, in {samples}");
        };
        let records = counted(self.corpus.footer.records as usize / group, "record");
        let targets = match counts.targets {
            1 => "1 target".into(),
            many => format!("{} targets", quantity(many as f64)),
        };
        format!("{name}: {records} of {tokens} tokens, in {samples} with {targets}")
    }

    /// The ids of the tokens that the data has, each once and in ascending order.
    pub fn token_ids(&self) -> impl Iterator<Item = u32> {
        self.corpus.findings.used_ids()
    }

    /// All that the samples lack, with counts: files and keys that are not used, text that the chat
    /// template leaves out, and records that were split, cut or dropped.
    pub fn changes(&self) -> Vec<DataChange> {
        let lines =
            self.warnings.iter().cloned().chain(self.corpus.findings.notes.lines(self.names));
        let warnings = lines.map(|description| DataChange { description, loses_data: true });
        let Samples::Records(RecordSamples { counts, .. }) = &self.samples else {
            return warnings.collect();
        };
        let change = |records: usize, what: &str, loses_data: bool| {
            let description = format!("{} {what}", counted(records, "record"));
            (records > 0).then_some(DataChange { description, loses_data })
        };
        let limit = format!("{} {}", self.names.seq_len, self.seq_len);
        let lost = counted(counts.truncated_tokens, "token");
        let changes = [
            change(counts.split, &format!("split into samples of {limit}"), false),
            change(counts.truncated, &format!("cut to {limit}, which leaves out {lost}"), true),
            change(counts.late_targets, &format!("dropped, with no answer within {limit}"), true),
            change(counts.no_targets, "dropped, with nothing to learn", true),
        ];
        warnings.chain(changes.into_iter().flatten()).collect()
    }

    pub(super) fn new(
        corpus: Corpus,
        name: String,
        format: Format,
        seq_len: usize,
        names: SettingNames,
    ) -> Result<Self> {
        let samples = match format {
            Format::Text => {
                let targets = corpus.footer.tokens.saturating_sub(1) as usize;
                Samples::Windows { count: targets / seq_len }
            }
            Format::Records => Samples::Records(RecordSamples::new(&corpus, seq_len)?),
        };
        let dataset = Self { corpus, name, seq_len, samples, names, warnings: Vec::new() };
        if dataset.is_empty() {
            return Err(Error::Input(format!("{} {}", dataset.name, dataset.why_empty())));
        }
        Ok(dataset)
    }

    pub(super) fn with_warnings(self, warnings: Vec<String>) -> Self {
        Self { warnings, ..self }
    }

    fn why_empty(&self) -> String {
        let (seq_len, setting) = (self.seq_len, self.names.seq_len);
        let notes = &self.corpus.findings.notes;
        match &self.samples {
            Samples::Windows { .. } => {
                let tokens = self.corpus.footer.tokens;
                let shorter = match tokens {
                    0 | 1 => String::new(),
                    _ => format!(", or {setting} {} or less", tokens - 1),
                };
                format!(
                    "is too short: one window of {setting} {seq_len} needs {} tokens, and it has \
                     {tokens}; use a longer text{shorter}",
                    seq_len.saturating_add(1)
                )
            }
            Samples::Records(_)
                if self.corpus.footer.records == 0 && notes.excluded_records() > 0 =>
            {
                format!("has nothing to learn: {}", notes.lines(self.names).join("; "))
            }
            Samples::Records(_) if self.corpus.footer.records == 0 => {
                "is empty; give a file with records in it".into()
            }
            Samples::Records(records) if records.counts.late_targets == 0 => {
                let cause = "has nothing to learn: no record has a text or an assistant's answer";
                [vec![cause.into()], notes.lines(self.names)].concat().join("; ")
            }
            Samples::Records(_) => format!(
                "has no answer within the first {seq_len} tokens of any record; raise {setting}"
            ),
        }
    }

    fn span(&self, index: usize) -> Result<SampleSpan> {
        check_index(index, self.len())?;
        match &self.samples {
            Samples::Windows { .. } => Ok(SampleSpan {
                start: (index * self.seq_len) as u64,
                len: self.seq_len + 1,
                targets: self.seq_len,
            }),
            Samples::Records(records) => records.span(index),
        }
    }
}

impl Dataset for TextDataset {
    type Sample = Tokens;

    fn len(&self) -> usize {
        match &self.samples {
            Samples::Windows { count } => *count,
            Samples::Records(records) => records.len(),
        }
    }

    fn sample(&self, index: usize) -> Result<Tokens> {
        let span = self.span(index)?;
        self.corpus.read(span.start, span.len)
    }

    fn collate(&self, device: &Device, samples: Vec<Tokens>, whole: &BatchInfo) -> Result<Batch> {
        let local_max_len = || samples.iter().map(Tokens::input_len).max().unwrap_or(1);
        collate_tokens(device, &samples, whole.max_len.unwrap_or_else(local_max_len))
    }

    fn batch_info(&self, indices: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
        if self.is_uniform() {
            let targets = self.seq_len.saturating_mul(indices.len());
            return Ok(BatchInfo::new(targets).with_max_len(self.seq_len));
        }
        let (mut targets, mut max_len) = (0, 1);
        for index in indices {
            let span = self.span(index)?;
            targets += span.targets;
            max_len = max_len.max(span.len - 1);
        }
        Ok(BatchInfo::new(targets).with_max_len(max_len))
    }

    /// It depends on the tokens and their targets, and not on `seq_len` or the files' names.
    fn fingerprint(&self) -> String {
        self.corpus.fingerprint()
    }
}

impl fmt::Debug for TextDataset {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("TextDataset").field(&self.summary()).finish()
    }
}
