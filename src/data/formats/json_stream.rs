//! Cuts JSON Lines, or a JSON array, into the texts of its records, as the file's text arrives.
//!
//! serde_json finds where each value ends. Only the brackets and commas between records are skipped
//! here, so that each record has its own line number and size limit, and is parsed on any core.

use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::Deserializer;

use super::files::extension;
use super::raw_record::{Content, MAX_RECORD_BYTES, RawRecord, TooLarge, line_error};
use crate::Result;

const LINE_ENDS: [char; 2] = ['\n', '\r'];

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Only white space has come so far.
    Start,
    /// A record ends with its line, so that a mistake is reported where it is.
    Lines,
    /// A record ends where its JSON value does.
    Values,
    /// The same, inside an array of records.
    InArray,
}

pub(crate) struct JsonStream<'a> {
    path: &'a Path,
    state: State,
    /// The start of a record whose end has not come yet.
    pending: String,
    /// The line on which `pending` starts.
    line: usize,
    /// The length at which `pending` is scanned again. Doubling it keeps the total work linear.
    rescan_len: usize,
}

impl<'a> JsonStream<'a> {
    pub fn new(path: &'a Path) -> Self {
        Self { path, state: State::Start, pending: String::new(), line: 1, rescan_len: 0 }
    }

    /// Adds the records that `text` completes to `records`, even if a later one gives an error.
    pub fn push(
        &mut self,
        text: &str,
        is_last: bool,
        records: &mut Vec<RawRecord<'a>>,
    ) -> Result<()> {
        if self.state == State::Start
            && let Some(first) = text.trim_start().chars().next()
        {
            let has_lines = first != '[' && extension(self.path) != "json";
            self.state = if has_lines { State::Lines } else { State::Values };
        }
        self.pending.push_str(text);
        if !is_last && self.pending.len() < self.rescan_len {
            return Ok(());
        }
        let buffer = std::mem::take(&mut self.pending);
        let rest = match self.state {
            State::Lines => self.take_lines(&buffer, is_last, records)?,
            _ => self.take_values(&buffer, is_last, records)?,
        };
        self.check_size(rest)?;
        if is_last && self.state == State::InArray {
            let problem = "the array has no closing `]`; the file may be cut short";
            return Err(line_error(self.path, self.line, problem));
        }
        self.pending = rest.into();
        self.rescan_len = (2 * rest.len()).min(MAX_RECORD_BYTES + 1);
        Ok(())
    }

