//! Turns a corpus's records into samples, by splitting, truncating or dropping the long ones.

use crate::Result;
use crate::data::cache::{ByteStore, Corpus, RecordEntry, RecordKind};

/// Where a sample lies in its corpus.
pub(super) struct SampleSpan {
    /// The index of the sample's first token.
    pub start: u64,
    /// The count of tokens, which is one more than the model reads.
    pub len: usize,
    pub targets: usize,
}

type StoredSpan = [u64; 3];

#[derive(Default)]
pub(super) struct RecordSamples {
    /// A [`StoredSpan`] for each sample.
    spans: ByteStore,
    /// The most tokens that the model reads in any sample.
    pub max_len: usize,
    pub counts: RecordCounts,
    /// The chosen side of the pair whose rejected side comes next.
    chosen: Option<(u64, usize)>,
}

/// What became of the records.
#[derive(Default)]
pub(super) struct RecordCounts {
    /// The targets of all samples.
    pub targets: u64,
    /// Records that became several samples.
    pub split: usize,
    /// Records that lost their end, and the tokens that they lost.
    pub truncated: usize,
    pub truncated_tokens: usize,
    /// Records that were dropped because they have no target.
    pub no_targets: usize,
    /// Records that were dropped because truncation would leave them no target.
    pub late_targets: usize,
}

impl RecordSamples {
    pub fn new(corpus: &Corpus, seq_len: usize) -> Result<Self> {
        let mut samples = Self::default();
        corpus
            .for_each_record(|start, record| samples.add_record(corpus, start, record, seq_len))?;
        samples.spans.flush()?;
        Ok(samples)
    }

    pub fn len(&self) -> usize {
        self.spans.len() as usize / size_of::<StoredSpan>()
    }

    pub fn span(&self, index: usize) -> Result<SampleSpan> {
        let offset = index * size_of::<StoredSpan>();
        let [start, len, targets]: StoredSpan = self.spans.read_one(offset as u64)?;
        Ok(SampleSpan { start, len: len as usize, targets: targets as usize })
    }

    fn add_record(
        &mut self,
        corpus: &Corpus,
        start: u64,
        RecordEntry { len, targets, kind }: RecordEntry,
        seq_len: usize,
    ) -> Result<()> {
        let max_tokens = seq_len.saturating_add(1);
        if kind == RecordKind::Chosen {
            self.chosen = Some((start, len));
        } else if let Some(chosen) = self.chosen.take() {
            self.add_pair(corpus, [chosen, (start, len)], max_tokens)?;
        } else if targets == 0 {
            self.counts.no_targets += 1;
        } else if len <= max_tokens {
            self.add(SampleSpan { start, len, targets })?;
        } else if kind == RecordKind::Splittable {
            self.counts.split += 1;
            for offset in (0..len - 1).step_by(seq_len) {
                self.add_part(corpus, start + offset as u64, max_tokens.min(len - offset))?;
            }
        } else if self.add_part(corpus, start, max_tokens)? {
            self.counts.truncated += 1;
            self.counts.truncated_tokens += len - max_tokens;
        } else {
            self.counts.late_targets += 1;
        }
        Ok(())
    }

    /// Adds both `sides`, each a start and a length, or neither.
    fn add_pair(
        &mut self,
        corpus: &Corpus,
        sides: [(u64, usize); 2],
        max_tokens: usize,
    ) -> Result<()> {
        let mut spans = Vec::new();
        for (start, len) in sides {
            let len = len.min(max_tokens);
            spans.push(SampleSpan { start, len, targets: corpus.read(start, len)?.target_count() });
        }
        let lost: usize = sides.iter().map(|(_, len)| len.saturating_sub(max_tokens)).sum();
        if spans.iter().all(|span| span.targets == 0) || spans.iter().any(|span| span.len < 2) {
            let counts = &mut self.counts;
            *(if lost > 0 { &mut counts.late_targets } else { &mut counts.no_targets }) += 1;
            return Ok(());
        }
        self.counts.truncated += usize::from(lost > 0);
        self.counts.truncated_tokens += lost;
        spans.into_iter().try_for_each(|span| self.add(span))
    }

    /// Adds a part of a record if it has any target, and returns whether it has.
    fn add_part(&mut self, corpus: &Corpus, start: u64, len: usize) -> Result<bool> {
        let targets = corpus.read(start, len)?.target_count();
        if targets > 0 {
            self.add(SampleSpan { start, len, targets })?;
        }
        Ok(targets > 0)
    }

    fn add(&mut self, SampleSpan { start, len, targets }: SampleSpan) -> Result<()> {
        self.max_len = self.max_len.max(len - 1);
        self.counts.targets += targets as u64;
        let stored: StoredSpan = [start, len as u64, targets as u64];
        self.spans.append(&stored)
    }
}
