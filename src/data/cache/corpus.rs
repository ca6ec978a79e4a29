//! All the tokens of some data, made once and kept in the cache.
//!
//! The store holds the tokens, then an entry for each record, then a summary.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use indicatif::ProgressBar;

use super::encoder::Encoded;
use super::files::Reader;
use super::order::mix;
use super::store::Store;
use super::tokenizing::tokenize;
use super::tokens::Tokens;
use super::{BUILTIN_TEXT, DataFiles, Encoder, Format};
use crate::{Error, Result};

/// Raise it whenever the same files could give other tokens, or another layout.
const VERSION: u64 = 1;
/// Up to here, a file or a store is read whole to see that it has not changed. Past it, the file
/// system's word is taken.
const MOST_BYTES_CHECKED: u64 = 64 << 20;

/// The counts of a record's tokens and of its targets, and whether it may be split.
type Entry = [u32; 4];
/// The counts of tokens and of records, the largest id, the fingerprint, and a checksum of it all.
type Summary = [u64; 5];

pub(crate) struct Corpus {
    /// What messages call it.
    pub(super) name: String,
    pub(super) format: Format,
    store: Store,
    pub(super) tokens: u64,
    pub(super) records: u64,
    fingerprint: u64,
}

pub(super) struct RecordPlace {
    pub start: u64,
    pub len: usize,
    pub targets: usize,
    pub may_be_split: bool,
}

impl Corpus {
    pub fn open(files: &DataFiles, encoder: &Encoder) -> Result<Self> {
        let name = cache_name(files, encoder)?;
        let store = match Store::cached(&name).filter(is_whole) {
            Some(store) => store,
            None => {
                let mut writer = CorpusWriter::new(Store::named(name));
                tokenize(files, encoder, &mut writer).and_then(|()| writer.finish())?
            }
        };
        Self::new(&files.name, files.format, store, encoder)
    }

    pub fn built_in(encoder: &Encoder) -> Result<Self> {
        let mut writer = CorpusWriter::new(Store::default());
        writer.append_ids(encoder.tokenizer.encode_text(BUILTIN_TEXT)?)?;
        Self::new("the built-in text", Format::Text, writer.finish()?, encoder)
    }

    fn new(name: &str, format: Format, store: Store, encoder: &Encoder) -> Result<Self> {
        let ([tokens, records, id, fingerprint, _], size) =
            (summary(&store)?, encoder.vocabulary_size);
        if id >= size as u64 {
            let mend = match encoder.tokenizer.is_bytes() {
                true => {
                    "a model with no tokenizer.json reads bytes, so give it a `vocab_size` of 256"
                }
                false => "use the tokenizer.json that belongs to this model",
            };
            return Err(Error::Input(format!(
                "{name} gives the token id {id}, but the model's `vocab_size` is {size}; {mend}"
            )));
        }
        Ok(Self { name: name.into(), format, store, tokens, records, fingerprint })
    }

    /// Tells it from other data, on every platform. Checkpoints record it, so it cannot change.
    pub(super) fn identity(&self) -> String {
        format!("{} tokens with hash {:016x}", self.tokens, self.fingerprint)
    }

    pub(super) fn read(&self, start: u64, len: usize) -> Result<Tokens> {
        self.store.read(start * size_of::<u32>() as u64, len).map(Tokens)
    }

    pub(super) fn each_record(
        &self,
        mut visit: impl FnMut(RecordPlace) -> Result<()>,
    ) -> Result<()> {
        let (first, mut start) = (self.tokens * size_of::<u32>() as u64, 0);
        self.store.each_chunk(first..self.store.len() - SUMMARY_BYTES, |entries: &[Entry]| {
            entries.iter().try_for_each(|&[len, targets, splits, _]| {
                start += u64::from(len);
                let (len, targets) = (len as usize, targets as usize);
                visit(RecordPlace {
                    start: start - len as u64,
                    len,
                    targets,
                    may_be_split: splits != 0,
                })
            })
        })
    }
}

