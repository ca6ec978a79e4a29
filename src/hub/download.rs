//! Brings one file into the cache, once, however many processes want it.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use super::cache::{RepoCache, cache_failure, open_for_writing, private_name};
use super::client::{Attempt, Client, Failure};
use crate::Result;

const BUFFER_BYTES: usize = 1 << 18;
const LOCK_POLL: Duration = Duration::from_millis(50);

/// How far one file has come, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Download<'a> {
    pub(crate) file: &'a str,
    pub(crate) done: u64,
    pub(crate) total: u64,
}

/// Fetches files of one commit.
pub(super) struct Downloader<'a> {
    pub(super) client: &'a Client<'a>,
    pub(super) cache: &'a RepoCache,
    pub(super) commit: &'a str,
    pub(super) progress: &'a mut dyn FnMut(Download),
}

impl Downloader<'_> {
    /// Makes sure that the snapshot has `file`.
    pub(super) fn fetch(&mut self, file: &str) -> Result<()> {
        if self.cache.snapshot(self.commit).join(file).is_file() {
            return Ok(());
        }
        let client = self.client;
        let remote = client
            .retry(|| client.describe(self.commit, file))
            .map_err(|failure| client.give_up(file, failure))?;
        let blob = self.cache.blob(&remote.etag);
        let shared_partial = blob.with_added_extension("incomplete");
        let lock = self.cache.lock_file(&remote.etag)?;
        let is_locked = wait_for(&lock, || {
            let done = length(&shared_partial).unwrap_or(0).min(remote.size);
            (self.progress)(Download { file, done, total: remote.size });
        });
        if length(&blob) != Some(remote.size) {
            // Where the file system has no locks, each process downloads for itself.
            let partial = if is_locked { shared_partial } else { private_name(&blob) };
            let outcome = self.download(file, remote.size, &partial).and_then(|()| {
                fs::rename(&partial, &blob).map_err(|cause| cache_failure(&blob, cause))
            });
            if !is_locked {
                let _ = fs::remove_file(&partial);
            }
            outcome?;
        }
        (self.progress)(Download { file, done: remote.size, total: remote.size });
        self.cache.link(self.commit, file, &remote.etag)
    }

    fn download(&mut self, file: &str, size: u64, partial: &Path) -> Result<()> {
        let client = self.client;
        loop {
            let before = length(partial).unwrap_or(0);
            match client.retry(|| self.resume(file, size, partial)) {
                Ok(()) => return Ok(()),
                // A poor connection gets further attempts for as long as they gain ground.
                Err(Failure::Network(_)) if length(partial).unwrap_or(0) > before => {}
                Err(failure) => return Err(client.give_up(file, failure)),
            }
        }
    }

    /// One attempt to extend `partial` to `total` bytes.
    fn resume(&mut self, file: &str, total: u64, partial: &Path) -> Attempt<()> {
        let disk = |cause| Failure::Final(cache_failure(partial, cause));
        let mut output = open_for_writing(partial).map_err(disk)?;
        let held = length(partial).filter(|&held| held < total).unwrap_or(0);
        let (mut done, body) = self.client.content(self.commit, file, held)?;
        // A body of another length is not this file: a login page, say.
        if body.content_length().is_some_and(|sent| sent != total - done) {
            return Err(Failure::Network(format!("the server's answer is not {total} bytes long")));
        }
        output.set_len(done).map_err(disk)?;
        output.seek(SeekFrom::Start(done)).map_err(disk)?;
        let mut body = body.into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        while done <= total {
            (self.progress)(Download { file, done, total });
            let count = body.read(&mut buffer).map_err(Failure::network)?;
            if count == 0 {
                break;
            }
            output.write_all(&buffer[..count]).map_err(disk)?;
            done += count as u64;
        }
        if done != total {
            output.set_len(0).map_err(disk)?;
            return Err(Failure::Network(format!("the server's answer is not {total} bytes long")));
        }
        output.sync_all().map_err(disk)
    }
}

/// Takes the lock, which lasts until the file is closed. False if locking is not possible.
fn wait_for(lock: &File, mut while_waiting: impl FnMut()) -> bool {
    loop {
        match lock.try_lock() {
            Ok(()) => return true,
            Err(TryLockError::Error(_)) => return false,
            Err(TryLockError::WouldBlock) => {
                while_waiting();
                std::thread::sleep(LOCK_POLL);
            }
        }
    }
}

fn length(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.len())
}
