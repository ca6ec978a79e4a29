//! Reads the rows of CSV and TSV as records, whose keys are the names in the header.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::Path;

use csv::{ReaderBuilder, StringRecord};
use serde_json::{Map, Value};

use super::raw_record::{Content, MAX_RECORD_BYTES, RawRecord, TooLarge, line_error};
use super::reader::{Reader, TextReader};
use super::record_batches::Table;
use crate::messages::harmless;
use crate::units::counted;
use crate::{Error, Result};

const LINE_ENDS: [char; 2] = ['\n', '\r'];
const QUOTING_RULE: &str = "put each cell that has a quote, a separator or a line break in \
                            quotes, and double the quotes within it";

pub(super) struct TextTable<'a> {
    path: &'a Path,
    parser: csv::Reader<TableText<'a>>,
    /// The latest row, and the line on which it starts.
    cells: StringRecord,
    line: usize,
    /// Empty for a column that has no name.
    names: Vec<String>,
    header_line: usize,
    /// Whether the header is written like `prompt, completion`.
    is_header_spaced: bool,
}

impl<'a> TextTable<'a> {
    /// The header decides what separates the cells, and `usual_separator` if it does not.
    pub fn open(path: &'a Path, usual_separator: u8) -> Result<Self> {
        let mut reader = TextReader::new(Reader::open(path)?);
        let text = reader.next_text()?.unwrap_or_default();
        let separator = separator_in(&text, usual_separator);
        let source = TableText { reader, text, taken: 0, parsed: 0, line: 1, failure: None };
        let parser = ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .from_reader(source);
        let cells = StringRecord::new();
        let mut table = Self {
            path,
            parser,
            cells,
            line: 1,
            names: Vec::new(),
            header_line: 1,
            is_header_spaced: false,
        };
        table.read_header()?;
        Ok(table)
    }

    fn read_header(&mut self) -> Result<()> {
        // A first line such as `sep=;` tells Excel the separator.
        if self.advance()? && self.cells[0].starts_with("sep=") {
            self.advance()?;
        }
        self.names = self.cells.iter().map(|cell| column_name(cell).to_owned()).collect();
        self.header_line = self.line;
        self.is_header_spaced = self.has_space_after_separator();
        let mut seen = HashSet::new();
        match self.names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            Some(name) => Err(self.error(format!(
                "the header has two columns named `{}`; rename one",
                harmless(name)
            ))),
            None => Ok(()),
        }
    }

    /// Moves to the next row that is not blank. Returns whether there is one.
    fn advance(&mut self) -> Result<bool> {
        loop {
            let start = self.parser.position().byte();
            match self.parser.read_record(&mut self.cells) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(cause) => return Err(self.read_error(cause)),
            }
            let len = (self.parser.position().byte() - start) as usize;
            let (line, written) = self.parser.get_mut().take_row(len);
            let is_well_quoted = is_well_quoted(written, &self.cells);
            self.line = line;
            if len > MAX_RECORD_BYTES {
                return Err(self.error(TooLarge));
            }
            if !is_well_quoted {
                return Err(self.error(format!(
                    "a cell starts with a quote, and does not end with the quote that closes it; \
                     {QUOTING_RULE}"
                )));
            }
            if self.cells.iter().any(|cell| !cell.trim().is_empty()) {
                return Ok(true);
            }
        }
    }

    fn read_error(&mut self, cause: csv::Error) -> Error {
        let source = self.parser.get_mut();
        let line = source.line;
        source.failure.take().unwrap_or_else(|| line_error(self.path, line, cause))
    }

    fn has_space_after_separator(&self) -> bool {
        self.cells.iter().skip(1).any(|cell| cell.starts_with(' '))
    }

    /// A space at the start of a completion changes its tokens, so it is not guessed at.
    fn check_spacing(&self) -> Result<()> {
        if !(self.is_header_spaced && self.has_space_after_separator()) {
            return Ok(());
        }
        Err(self.error(
            "it has a space after a separator, as the header has, which may or may not be part of \
             the cell; remove such spaces from every row, or from the header alone to keep them",
        ))
    }

    fn check_width(&self) -> Result<()> {
        let (found, expected) = (self.cells.len(), self.names.len());
        // A spreadsheet pads a title with empty cells, to the width of the table below it.
        let is_one_name = self.names.iter().skip(1).all(String::is_empty);
        let is_under_title = is_one_name && self.cells.iter().skip(1).any(|cell| !cell.is_empty());
        if found == expected && !is_under_title {
            return Ok(());
        }
        let (cells, header_line) = (counted(found, "cell"), self.header_line);
        let columns = counted(if is_under_title { 1 } else { expected }, "column");
        Err(self.error(format!(
            "it has {cells}, but the header in line {header_line} names {columns}; remove any \
             title or note around the table, give each row a cell for each column, and \
             {QUOTING_RULE}"
        )))
    }

    fn error(&self, problem: impl std::fmt::Display) -> Error {
        line_error(self.path, self.line, problem)
    }
}

