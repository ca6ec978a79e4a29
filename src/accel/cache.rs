//! Small files in the user's cache folder. Losing one costs only time, so nothing here fails.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

pub(crate) use gradmesh_comms::cache_folder as folder;

/// Readers see all of `contents` or none. Of writers that race, the last wins.
pub(crate) fn write(path: &Path, contents: impl AsRef<[u8]>) {
    let unique = RandomState::new().hash_one(std::process::id());
    let private = path.with_added_extension(format!("{unique:x}.incomplete"));
    let written = (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(&private, contents))
        .and_then(|()| crate::durable::rename(&private, path));
    if written.is_err() {
        fs::remove_file(&private).ok();
    }
}

/// Like [`write()`], with a checksum for [`read_sealed`].
pub(super) fn write_sealed(path: &Path, contents: &[u8]) {
    write(path, [&checksum(path, contents)[..], contents].concat());
}

/// What [`write_sealed`] wrote under this name, if it is whole. A driver trusts compiled code, and
/// may crash on a damaged copy.
pub(super) fn read_sealed(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (seal, contents) = file.split_first_chunk()?;
    (*seal == checksum(path, contents)).then(|| contents.to_vec())
}

/// The checksum covers the file's name, which says what source and device the contents are for.
fn checksum(path: &Path, contents: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(path.file_name().unwrap_or_default().as_encoded_bytes());
    hasher.update(contents);
    hasher.finalize().to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_file_is_read_only_if_it_is_whole_and_has_its_name() {
        let folder = tempfile::tempdir().unwrap();
        let (path, other) = (folder.path().join("kernel"), folder.path().join("other"));
        assert_eq!(read_sealed(&path), None);
        write_sealed(&path, b"machine code");
        assert_eq!(read_sealed(&path), Some(b"machine code".to_vec()));

        let whole = fs::read(&path).unwrap();
        fs::write(&other, &whole).unwrap();
        assert_eq!(read_sealed(&other), None);
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(read_sealed(&path), None, "{damaged:?}");
            }
        }
    }
}
