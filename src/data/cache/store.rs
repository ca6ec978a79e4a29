//! Bytes that are written once and then read anywhere: in memory while few, and else on disk.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytemuck::Pod;
use tempfile::{Builder, TempPath};

use crate::console::note;
use crate::safetensors_file::read_exact_at;
use crate::{Error, Result, durable};

const HELD_BYTES: usize = 1 << 20;
const PARTIAL: &str = "partial";
const DAY: Duration = Duration::from_secs(24 * 3600);
/// A kept file that has not been opened for so long is removed, unless it is still open.
const DAYS_KEPT: u32 = 30;

#[derive(Default)]
pub(super) struct Store {
    /// What is not in the file yet. All of it, while there is no file.
    held: Vec<u8>,
    file: Option<File>,
    len: u64,
    /// Its name in the cache, if it is to stay there.
    name: Option<String>,
    partial: Option<TempPath>,
}

fn folder() -> Option<PathBuf> {
    Some(gradmesh_comms::cache_folder()?.join("data"))
}

fn failure(cause: io::Error) -> Error {
    let folder = folder().unwrap_or_else(std::env::temp_dir);
    Error::Io(format!(
        "cannot use the data cache in {}: {cause}; make room there, or name another folder in \
         GRADMESH_CACHE_DIR",
        folder.display()
    ))
}

impl Store {
    /// One that [`keep`](Self::keep) will leave in the cache, if it outgrows memory.
    pub fn named(name: String) -> Self {
        Self { name: Some(name), ..Self::default() }
    }

    pub fn cached(name: &str) -> Option<Self> {
        Self::open(&folder()?.join(name))
    }

    fn open(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        // Windows sets a time only through a handle that may write.
        open_to_write(path).and_then(|own| own.set_modified(SystemTime::now())).ok();
        mark_in_use(&file);
        Some(Self { len: file.metadata().ok()?.len(), file: Some(file), ..Self::default() })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn append<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.held.extend_from_slice(bytemuck::cast_slice(values));
        self.len += size_of_val(values) as u64;
        if self.held.len() < HELD_BYTES {
            return Ok(());
        }
        if self.file.is_none() {
            self.file = Some(self.create().map_err(failure)?);
        }
        self.flush()
    }

    fn create(&mut self) -> io::Result<File> {
        let in_cache = |folder: PathBuf| {
            fs::create_dir_all(&folder)?;
            remove_unused(&folder);
            Builder::new().suffix(&format!(".{PARTIAL}")).tempfile_in(folder)
        };
        match (folder().map_or(Err(io::ErrorKind::NotFound.into()), in_cache), &self.name) {
            (Ok(file), None) => Ok(file.into_file()),
            (Ok(file), Some(_)) => {
                let (file, path) = file.into_parts();
                self.partial = Some(path);
                Ok(file)
            }
            (Err(cause), name) => {
                name.iter()
                    .for_each(|_| note(format!("warning: {}", failure(cause.kind().into()))));
                tempfile::tempfile()
            }
        }
    }

    /// Comes between appending and reading.
    pub fn flush(&mut self) -> Result<()> {
        let Some(mut file) = self.file.as_ref() else { return Ok(()) };
        // A read moves the cursor on Windows.
        io::Seek::seek(&mut file, io::SeekFrom::End(0)).map_err(failure)?;
        file.write_all(&self.held).map_err(failure)?;
        self.held.clear();
        Ok(())
    }

    pub fn keep(&mut self) -> Result<()> {
        self.flush()?;
        if let (Some(partial), Some(name), Some(file)) =
            (self.partial.take(), &self.name, &self.file)
        {
            file.sync_data().map_err(failure)?;
            mark_in_use(file);
            // If the rest fails, this run still has the open file, and the next makes its own.
            if let Ok(partial) = partial.keep()
                && durable::rename(&partial, partial.with_file_name(name)).is_err()
            {
                fs::remove_file(partial).ok();
            }
        }
        Ok(())
    }

    /// `count` values, from byte `start` on.
    pub fn read<T: Pod>(&self, start: u64, count: usize) -> Result<Vec<T>> {
        let is_inside = start.saturating_add((count * size_of::<T>()) as u64) <= self.len;
        if !is_inside {
            return Err(failure(io::ErrorKind::UnexpectedEof.into()));
        }
        let mut values = vec![T::zeroed(); count];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        match &self.file {
            Some(file) => read_exact_at(file, bytes, start).map_err(failure)?,
            None => bytes.copy_from_slice(&self.held[start as usize..][..bytes.len()]),
        }
        Ok(values)
    }

    /// Gives `sink` the values in a range of `bytes`, in order.
    pub fn each_chunk<T: Pod>(
        &self,
        bytes: Range<u64>,
        mut sink: impl FnMut(&[T]) -> Result<()>,
    ) -> Result<()> {
        bytes.clone().step_by(HELD_BYTES).try_for_each(|start| {
            sink(&self.read(
                start,
                (bytes.end - start).min(HELD_BYTES as u64) as usize / size_of::<T>(),
            )?)
        })
    }
}

fn open_to_write(path: &Path) -> io::Result<File> {
    File::options().write(true).open(path)
}

/// Lasts until `file` is closed. On a disk with no locks, a file's age alone decides.
fn mark_in_use(file: &File) {
    file.try_lock_shared().ok();
}

fn is_in_use(path: &Path) -> bool {
    open_to_write(path).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
}

/// Also removes what a killed run left half written.
fn remove_unused(folder: &Path) {
    for path in folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        let days = match path.extension().and_then(|own| own.to_str()) {
            Some(PARTIAL) => 1,
            Some("tokens") => DAYS_KEPT,
            _ => continue,
        };
        let age =
            path.metadata().and_then(|own| own.modified()).ok().and_then(|at| at.elapsed().ok());
        if age.is_some_and(|age| age > days * DAY) && !is_in_use(&path) {
            fs::remove_file(path).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_files::{folder, write};

    #[test]
    fn a_cache_expires_only_if_it_is_neither_open_nor_lately_opened() {
        let cache = folder();
        let paths @ [open, lately_opened, unused] =
            &["a.tokens", "b.tokens", "c.tokens"].map(|name| write(&cache, name, "ids"));
        let long_ago = SystemTime::now() - (DAYS_KEPT + 1) * DAY;
        let _in_a_long_run = Store::open(open).unwrap();
        paths.iter().for_each(|path| open_to_write(path).unwrap().set_modified(long_ago).unwrap());
        Store::open(lately_opened).unwrap();
        remove_unused(cache.path());
        assert_eq!([open, lately_opened, unused].map(|path| path.exists()), [true, true, false]);
    }
}
