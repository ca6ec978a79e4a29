//! Small files in the user's cache folder. Losing one costs only time, so nothing here fails.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// gradmesh's cache folder, if the user has any.
pub(super) fn folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let of_user = || {
        if cfg!(windows) {
            variable("LOCALAPPDATA")
        } else if cfg!(target_os = "macos") {
            Some(env::home_dir()?.join("Library/Caches"))
        } else {
            variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
        }
    };
    variable("GRADMESH_CACHE_DIR").or_else(|| Some(of_user()?.join("gradmesh")))
}

/// Readers see all of `contents` or none. Of writers that race, the last wins.
pub(super) fn write(path: &Path, contents: impl AsRef<[u8]>) {
    let unique = RandomState::new().hash_one(std::process::id());
    let private = path.with_added_extension(format!("{unique:x}.incomplete"));
    let written = (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(&private, contents))
        .and_then(|()| fs::rename(&private, path));
    if written.is_err() {
        fs::remove_file(&private).ok();
    }
}