impl<'a> Table<'a> for TextTable<'a> {
    fn next_row(&mut self) -> Result<Option<(RawRecord<'a>, usize)>> {
        while self.advance()? {
            // Files that were joined end to end repeat their header.
            if self.cells.iter().map(column_name).eq(&self.names) {
                continue;
            }
            self.check_spacing()?;
            self.check_width()?;
            let (mut row, mut bytes) = (Map::new(), 0);
            for (index, (name, cell)) in self.names.iter().zip(&self.cells).enumerate() {
                let key = match name.as_str() {
                    "" if cell.is_empty() => continue,
                    // pandas writes its index with no name, and reads it back under this one.
                    "" => format!("Unnamed: {index}"),
                    _ => name.clone(),
                };
                bytes += size_of::<(String, Value)>() + key.len() + cell.len();
                row.insert(key, cell.into());
            }
            let content = Content::TextRow(row);
            return Ok(Some((RawRecord { path: self.path, number: self.line, content }, bytes)));
        }
        Ok(None)
    }

    fn file_offset(&self) -> u64 {
        self.parser.get_ref().reader.file_offset()
    }
}

fn column_name(cell: &str) -> &str {
    cell.trim_start_matches('\u{feff}').trim()
}

/// The separator that is most frequent in the first line, outside quotes.
fn separator_in(text: &str, usual: u8) -> u8 {
    let header = text.split(LINE_ENDS).find(|line| !line.is_empty()).unwrap_or_default();
    let unquoted = String::from_iter(header.split('"').step_by(2));
    let count = |separator: &u8| unquoted.matches(char::from(*separator)).count();
    // Of equal counts, the last wins.
    [b'|', b';', b'\t', b',', usual].into_iter().max_by_key(count).unwrap_or(usual)
}

/// Whether each quoted cell of the row ends at its closing quote. The parser forgives one that
/// does not, by dropping its quotes or by taking in the rows after it.
fn is_well_quoted(mut written: &str, cells: &StringRecord) -> bool {
    for cell in cells {
        let rest = match written.strip_prefix('"') {
            Some(quoted) => {
                let escaped = cell.replace('"', "\"\"");
                quoted.strip_prefix(&escaped).and_then(|rest| rest.strip_prefix('"'))
            }
            None => written.strip_prefix(cell),
        };
        let Some(rest) = rest else { return false };
        written = rest.get(1..).unwrap_or_default();
    }
    true
}

/// Feeds the parser a file's text, and keeps the current row as it is written.
struct TableText<'a> {
    reader: TextReader<'a>,
    text: String,
    /// Where in `text` the current row starts, and how much of `text` the parser has had.
    taken: usize,
    parsed: usize,
    /// The line at `taken`.
    line: usize,
    /// Why reading failed, which the parser's own error cannot carry.
    failure: Option<Error>,
}

impl TableText<'_> {
    /// Moves past `len` bytes: any empty lines, and then a row. Returns the row's line and text.
    fn take_row(&mut self, len: usize) -> (usize, &str) {
        let with_empty_lines = &self.text[self.taken..self.taken + len];
        let row = with_empty_lines.trim_start_matches(LINE_ENDS);
        let first_line = self.line + (len - row.len());
        self.line = first_line + row.matches('\n').count() + usize::from(row.ends_with('\r'));
        self.taken += len;
        (first_line, row)
    }

    /// Reads on until there is text that the parser has not had, or the file ends.
    fn refill(&mut self) -> Result<()> {
        while self.parsed == self.text.len() {
            if self.parsed - self.taken > MAX_RECORD_BYTES {
                let problem =
                    format!("{TooLarge}, or close the quote that starts one of its cells");
                return Err(line_error(self.reader.path(), self.line, problem));
            }
            let Some(more) = self.reader.next_text()? else { break };
            self.text.drain(..self.taken);
            self.parsed -= std::mem::take(&mut self.taken);
            self.text.push_str(&more);
        }
        Ok(())
    }
}

impl Read for TableText<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Err(error) = self.refill() {
            self.failure = Some(error);
            return Err(io::ErrorKind::InvalidData.into());
        }
        let count = (&self.text.as_bytes()[self.parsed..]).read(buffer)?;
        self.parsed += count;
        Ok(count)
    }
}
