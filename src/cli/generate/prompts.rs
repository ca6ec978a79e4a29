//! Reads the file of `--prompts`: lines of text, or JSON records.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::{Deserializer, Map, Value};

use crate::data::Message;
use crate::messages::Checked;
use crate::text_file::{bad_file, read_text};
use crate::{Error, Result};

const WHAT: &str = "prompts file";
const LIMIT_BYTES: u64 = 256 << 20;
const JSON_EXTENSIONS: [&str; 4] = ["json", "jsonl", "jsonlines", "ndjson"];
/// Their rows would pass for lines of text, with the header and the quotes.
const TABLE_EXTENSIONS: [&str; 2] = ["csv", "tsv"];
/// Keys that would change a conversation's text in training, and that generation cannot apply.
const UNSUPPORTED_KEYS: [&str; 3] = ["tools", "system", "chat_template_kwargs"];

type Record = Map<String, Value>;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Prompt {
    Text(String),
    Chat(Vec<Message>),
}

#[derive(Debug)]
pub(super) struct Entry {
    /// Its line, or its place in an array, in words.
    place: String,
    /// The output repeats it.
    pub record: Record,
    pub prompt: Prompt,
    /// Whether it is a conversation whose last message, an answer, was left out of the prompt.
    pub had_answer: bool,
}

#[derive(Debug)]
pub(super) struct PromptsFile {
    path: PathBuf,
    pub entries: Vec<Entry>,
}

impl PromptsFile {
    pub fn read(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if TABLE_EXTENSIONS.contains(&&*extension) {
            let problem =
                "it is a table; write one prompt on each line of a .txt file, or JSON Lines";
            return Err(bad_file(WHAT, path, problem));
        }
        let text = read_text(path, WHAT, LIMIT_BYTES)?;
        let entries = if JSON_EXTENSIONS.contains(&&*extension) || starts_with_record(&text) {
            json_entries(&text).map_err(|problem| bad_file(WHAT, path, problem))?
        } else {
            text_entries(&text)
        };
        if entries.is_empty() {
            return Err(bad_file(WHAT, path, "it has no prompts; write one on each line"));
        }
        Ok(Self { path: path.into(), entries })
    }

    pub fn has_chats(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry.prompt, Prompt::Chat(_)))
    }

    pub fn error_at(&self, entry: &Entry, problem: impl Display) -> Error {
        bad_file(WHAT, &self.path, format!("{}: {problem}", entry.place))
    }
}

fn starts_with_record(text: &str) -> bool {
    match Deserializer::from_str(text).into_iter::<Value>().next() {
        Some(Ok(Value::Array(items))) => items.first().is_some_and(Value::is_object),
        Some(Ok(value)) => value.is_object(),
        _ => false,
    }
}

fn text_entries(text: &str) -> Vec<Entry> {
    let lines = (1..).zip(text.split(['\n', '\r'])).filter(|(_, line)| !line.trim().is_empty());
    let entry = |(number, line): (usize, &str)| Entry {
        place: format!("line {number}"),
        record: Record::from_iter([("prompt".into(), line.into())]),
        prompt: Prompt::Text(line.into()),
        had_answer: false,
    };
    lines.map(entry).collect()
}

/// From JSON Lines, or arrays of records.
fn json_entries(text: &str) -> Checked<Vec<Entry>> {
    let mut values = Deserializer::from_str(text).into_iter::<Value>();
    let (mut entries, mut line, mut counted_to) = (Vec::new(), 1, 0);
    while let Some(value) = values.next() {
        let value =
            value.map_err(|cause| format!("its JSON is malformed ({cause}); correct it"))?;
        line += text[counted_to..values.byte_offset()].matches('\n').count();
        counted_to = values.byte_offset();
        match value {
            Value::Array(items) => {
                for (number, item) in (1..).zip(items) {
                    entries.push(json_entry(item, format!("record {number}"))?);
                }
            }
            value => entries.push(json_entry(value, format!("line {line}"))?),
        }
    }
    Ok(entries)
}

