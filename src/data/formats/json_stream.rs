//! Cuts JSON Lines, or a JSON array, into the texts of its records, as the file's text arrives.

use std::path::Path;

use super::WHAT;
use super::files::extension;
use crate::text_file::bad_file;
use crate::{Error, Result};

const MOST_RECORD_BYTES: usize = 16 << 20;

/// A record's JSON, not yet parsed.
pub(super) struct RawRecord<'a> {
    pub path: &'a Path,
    /// The line that it starts on.
    pub line: usize,
    pub json: Vec<u8>,
}

impl RawRecord<'_> {
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        bad_file(WHAT, self.path, format!("line {}: {problem}", self.line))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Unknown,
    /// A record ends with its line, so that a mistake is named where it is.
    Lines,
    /// A record ends with its closing brace.
    Values,
    InArray,
}

pub(super) struct JsonStream<'a> {
    form: Form,
    line: usize,
    open: RawRecord<'a>,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl<'a> JsonStream<'a> {
    pub fn new(path: &'a Path) -> Self {
        let open = RawRecord { path, line: 1, json: Vec::new() };
        Self { form: Form::Unknown, line: 1, open, depth: 0, in_string: false, is_escaped: false }
    }

    /// Adds the records that `text` completes to `records`.
    pub fn push(
        &mut self,
        text: &str,
        is_end: bool,
        records: &mut Vec<RawRecord<'a>>,
    ) -> Result<()> {
        let earlier = records.len();
        if let (Form::Unknown, Some(first)) = (self.form, text.trim_start().chars().next()) {
            let has_lines = first != '[' && extension(self.open.path) != "json";
            self.form = if has_lines { Form::Lines } else { Form::Values };
        }
        if self.form == Form::Lines {
            text.split_inclusive(['\n', '\r']).for_each(|part| self.take_line(part, records));
        } else {
            text.bytes().for_each(|byte| self.take_byte(byte, records));
        }
        // Only the first of the new records can have begun in earlier text.
        let is_too_long = |own: &&RawRecord| own.json.len() > MOST_RECORD_BYTES;
        if let Some(record) = records.get(earlier).or(Some(&self.open)).filter(is_too_long) {
            let limit = MOST_RECORD_BYTES >> 20;
            let error =
                record.error(format!("the record is past the limit of {limit} MiB; divide it"));
            records.truncate(earlier);
            return Err(error);
        }
        if is_end && self.form == Form::InArray && self.open.json.is_empty() {
            self.open.line = self.line;
            return Err(self.open.error("the array has no closing `]`; the file may be cut short"));
        } else if is_end {
            self.close(records);
        }
        Ok(())
    }

    fn take_line(&mut self, mut part: &str, records: &mut Vec<RawRecord<'a>>) {
        let is_whole = part.ends_with(['\n', '\r']);
        if self.open.json.is_empty() {
            // Files that were joined end to end keep their BOMs.
            part = part.trim_start_matches(|own: char| own.is_whitespace() || own == '\u{feff}');
            self.open.line = self.line;
        }
        self.open.json.extend(part.trim_end_matches(['\n', '\r']).as_bytes());
        if is_whole {
            self.line += 1;
            self.close(records);
        }
    }

    fn take_byte(&mut self, byte: u8, records: &mut Vec<RawRecord<'a>>) {
        self.line += usize::from(byte == b'\n');
        if self.open.json.is_empty() {
            match (self.form, byte) {
                (Form::Values, b'[') => return self.form = Form::InArray,
                (Form::InArray, b']') => return self.form = Form::Values,
                (_, b',' | b' ' | b'\t' | b'\r' | b'\n') => return,
                _ => self.open.line = self.line,
            }
        }
        self.open.json.push(byte);
        match (self.in_string, byte) {
            // No string goes on past its line, so the record is broken, and the parser will say how.
            (true, b'\n') => return self.close(records),
            (true, _) if self.is_escaped => self.is_escaped = false,
            (true, b'\\') => self.is_escaped = true,
            (_, b'"') => self.in_string = !self.in_string,
            (false, b'{' | b'[') => self.depth += 1,
            (false, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        if self.depth == 0 && !self.in_string && matches!(byte, b'}' | b']' | b'"' | b'\n' | b',') {
            self.close(records);
        }
    }

    fn close(&mut self, records: &mut Vec<RawRecord<'a>>) {
        (self.depth, self.in_string, self.is_escaped) = (0, false, false);
        if !self.open.json.is_empty() {
            records.push(RawRecord { json: std::mem::take(&mut self.open.json), ..self.open });
        }
    }
}
