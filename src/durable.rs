//! File operations whose effect survives a loss of power.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use crate::{Error, Result};

/// Creates or replaces a file. Its name is durable only once its folder has been synced.
pub(crate) fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    let write = |mut file: File| file.write_all(content).and_then(|()| file.sync_all());
    File::create(path).and_then(write).map_err(|cause| Error::io("write", path, cause))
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

/// Gives the folder `staged`, whose files are synced, the name `target`.
pub(crate) fn publish_folder(staged: &Path, target: &Path) -> Result<()> {
    sync_folder(staged)?;
    fs::rename(staged, target).map_err(|cause| Error::io("rename", staged, cause))?;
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
#[cfg(feature = "cli")]
pub(crate) fn remove_folder(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io("remove", path, cause)),
        _ => Ok(()),
    }
}

pub(crate) fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
