//! One record of a data file, and where in the file it is.

use std::fmt::{self, Display};
use std::path::Path;

use serde_json::{Map, Value};

use super::DATA_FILE;
use crate::text_file::bad_file;
use crate::{Error, Result};

pub(super) const MAX_RECORD_BYTES: usize = 16 << 20;

/// A record as its file has it.
pub(crate) struct RawRecord<'a> {
    pub(super) path: &'a Path,
    /// The line on which the record starts, or its row in a Parquet file. The first is 1.
    pub(super) number: usize,
    pub(super) content: Content,
}

pub(super) enum Content {
    /// Left as text, so that it is parsed on any core.
    Json(String),
    /// A row of CSV or TSV.
    TextRow(Map<String, Value>),
    ParquetRow(Map<String, Value>),
}

impl RawRecord<'_> {
    /// A table's row is always an object.
    pub fn parse(&self) -> Result<Value> {
        match &self.content {
            Content::Json(json) => {
                serde_json::from_str(json).map_err(|cause| self.syntax_error(cause))
            }
            Content::TextRow(cells) | Content::ParquetRow(cells) => Ok(cells.clone().into()),
        }
    }

    /// An error that names the record's file, and its line or row.
    pub fn error(&self, problem: impl Display) -> Error {
        match self.content {
            Content::ParquetRow(_) => {
                bad_file(DATA_FILE, self.path, format!("row {}: {problem}", self.number))
            }
            _ => line_error(self.path, self.number, problem),
        }
    }

    pub(super) fn syntax_error(&self, cause: serde_json::Error) -> Error {
        // serde_json counts lines from the start of the record, and not of the file.
        let line = self.number + cause.line().saturating_sub(1);
        let problem = match cause.to_string().split(" at line ").next().unwrap_or_default() {
            "recursion limit exceeded" => "it is nested past the limit of 128 levels".into(),
            reason => format!("its JSON is malformed ({reason}, at column {})", cause.column()),
        };
        line_error(self.path, line, format!("{problem}; correct it")).with_source(cause)
    }
}

pub(super) fn line_error(path: &Path, line: usize, problem: impl Display) -> Error {
    bad_file(DATA_FILE, path, format!("line {line}: {problem}"))
}

/// The problem of a record of more than [`MAX_RECORD_BYTES`].
pub(super) struct TooLarge;

impl Display for TooLarge {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let limit = MAX_RECORD_BYTES >> 20;
        write!(formatter, "the record is past the limit of {limit} MiB; divide it")
    }
}
