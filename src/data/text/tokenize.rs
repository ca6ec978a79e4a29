//! Reads data files from end to end, and tokenizes them on all cores.

use std::path::Path;

use super::encoder::Encoder;
use crate::Result;
use crate::data::cache::CorpusWriter;
use crate::data::formats::{DATA_FILE, DataFiles, Format, Reader, for_each_record_batch};
use crate::text_file::bad_file;
use crate::workers::{cores, in_parallel};

/// The JSON that each core gets at once.
const BYTES_PER_CORE: usize = 512 << 10;

/// How far the tokenizing of a data set has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TokenizeProgress<'a> {
    /// The names of the files, shortened if there are many.
    pub name: &'a str,
    /// The bytes that have been read from disk.
    pub done: u64,
    /// The size of all the files on disk.
    pub total: u64,
}

pub(super) fn tokenize(
    files: &DataFiles,
    encoder: &Encoder,
    writer: &mut CorpusWriter,
    on_progress: &mut dyn FnMut(TokenizeProgress),
) -> Result<()> {
    let mut progress = TokenizeProgress { name: &files.name, done: 0, total: files.total_bytes() };
    on_progress(progress);
    for (index, path) in files.paths.iter().enumerate() {
        let earlier_bytes = progress.done;
        let report = |file_offset: u64| {
            progress.done = (earlier_bytes + file_offset).min(progress.total);
            on_progress(progress);
        };
        if files.format == Format::Records {
            tokenize_records(path, encoder, writer, report)?;
            continue;
        }
        if index > 0 {
            writer.append_ids(encoder.end_token)?;
        }
        let has_text = tokenize_text(path, encoder, writer, report)?;
        if !has_text && files.paths.len() == 1 {
            return Err(bad_file(DATA_FILE, path, "it is empty; give a file with text in it"));
        }
    }
    Ok(())
}

/// Returns whether the file has anything but white space.
fn tokenize_text(
    path: &Path,
    encoder: &Encoder,
    writer: &mut CorpusWriter,
    mut report: impl FnMut(u64),
) -> Result<bool> {
    let name = path.display().to_string();
    let mut stream = encoder.tokenizer.stream_encoder(&name, cores());
    let mut has_text = false;
    Reader::open(path)?.for_each_text(|chunk| {
        has_text |= !chunk.text.trim().is_empty();
        stream.push(chunk.text, chunk.is_last, &mut |tokens| {
            writer.append_ids(tokens.iter().map(|token| token.id))
        })?;
        report(chunk.file_offset);
        Ok(())
    })?;
    Ok(has_text)
}

fn tokenize_records(
    path: &Path,
    encoder: &Encoder,
    writer: &mut CorpusWriter,
    mut report: impl FnMut(u64),
) -> Result<()> {
    let cores = cores();
    for_each_record_batch(path, cores * BYTES_PER_CORE, |batch, file_offset| {
        for record in in_parallel(batch, cores, |raw| encoder.encode(raw))? {
            record.notes.into_iter().for_each(|note| writer.add_note(note));
            for (tokens, kind) in &record.sequences {
                writer.append_record(tokens, *kind)?;
            }
        }
        report(file_offset);
        Ok(())
    })
}
