//! Reads text files however an editor saved them.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::text_decoder::TextDecoder;
use crate::{Error, Result};

/// How the small stand-in for a large file starts, in a clone made without Git LFS.
pub(crate) const LFS_POINTER_START: &str = "version https://git-lfs.github.com/spec/";
pub(crate) const LFS_POINTER_PROBLEM: &str =
    "it is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder";

/// Reads UTF-8, or UTF-16 with a BOM. The result has no BOM, and LF in place of CRLF.
/// `what` names the file's role in messages, such as "config file".
pub(crate) fn read_text(path: &Path, what: &str, limit_bytes: u64) -> Result<String> {
    let text =
        read_bytes(path, limit_bytes).and_then(|bytes| TextDecoder::default().finish(&bytes));
    text.map_err(|problem| bad_file(what, path, problem))
}

/// Reads a JSON file as [`read_text`] does, and parses it.
pub(crate) fn read_json<T: DeserializeOwned>(
    path: &Path,
    what: &str,
    limit_bytes: u64,
) -> Result<T> {
    parse_json(&read_text(path, what, limit_bytes)?)
        .map_err(|problem| bad_file(what, path, problem))
}

/// Parses JSON; the error is a problem for [`bad_file`].
pub(crate) fn parse_json<T: DeserializeOwned>(text: &str) -> std::result::Result<T, String> {
    serde_json::from_str(text).map_err(|cause| {
        format!("its JSON is malformed ({cause}); correct it, or download the file again")
    })
}

/// The error for an input file. `problem` gives the cause, then the fix.
pub(crate) fn bad_file(what: &str, path: &Path, problem: impl Display) -> Error {
    Error::Input(format!("cannot use {what} {}: {problem}", path.display()))
}

/// Whether the name is there at all: a broken link must give an error, not count as absent.
pub(crate) fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Opens a regular file and gives its length; the error is a problem for [`bad_file`].
pub(crate) fn open_regular(path: &Path) -> std::result::Result<(File, u64), String> {
    let explain = |cause: io::Error| match cause.kind() {
        ErrorKind::NotFound if is_listed(path) => {
            "it is a link to a file that is gone; restore that file".to_string()
        }
        ErrorKind::NotFound => "it does not exist; check the path".to_string(),
        _ => format!("{cause}; check the path and its permissions"),
    };
    // Checked before opening, because opening a pipe waits for a writer.
    let metadata = path.metadata().map_err(explain)?;
    if metadata.is_dir() {
        return Err("it is a folder; name a file".into());
    }
    if !metadata.is_file() {
        return Err("it is a pipe or a device; save its content to a file and name that".into());
    }
    Ok((File::open(path).map_err(explain)?, metadata.len()))
}

fn read_bytes(path: &Path, limit: u64) -> std::result::Result<Vec<u8>, String> {
    let (file, length) = open_regular(path)?;
    let mut bytes = Vec::new();
    if length <= limit {
        bytes
            .try_reserve_exact(length as usize)
            .map_err(|_| format!("its {length} bytes do not fit in memory; use a smaller file"))?;
        file.take(limit.saturating_add(1))
            .read_to_end(&mut bytes)
            .map_err(|cause| format!("{cause}; check the disk that holds it"))?;
    }
    if length.max(bytes.len() as u64) > limit {
        return Err(format!(
            "it is larger than the limit of {limit} bytes; check the path, or use a smaller file"
        ));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_files::{assert_refused, folder, saved_forms, write};

    fn read(content: impl AsRef<[u8]>) -> Result<String> {
        let folder = folder();
        read_text(&write(&folder, "a.txt", content), "note", 100)
    }

    #[test]
    fn every_saved_form_gives_the_clean_text() {
        for text in ["", "café\n\n🦀\n", "a lone \r stays\nno last newline"] {
            for form in saved_forms(text) {
                assert_eq!(read(form).unwrap(), text);
            }
        }
    }

    #[test]
    fn bad_content_is_named_by_line() {
        assert_refused(read(b"a\r\nb\ncaf\xe9\n"), &["note", "a.txt", "line 3", "UTF-8"]);
        assert_refused(read(b"a\nb\0"), &["line 2", "binary"]);
        assert_refused(read(b"\xff\xfea\0\n\0\x00\xd8a\0"), &["line 2", "UTF-16"]);
        assert_refused(read(b"\xff\xfea\0b"), &["line 1", "UTF-16"]);
        assert_refused(read(format!("{LFS_POINTER_START}v1\n")), &["git lfs pull"]);
    }

    #[test]
    fn the_limit_is_inclusive() {
        assert!(read([b'a'; 100]).is_ok());
        assert_refused(read([b'a'; 101]), &["limit of 100 bytes"]);
    }

    #[test]
    fn only_regular_files_are_read() {
        let folder = folder();
        assert_refused(read_text(folder.path(), "note", 9), &["is a folder"]);
        assert_refused(read_text(&folder.path().join("gone"), "note", 9), &["does not exist"]);
        #[cfg(unix)]
        assert_refused(read_text(Path::new("/dev/null"), "note", 9), &["pipe or a device"]);
    }
}
