//! Helpers for the unit tests of code that reads files.

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::{Error, Result};

/// An empty folder whose name has a space and an accent, as users' folders do.
pub(crate) fn folder() -> TempDir {
    TempDir::with_prefix("mon modèle ").unwrap()
}

pub(crate) fn write(folder: impl AsRef<Path>, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.as_ref().join(name);
    std::fs::write(&path, content).unwrap();
    path
}

/// `text` as various editors save it.
pub(crate) fn saved_forms(text: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    vec![
        text.into(),
        format!("\u{feff}{text}").into(),
        text.replace('\n', "\r\n").into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into(),
    ]
}

/// Asserts an [`Error::Input`] whose message holds all of `words`.
#[track_caller]
pub(crate) fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    match result.as_ref().map_err(Error::without_source) {
        Err(Error::Input(message)) => {
            for word in words {
                assert!(message.contains(word), "{word:?} is not in: {message}");
            }
        }
        Err(other) => panic!("expected an input error with {words:?}, got {other:?}"),
        Ok(_) => panic!("expected an input error with {words:?}, got a result"),
    }
}
