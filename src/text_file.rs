//! Reads text files however an editor saved them.

use std::fmt::{self, Display};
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

/// What is wrong and how to fix it, in words, with any error that caused it. The caller adds where
/// the problem is.
#[derive(Debug)]
pub(crate) struct Problem {
    text: String,
    cause: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Problem {
    pub fn caused_by(
        text: String,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Self { text, cause: Some(cause.into()) }
    }

    pub fn of_failed_read(cause: io::Error) -> Self {
        Self::caused_by(format!("{cause}; check the disk that holds it"), cause)
    }

    /// The error that `describe` makes of the text, with the cause as its source.
    pub fn into_error(self, describe: impl FnOnce(String) -> Error) -> Error {
        let error = describe(self.text);
        match self.cause {
            Some(cause) => error.with_source(cause),
            None => error,
        }
    }

    /// [`bad_file`], with the cause as its source.
    pub fn in_file(self, what: &str, path: &Path) -> Error {
        self.into_error(|text| bad_file(what, path, text))
    }
}

impl From<String> for Problem {
    fn from(text: String) -> Self {
        Self { text, cause: None }
    }
}

impl From<&str> for Problem {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Reads UTF-8, or UTF-16 with a BOM. The result has no BOM, and LF in place of CRLF.
/// `what` names the file's role in messages, such as "config file".
///
/// The error is a bare [`Error::Input`], on which programs that load models and checkpoints match.
pub(crate) fn read_text(path: &Path, what: &str, limit_bytes: u64) -> Result<String> {
    read_text_with_source(path, what, limit_bytes).map_err(|error| error.without_source().clone())
}

/// Like [`read_text`], but the error keeps its source.
pub(crate) fn read_text_with_source(path: &Path, what: &str, limit_bytes: u64) -> Result<String> {
    let bytes = read_bytes(path, limit_bytes).map_err(|problem| problem.in_file(what, path))?;
    TextDecoder::default().finish(&bytes).map_err(|problem| bad_file(what, path, problem))
}

/// Reads a JSON file as [`read_text_with_source`] does, and parses it.
pub(crate) fn read_json<T: DeserializeOwned>(
    path: &Path,
    what: &str,
    limit_bytes: u64,
) -> Result<T> {
    parse_json(&read_text_with_source(path, what, limit_bytes)?)
        .map_err(|problem| problem.in_file(what, path))
}

pub(crate) fn parse_json<T: DeserializeOwned>(text: &str) -> std::result::Result<T, Problem> {
    serde_json::from_str(text).map_err(|cause| {
        let text =
            format!("its JSON is malformed ({cause}); correct it, or download the file again");
        Problem::caused_by(text, cause)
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

/// Opens a regular file and gives its length.
pub(crate) fn open_regular(path: &Path) -> std::result::Result<(File, u64), Problem> {
    let explain = |cause: io::Error| {
        let text = match cause.kind() {
            ErrorKind::NotFound if is_listed(path) => {
                "it is a link to a file that is gone; restore that file".to_string()
            }
            ErrorKind::NotFound => "it does not exist; check the path".to_string(),
            _ => format!("{cause}; check the path and its permissions"),
        };
        Problem::caused_by(text, cause)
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

fn read_bytes(path: &Path, limit: u64) -> std::result::Result<Vec<u8>, Problem> {
    let (file, length) = open_regular(path)?;
    let mut bytes = Vec::new();
    if length <= limit {
        bytes
            .try_reserve_exact(length as usize)
            .map_err(|_| format!("its {length} bytes do not fit in memory; use a smaller file"))?;
        file.take(limit.saturating_add(1))
            .read_to_end(&mut bytes)
            .map_err(Problem::of_failed_read)?;
    }
    if length.max(bytes.len() as u64) > limit {
        return Err(format!(
            "it is larger than the limit of {limit} bytes; check the path, or use a smaller file"
        )
        .into());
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
