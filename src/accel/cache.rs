//! Small files in the user's cache folder. Losing one costs only time, so nothing here fails.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

pub(super) use gradmesh_comms::cache_folder as folder;

/// Readers see all of `contents` or none. Of writers that race, the last wins.
pub(super) fn write(path: &Path, contents: impl AsRef<[u8]>) {
    let unique = RandomState::new().hash_one(std::process::id());
    let private = path.with_added_extension(format!("{unique:x}.incomplete"));
    let written = (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(&private, contents))
        .and_then(|()| crate::durable::rename(&private, path));
    if written.is_err() {
        fs::remove_file(&private).ok();
    }
}
