//! Counts what a run does not use of its records, or uses in a way that the user may not expect.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::messages::{SettingNames, shortened};
use crate::units::counted;

/// Data whose keys are its values could otherwise give a note for each record.
const MAX_KEYS_NAMED: usize = 40;

/// One finding about one record, message or value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Note {
    UnusedKey(String),
    /// A message's key that the chat template never reads.
    UnusedMessageKey(String),
    /// One of `chat_template_kwargs` that the chat template never reads.
    UnusedTemplateVariable(String),
    /// A key past the first [`MAX_KEYS_NAMED`].
    OtherUnusedKey,
    /// A record that this key marks as not to be learnt.
    ExcludedRecord(String),
    ExcludedAnswer(String),
    /// A message that is no answer, and that this key marks as one to learn.
    UnlearntMessage(String),
    /// An answer for which this key gives a weight other than 0 or 1.
    UnusedWeight(String),
    /// A message of this role that the chat template leaves out.
    DroppedMessage(String),
    /// A message of this role that the chat template writes only in part, or otherwise.
    AlteredMessage(String),
    DroppedReasoning,
    DroppedToolCall,
    DroppedTools,
    NullArgument,
    NullToolParameter,
    EmptyAnswer,
    /// An answer whose targets hold nothing at which the model would stop.
    UnendedAnswer,
    /// A preference pair whose two answers give the same tokens.
    EqualAnswers,
}

impl Note {
    pub fn unused_key(key: &str) -> Self {
        Self::UnusedKey(shortened(key))
    }

    fn names_any_key(&self) -> bool {
        matches!(
            self,
            Self::UnusedKey(_) | Self::UnusedMessageKey(_) | Self::UnusedTemplateVariable(_)
        )
    }

    fn describe(&self, count: usize, names: SettingNames) -> String {
        let [records, messages, answers] =
            ["record", "message", "answer"].map(|thing| counted(count, thing));
        match self {
            Self::UnusedKey(key) if key == "chosen" => {
                format!("`chosen` is not used, in {records}; {} learns from it", names.preferences)
            }
            Self::UnusedKey(key) => format!("`{key}` is not used, in {records}"),
            Self::UnusedMessageKey(key) => {
                format!("the chat template does not read `{key}`, in {messages}")
            }
            Self::UnusedTemplateVariable(key) => format!(
                "the chat template does not read `{key}` of `chat_template_kwargs`, in {records}"
            ),
            Self::OtherUnusedKey => {
                format!("still more keys are not used, in {}", counted(count, "place"))
            }
            Self::ExcludedRecord(key) => {
                format!("{records} dropped, which `{key}` marks as not to be learnt")
            }
            Self::ExcludedAnswer(key) => {
                format!("{answers} read but not learnt, since `{key}` says so")
            }
            Self::UnlearntMessage(key) => format!(
                "`{key}` asks to learn {messages} of another role than `assistant`, but only \
                 answers are learnt"
            ),
            Self::UnusedWeight(key) => {
                format!("`{key}` is neither 0 nor 1 for {answers}, and counts as 1")
            }
            Self::DroppedMessage(role) => {
                let messages = counted(count, &format!("{role} message"));
                format!("the chat template leaves out {messages}")
            }
            Self::AlteredMessage(role) => {
                let messages = counted(count, &format!("{role} message"));
                format!("the chat template leaves out or changes a part of {messages}")
            }
            Self::DroppedReasoning => {
                format!("the chat template leaves out the reasoning of {answers}")
            }
            Self::DroppedToolCall => {
                format!("the chat template leaves out {}", counted(count, "tool call"))
            }
            Self::DroppedTools => format!("the chat template leaves out the `tools` of {records}"),
            Self::NullArgument => format!(
                "tool calls have {}, which are learnt as they are; a table may have added them",
                counted(count, "null argument")
            ),
            Self::NullToolParameter => format!(
                "`tools` have {}, which the model reads as they are; a table may have added them",
                counted(count, "null parameter")
            ),
            Self::EmptyAnswer => {
                format!("{answers} with no text, from which the model learns to say nothing")
            }
            Self::UnendedAnswer => format!(
                "the chat template ends {answers} with no special token, such as {{{{ eos_token }}}}, \
                 so the model will not learn to stop"
            ),
            Self::EqualAnswers => {
                let pairs = counted(count, "pair");
                format!("{pairs} with equal `chosen` and `rejected`, which teaches nothing")
            }
        }
    }
}

/// How often each note was made.
#[derive(Default, Serialize, Deserialize)]
#[serde(from = "Vec<(Note, usize)>")]
pub(crate) struct NoteCounts(#[serde(serialize_with = "as_pairs")] BTreeMap<Note, usize>);

/// A note cannot be the key of a JSON object.
fn as_pairs<S: serde::Serializer>(
    counts: &BTreeMap<Note, usize>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(counts)
}

impl From<Vec<(Note, usize)>> for NoteCounts {
    fn from(pairs: Vec<(Note, usize)>) -> Self {
        Self(pairs.into_iter().collect())
    }
}

impl NoteCounts {
    pub fn add(&mut self, note: Note) {
        let is_full =
            || self.0.keys().filter(|note| note.names_any_key()).count() >= MAX_KEYS_NAMED;
        let has_no_room = note.names_any_key() && !self.0.contains_key(&note) && is_full();
        *self.0.entry(if has_no_room { Note::OtherUnusedKey } else { note }).or_default() += 1;
    }

    /// The count of records that were dropped because the data says so.
    pub fn excluded_records(&self) -> usize {
        let excluded = self.0.iter().filter(|(note, _)| matches!(note, Note::ExcludedRecord(_)));
        excluded.map(|(_, count)| count).sum()
    }

    /// A line for people about each kind of note.
    pub fn lines(&self, names: SettingNames) -> Vec<String> {
        self.0.iter().map(|(note, &count)| note.describe(count, names)).collect()
    }
}
