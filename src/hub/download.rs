//! Brings one file into the cache, once, however many processes want it.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use super::cache::{RepoCache, cache_failure, open_for_writing};
use super::client::{Client, Content, RemoteFile};
use super::failure::{Attempt, Failure};
use super::partial;
use crate::{Error, Result, durable};

const BUFFER_BYTES: usize = 1 << 18;
const LOCK_POLL: Duration = Duration::from_millis(50);
/// The second try starts afresh, which replaces a damaged start from an earlier run.
const HASH_TRIES: usize = 2;

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DownloadProgress<'a> {
    /// The file's name within the model or the data set.
    pub file: &'a str,
    /// The bytes that have arrived.
    pub done: u64,
    /// The file's size in bytes.
    pub total: u64,
}

/// Fetches files of one commit. Each failure is a refusal, or final.
pub(super) struct Downloader<'a> {
    pub(super) client: &'a Client<'a>,
    pub(super) cache: &'a RepoCache,
    pub(super) commit: &'a str,
    pub(super) progress: &'a mut dyn FnMut(DownloadProgress),
}

impl Downloader<'_> {
    /// Whether the commit has `file`, for when there is no listing to tell.
    pub(super) fn exists(&self, file: &str) -> Attempt<bool> {
        if self.cache.snapshot(self.commit).join(file).is_file() {
            return Ok(true);
        }
        let found = self.client.retry(|| self.client.has(self.commit, file));
        found.map_err(|failure| self.final_failure(file, failure))
    }

    /// Makes sure that the snapshot has `file`.
    pub(super) fn fetch(&mut self, file: &str) -> Attempt<()> {
        let target = self.cache.snapshot(self.commit).join(file);
        if target.is_file() {
            tracing::debug!("{file:?} of {} is in the cache", self.client.repo);
            return Ok(());
        }
        let remote = (self.client.retry(|| self.client.describe(self.commit, file)))
            .map_err(|failure| self.final_failure(file, failure))?;
        let blob = self.cache.blob(&remote.etag);
        let lock = self.cache.lock_file(&remote.etag)?;
        wait_for(&lock, || self.report(file, partial::furthest(&blob), remote.size));
        if !target.is_file() {
            if !is_intact_copy(&blob, &remote)? {
                tracing::info!("downloading {file:?} of {}", self.client.repo);
                self.store(file, &remote, &blob)?;
            }
            partial::remove_all(&blob);
            self.cache.link(self.commit, file, &remote.etag)?;
        }
        self.report(file, u64::MAX, length(&target));
        Ok(())
    }

    /// Downloads and checks the blob. A later run resumes a download that broke off.
    fn store(&mut self, file: &str, remote: &RemoteFile, blob: &Path) -> Attempt<()> {
        if remote.checksum.is_none() {
            let warning = format!("the server gives no hash to check {file:?} against");
            (self.client.settings.warn)(warning);
        }
        let partial = partial::start(blob);
        for _ in 0..HASH_TRIES {
            let stored = self.download(file, remote.size, &partial).and_then(|()| {
                let is_right = is_intact_copy(&partial, remote)?;
                if is_right {
                    durable::rename(&partial, blob).map_err(|cause| cache_failure(blob, cause))?;
                }
                Ok(is_right)
            });
            // Where locks do not work, another job may have finished first and cleared up.
            if matches!(stored, Ok(true)) || is_intact_copy(blob, remote)? {
                return Ok(());
            }
            stored.inspect_err(|_| partial::abandon(&partial))?;
            let _ = fs::remove_file(&partial);
        }
        let cause = format!("the downloaded file does not have the hash {}", remote.etag);
        Err(self.final_failure(file, Failure::bad_answer(cause)))
    }

    fn download(&mut self, file: &str, mut size: Option<u64>, partial: &Path) -> Attempt<()> {
        let client = self.client;
        loop {
            let before = length(partial).unwrap_or(0);
            match client.retry(|| self.resume(file, &mut size, partial)) {
                Ok(()) => return Ok(()),
                // A poor connection gets further attempts for as long as they gain ground.
                Err(Failure::Network(_)) if length(partial).unwrap_or(0) > before => {}
                Err(failure) => return Err(self.final_failure(file, failure)),
            }
        }
    }

    /// One attempt to extend `partial` to the whole file. Learns `size` if it is unknown.
    fn resume(&mut self, file: &str, size: &mut Option<u64>, partial: &Path) -> Attempt<()> {
        let disk = |cause| Failure::Final(cache_failure(partial, cause));
        let wrong_size =
            |size| Failure::bad_answer(format!("the server's answer is not {size} bytes long"));
        let held = length(partial).filter(|&held| size.is_some_and(|size| held < size));
        let Content { start: mut done, body } =
            self.client.content(self.commit, file, held.unwrap_or(0))?;
        if let Some(sent) = body.content_length() {
            let total = *size.get_or_insert(sent);
            // A body of another length is not this file: a login page, say.
            if sent != total - done {
                return Err(wrong_size(total));
            }
        }
        let mut output = open_for_writing(partial).map_err(disk)?;
        output.set_len(done).map_err(disk)?;
        output.seek(SeekFrom::Start(done)).map_err(disk)?;
        let mut body = body.into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        while size.is_none_or(|size| done <= size) {
            self.report(file, done, *size);
            let count = body.read(&mut buffer).map_err(Failure::network)?;
            if count == 0 {
                break;
            }
            output.write_all(&buffer[..count]).map_err(disk)?;
            done += count as u64;
        }
        if let Some(size) = size.filter(|&size| size != done) {
            output.set_len(0).map_err(disk)?;
            return Err(wrong_size(size));
        }
        output.sync_all().map_err(disk)
    }

    fn report(&mut self, file: &str, done: u64, total: Option<u64>) {
        if let Some(total) = total {
            (self.progress)(DownloadProgress { file, done: done.min(total), total });
        }
    }

    fn final_failure(&self, file: &str, failure: Failure) -> Failure {
        match failure {
            Failure::Refused(_) => failure,
            _ => Failure::Final(self.client.give_up(file, failure)),
        }
    }
}

/// Whether `path` is the remote file, as far as its size and hash are known.
fn is_intact_copy(path: &Path, remote: &RemoteFile) -> Result<bool> {
    if length(path).is_none_or(|length| remote.size.is_some_and(|size| size != length)) {
        return Ok(false);
    }
    match remote.checksum.as_ref().map_or(Ok(true), |checksum| checksum.matches(path)) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
        outcome => outcome.map_err(|cause| Error::io("read", path, &cause).with_source(cause)),
    }
}

/// Takes the lock, if the file system has any, until the file is closed. It only saves traffic.
fn wait_for(lock: &File, mut while_waiting: impl FnMut()) {
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        while_waiting();
        std::thread::sleep(LOCK_POLL);
    }
}

fn length(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.len())
}
