//! Finds the files that `--data` names, and reads them, gzipped or not.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;

use super::WHAT;
use crate::text_decoder::TextDecoder;
use crate::text_file::{bad_file, open_regular};
use crate::{Error, Result};

const CHUNK_BYTES: usize = 256 << 10;
const MOST_NAMED: usize = 4;
const GZIP_START: &[u8] = &[0x1f, 0x8b];
const TABLES: &[&str] = &["arrow", "csv", "ods", "parquet", "tsv", "xls", "xlsx"];
const ARCHIVES: &[&str] = &["7z", "bz2", "tar", "tgz", "xz", "zip", "zst"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Text,
    /// JSON Lines, or a JSON array.
    Records,
}

/// Files of one format, in the order of their reading.
pub(crate) struct DataFiles {
    pub format: Format,
    pub paths: Vec<PathBuf>,
    /// What messages call them.
    pub name: String,
}

impl DataFiles {
    /// Each of `given` is a file or a folder. A folder's files that are within `apart` are left out.
    pub fn find(given: &[PathBuf], apart: &[PathBuf]) -> Result<Self> {
        let mut paths = Vec::new();
        for path in given {
            match path.is_dir() {
                true => paths.extend(files_of_folder(path, apart)?),
                false => paths.push(refuse_other_formats(path).map(|()| path.clone())?),
            }
        }
        let first_of = |format| paths.iter().find(|path| format_of(path) == format);
        let format = match (first_of(Format::Text), first_of(Format::Records)) {
            (Some(text), Some(records)) => {
                let [text, records] = [text, records].map(|own| own.display());
                return Err(Error::Input(format!(
                    "{text} is plain text and {records} holds records; name files of one kind"
                )));
            }
            (_, None) => Format::Text,
            (None, _) => Format::Records,
        };
        let shown =
            Vec::from_iter(paths.iter().take(MOST_NAMED).map(|own| own.display().to_string()));
        let more =
            paths.len().checked_sub(MOST_NAMED + 1).map(|own| format!(" and {} more", own + 1));
        let name = shown.join(", ") + &more.unwrap_or_default();
        Ok(Self { format, paths, name })
    }
}

/// In lower case, and without `.gz`.
pub(super) fn plain_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.strip_suffix(".gz").unwrap_or(&name).into()
}

/// Without the `.txt` that Notepad adds to a name that has an ending already.
pub(super) fn extension(path: &Path) -> String {
    match plain_name(path).rsplit('.').collect::<Vec<_>>()[..] {
        ["txt", own @ ("json" | "jsonl"), _, ..] | [own, _, ..] => own.into(),
        _ => String::new(),
    }
}

fn format_of(path: &Path) -> Format {
    let holds_records = matches!(&*extension(path), "json" | "jsonl" | "jsonlines" | "ndjson");
    if holds_records { Format::Records } else { Format::Text }
}

/// Training on the markup of such a file would look like success.
fn refuse_other_formats(path: &Path) -> Result<()> {
    let mend = match extension(path) {
        own if TABLES.contains(&&*own) => {
            format!(".{own} files are not supported; write its rows as JSON Lines")
        }
        own if ARCHIVES.contains(&&*own) => format!(".{own} files are not supported; unpack it"),
        _ if plain_name(path).ends_with("-ubyte") => "it holds images; use --model cnn".into(),
        _ => return Ok(()),
    };
    Err(bad_file(WHAT, path, mend))
}

/// The files of the first kind that it has, so that a README beside the records is not read.
fn files_of_folder(folder: &Path, apart: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let (mut all, mut apart) =
        (visible_files(folder)?, Vec::from_iter(apart.iter().flat_map(|own| own.canonicalize())));
    apart.retain(|own| folder.canonicalize().is_ok_and(|whole| whole != *own));
    all.retain(|path| {
        !path.canonicalize().is_ok_and(|path| apart.iter().any(|own| path.starts_with(own)))
    });
    for kind in [&["jsonl", "jsonlines", "ndjson"][..], &["json"], &["txt", "text"], &["md"]] {
        let found =
            Vec::from_iter(all.iter().filter(|own| kind.contains(&&*extension(own))).cloned());
        if !found.is_empty() {
            return Ok(found);
        }
    }
    all.iter().try_for_each(|path| refuse_other_formats(path))?;
    Err(bad_file(
        "data folder",
        folder,
        "it has no .jsonl, .json, .txt or .md file; name the files",
    ))
}

/// Those in it and in its folders, sorted, but for those of runs. Links to folders are not
/// followed, since they can loop.
pub(super) fn visible_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut folders) = (Vec::new(), vec![folder.to_owned()]);
    while let Some(folder) = folders.pop() {
        let unread =
            |cause: io::Error| bad_file("data folder", &folder, format!("{cause}; check the path"));
        for entry in folder.read_dir().map_err(unread)? {
            let entry = entry.map_err(unread)?;
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            } else if entry.file_type().map_err(unread)?.is_dir() {
                let is_a_run =
                    [".lock", "metrics.jsonl"].iter().all(|own| entry.path().join(own).exists());
                folders.extend((!is_a_run).then(|| entry.path()));
            } else if !entry.path().is_dir() {
                files.push(entry.path());
            }
        }
    }
    files.sort();
    Ok(files)
}

/// A file's bytes, unpacked if it is gzipped.
pub(super) struct Reader<'a> {
    path: &'a Path,
    bytes: Box<dyn Read>,
    pub is_packed: bool,
}

impl<'a> Reader<'a> {
    /// `progress` counts the bytes taken from the disk.
    pub fn open(path: &'a Path, progress: &ProgressBar) -> Result<Self> {
        let (file, _) = open_regular(path).map_err(|why| bad_file(WHAT, path, why))?;
        let mut file = BufReader::new(progress.wrap_read(file));
        let is_packed = file.fill_buf().is_ok_and(|start| start.starts_with(GZIP_START));
        Ok(Self {
            path,
            is_packed,
            bytes: if is_packed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) },
        })
    }

    /// Fewer than `count` only at the end.
    pub fn take(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count);
        let read = (&mut self.bytes).take(count as u64).read_to_end(&mut bytes);
        let problem = |cause| format!("it is damaged or cut short ({cause}); copy it again");
        read.map(|_| bytes).map_err(|cause| bad_file(WHAT, self.path, problem(cause)))
    }

    pub fn each_chunk(mut self, mut sink: impl FnMut(&[u8], bool) -> Result<()>) -> Result<()> {
        loop {
            let chunk = self.take(CHUNK_BYTES)?;
            sink(&chunk, chunk.len() < CHUNK_BYTES)?;
            if chunk.len() < CHUNK_BYTES {
                return Ok(());
            }
        }
    }

    /// Gives `sink` each part of its clean text, and whether that is the last.
    pub fn each_text(self, mut sink: impl FnMut(&str, bool) -> Result<()>) -> Result<()> {
        let (path, mut decoder) = (self.path, TextDecoder::default());
        self.each_chunk(|bytes, is_end| {
            sink(&decoder.push(bytes, is_end).map_err(|why| bad_file(WHAT, path, why))?, is_end)
        })
    }
}
