//! Notes what a conversation has and its chat template does not write.

use serde_json::Value;

use super::jinja::Renderer;
use super::marks::{MarkedMessages, MarkedText, PartKind};
use crate::data::notes::Note;
use crate::data::records::{Conversation, REASONING_KEYS};
use crate::messages::shortened;

/// A message's keys that have marks, or that only tie a tool's result to its call.
const TRACED_KEYS: [&str; 4] = ["role", "content", "tool_calls", "tool_call_id"];

pub(super) fn note_all(
    renderer: &Renderer,
    conversation: &Conversation,
    marked: &MarkedMessages,
    whole: &MarkedText,
    notes: &mut Vec<Note>,
) {
    for (part, offset) in marked.parts.iter().zip(&whole.offsets) {
        let role = conversation.messages[part.message]["role"].as_str().unwrap_or_default();
        // A tool's result is often written as a JSON string, with escapes.
        let is_verbatim = !matches!(role, "tool" | "ipython");
        notes.push(match (part.kind, offset) {
            (PartKind::Reasoning, None) => Note::DroppedReasoning,
            (PartKind::ToolCall, None) => Note::DroppedToolCall,
            (PartKind::Content, None) => Note::DroppedMessage(role.into()),
            (PartKind::Content, &Some(offset))
                if is_verbatim && !ends_with_words(&whole.text[..offset], &part.start) =>
            {
                Note::AlteredMessage(role.into())
            }
            _ => continue,
        });
    }
    for message in &conversation.messages {
        let is_traced = |key: &str| {
            TRACED_KEYS.contains(&key)
                || REASONING_KEYS.contains(&key) && message[key] == message["reasoning_content"]
                || key == "name" && message["role"] == "tool"
        };
        let entries = message.as_object().into_iter().flatten();
        for (key, _) in entries.filter(|(key, value)| !is_traced(key) && *value != "") {
            // Many templates read the `name` of a tool, and few that of a speaker.
            let is_read = match message[key].as_str() {
                Some(name) if key == "name" => whole.text.contains(name),
                _ => renderer.may_read(key),
            };
            if !is_read {
                notes.push(Note::UnusedMessageKey(shortened(key)));
            }
        }
    }
    let unread = conversation.variables.keys().filter(|name| !renderer.may_read(name));
    notes.extend(unread.map(|name| Note::UnusedTemplateVariable(shortened(name))));
    if !conversation.tools.is_null() {
        let variables = conversation.variables.clone();
        let toolless = Conversation { tools: Value::Null, variables, ..Conversation::default() };
        let text = renderer.render(&toolless, &conversation.messages, false);
        if text.is_ok_and(|text| text == whole.text) {
            notes.push(Note::DroppedTools);
        }
    }
}

/// Whether `text` ends with `ending`, but for white space.
fn ends_with_words(text: &str, ending: &str) -> bool {
    let [mut text, mut ending] =
        [text, ending].map(|text| text.chars().rev().filter(|c| !c.is_whitespace()));
    ending.all(|wanted| text.next() == Some(wanted))
}
