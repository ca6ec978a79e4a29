//! The user's own names for the keys of records and messages.

use super::Object;
use crate::messages::{Checked, nearest, shortened};

/// The keys that can be given another name, in a record and in a message.
pub(super) const RECORD_KEYS: &[&str] = &[
    "text",
    "prompt",
    "completion",
    "messages",
    "instruction",
    "input",
    "output",
    "history",
    "chosen",
    "rejected",
    "system",
    "tools",
    "chat_template_kwargs",
    "label",
    "weight",
    "masked",
];
const MESSAGE_KEYS: &[&str] =
    &["role", "content", "reasoning_content", "tool_calls", "weight", "masked"];

#[derive(Clone, Debug, Default)]
pub(crate) struct Columns {
    /// Each of our keys, and a name that the data has for it.
    renamed: Vec<(&'static str, String)>,
    /// The names that mean nothing, whatever they would mean otherwise.
    ignored: Vec<String>,
}

impl Columns {
    /// Each of `entries` is `KEY=NAME`, or `NAME=` for a key to ignore.
    pub fn parse(entries: &[impl AsRef<str>]) -> Checked<Self> {
        let mut columns = Self::default();
        for entry in entries {
            let entry = entry.as_ref();
            let Some((key, name)) = entry.split_once('=') else {
                return Err(format!("`{}` is not KEY=NAME, as in text=body", shortened(entry)));
            };
            match (key.trim(), name.trim()) {
                (key, "") => columns.ignored.push(key.into()),
                (key, name) => columns.rename(key, name)?,
            }
        }
        Ok(columns)
    }

    fn rename(&mut self, key: &str, name: &str) -> Checked<()> {
        let known = || RECORD_KEYS.iter().chain(MESSAGE_KEYS).copied();
        let Some(key) = known().find(|known| *known == key) else {
            let fix = match nearest(key, known()) {
                _ if known().any(|known| known == name) => {
                    format!("did you mean {name}={}?", shortened(key))
                }
                Some(meant) => format!("did you mean `{meant}`?"),
                None => format!(
                    "the keys are {}, and in a message {}",
                    RECORD_KEYS.join(", "),
                    MESSAGE_KEYS.join(", ")
                ),
            };
            return Err(format!("`{}` is not a key of a record; {fix}", shortened(key)));
        };
        if self.renamed.iter().any(|(_, earlier)| earlier == name) {
            return Err(format!("`{}` is named twice; keep one", shortened(name)));
        }
        self.renamed.push((key, name.into()));
        Ok(())
    }

    /// Whether the user gave `key` a name, and so means it to be used.
    pub(super) fn names(&self, key: &str) -> bool {
        self.renamed.iter().any(|(renamed, _)| *renamed == key)
    }

    /// Refuses a record that has none of the names given for a key that its form depends on.
    pub(super) fn check_any_is_present(&self, key: &str, record: &Object) -> Checked<()> {
        match self.renamed.iter().find(|(renamed, _)| *renamed == key) {
            Some((_, name)) if !record.contains_key(key) => {
                Err(format!("it has no `{}` to read as `{key}`", shortened(name)))
            }
            _ => Ok(()),
        }
    }

    /// Returns the keys that were taken out: those to ignore, and those that another replaced.
    pub(super) fn apply_to_record(&self, record: &mut Object) -> Vec<String> {
        self.apply(record, RECORD_KEYS)
    }

    pub(super) fn apply_to_message(&self, message: &mut Object) -> Vec<String> {
        self.apply(message, MESSAGE_KEYS)
    }

    fn apply(&self, object: &mut Object, known: &[&str]) -> Vec<String> {
        let ignored = self.ignored.iter().filter(|name| object.shift_remove(*name).is_some());
        let mut unused = Vec::from_iter(ignored.cloned());
        // All are taken out first, so that two keys can swap their names.
        let found: Vec<_> = (self.renamed.iter().filter(|(key, _)| known.contains(key)))
            .filter_map(|(key, name)| Some((*key, name, object.shift_remove(name)?)))
            .collect();
        let mut filled = Vec::new();
        for (key, name, value) in found {
            if filled.contains(&key) {
                unused.push(name.clone());
                continue;
            }
            filled.push(key);
            if object.insert(key.into(), value).is_some() {
                unused.push(key.into());
            }
        }
        unused
    }
}