const SUMMARY_BYTES: u64 = size_of::<Summary>() as u64;

fn summary(store: &Store) -> Result<Summary> {
    Ok(store.read(store.len().saturating_sub(SUMMARY_BYTES), 1)?[0])
}

fn checksum(store: &Store, bytes: u64) -> Result<u64> {
    let mut hasher = crc32fast::Hasher::new();
    let start = if bytes > MOST_BYTES_CHECKED { bytes - (1 << 20) } else { 0 };
    store.each_chunk(start..bytes, |chunk| {
        hasher.update(chunk);
        Ok(())
    })?;
    Ok(bytes << 32 | u64::from(hasher.finalize()))
}

fn is_whole(store: &Store) -> bool {
    let matches =
        |[.., expected]: Summary| checksum(store, store.len() - 8).is_ok_and(|own| own == expected);
    summary(store).is_ok_and(matches)
}

fn cache_name(files: &DataFiles, encoder: &Encoder) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    (VERSION, env!("CARGO_PKG_VERSION"), files.format as u8, &encoder.identity).hash(&mut hasher);
    files.paths.iter().try_for_each(|path| hash_file(path, &mut hasher))?;
    Ok(format!("{:016x}.tokens", hasher.finish()))
}

fn hash_file(path: &Path, hasher: &mut DefaultHasher) -> Result<()> {
    let reader = Reader::open(path, &ProgressBar::hidden())?;
    let facts = path.metadata().map_err(|cause| Error::io("read", path, cause))?;
    facts.len().hash(hasher);
    if facts.len() <= MOST_BYTES_CHECKED && !reader.is_packed {
        return reader.each_chunk(|bytes, _| {
            hasher.write(bytes);
            Ok(())
        });
    }
    (path.canonicalize().ok(), facts.modified().ok()).hash(hasher);
    // A copy can keep the time of modification, but not this one.
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        (facts.ino(), facts.ctime(), facts.ctime_nsec()).hash(hasher);
    }
    Ok(())
}

pub(super) struct CorpusWriter {
    tokens: Store,
    entries: Store,
    largest_id: u32,
}

impl CorpusWriter {
    fn new(tokens: Store) -> Self {
        Self { tokens, entries: Store::default(), largest_id: 0 }
    }

    /// All are targets.
    pub fn append_ids(&mut self, ids: impl IntoIterator<Item = u32>) -> Result<()> {
        let ids = Vec::from_iter(ids);
        self.largest_id = ids.iter().copied().fold(self.largest_id, u32::max);
        self.tokens.append(&ids)
    }

    pub fn append_record(&mut self, Encoded { tokens, may_be_split }: &Encoded) -> Result<()> {
        self.largest_id = tokens.ids().fold(self.largest_id, u32::max);
        let entry: Entry =
            [tokens.0.len() as u32, tokens.targets() as u32, (*may_be_split).into(), 0];
        self.entries.append(&entry).and_then(|()| self.tokens.append(&tokens.0))
    }

    fn finish(self) -> Result<Store> {
        let Self { tokens: mut store, mut entries, largest_id } = self;
        let tokens = store.len() / size_of::<u32>() as u64;
        entries.flush()?;
        entries.each_chunk(0..entries.len(), |bytes: &[u8]| store.append(bytes))?;
        store.flush()?;
        let mut fingerprint = tokens;
        store.each_chunk(0..store.len(), |words: &[u32]| {
            fingerprint = words.iter().fold(fingerprint, |hash, &own| mix(hash ^ u64::from(own)));
            Ok(())
        })?;
        let records = entries.len() / size_of::<Entry>() as u64;
        store.append(&[tokens, records, largest_id.into(), fingerprint])?;
        store.flush()?;
        store.append(&[checksum(&store, store.len())?])?;
        store.keep().map(|()| store)
    }
}
