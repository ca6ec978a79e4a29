//! One repository's part of the Hugging Face cache, laid out as huggingface_hub does it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use super::repo::{Repo, is_commit};
use crate::{Error, Result, durable};

/// Tells our temporary files from Python's.
pub(super) const PRIVATE_MARK: &str = "gradmesh-";

pub(super) struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub(super) fn new(cache: &Path, repo: &Repo) -> Self {
        let name = format!("{}--{}", repo.kind.plural(), repo.id.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(&name) }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// The commit that a revision meant when it was last fetched.
    pub(super) fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_string()).filter(|commit| is_commit(commit))
    }

    pub(super) fn record_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        replace(&self.folder.join("refs").join(revision), |path| fs::write(path, commit))
    }

    /// Whether the commit is known not to have this file, as opposed to it not being fetched.
    pub(super) fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_marker(commit, file).is_file()
    }

    pub(super) fn record_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        let marker = self.absence_marker(commit, file);
        create_parent(&marker)?;
        File::create(marker).map(drop)
    }

    /// The names of all of a commit's files, if they were recorded.
    pub(super) fn listing(&self, commit: &str) -> Option<Vec<String>> {
        serde_json::from_slice(&fs::read(self.listing_file(commit)).ok()?).ok()
    }

    pub(super) fn record_listing(&self, commit: &str, files: &[String]) -> io::Result<()> {
        replace(&self.listing_file(commit), |path| fs::write(path, serde_json::to_vec(files)?))
    }

    /// Opens, without locking it, the file that guards a blob.
    pub(super) fn lock_file(&self, etag: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        open_for_writing(&path)
            // Another user's lock file, in a shared cache, can still be locked.
            .or_else(|cause| File::open(&path).map_err(|_| cause))
            .map_err(|cause| cache_failure(&path, cause))
    }

    /// Makes a blob appear in a snapshot under `file`.
    pub(super) fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let path = self.snapshot(commit).join(file);
        let blob = self.blob(etag);
        let relative = format!("{}blobs/{etag}", "../".repeat(1 + file.split('/').count()));
        replace(&path, |link| {
            symlink(&relative, link)
                .or_else(|_| fs::hard_link(&blob, link))
                .or_else(|_| fs::copy(&blob, link).map(drop))
        })
        .map_err(|cause| cache_failure(&path, cause))
    }

    fn listing_file(&self, commit: &str) -> PathBuf {
        self.folder.join("gradmesh-listings").join(format!("{commit}.json"))
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }
}

pub(super) fn cache_failure(path: &Path, cause: io::Error) -> Error {
    Error::io("write", path, format!("{cause}; set HF_HUB_CACHE to a writable folder with room"))
        .with_source(cause)
}

/// Creates the file and its folders if need be, and keeps its content.
pub(super) fn open_for_writing(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    File::options().write(true).create(true).truncate(false).open(path)
}

/// A name beside `path` that no other thread, process or machine is using.
pub(super) fn private_name(path: &Path) -> PathBuf {
    static COUNTER: AtomicU64 = AtomicU64::new(0);
    let count = COUNTER.fetch_add(1, Ordering::Relaxed);
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_nanos();
    let process = std::process::id();
    path.with_added_extension(format!("{PRIVATE_MARK}{process:x}-{time:x}-{count}.incomplete"))
}

/// Creates a file under a private name, then renames it, so that readers see all of it or none.
fn replace(path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    create_parent(path)?;
    let private = private_name(path);
    let outcome = create(&private).and_then(|()| durable::rename(&private, path));
    let _ = fs::remove_file(&private);
    outcome
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

#[cfg(unix)]
use std::os::unix::fs::symlink;

/// Windows allows symbolic links only to some users.
#[cfg(not(unix))]
fn symlink(_target: &str, _link: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
