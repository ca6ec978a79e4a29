//! Keeps tokens and pixels out of memory, and tokens from one run to the next.

mod corpus;
mod key;
mod store;

pub(super) use corpus::{Corpus, CorpusWriter, RecordEntry, RecordKind};
pub(super) use key::cache_name;
pub(super) use store::ByteStore;
