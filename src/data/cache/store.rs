//! Bytes that are written once and then read anywhere: in memory while few, and else on disk.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytemuck::Pod;
use tempfile::{Builder, TempPath};

use crate::safetensors_file::read_exact_at;
use crate::{Error, Result, durable};

const BUFFER_BYTES: usize = 1 << 20;
const PARTIAL: &str = "partial";
const DAY: Duration = Duration::from_secs(24 * 3600);
/// A cached file that has not been opened for this long is removed, unless it is still open.
const DAYS_KEPT: u32 = 30;

#[derive(Default)]
pub(crate) struct ByteStore {
    /// The bytes that are not in the file yet: all of them, while there is no file.
    buffer: Vec<u8>,
    file: Option<File>,
    len: u64,
    /// The file's name in the cache, if it is to stay there.
    name: Option<String>,
    /// The file's path until it is complete.
    partial: Option<TempPath>,
}

fn folder() -> Option<PathBuf> {
    Some(gradmesh_comms::cache_folder()?.join("data"))
}

fn cache_error(cause: io::Error) -> Error {
    let folder = folder().unwrap_or_else(std::env::temp_dir);
    Error::Io(format!(
        "cannot use the data cache in {}: {cause}; make room there, or name another folder in \
         GRADMESH_CACHE_DIR",
        folder.display()
    ))
    .with_source(cause)
}

impl ByteStore {
    /// A store that [`persist`](Self::persist) will leave in the cache, if it outgrows memory.
    pub fn named(name: String) -> Self {
        Self { name: Some(name), ..Self::default() }
    }

    pub fn cached(name: &str) -> Option<Self> {
        Self::open(&folder()?.join(name))
    }

    fn open(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        // Windows sets a time only through a handle that may write.
        open_to_write(path).and_then(|writable| writable.set_modified(SystemTime::now())).ok();
        mark_in_use(&file);
        Some(Self { len: file.metadata().ok()?.len(), file: Some(file), ..Self::default() })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn append<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.buffer.extend_from_slice(bytemuck::cast_slice(values));
        self.len += size_of_val(values) as u64;
        if self.buffer.len() < BUFFER_BYTES {
            return Ok(());
        }
        if self.file.is_none() {
            self.file = Some(self.create().map_err(cache_error)?);
        }
        self.flush()
    }

    fn create(&mut self) -> io::Result<File> {
        let in_cache = |folder: PathBuf| {
            fs::create_dir_all(&folder)?;
            remove_unused(&folder);
            Builder::new().suffix(&format!(".{PARTIAL}")).tempfile_in(folder)
        };
        match folder().map_or(Err(io::ErrorKind::NotFound.into()), in_cache) {
            Ok(file) if self.name.is_none() => Ok(file.into_file()),
            Ok(file) => {
                let (file, path) = file.into_parts();
                self.partial = Some(path);
                Ok(file)
            }
            Err(cause) => {
                if self.name.is_some() {
                    gradmesh_comms::notice::warning(&cache_error(cause.kind().into()).to_string());
                }
                tempfile::tempfile()
            }
        }
    }

    /// Must be called between appending and reading.
    pub fn flush(&mut self) -> Result<()> {
        let Some(mut file) = self.file.as_ref() else { return Ok(()) };
        // A read moves the cursor on Windows.
        io::Seek::seek(&mut file, io::SeekFrom::End(0)).map_err(cache_error)?;
        file.write_all(&self.buffer).map_err(cache_error)?;
        self.buffer.clear();
        Ok(())
    }

    /// Gives the file its name in the cache, if the store has both a file and a name.
    pub fn persist(&mut self) -> Result<()> {
        self.flush()?;
        if let (Some(partial), Some(name), Some(file)) =
            (self.partial.take(), &self.name, &self.file)
        {
            file.sync_data().map_err(cache_error)?;
            mark_in_use(file);
            // If the rest fails, this run still has the open file, and the next tokenizes again.
            if let Ok(partial) = partial.keep()
                && durable::rename(&partial, partial.with_file_name(name)).is_err()
            {
                fs::remove_file(partial).ok();
            }
        }
        Ok(())
    }

    /// Reads `count` values, from byte `start` on.
    pub fn read<T: Pod>(&self, start: u64, count: usize) -> Result<Vec<T>> {
        let is_inside = start.saturating_add((count * size_of::<T>()) as u64) <= self.len;
        if !is_inside {
            return Err(cache_error(io::ErrorKind::UnexpectedEof.into()));
        }
        let mut values = vec![T::zeroed(); count];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        match &self.file {
            Some(file) => read_exact_at(file, bytes, start).map_err(cache_error)?,
            None => bytes.copy_from_slice(&self.buffer[start as usize..][..bytes.len()]),
        }
        Ok(values)
    }

    /// Reads the value at byte `start`.
    pub fn read_one<T: Pod>(&self, start: u64) -> Result<T> {
        Ok(self.read(start, 1)?[0])
    }

    /// Gives `sink` the values in a range of `bytes`, in order.
    pub fn for_each_chunk<T: Pod>(
        &self,
        bytes: Range<u64>,
        mut sink: impl FnMut(&[T]) -> Result<()>,
    ) -> Result<()> {
        for start in bytes.clone().step_by(BUFFER_BYTES) {
            let chunk_bytes = (bytes.end - start).min(BUFFER_BYTES as u64) as usize;
            sink(&self.read(start, chunk_bytes / size_of::<T>())?)?;
        }
        Ok(())
    }
}

fn open_to_write(path: &Path) -> io::Result<File> {
    File::options().write(true).open(path)
}

/// The mark lasts until `file` is closed. On a disk with no locks, a file's age alone decides.
fn mark_in_use(file: &File) {
    file.try_lock_shared().ok();
}

fn is_in_use(path: &Path) -> bool {
    open_to_write(path).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
}

/// Removes expired files, and those that a killed run left half written.
fn remove_unused(folder: &Path) {
    let Ok(entries) = folder.read_dir() else { return };
    for path in entries.flatten().map(|entry| entry.path()) {
        let days = match path.extension().and_then(|extension| extension.to_str()) {
            Some(PARTIAL) => 1,
            Some("tokens") => DAYS_KEPT,
            _ => continue,
        };
        let modified = path.metadata().and_then(|metadata| metadata.modified());
        let age = modified.ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > days * DAY) && !is_in_use(&path) {
            tracing::debug!("removing the unused cache file {}", path.display());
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
        let _in_a_long_run = ByteStore::open(open).unwrap();
        paths.iter().for_each(|path| open_to_write(path).unwrap().set_modified(long_ago).unwrap());
        ByteStore::open(lately_opened).unwrap();
        remove_unused(cache.path());
        assert_eq!([open, lately_opened, unused].map(|path| path.exists()), [true, true, false]);
    }
}
