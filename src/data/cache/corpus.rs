//! All the tokens of some data, made once and kept in the cache.
//!
//! A corpus's store holds its tokens, then a [`RecordEntry`] for each record, then its
//! [`Findings`] as JSON, then a [`Footer`], then a checksum of all that.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::ByteStore;
use crate::Result;
use crate::data::notes::{Note, NoteCounts};
use crate::data::sampler::mix;
use crate::data::tokens::Tokens;
use crate::workers::{cores, in_parallel};

const TOKEN_BYTES: u64 = size_of::<u32>() as u64;
const CHECKSUM_BYTES: u64 = size_of::<u64>() as u64;
/// The footer and the checksum.
const TRAILER_BYTES: u64 = size_of::<StoredFooter>() as u64 + CHECKSUM_BYTES;
/// The part of a store that one thread checks at a time.
const CHECKED_PART_BYTES: u64 = 16 << 20;

/// The numbers are stored, and are part of the fingerprint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RecordKind {
    /// Its later parts make no sense without its start.
    Whole = 0,
    Splittable = 1,
    /// The two sides of a preference pair, which follow each other.
    Chosen = 2,
    Rejected = 3,
}

pub(crate) struct RecordEntry {
    /// The count of the record's tokens.
    pub len: usize,
    pub targets: usize,
    pub kind: RecordKind,
}

type StoredEntry = [u32; 4];

impl RecordEntry {
    fn stored(&self) -> StoredEntry {
        [self.len as u32, self.targets as u32, self.kind as u32, 0]
    }

    fn from_stored([len, targets, kind, _]: StoredEntry) -> Self {
        let kind = match kind {
            0 => RecordKind::Whole,
            1 => RecordKind::Splittable,
            2 => RecordKind::Chosen,
            _ => RecordKind::Rejected,
        };
        Self { len: len as usize, targets: targets as usize, kind }
    }
}

/// What tokenizing found out about the data. It is no part of the fingerprint.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    pub notes: NoteCounts,
    /// A bit for each id, which is set if the data has that token.
    used_ids: Vec<u64>,
}

impl Findings {
    /// In ascending order.
    pub fn used_ids(&self) -> impl Iterator<Item = u32> {
        let ids = 0..self.used_ids.len() * 64;
        ids.filter(|id| self.used_ids[id / 64] >> (id % 64) & 1 == 1).map(|id| id as u32)
    }

    fn add_id(&mut self, id: u32) {
        let word = id as usize / 64;
        if word >= self.used_ids.len() {
            self.used_ids.resize(word + 1, 0);
        }
        self.used_ids[word] |= 1 << (id % 64);
    }
}

pub(crate) struct Footer {
    pub tokens: u64,
    pub records: u64,
    pub largest_id: u64,
    /// The hash of the tokens and the record entries.
    hash: u64,
}

type StoredFooter = [u64; 4];

impl Footer {
    fn entry_bytes(&self) -> Range<u64> {
        let start = self.tokens * TOKEN_BYTES;
        start..start + self.records * size_of::<StoredEntry>() as u64
    }

    fn stored(&self) -> StoredFooter {
        [self.tokens, self.records, self.largest_id, self.hash]
    }

    fn from_stored([tokens, records, largest_id, hash]: StoredFooter) -> Self {
        Self { tokens, records, largest_id, hash }
    }
}

pub(crate) struct Corpus {
    store: ByteStore,
    pub footer: Footer,
    pub findings: Findings,
}

impl Corpus {
    /// The corpus that the cache has under `name`, unless it is missing or damaged. A note on damage
    /// calls the data `data_name`.
    pub fn cached(name: &str, data_name: &str) -> Option<Self> {
        let fault = match Self::checked(ByteStore::cached(name)?) {
            Ok(Some(corpus)) => return Some(corpus),
            Ok(None) => "are damaged",
            Err(error) => {
                tracing::debug!("{error}");
                "cannot be read"
            }
        };
        gradmesh_comms::notice::note(&format!(
            "note: the cached tokens of {data_name} {fault}, so they are made again"
        ));
        None
    }

