//! Finds the data files among some files and folders, and tells their format.

use std::io;
use std::path::{Path, PathBuf};

use super::{DATA_FILE, DATA_FOLDER};
use crate::messages::SettingNames;
use crate::text_file::bad_file;
use crate::{Error, Result};

/// A message lists this many files, and counts the rest.
const MAX_FILES_NAMED: usize = 4;
const TABLES: &[&str] = &["arrow", "csv", "ods", "parquet", "tsv", "xls", "xlsx"];
const ARCHIVES: &[&str] = &["7z", "bz2", "tar", "tgz", "xz", "zip", "zst"];
/// The extensions that a folder is searched for, in order of preference.
const FOLDER_KINDS: &[&[&str]] =
    &[&["jsonl", "jsonlines", "ndjson"], &["json"], &["txt", "text"], &["md"]];

/// The variants' numbers are part of a cache file's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Text,
    /// JSON Lines, or a JSON array.
    Records,
}

/// Files of one format, in the order in which they are read.
pub(crate) struct DataFiles {
    pub format: Format,
    pub paths: Vec<PathBuf>,
    /// What messages call the files.
    pub name: String,
    /// A line for people about each kind of file that a folder has, and that is not read.
    pub left_out: Vec<String>,
}

impl DataFiles {
    /// Each of `given` is a file or a folder. A folder's files within `excluded` are left out.
    pub fn find(given: &[PathBuf], excluded: &[PathBuf], names: SettingNames) -> Result<Self> {
        let mut paths = Vec::new();
        for path in given {
            if path.is_dir() {
                paths.extend(data_files_in(path, excluded, names)?);
            } else {
                refuse_other_formats(path, names)?;
                paths.push(path.clone());
            }
        }
        let first_of = |format| paths.iter().find(|path| format_of(path) == format);
        let format = match (first_of(Format::Text), first_of(Format::Records)) {
            (Some(text), Some(records)) => {
                return Err(Error::Input(format!(
                    "{} is plain text and {} holds records; name files of one kind",
                    text.display(),
                    records.display()
                )));
            }
            (_, None) => Format::Text,
            (None, _) => Format::Records,
        };
        Ok(Self { format, name: list_for_message(&paths), paths, left_out: Vec::new() })
    }

    /// The size of all the files on disk.
    pub fn total_bytes(&self) -> u64 {
        self.paths.iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum()
    }
}

/// Collects a caller's paths, of which there must be at least one.
pub(crate) fn owned_paths(
    paths: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<Vec<PathBuf>> {
    let paths = Vec::from_iter(paths.into_iter().map(|path| path.as_ref().to_owned()));
    if paths.is_empty() {
        return Err(Error::Input("no data was given; name a file or a folder".into()));
    }
    Ok(paths)
}

fn list_for_message(paths: &[PathBuf]) -> String {
    let named = paths.iter().take(MAX_FILES_NAMED).map(|path| path.display().to_string());
    let named = Vec::from_iter(named).join(", ");
    match paths.len().saturating_sub(MAX_FILES_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// The file's name in lower case, and without `.gz`.
pub(super) fn plain_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.strip_suffix(".gz").unwrap_or(&name).into()
}

/// The file's extension, without the `.txt` that Notepad adds to a JSON file's name.
pub(crate) fn extension(path: &Path) -> String {
    match plain_name(path).rsplit('.').collect::<Vec<_>>()[..] {
        ["txt", extension @ ("json" | "jsonl"), _, ..] | [extension, _, ..] => extension.into(),
        _ => String::new(),
    }
}

fn format_of(path: &Path) -> Format {
    match extension(path).as_str() {
        "json" | "jsonl" | "jsonlines" | "ndjson" => Format::Records,
        _ => Format::Text,
    }
}

/// Training on the raw bytes of a table or an archive would look like success.
fn refuse_other_formats(path: &Path, names: SettingNames) -> Result<()> {
    let extension = extension(path);
    let problem = if TABLES.contains(&extension.as_str()) {
        format!(".{extension} files are not supported; write its rows as JSON Lines")
    } else if ARCHIVES.contains(&extension.as_str()) {
        format!(".{extension} files are not supported; unpack it")
    } else if plain_name(path).ends_with("-ubyte") {
        format!("it holds images; use {}", names.images)
    } else {
        return Ok(());
    };
    Err(bad_file(DATA_FILE, path, problem))
}

/// The files of the first kind that `folder` has, so that a README beside records is not read.
fn data_files_in(folder: &Path, excluded: &[PathBuf], names: SettingNames) -> Result<Vec<PathBuf>> {
    let mut excluded = Vec::from_iter(excluded.iter().filter_map(|path| path.canonicalize().ok()));
    // A folder that is both given and excluded is read whole.
    excluded.retain(|path| folder.canonicalize().is_ok_and(|folder| folder != *path));
    let is_excluded = |file: &Path| {
        file.canonicalize().is_ok_and(|file| excluded.iter().any(|path| file.starts_with(path)))
    };
    let mut files = visible_files(folder)?;
    files.retain(|file| !is_excluded(file));
    for extensions in FOLDER_KINDS {
        let is_of_kind = |file: &PathBuf| extensions.contains(&extension(file).as_str());
        if files.iter().any(is_of_kind) {
            files.retain(is_of_kind);
            return Ok(files);
        }
    }
    for file in &files {
        refuse_other_formats(file, names)?;
    }
    let problem = "it has no .jsonl, .json, .txt or .md file; name the files";
    Err(bad_file(DATA_FOLDER, folder, problem))
}

/// The files under `folder`, sorted, without hidden files and the outputs of training runs.
/// Links to folders are not followed, since they can loop.
pub(crate) fn visible_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut folders = vec![folder.to_owned()];
    while let Some(folder) = folders.pop() {
        let unreadable = |cause: io::Error| {
            bad_file(DATA_FOLDER, &folder, format!("{cause}; check the path")).with_source(cause)
        };
        for entry in folder.read_dir().map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            }
            let path = entry.path();
            if entry.file_type().map_err(unreadable)?.is_dir() {
                if !is_run_folder(&path) {
                    folders.push(path);
                }
            } else if !path.is_dir() {
                files.push(path);
            }
        }
    }
    files.sort();
    Ok(files)
}

fn is_run_folder(folder: &Path) -> bool {
    [".lock", "metrics.jsonl"].iter().all(|name| folder.join(name).exists())
}
