//! A corpus as samples of at most `--seq-len` targets each.

use super::corpus::RecordPlace;
use super::store::Store;
use super::{Corpus, Format, Size, Tokens};
use crate::console::{counted, quantity};
use crate::{Error, Result};

/// A sample's first token, its count of tokens, and of targets.
type Place = [u64; 3];

pub(crate) struct Samples {
    pub(super) corpus: Corpus,
    seq_len: usize,
    /// Empty for a plain text, whose samples are its windows.
    places: Store,
    pub(super) count: usize,
    pub(super) longest: usize,
    tally: Tally,
}

/// What became of the records.
#[derive(Default)]
struct Tally {
    targets: u64,
    split: usize,
    cut: usize,
    cut_tokens: usize,
    /// Dropped, since they have no target.
    empty: usize,
    /// Dropped, since they have none before the cut.
    cut_away: usize,
}

impl Samples {
    pub fn new(corpus: Corpus, seq_len: usize) -> Result<Self> {
        let (places, tally) = (Store::default(), Tally::default());
        if corpus.format == Format::Text {
            let count = windows(&corpus, seq_len)?;
            return Ok(Self { corpus, seq_len, places, count, longest: seq_len, tally });
        }
        let mut table = Table { corpus: &corpus, seq_len, places, longest: 0, tally };
        corpus.each_record(|record| table.add_record(record))?;
        let Table { mut places, longest, tally, .. } = table;
        places.flush()?;
        let (count, name) = (places.len() as usize / size_of::<Place>(), &corpus.name);
        let problem = match (count, corpus.records, tally.cut_away) {
            (1.., ..) => return Ok(Self { corpus, seq_len, places, count, longest, tally }),
            (_, 0, _) => "is empty; give a file with records in it".into(),
            (_, _, 0) => {
                "has nothing to learn: no record has a text or an assistant's answer".into()
            }
            _ => format!(
                "has no answer within the first {seq_len} tokens of any record; raise --seq-len"
            ),
        };
        Err(Error::Input(format!("{name} {problem}")))
    }

    fn place(&self, index: usize) -> Result<Place> {
        match self.corpus.format {
            Format::Text => {
                Ok([index * self.seq_len, self.seq_len + 1, self.seq_len].map(|own| own as u64))
            }
            Format::Records => Ok(self.places.read((index * size_of::<Place>()) as u64, 1)?[0]),
        }
    }

    pub(super) fn size(&self, index: usize) -> Result<Size> {
        let [_, len, targets] = self.place(index)?;
        Ok(Size { positions: len as usize - 1, targets: targets as usize })
    }

    pub(super) fn tokens(&self, index: usize) -> Result<Tokens> {
        self.place(index).and_then(|[start, len, _]| self.corpus.read(start, len as usize))
    }

    pub(super) fn summary(&self) -> String {
        let Corpus { name, tokens, records, .. } = &self.corpus;
        let (tokens, samples) = (quantity(*tokens as f64), counted(self.count, "sample"));
        if self.corpus.format == Format::Text {
            return format!("{name}: {tokens} tokens, in {samples}");
        }
        let (records, targets) =
            (counted(*records as usize, "record"), quantity(self.tally.targets as f64));
        format!("{name}: {records} of {tokens} tokens, in {samples} with {targets} targets")
    }

    /// What is not learnt as the file has it, and whether anything is lost by each.
    pub(super) fn changes(&self) -> Vec<(String, bool)> {
        let (Tally { split, cut, cut_tokens, empty, cut_away, .. }, limit) =
            (&self.tally, self.seq_len);
        let all = [
            (split, format!("split into samples of --seq-len {limit}"), false),
            (
                cut,
                format!(
                    "cut to --seq-len {limit}, which leaves out {}",
                    counted(*cut_tokens, "token")
                ),
                true,
            ),
            (cut_away, format!("dropped, with no answer within --seq-len {limit}"), true),
            (empty, "dropped, with nothing to learn".into(), true),
        ];
        let some = all.into_iter().filter(|own| *own.0 > 0);
        some.map(|(count, what, loses)| (format!("{} {what}", counted(*count, "record")), loses))
            .collect()
    }
}

struct Table<'a> {
    corpus: &'a Corpus,
    seq_len: usize,
    places: Store,
    longest: usize,
    tally: Tally,
}

impl Table<'_> {
    fn add_record(
        &mut self,
        RecordPlace { start, len, targets, may_be_split }: RecordPlace,
    ) -> Result<()> {
        let most = self.seq_len + 1;
        if targets == 0 {
            self.tally.empty += 1;
        } else if len <= most {
            self.add(start, len, targets)?;
        } else if may_be_split {
            self.tally.split += 1;
            for first in (0..len - 1).step_by(self.seq_len) {
                self.add_part(start + first as u64, most.min(len - first))?;
            }
        } else if self.add_part(start, most)? {
            self.tally.cut += 1;
            self.tally.cut_tokens += len - most;
        } else {
            self.tally.cut_away += 1;
        }
        Ok(())
    }

    /// Gives whether it has any target.
    fn add_part(&mut self, start: u64, len: usize) -> Result<bool> {
        match self.corpus.read(start, len)?.targets() {
            0 => Ok(false),
            targets => self.add(start, len, targets).map(|()| true),
        }
    }

    fn add(&mut self, start: u64, len: usize, targets: usize) -> Result<()> {
        self.longest = self.longest.max(len - 1);
        self.tally.targets += targets as u64;
        self.places.append(&[start, len as u64, targets as u64])
    }
}

fn windows(Corpus { name, tokens, .. }: &Corpus, seq_len: usize) -> Result<usize> {
    let targets = tokens.saturating_sub(1) as usize;
    if targets >= seq_len {
        return Ok(targets / seq_len);
    }
    let shorter =
        if targets > 0 { format!(", or --seq-len {targets} or less") } else { String::new() };
    Err(Error::Input(format!(
        "{name} is too short: one window of --seq-len {seq_len} needs {} tokens, and it has \
         {tokens}; use a longer text{shorter}",
        seq_len + 1
    )))
}