    /// Returns the unfinished last line.
    fn take_lines<'t>(
        &mut self,
        text: &'t str,
        is_last: bool,
        records: &mut Vec<RawRecord<'a>>,
    ) -> Result<&'t str> {
        for line in text.split_inclusive(LINE_ENDS) {
            // Files that were joined end to end keep their BOMs.
            let json = line.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            if !is_last && !line.ends_with(LINE_ENDS) {
                return Ok(json);
            }
            if !json.is_empty() {
                records.push(self.record(json.trim_end_matches(LINE_ENDS))?);
            }
            self.line += 1;
        }
        Ok("")
    }

    /// Returns the unfinished last value.
    fn take_values<'t>(
        &mut self,
        mut text: &'t str,
        is_last: bool,
        records: &mut Vec<RawRecord<'a>>,
    ) -> Result<&'t str> {
        // A number that is cut after its `-`, `.` or `e` would look malformed, and not unfinished.
        let is_in_number = |c: char| c.is_ascii_digit() || "+-.eE".contains(c);
        let unsure =
            if is_last { 0 } else { text.len() - text.trim_end_matches(is_in_number).len() };
        loop {
            text = self.skip_separators(text);
            let scanned = &text[..text.len().saturating_sub(unsure)];
            let mut values = Deserializer::from_str(scanned).into_iter::<IgnoredAny>();
            match values.next() {
                None => return Ok(text),
                Some(Err(cause)) if cause.is_eof() && !is_last => return Ok(text),
                Some(Err(cause)) => {
                    // A full parse may find an earlier mistake, such as too deep a nesting.
                    let record = self.record_of_any_size(text);
                    record.parse()?;
                    return Err(record.syntax_error(cause));
                }
                Some(Ok(IgnoredAny)) => {
                    let (json, rest) = text.split_at(values.byte_offset());
                    records.push(self.record(json)?);
                    self.line += json.matches('\n').count();
                    text = rest;
                }
            }
        }
    }

    /// Skips what lies between records. A missing or a spare comma is forgiven.
    fn skip_separators<'t>(&mut self, text: &'t str) -> &'t str {
        for (offset, byte) in text.bytes().enumerate() {
            match (self.state, byte) {
                (State::Values, b'[') => self.state = State::InArray,
                (State::InArray, b']') => self.state = State::Values,
                (_, b'\n') => self.line += 1,
                (_, b',' | b' ' | b'\t' | b'\r') => {}
                _ => return &text[offset..],
            }
        }
        ""
    }

    fn record(&self, json: &str) -> Result<RawRecord<'a>> {
        self.check_size(json)?;
        Ok(self.record_of_any_size(json))
    }

    fn record_of_any_size(&self, json: &str) -> RawRecord<'a> {
        RawRecord { path: self.path, number: self.line, content: Content::Json(json.into()) }
    }

    fn check_size(&self, json: &str) -> Result<()> {
        if json.len() <= MAX_RECORD_BYTES {
            return Ok(());
        }
        Err(line_error(self.path, self.line, TooLarge))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    /// Feeds `text` to a stream, `chunk_len` characters at a time.
    fn records_of<'a>(name: &'a str, text: &str, chunk_len: usize) -> Result<Vec<RawRecord<'a>>> {
        let (mut stream, mut records) = (JsonStream::new(name.as_ref()), Vec::new());
        for chunk in Vec::from_iter(text.chars()).chunks(chunk_len) {
            stream.push(&String::from_iter(chunk), false, &mut records)?;
        }
        stream.push("", true, &mut records)?;
        Ok(records)
    }

    #[test]
    fn records_know_their_lines_and_commas_between_them_are_optional() {
        let text = "\n[{\"a\":\n-1.5e+3},\n\n{} {},\n]\n[{\"b\": true}]";
        for chunk_len in 1..=text.len() {
            let records = records_of("a.json", text, chunk_len).unwrap();
            assert_eq!(Vec::from_iter(records.iter().map(|record| record.number)), [2, 5, 5, 7]);
        }
    }

    #[test]
    fn a_record_that_never_ends_is_refused_at_the_size_limit() {
        let mebibyte = "a".repeat(1 << 20);
        for name in ["a.json", "a.jsonl"] {
            let (mut stream, mut records) = (JsonStream::new(name.as_ref()), Vec::new());
            stream.push("{}\n{\"text\": \"", false, &mut records).unwrap();
            let error = (0..17).find_map(|_| stream.push(&mebibyte, false, &mut records).err());
            assert!(error.unwrap().to_string().contains("line 2: the record is past the limit"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 200,
            rng_seed: prop::test_runner::RngSeed::Fixed(9),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn records_are_cut_apart_wherever_the_text_breaks(
            texts in prop::collection::vec(r#"[\]\[{}",\\é\n a\x01]{0,9}"#, 0..5),
            chunk_len in 1..9usize,
        ) {
            let record = |text: &String| json!({"text": text, "more": [{text: [-0.25, null]}]});
            let records = Vec::from_iter(texts.iter().map(record));
            let lines = records.iter().map(|record| format!("{record}\n")).collect();
            for (name, text) in [("a.json", format!("{:#}", json!(records))), ("a.jsonl", lines)] {
                let found = records_of(name, &text, chunk_len).unwrap();
                let found = Vec::from_iter(found.iter().map(|raw| raw.parse().unwrap()));
                prop_assert_eq!(&found, &records);
            }
        }
    }
}
