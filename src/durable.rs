//! File operations whose effect survives a loss of power.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use crate::{Error, Result};

/// A rename that finds its files busy waits this long, and then twice as long each time: 5 s in all.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const MOST_PAUSES: u32 = 10;

/// Creates or replaces a file. Its name is durable only once its folder has been synced.
pub(crate) fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    let write = |mut file: File| file.write_all(content).and_then(|()| file.sync_all());
    File::create(path).and_then(write).map_err(|cause| Error::io("write", path, cause))
}

/// Replaces a file in one step, so that a crash leaves the earlier content.
pub(crate) fn replace_file(path: &Path, content: &[u8]) -> Result<()> {
    // On a disk with no locks, several ranks write at once.
    let name = path.file_name().unwrap_or_default().display();
    let staged = path.with_file_name(format!(".{name}.{}", std::process::id()));
    let write = |mut file: File| file.write_all(content).and_then(|()| file.sync_data());
    File::create(&staged).and_then(write).and_then(|()| rename(&staged, path)).map_err(|cause| {
        fs::remove_file(&staged).ok();
        Error::io("write", path, cause)
    })
}

/// Makes the names in `folder` durable.
pub(crate) fn sync_folder(folder: &Path) -> Result<()> {
    // Windows cannot open a folder, and some network file systems cannot sync one.
    let Ok(open) = File::open(folder) else { return Ok(()) };
    let unable = |cause: &io::Error| {
        matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported)
    };
    match open.sync_all() {
        Err(cause) if !unable(&cause) => Err(Error::io("sync", folder, cause)),
        _ => Ok(()),
    }
}

/// As [`fs::rename`], but outwaits the virus scanners and indexers of Windows. They open each new
/// file for a moment, and meanwhile neither it nor its folder can be renamed.
pub(crate) fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    // ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION and ERROR_LOCK_VIOLATION.
    let busy: &[i32] = if cfg!(windows) { &[5, 32, 33] } else { &[] };
    retry(busy, FIRST_PAUSE, || fs::rename(&from, &to))
}

/// Repeats `attempt` for a while, if it fails with one of the system's codes in `busy`.
fn retry(
    busy: &[i32],
    first_pause: Duration,
    mut attempt: impl FnMut() -> io::Result<()>,
) -> io::Result<()> {
    for pauses in 0..MOST_PAUSES {
        match attempt() {
            Err(cause) if cause.raw_os_error().is_some_and(|code| busy.contains(&code)) => {
                std::thread::sleep(first_pause * (1 << pauses));
            }
            outcome => return outcome,
        }
    }
    attempt()
}

/// Gives the folder `staged`, whose files are synced, the name `target`.
pub(crate) fn publish_folder(staged: &Path, target: &Path) -> Result<()> {
    sync_folder(staged)?;
    rename(staged, target).map_err(|cause| Error::io("rename", staged, cause))?;
    sync_folder(parent_of(target))
}

/// Creates `folder` and those above it.
pub(crate) fn create_folders(folder: &Path) -> Result<()> {
    let absent = |above: &&Path| !above.as_os_str().is_empty() && !above.exists();
    let new: Vec<&Path> = folder.ancestors().take_while(absent).collect();
    fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, cause))?;
    new.into_iter().try_for_each(|new| sync_folder(parent_of(new)))
}

/// A folder that is not there counts as removed.
pub(crate) fn remove_folder(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io("remove", path, cause)),
        _ => Ok(()),
    }
}

pub(crate) fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_busy_file_is_tried_again_and_not_for_ever() {
        let outcome_after = |failures: &[i32]| {
            let mut codes = failures.iter().map(|&code| io::Error::from_raw_os_error(code));
            let outcome = retry(&[5, 32], Duration::ZERO, || codes.next().map_or(Ok(()), Err));
            outcome.err().and_then(|cause| cause.raw_os_error())
        };
        assert_eq!(outcome_after(&[5, 32, 5]), None);
        assert_eq!(outcome_after(&[32, 2]), Some(2));
        assert_eq!(outcome_after(&[32; 100]), Some(32));
    }
}
