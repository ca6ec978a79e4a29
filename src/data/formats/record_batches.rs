//! Reads a file's records in batches, whatever its format.

use std::path::Path;

use super::file_kind::FileKind;
use super::json_stream::JsonStream;
use super::parquet_rows::ParquetRows;
use super::text_table::TextTable;
use super::{RawRecord, Reader};
use crate::Result;

/// A file that gives one record at a time.
pub(super) trait Table<'a> {
    /// The next row, and about how many bytes of memory it takes.
    fn next_row(&mut self) -> Result<Option<(RawRecord<'a>, usize)>>;

    /// How much of the file on disk has been read so far.
    fn file_offset(&self) -> u64;
}

/// Gives `sink` the records of the file at `path`, about `batch_bytes` of them at a time, and how
/// much of the file on disk has been read.
///
/// The records before a mistake in the file are given too, since a mistake in one of them is the
/// better one to report.
pub(crate) fn for_each_record_batch(
    path: &Path,
    batch_bytes: usize,
    sink: impl FnMut(&[RawRecord], u64) -> Result<()>,
) -> Result<()> {
    match FileKind::of(path) {
        FileKind::Parquet => for_each_row_batch(ParquetRows::open(path)?, batch_bytes, sink),
        FileKind::Csv => for_each_row_batch(TextTable::open(path, b',')?, batch_bytes, sink),
        FileKind::Tsv => for_each_row_batch(TextTable::open(path, b'\t')?, batch_bytes, sink),
        _ => for_each_json_batch(path, batch_bytes, sink),
    }
}

fn for_each_json_batch(
    path: &Path,
    batch_bytes: usize,
    mut sink: impl FnMut(&[RawRecord], u64) -> Result<()>,
) -> Result<()> {
    let mut stream = JsonStream::new(path);
    let (mut queued, mut queued_bytes) = (Vec::new(), 0);
    Reader::open(path)?.for_each_text(|chunk| {
        let outcome = stream.push(chunk.text, chunk.is_last, &mut queued);
        queued_bytes += chunk.text.len();
        if chunk.is_last || outcome.is_err() || queued_bytes >= batch_bytes {
            sink(&queued, chunk.file_offset)?;
            queued.clear();
            queued_bytes = 0;
        }
        outcome
    })
}

fn for_each_row_batch<'a>(
    mut table: impl Table<'a>,
    batch_bytes: usize,
    mut sink: impl FnMut(&[RawRecord], u64) -> Result<()>,
) -> Result<()> {
    let (mut queued, mut queued_bytes) = (Vec::new(), 0);
    let outcome = loop {
        match table.next_row() {
            Ok(Some((row, bytes))) => {
                queued.push(row);
                queued_bytes += size_of::<RawRecord>() + bytes;
            }
            end => break end.map(drop),
        }
        if queued_bytes >= batch_bytes {
            sink(&queued, table.file_offset())?;
            queued.clear();
            queued_bytes = 0;
        }
    };
    sink(&queued, table.file_offset())?;
    outcome
}
