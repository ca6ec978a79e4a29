//! The keys of one record, from which each is taken as it is used.

use serde_json::Value;

use super::columns::RECORD_KEYS;
use super::{Columns, Object, cells};
use crate::data::notes::Note;
use crate::messages::{Checked, SettingNames, nearest, shortened};

const MAX_KEYS_LISTED: usize = 8;
/// The other names that keys have in ShareGPT, and then in Dolly.
const SYNONYMS: &[(&str, &str)] = &[("messages", "conversations"), ("messages", "conversation")];
const DOLLY_SYNONYMS: &[(&str, &str)] = &[("input", "context"), ("output", "response")];
/// Names that often stand for a key, but that have no settled meaning.
const LIKELY_NAMES: &[(&str, &[&str])] = &[
    ("instruction", &["question", "query", "problem", "prompt", "input"]),
    ("output", &["answer", "response", "solution", "target", "output"]),
    ("system", &["system_prompt"]),
    ("text", &["content", "body", "document"]),
];

pub(super) struct Fields<'a> {
    pub keys: Object,
    pub columns: &'a Columns,
    pub names: SettingNames,
    pub notes: &'a mut Vec<Note>,
    /// The keys that took our name from a synonym, each with the name that the data has.
    renamed: Vec<(&'static str, &'static str)>,
}

impl<'a> Fields<'a> {
    pub fn new(
        mut keys: Object,
        columns: &'a Columns,
        names: SettingNames,
        notes: &'a mut Vec<Note>,
    ) -> Self {
        // A table of mixed records has nulls in the columns that a row does not use.
        keys.retain(|_, value| !value.is_null());
        notes.extend(columns.apply_to_record(&mut keys).iter().map(|key| Note::unused_key(key)));
        if !keys.contains_key("text") && !keys.contains_key("messages") {
            lower_known_keys(&mut keys);
        }
        let dolly_synonyms = if keys.contains_key("instruction") { DOLLY_SYNONYMS } else { &[] };
        let mut renamed = Vec::new();
        for &(key, synonym) in SYNONYMS.iter().chain(dolly_synonyms) {
            // A `conversation` may also be the id of one.
            let fits = key != "messages" || keys.get(synonym).is_some_and(cells::is_list);
            if fits
                && keys.get(key).is_none_or(cells::is_blank)
                && let Some(value) = keys.shift_remove(synonym)
            {
                keys.insert(key.into(), value);
                renamed.push((key, synonym));
            }
        }
        Self { keys, columns, names, notes, renamed }
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    /// Whether it has `key`, with a value that is not blank.
    pub fn is_filled(&self, key: &str) -> bool {
        self.keys.get(key).is_some_and(|value| !cells::is_blank(value))
    }

    /// Null if it has no such key.
    pub fn take(&mut self, key: &str) -> Value {
        self.keys.shift_remove(key).unwrap_or_default()
    }

    pub fn take_unless_blank(&mut self, key: &str) -> Option<Value> {
        Some(self.take(key)).filter(|value| !cells::is_blank(value))
    }

    pub fn take_text(&mut self, key: &str) -> Checked<String> {
        let name = self.name_in_data(key).to_owned();
        cells::text(&name, self.take(key))
    }

    pub fn name_in_data<'k>(&self, key: &'k str) -> &'k str {
        let renamed = self.renamed.iter().find(|(renamed, _)| *renamed == key);
        renamed.map_or(key, |(_, synonym)| synonym)
    }

    /// Notes each key that has not been taken.
    pub fn finish(self) {
        let unused = self.keys.iter().filter(|(_, value)| !cells::is_blank(value));
        let notes = Vec::from_iter(unused.map(|(key, _)| Note::unused_key(self.name_in_data(key))));
        self.notes.extend(notes);
    }

    /// A key that looks like a misspelling of one of `wanted`, and which one that is.
    pub fn misspelling_of(&self, wanted: &[&'static str]) -> Option<(String, &'static str)> {
        let absent = || wanted.iter().copied().filter(|key| !self.has(key));
        let others = self.keys.keys().filter(|key| !wanted.contains(&key.as_str()));
        let is_close = |key: &str, meant: &str| strsim::damerau_levenshtein(key, meant) <= 2;
        others.map(|key| shortened(key)).find_map(|key| {
            let meant = nearest(&key, absent())?;
            is_close(&key.to_lowercase(), meant).then_some((key, meant))
        })
    }

    /// What the record has, and how to read other names.
    pub fn advice(&self) -> String {
        let listed = self.keys.keys().take(MAX_KEYS_LISTED);
        let listed = listed.map(|key| format!("`{}`", shortened(self.name_in_data(key))));
        let has = match Vec::from_iter(listed).join(", ") {
            list if list.is_empty() => "it has no keys".into(),
            list => format!("it has {list}"),
        };
        let mut guesses = Vec::new();
        for (key, likely) in LIKELY_NAMES.iter().filter(|(key, _)| !self.has(key)) {
            let name = likely.iter().find(|name| self.has(name));
            guesses.extend(name.map(|name| format!("{key}={name}")));
        }
        let example = if guesses.is_empty() { "KEY=NAME".into() } else { guesses.join(",") };
        format!("{has}, and {} {example} reads other names", self.names.columns)
    }
}

/// A spreadsheet's header often has capitals, as in `Instruction`.
fn lower_known_keys(keys: &mut Object) {
    let synonyms = || SYNONYMS.iter().chain(DOLLY_SYNONYMS).map(|(_, synonym)| synonym);
    let has_capitals = |key: &&String| key.contains(char::is_uppercase);
    for key in Vec::from_iter(keys.keys().filter(has_capitals).cloned()) {
        let lower = key.to_lowercase();
        if RECORD_KEYS.iter().chain(synonyms()).any(|known| *known == lower)
            && !keys.contains_key(&lower)
            && let Some(value) = keys.shift_remove(&key)
        {
            keys.insert(lower, value);
        }
    }
}
