//! Unfinished downloads of a blob.
//!
//! On some cluster file systems every lock succeeds, so a job writes only to a private file,
//! and never knows for sure that another job's file is abandoned.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::cache::{PRIVATE_MARK, open_for_writing, private_name};

/// A job that loses its file after this long a silence starts that download again.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

struct PartialFile {
    path: PathBuf,
    metadata: Metadata,
}

/// Names a private file, which starts with the longest earlier download if there is one.
pub(super) fn start(blob: &Path) -> PathBuf {
    let (private, others) = (private_name(blob), partial_files(blob));
    if let Some(longest) = others.iter().max_by_key(|file| file.metadata.len()) {
        let is_taken_over = is_abandoned(&longest.metadata)
            && set_modified(&longest.path, SystemTime::now()).is_ok()
            && fs::rename(&longest.path, &private).is_ok();
        if !is_taken_over {
            // A copy that breaks off is still a start of the file. `fs::copy` would also take over
            // another user's permissions.
            let _ = File::open(&longest.path)
                .and_then(|mut earlier| io::copy(&mut earlier, &mut open_for_writing(&private)?));
        }
    }
    for file in others.iter().filter(|file| is_abandoned(&file.metadata)) {
        let _ = fs::remove_file(&file.path);
    }
    private
}

/// Lets the next job take over this one's file at once, with no copy.
pub(super) fn abandon(private: &Path) {
    let _ = set_modified(private, SystemTime::now() - 2 * ABANDONED_AFTER);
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
    partial_files(blob).iter().map(|file| file.metadata.len()).max().unwrap_or(0)
}

/// Call this once the blob is whole. A job that loses its file then finds the blob instead.
pub(super) fn remove_all(blob: &Path) {
    for file in partial_files(blob) {
        let _ = fs::remove_file(&file.path);
    }
}

/// The unfinished downloads of `blob`, except Python's, whose jobs would not survive losing them.
fn partial_files(blob: &Path) -> Vec<PartialFile> {
    let start = format!("{}.{PRIVATE_MARK}", blob.file_name().unwrap_or_default().display());
    let entries = blob.parent().and_then(|folder| folder.read_dir().ok());
    (entries.into_iter().flatten().flatten())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&start))
        .filter_map(|entry| {
            Some(PartialFile { path: entry.path(), metadata: entry.metadata().ok()? })
        })
        .collect()
}
