//! The first release's choice among a folder's files.

use std::path::{Path, PathBuf};

use crate::Result;
use crate::data::formats::{extension, visible_files};

/// Only the first kind that a folder has is read.
const KINDS: &[&[&str]] =
    &[&["jsonl", "jsonlines", "ndjson"], &["json"], &["txt", "text"], &["md"]];

/// The files that `given` names, without those of a folder's that are within `excluded`.
pub(crate) fn data_paths(given: &[PathBuf], excluded: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for path in given {
        if path.is_dir() {
            paths.extend(files_in(path, excluded)?);
        } else {
            paths.push(path.clone());
        }
    }
    Ok(paths)
}

fn files_in(folder: &Path, excluded: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut excluded = Vec::from_iter(excluded.iter().filter_map(|path| path.canonicalize().ok()));
    // A folder that is both given and excluded is read whole.
    excluded.retain(|path| folder.canonicalize().is_ok_and(|folder| folder != *path));
    let is_excluded = |file: &Path| {
        file.canonicalize().is_ok_and(|file| excluded.iter().any(|path| file.starts_with(path)))
    };
    let is_zstd = |file: &Path| {
        let last = file.extension().unwrap_or_default();
        last.eq_ignore_ascii_case("zst") || last.eq_ignore_ascii_case("zstd")
    };
    let mut files = visible_files(folder)?;
    files.retain(|file| !is_excluded(file) && !is_zstd(file));
    let is_of = |kind: &[&str], file: &Path| kind.contains(&extension(file).as_str());
    let kind = KINDS.iter().find(|kind| files.iter().any(|file| is_of(kind, file)));
    files.retain(|file| kind.is_some_and(|kind| is_of(kind, file)));
    Ok(files)
}
