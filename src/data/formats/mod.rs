//! Finds data files, and reads their formats: plain text, records and IDX images.

mod chooser;
mod file_kind;
mod files;
mod folder_contents;
pub(super) mod idx;
mod json_stream;
mod parquet_rows;
mod parquet_values;
mod raw_record;
mod reader;
mod record_batches;
mod selection;
mod source;
mod splits;
#[cfg(test)]
mod tests;
mod text_table;

pub(crate) use files::visible_files;
pub(crate) use files::{DataFiles, Format};
pub(super) use files::{extension, owned_paths};
pub(super) use raw_record::RawRecord;
pub(super) use reader::Reader;
pub(super) use record_batches::for_each_record_batch;
pub(crate) use selection::{Purpose, Selection};
pub(crate) use source::DataSource;

/// What messages call a file of data, and a folder of them.
pub(super) const DATA_FILE: &str = "data file";
const DATA_FOLDER: &str = "data folder";
