//! Finds the data files among some files and folders, and tells their format.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use super::file_kind::FileKind;
use super::{DATA_FOLDER, DataSource, Purpose, Selection};
use crate::messages::SettingNames;
use crate::text_file::bad_file;
use crate::{Error, Result};

/// A message lists this many names, and counts the rest.
const MAX_NAMES_LISTED: usize = 4;
pub(super) const COMPRESSED_ENDINGS: [&str; 3] = [".gz", ".zst", ".zstd"];

/// The variants' numbers are part of a cache file's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Text,
    /// JSON Lines, a JSON array, or the rows of a table.
    Records,
}

/// Files of one format, in the order in which they are read.
pub(crate) struct DataFiles {
    pub format: Format,
    pub paths: Vec<PathBuf>,
    /// What messages call the files.
    pub name: String,
    /// A line for people about each group of a folder's files that is not read.
    pub left_out: Vec<String>,
}

impl DataFiles {
    /// Exactly the files at `paths`, which must be all plain text or all records.
    pub fn new(paths: Vec<PathBuf>) -> Result<Self> {
        let first_of = |format| paths.iter().find(|path| format_of(path) == format);
        let format = match (first_of(Format::Text), first_of(Format::Records)) {
            (Some(text), Some(records)) => {
                return Err(Error::Input(format!(
                    "{} is plain text and {} holds records; name files of one kind, or mix the two \
                     by weights",
                    text.display(),
                    records.display()
                )));
            }
            (_, None) => Format::Text,
            (None, _) => Format::Records,
        };
        let name = list_for_message(paths.iter().map(|path| path.display()));
        Ok(Self { format, name, paths, left_out: Vec::new() })
    }

    /// The files to train on. Each of `given` is a local [`DataSource`]. A folder's files within
    /// `excluded` are left out.
    pub fn find(given: &[PathBuf], excluded: &[PathBuf], names: SettingNames) -> Result<Self> {
        let select = |path: &PathBuf| {
            DataSource::parse(path, names).select_local(Purpose::Training, excluded)
        };
        let selections = given.iter().map(select).collect::<Result<Vec<_>>>()?;
        let mut accounted_for = selections.iter().flat_map(Selection::paths).collect();
        Self::of_selections(&selections, &mut accounted_for)
    }

    /// The files of `selections`. Those that they leave out are reported, and added to
    /// `accounted_for`, unless they are in it already.
    pub fn of_selections(
        selections: &[Selection],
        accounted_for: &mut HashSet<PathBuf>,
    ) -> Result<Self> {
        let files = Self::new(selections.iter().flat_map(Selection::paths).collect())?;
        let name = list_for_message(selections.iter().map(Selection::name));
        let left_out = selections.iter().flat_map(|selection| selection.report(accounted_for));
        Ok(Self { name, left_out: left_out.collect(), ..files })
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

pub(super) fn list_for_message(names: impl ExactSizeIterator<Item = impl ToString>) -> String {
    let more = names.len().saturating_sub(MAX_NAMES_LISTED);
    let listed = Vec::from_iter(names.take(MAX_NAMES_LISTED).map(|name| name.to_string()));
    match more {
        0 => listed.join(", "),
        _ => format!("{} and {more} more", listed.join(", ")),
    }
}

/// The file's name in lower case, and without the ending of its compression.
pub(super) fn plain_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    COMPRESSED_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name).into()
}

/// The file's extension, without the `.txt` that Notepad adds to a JSON file's name.
pub(crate) fn extension(path: &Path) -> String {
    match plain_name(path).rsplit('.').collect::<Vec<_>>()[..] {
        ["txt", extension @ ("json" | "jsonl"), _, ..] | [extension, _, ..] => extension.into(),
        _ => String::new(),
    }
}

fn format_of(path: &Path) -> Format {
    if FileKind::of(path).holds_records() { Format::Records } else { Format::Text }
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
