//! What a record means: its form, its messages, and the keys that a run does not use.

mod record;

pub(super) use record::{Conversation, Record};
