//! Unfinished downloads of a blob.
//!
//! On some cluster file systems every lock succeeds, so a job writes only to a file of its own,
//! and never knows for sure that another job's file is abandoned.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::cache::{PRIVATE_MARK, open_for_writing, private_name};

/// A job that loses its file after this long a silence starts that download again.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// Names a private file, which holds a copy of the longest earlier download if there is one.
pub(super) fn start(blob: &Path) -> PathBuf {
    let (own, others) = (private_name(blob), all_of(blob));
    if let Some((longest, _)) = others.iter().max_by_key(|(_, metadata)| metadata.len()) {
        // A copy that breaks off is still a start of the file. `fs::copy` would also take over
        // another user's permissions.
        let _ = File::open(longest)
            .and_then(|mut earlier| io::copy(&mut earlier, &mut open_for_writing(&own)?));
    }
    for (path, metadata) in others {
        let silence = metadata.modified().ok().and_then(|time| time.elapsed().ok());
        if silence.is_some_and(|silence| silence > ABANDONED_AFTER) {
            let _ = fs::remove_file(path);
        }
    }
    own
}

/// The bytes that the furthest job has.
pub(super) fn furthest(blob: &Path) -> u64 {
    all_of(blob).iter().map(|(_, metadata)| metadata.len()).max().unwrap_or(0)
}

/// For a blob that is whole: a job that loses its file finds the blob instead.
pub(super) fn remove_all(blob: &Path) {
    for (path, _) in all_of(blob) {
        let _ = fs::remove_file(path);
    }
}

/// Leaves out Python's files, whose jobs would not survive losing them.
fn all_of(blob: &Path) -> Vec<(PathBuf, Metadata)> {
    let start = format!("{}.{PRIVATE_MARK}", blob.file_name().unwrap_or_default().display());
    let entries = blob.parent().and_then(|folder| folder.read_dir().ok());
    (entries.into_iter().flatten().flatten())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&start))
        .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
        .collect()
}
