//! Where gradmesh keeps what it can make again.

use std::env;
use std::path::PathBuf;

/// gradmesh's cache folder, if the user has any.
#[doc(hidden)]
pub fn cache_folder() -> Option<PathBuf> {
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
