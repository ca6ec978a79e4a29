//! Finds data files, and reads their formats: plain text, JSON records and IDX images.

mod files;
pub(super) mod idx;
mod json_stream;
mod reader;
mod record_batches;

pub(crate) use files::{DataFiles, Format};
pub(super) use files::{extension, owned_paths, visible_files};
pub(super) use json_stream::RawRecord;
pub(super) use reader::Reader;
pub(super) use record_batches::for_each_record_batch;

/// What messages call a file of data, and a folder of them.
pub(super) const DATA_FILE: &str = "data file";
const DATA_FOLDER: &str = "data folder";
