//! Reads a file's records in batches, whatever its format.

use std::path::Path;

use super::json_stream::JsonStream;
use super::{RawRecord, Reader};
use crate::Result;

/// Gives `sink` the records of the file at `path`, about `batch_bytes` of them at a time, and how
/// much of the file on disk has been read.
pub(crate) fn for_each_record_batch(
    path: &Path,
    batch_bytes: usize,
    mut sink: impl FnMut(&[RawRecord], u64) -> Result<()>,
) -> Result<()> {
    let mut stream = JsonStream::new(path);
    let (mut queued, mut queued_bytes) = (Vec::new(), 0);
    Reader::open(path)?.for_each_text(|chunk| {
        let outcome = stream.push(chunk.text, chunk.is_last, &mut queued);
        queued_bytes += chunk.text.len();
        // Even after an error, since a mistake in an earlier record is the better one to report.
        if chunk.is_last || outcome.is_err() || queued_bytes >= batch_bytes {
            sink(&queued, chunk.file_offset)?;
            queued.clear();
            queued_bytes = 0;
        }
        outcome
    })
}