    /// Reads all of `store`. `None` means that it is not as it was written.
    fn checked(store: ByteStore) -> Result<Option<Self>> {
        let Some(footer_start) = store.len().checked_sub(TRAILER_BYTES) else { return Ok(None) };
        let checked_bytes = store.len() - CHECKSUM_BYTES;
        if store.read_one::<u64>(checked_bytes)? != checksum(&store, checked_bytes)? {
            return Ok(None);
        }
        let footer = Footer::from_stored(store.read_one(footer_start)?);
        let json_start = footer.entry_bytes().end;
        let json = store.read(json_start, footer_start.saturating_sub(json_start) as usize)?;
        Ok(serde_json::from_slice(&json).ok().map(|findings| Self { store, footer, findings }))
    }

    /// The same on every platform. Checkpoints store this text, so its wording must not change.
    pub fn fingerprint(&self) -> String {
        format!("{} tokens with hash {:016x}", self.footer.tokens, self.footer.hash)
    }

    /// Reads `len` tokens, from token `start` on.
    pub fn read(&self, start: u64, len: usize) -> Result<Tokens> {
        self.store.read(start * TOKEN_BYTES, len).map(Tokens::from_stored)
    }

    /// Gives `visit` the index of each record's first token, and the record's entry.
    pub fn for_each_record(
        &self,
        mut visit: impl FnMut(u64, RecordEntry) -> Result<()>,
    ) -> Result<()> {
        let mut next_start = 0;
        self.store.for_each_chunk(self.footer.entry_bytes(), |entries: &[StoredEntry]| {
            for entry in entries.iter().copied().map(RecordEntry::from_stored) {
                let start = next_start;
                next_start += entry.len as u64;
                visit(start, entry)?;
            }
            Ok(())
        })
    }
}

/// The checksum of the first `len` bytes of `store`.
fn checksum(store: &ByteStore, len: u64) -> Result<u64> {
    let starts = Vec::from_iter((0..len).step_by(CHECKED_PART_BYTES as usize));
    let parts = in_parallel(&starts, cores(), |&start| {
        let mut part = crc32fast::Hasher::new();
        store.for_each_chunk(start..len.min(start + CHECKED_PART_BYTES), |chunk| {
            part.update(chunk);
            Ok(())
        })?;
        Ok(part)
    })?;
    let mut hasher = crc32fast::Hasher::new();
    parts.iter().for_each(|part| hasher.combine(part));
    Ok(len << 32 | u64::from(hasher.finalize()))
}

/// The default writer leaves nothing in the cache.
#[derive(Default)]
pub(crate) struct CorpusWriter {
    tokens: ByteStore,
    entries: ByteStore,
    findings: Findings,
}

impl CorpusWriter {
    /// A writer whose corpus stays in the cache under `name`, unless it is small.
    pub fn cached_as(name: String) -> Self {
        Self { tokens: ByteStore::named(name), ..Self::default() }
    }

    /// Appends plain text, in which every token is a target.
    pub fn append_ids(&mut self, ids: impl IntoIterator<Item = u32>) -> Result<()> {
        let ids = Vec::from_iter(ids);
        ids.iter().for_each(|&id| self.findings.add_id(id));
        self.tokens.append(&ids)
    }

    pub fn append_record(&mut self, tokens: &Tokens, kind: RecordKind) -> Result<()> {
        tokens.ids().for_each(|id| self.findings.add_id(id));
        let stored = tokens.stored();
        let entry = RecordEntry { len: stored.len(), targets: tokens.target_count(), kind };
        self.entries.append(&entry.stored())?;
        self.tokens.append(stored)
    }

    pub fn add_note(&mut self, note: Note) {
        self.findings.notes.add(note);
    }

    pub fn finish(self) -> Result<Corpus> {
        let Self { tokens: mut store, mut entries, findings } = self;
        let largest_id = findings.used_ids().last().unwrap_or(0);
        let tokens = store.len() / TOKEN_BYTES;
        let records = entries.len() / size_of::<StoredEntry>() as u64;
        entries.flush()?;
        entries.for_each_chunk(0..entries.len(), |bytes: &[u8]| store.append(bytes))?;
        store.flush()?;

        let mut hash = tokens;
        store.for_each_chunk(0..store.len(), |words: &[u32]| {
            hash = words.iter().fold(hash, |hash, &word| mix(hash ^ u64::from(word)));
            Ok(())
        })?;
        let footer = Footer { tokens, records, largest_id: largest_id.into(), hash };
        store.append(serde_json::json!(findings).to_string().as_bytes())?;
        store.append(&footer.stored())?;
        store.flush()?;
        store.append(&[checksum(&store, store.len())?])?;
        store.persist()?;
        Ok(Corpus { store, footer, findings })
    }
}
