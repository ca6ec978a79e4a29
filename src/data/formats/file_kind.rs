//! What a file's name says about its content.

use std::path::Path;

use super::DATA_FILE;
use super::files::{extension, plain_name};
use crate::Result;
use crate::messages::SettingNames;
use crate::text_file::bad_file;

/// Of two files with the same data, the one of the earlier kind is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FileKind {
    JsonLines,
    Json,
    Parquet,
    Csv,
    Tsv,
    Text,
    Markdown,
    OtherTable,
    Archive,
    /// Plain text if it is named, and no data if it is found in a folder.
    Unknown,
}

impl FileKind {
    pub fn of(path: &Path) -> Self {
        Self::of_extension(&extension(path))
    }

    pub fn of_extension(extension: &str) -> Self {
        match extension {
            "jsonl" | "jsonlines" | "ndjson" => Self::JsonLines,
            "json" => Self::Json,
            "parquet" | "parq" | "pq" => Self::Parquet,
            "csv" => Self::Csv,
            "tsv" => Self::Tsv,
            "txt" | "text" => Self::Text,
            "md" => Self::Markdown,
            "arrow" | "feather" | "ods" | "xls" | "xlsx" => Self::OtherTable,
            "7z" | "bz2" | "tar" | "tgz" | "xz" | "zip" => Self::Archive,
            _ => Self::Unknown,
        }
    }

    pub fn holds_records(self) -> bool {
        self <= Self::Tsv
    }
}

/// Training on the raw bytes of a spreadsheet or an archive would look like success.
pub(super) fn refuse_other_formats(path: &Path, names: SettingNames) -> Result<()> {
    let unsupported = |fix| format!(".{} files are not supported; {fix}", extension(path));
    let problem = match FileKind::of(path) {
        FileKind::OtherTable => unsupported("write its rows as Parquet, CSV or JSON Lines"),
        FileKind::Archive => unsupported("unpack it"),
        _ if plain_name(path).ends_with("-ubyte") => {
            format!("it holds images; use {}", names.images)
        }
        _ => return Ok(()),
    };
    Err(bad_file(DATA_FILE, path, problem))
}
