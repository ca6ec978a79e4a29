//! The folder in which a checkpoint is written, until it is complete and gets its name.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::manifest::MANIFEST_FILE;
use crate::durable::{create_folders, parent_of, publish_folder, sync_folder, write_file};
use crate::text_file::is_listed;
use crate::{Error, Result};

/// In the name of a folder that is not, or no longer, a whole checkpoint.
pub(crate) const PARTIAL: &str = ".partial-";

/// Ends the name of a folder that was set aside, since its other parts were on absent hosts.
pub(crate) const INCOMPLETE: &str = "incomplete";
/// An empty file in a checkpoint that is on several disks, until all have given it its name.
pub(super) const UNCONFIRMED_FILE: &str = "unconfirmed";

pub(crate) fn fresh_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}

/// Says that `checkpoint` has been whole. Failing to is harmless for as long as it stays so.
pub(super) fn confirm(checkpoint: &Path) {
    if fs::remove_file(checkpoint.join(UNCONFIRMED_FILE)).is_ok() {
        sync_folder(checkpoint).ok();
    }
}

/// Dropping it removes whatever has not been published.
pub(super) struct Staging {
    pub path: PathBuf,
    pub target: PathBuf,
    /// Of the ranks that share a disk, one leads: it writes the manifest there, and renames.
    pub leads: bool,
}

impl Staging {
    pub fn beside(target: &Path, id: &str) -> Result<Self> {
        let is_empty = || target.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if target.file_name().is_none() || is_listed(target) && !is_empty() {
            let problem = format!("{} already exists; save to a new folder", target.display());
            return Err(Error::Input(problem));
        }
        Ok(Self::to_add_to(target, id))
    }

    /// For a `target` that may exist.
    pub fn to_add_to(target: &Path, id: &str) -> Self {
        let mut name = OsString::from(target.file_name().unwrap_or_default());
        name.push(format!("{PARTIAL}{id}"));
        let (path, target) = (target.with_file_name(name), target.components().collect());
        Self { path, target, leads: false }
    }

    /// A rank that fails keeps `self` until all have tried. Its drop would take the folder from
    /// under another rank, whose error would then hide the cause.
    pub fn create(&mut self) -> Result<()> {
        create_folders(parent_of(&self.path))?;
        let claim = self.path.join(MANIFEST_FILE);
        match fs::create_dir_all(&self.path).and_then(|()| File::create_new(&claim)) {
            Ok(_) => self.leads = true,
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            Err(cause) => return Err(Error::io("create", &claim, cause)),
        }
        Ok(())
    }

    pub fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        write_file(&self.path.join(name), content)
    }

    pub fn publish(&self) -> Result<()> {
        // Only Unix renames onto an empty folder.
        fs::remove_dir(&self.target).ok();
        publish_folder(&self.path, &self.target)?;
        self.remove_earlier_attempts();
        Ok(())
    }

    /// Saves to this name that were killed have left them.
    fn remove_earlier_attempts(&self) {
        let start = format!("{}{PARTIAL}", self.target.file_name().unwrap_or_default().display());
        for entry in parent_of(&self.target).read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&start) {
                fs::remove_dir_all(entry.path()).ok();
            }
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // Any other rank could be emptying the folder just as its leader publishes it.
        if self.leads { fs::remove_dir_all(&self.path) } else { fs::remove_dir(&self.path) }.ok();
    }
}
