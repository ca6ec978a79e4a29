//! Unfinished downloads of a blob.
//!
//! On some cluster file systems every lock succeeds, so a job writes only to a file of its own,
//! and never knows for sure that another job's file is abandoned.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::cache::{PRIVATE_MARK, open_for_writing, private_name};

/// A job that loses its file after this long a silence starts that download again.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// Names a private file, which starts with the longest earlier download if there is one.
pub(super) fn start(blob: &Path) -> PathBuf {
    let (own, others) = (private_name(blob), all_of(blob));
    if let Some((longest, metadata)) = others.iter().max_by_key(|(_, metadata)| metadata.len()) {
        let is_taken_over = is_abandoned(metadata)
            && set_modified(longest, SystemTime::now()).is_ok()
            && fs::rename(longest, &own).is_ok();
        if !is_taken_over {
            // A copy that breaks off is still a start of the file. `fs::copy` would also take over
            // another user's permissions.
            let _ = File::open(longest)
                .and_then(|mut earlier| io::copy(&mut earlier, &mut open_for_writing(&own)?));
        }
    }
    for (path, _) in others.iter().filter(|(_, metadata)| is_abandoned(metadata)) {
        let _ = fs::remove_file(path);
    }
    own
}

/// Lets the next job take over this one's file at once, with no copy.
pub(super) fn abandon(own: &Path) {
    let _ = set_modified(own, SystemTime::now() - 2 * ABANDONED_AFTER);
}

fn is_abandoned(metadata: &Metadata) -> bool {
    let silence = metadata.modified().ok().and_then(|time| time.elapsed().ok());
    silence.is_some_and(|silence| silence > ABANDONED_AFTER)
}

fn set_modified(path: &Path, time: SystemTime) -> io::Result<()> {
    File::options().write(true).open(path)?.set_modified(time)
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