fn json_entry(value: Value, place: String) -> Checked<Entry> {
    let record = match value {
        Value::Object(record) => record,
        Value::String(_) => Record::from_iter([("prompt".into(), value)]),
        _ => return Err(format!("{place} is no record; write {{\"prompt\": \"…\"}}")),
    };
    let mut prompt = prompt_of(&record).map_err(|problem| format!("{place}: {problem}"))?;
    let mut had_answer = false;
    if let Prompt::Chat(messages) = &mut prompt {
        had_answer = messages.pop_if(|last| last.role == "assistant").is_some();
        if messages.is_empty() {
            return Err(format!(
                "{place}: the conversation has nothing to answer; add a user's message"
            ));
        }
    }
    Ok(Entry { place, record, prompt, had_answer })
}

/// A table's export gives every record all the keys, with null or `[]` where it has no value.
fn has_value(value: &Value) -> bool {
    !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty())
}

fn prompt_of(record: &Record) -> Checked<Prompt> {
    let get = |key: &str| record.get(key).filter(|value| has_value(value));
    if let Some(key) = UNSUPPORTED_KEYS.iter().find(|key| get(key).is_some()) {
        return Err(format!(
            "`{key}` is not supported here; put its text in a message, or remove it"
        ));
    }
    // Where a record has both, its `prompt` repeats the first of its messages.
    match (get("messages"), get("prompt")) {
        (Some(Value::Array(messages)), _) | (None, Some(Value::Array(messages))) => {
            messages.iter().map(message_of).collect::<Checked<_>>().map(Prompt::Chat)
        }
        (None, Some(Value::String(text))) => Ok(Prompt::Text(text.clone())),
        (Some(_), _) => Err("`messages` is not a list; write a list of messages".into()),
        (None, Some(_)) => Err("`prompt` is neither text nor messages; put it in quotes".into()),
        (None, None) => Err("the record has no `prompt` and no `messages`; add one".into()),
    }
}

fn message_of(message: &Value) -> Checked<Message> {
    let mut fields = message.as_object().into_iter().flatten();
    let is_known = |key: &str| ["role", "content"].contains(&key);
    let Some((role, content)) = message["role"].as_str().zip(message["content"].as_str()) else {
        return Err("a message lacks its `role` or `content`; give both as text".into());
    };
    match fields.find(|(key, value)| !is_known(key) && has_value(value)) {
        Some((key, _)) => Err(format!(
            "a message has `{}`, which is not supported here; keep only `role` and `content`",
            key.escape_debug()
        )),
        None => Ok(Message::new(role, content)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_files::{assert_refused, folder, saved_forms, write};

    fn prompts(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<Prompt>> {
        let folder = folder();
        let file = PromptsFile::read(&write(&folder, name, content))?;
        Ok(file.entries.into_iter().map(|entry| entry.prompt).collect())
    }

    #[test]
    fn every_form_of_a_file_gives_the_same_prompts() {
        let expected = ["{é} ", "2"].map(|text| Prompt::Text(text.into()));
        for (name, text) in [
            ("a.txt", "{é} \n\n2"),
            ("a.jsonl", "{\"prompt\": \"{é} \"}\n\n{\"messages\": null, \"prompt\": \"2\"}\n"),
            ("a.jsonl.txt", "{\"prompt\": \"{é} \"}\n{\"prompt\": \"2\"}"),
            ("a.json", "[\n{\"prompt\": \"{é} \"},\n\"2\"\n]"),
        ] {
            for form in saved_forms(text) {
                assert_eq!(prompts(name, form).unwrap(), expected, "{text}");
            }
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (second, words) in [
            (r#"{"prompt": "b"#, "malformed"),
            (r#"{"question": "b"}"#, "no `prompt`"),
            (r#"{"prompt": 7}"#, "neither text"),
            (r#"{"prompt": "b", "tools": [{}]}"#, "`tools`"),
            (r#"{"messages": [{"role": "user"}]}"#, "`content`"),
            (r#"{"messages": [{"role": "assistant", "content": "b"}]}"#, "nothing to answer"),
        ] {
            let text = format!("{{\"prompt\": \"a\"}}\n{second}");
            assert_refused(prompts("a.jsonl", text), &["a.jsonl", "line 2", words]);
        }
        assert_refused(prompts("a.txt", " \n"), &["no prompts"]);
        assert_refused(prompts("a.csv", "prompt\na"), &["a table"]);
    }
}
