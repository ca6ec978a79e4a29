//! The name under which a corpus is cached. It changes whenever the tokens could.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use crate::data::formats::{DataFiles, Reader, extension};
use crate::{Error, Result};

/// Raise this whenever the same files could give other tokens, or the cache's layout changes.
const VERSION: u64 = 3;
/// A larger file, or a compressed one, is known by its path, size and times, and is not read.
const MAX_HASHED_BYTES: u64 = 64 << 20;

/// `encoder_key` differs between encoders that could give other tokens.
pub(crate) fn cache_name(files: &DataFiles, encoder_key: &str) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    (VERSION, env!("CARGO_PKG_VERSION"), files.format as u8, encoder_key).hash(&mut hasher);
    for path in &files.paths {
        hash_file(path, &mut hasher)?;
    }
    Ok(format!("{:016x}.tokens", hasher.finish()))
}

fn hash_file(path: &Path, hasher: &mut DefaultHasher) -> Result<()> {
    let reader = Reader::open(path)?;
    let metadata =
        path.metadata().map_err(|cause| Error::io("read", path, &cause).with_source(cause))?;
    // The extension decides how the bytes are parsed.
    (extension(path), metadata.len()).hash(hasher);
    if metadata.len() <= MAX_HASHED_BYTES && !reader.is_compressed {
        return reader.for_each_chunk(|bytes| {
            hasher.write(bytes);
            Ok(())
        });
    }
    (path.canonicalize().ok(), metadata.modified().ok()).hash(hasher);
    // A copy over the file can keep its time of modification, but not its ctime.
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()).hash(hasher);
    }
    Ok(())
}
