//! What a record means: its form, its messages, and the keys that a run does not use.

mod cells;
mod columns;
mod conversation;
mod exclusion;
mod fields;
mod forms;
mod preference;
#[cfg(test)]
mod tests;
mod tools;

pub(crate) use columns::Columns;
pub(super) use conversation::{Conversation, REASONING_KEYS};
pub(super) use forms::{Record, RecordReader};
pub(super) use preference::Preference;
pub(super) use tools::function_of_mut;

type Object = serde_json::Map<String, serde_json::Value>;
