//! Reads data files from end to end, and tokenises them on all cores.

use std::io::IsTerminal;
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::corpus::CorpusWriter;
use super::files::Reader;
use super::json_stream::{JsonStream, RawRecord};
use super::pieces::Token;
use super::{DataFiles, Encoder, Format, WHAT};
use crate::Result;
use crate::console::{bytes, note};
use crate::text_file::bad_file;
use crate::workers::in_parallel;

/// The JSON that each core gets at once.
const BYTES_A_CORE: usize = 512 << 10;
/// Less is done before anyone could read about it.
const LEAST_BYTES_SHOWN: u64 = 4 << 20;

pub(super) fn tokenize(files: &DataFiles, encoder: &Encoder, out: &mut CorpusWriter) -> Result<()> {
    let (progress, cores) =
        (progress_bar(files), std::thread::available_parallelism().map_or(1, usize::from));
    for (index, path) in files.paths.iter().enumerate() {
        let reader = Reader::open(path, &progress)?;
        if files.format == Format::Records {
            records(path, reader, encoder, cores, out)?;
            continue;
        }
        if index > 0 {
            out.append_ids(encoder.end)?;
        }
        let name = path.display().to_string();
        let (mut cutter, mut is_blank) = (encoder.tokenizer.cutter(&name, cores), true);
        reader.each_text(|text, is_end| {
            is_blank &= text.trim().is_empty();
            cutter.push(text, is_end, &mut |tokens: &[Token]| {
                out.append_ids(tokens.iter().map(|own| own.id))
            })
        })?;
        if is_blank && files.paths.len() == 1 {
            return Err(bad_file(WHAT, path, "it is empty; give a file with text in it"));
        }
    }
    Ok(())
}

fn records(
    path: &Path,
    reader: Reader,
    encoder: &Encoder,
    cores: usize,
    out: &mut CorpusWriter,
) -> Result<()> {
    let (mut stream, mut waiting, mut waiting_bytes) = (JsonStream::new(path), Vec::new(), 0);
    reader.each_text(|text, is_end| {
        let outcome = stream.push(text, is_end, &mut waiting);
        waiting_bytes += text.len();
        // A mistake in an earlier record is the better one to name.
        if is_end || outcome.is_err() || waiting_bytes >= cores * BYTES_A_CORE {
            let encoded = in_parallel(&waiting, cores, |raw: &RawRecord| encoder.encode(raw))?;
            encoded.iter().try_for_each(|record| out.append_record(record))?;
            (waiting, waiting_bytes) = (Vec::new(), 0);
        }
        outcome
    })
}

fn progress_bar(files: &DataFiles) -> ProgressBar {
    let total = files.paths.iter().flat_map(|path| path.metadata()).map(|own| own.len()).sum();
    if total < LEAST_BYTES_SHOWN {
        return ProgressBar::hidden();
    } else if !std::io::stderr().is_terminal() {
        note(format!("tokenising {} ({})", files.name, bytes(total)));
    }
    let style =
        ProgressStyle::with_template("tokenising {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let style = style.unwrap_or(ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}
