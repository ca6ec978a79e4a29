//! Reads the rows of a Parquet file as records, a page at a time.

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Once;

use parquet::basic::Compression;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Row;
use parquet::record::reader::RowIter;
use parquet::schema::types::{Type, TypePtr};
use serde_json::Map;

use super::parquet_values::{binary_placeholder, is_binary_column, memory_of, text_bytes, to_json};
use super::raw_record::{Content, MAX_RECORD_BYTES, RawRecord, TooLarge};
use super::record_batches::Table;
use super::{DATA_FILE, Reader};
use crate::Result;
use crate::text_file::{LFS_POINTER_PROBLEM, LFS_POINTER_START, bad_file, open_regular};

/// Each column decodes this many rows at once, and holds their pages.
const ROWS_AT_ONCE: usize = 64;

pub(super) struct ParquetRows<'a> {
    path: &'a Path,
    rows: RowIter<'static>,
    /// The columns that are read, and those that are not.
    columns: Vec<TypePtr>,
    binary_columns: Vec<TypePtr>,
    rows_read: usize,
    bytes_per_row: f64,
}

impl<'a> ParquetRows<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        check_start(path)?;
        let (file, len) = open_regular(path).map_err(|problem| problem.in_file(DATA_FILE, path))?;
        let reader = guarded(path, || SerializedFileReader::new(file))?;
        check_codecs(path, &reader)?;
        let metadata = reader.metadata().file_metadata();
        let bytes_per_row = len as f64 / metadata.num_rows().max(1) as f64;
        let schema = metadata.schema_descr().root_schema_ptr();
        guarded(path, || {
            let (binary_columns, columns): (Vec<_>, Vec<_>) =
                schema.get_fields().iter().cloned().partition(|column| is_binary_column(column));
            let projection =
                Type::group_type_builder(schema.name()).with_fields(columns.clone()).build()?;
            let rows = RowIter::from_file_into(Box::new(reader)).project(Some(projection))?;
            let rows = rows.with_batch_size(ROWS_AT_ONCE);
            Ok(Self { path, rows, columns, binary_columns, rows_read: 0, bytes_per_row })
        })
    }

    fn cells_of(&self, row: Row) -> Map<String, serde_json::Value> {
        let read = row.into_columns().into_iter().zip(&self.columns);
        let read = read.map(|((name, field), column)| (name, to_json(&field, column)));
        let unread = self.binary_columns.iter();
        read.chain(unread.map(|column| (column.name().into(), binary_placeholder()))).collect()
    }
}

impl<'a> Table<'a> for ParquetRows<'a> {
    fn next_row(&mut self) -> Result<Option<(RawRecord<'a>, usize)>> {
        let cells = guarded(self.path, || {
            let row = self.rows.next().transpose()?;
            Ok(row.map(|row| self.cells_of(row)))
        })?;
        let Some(cells) = cells else { return Ok(None) };
        self.rows_read += 1;
        let is_too_large = cells.values().map(text_bytes).sum::<usize>() > MAX_RECORD_BYTES;
        let bytes = cells.values().map(memory_of).sum();
        let content = Content::ParquetRow(cells);
        let record = RawRecord { path: self.path, number: self.rows_read, content };
        if is_too_large { Err(record.error(TooLarge)) } else { Ok(Some((record, bytes))) }
    }

    fn file_offset(&self) -> u64 {
        (self.rows_read as f64 * self.bytes_per_row) as u64
    }
}

/// Names two mistakes that would pass for damage.
fn check_start(path: &Path) -> Result<()> {
    let mut reader = Reader::open(path)?;
    let problem = if reader.is_compressed {
        "Parquet is read out of order, so it cannot be compressed as a whole; unpack it"
    } else if reader.read(LFS_POINTER_START.len())? == LFS_POINTER_START.as_bytes() {
        LFS_POINTER_PROBLEM
    } else {
        return Ok(());
    };
    Err(bad_file(DATA_FILE, path, problem))
}

fn check_codecs(path: &Path, reader: &SerializedFileReader<File>) -> Result<()> {
    for column in reader.metadata().row_groups().iter().flat_map(|group| group.columns()) {
        let codec = match column.compression() {
            Compression::BROTLI(_) => "Brotli",
            Compression::LZ4 | Compression::LZ4_RAW => "LZ4",
            Compression::LZO => "LZO",
            _ => continue,
        };
        let problem =
            format!("its {codec} compression is not supported; write it with Snappy, zstd or gzip");
        return Err(bad_file(DATA_FILE, path, problem));
    }
    Ok(())
}

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Runs a call into the `parquet` crate, which reports some damage by a panic. That panic is not
/// printed, and every other one still is.
fn guarded<T>(path: &Path, call: impl FnOnce() -> ParquetResult<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_GUARDED.get() {
                print(panic);
            }
        }));
    });
    IS_GUARDED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    IS_GUARDED.set(false);
    let contradiction = || ParquetError::General("its parts do not agree".into());
    outcome.unwrap_or_else(|_| Err(contradiction())).map_err(|cause| {
        // The crate's message may list every byte of a value.
        let words = cause.to_string();
        let words = words.trim_start_matches("Parquet error: ").split(". Bytes:").next();
        let problem = format!(
            "it is damaged, cut short or not Parquet ({}); download or write it again",
            words.unwrap_or_default()
        );
        bad_file(DATA_FILE, path, problem).with_source(cause)
    })
}
