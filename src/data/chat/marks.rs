//! Shows where a template writes each part of a conversation.
//!
//! Each part gets a mark, and the conversation is rendered again. The marks are digits, which no
//! filter changes or escapes. They are believed only if the text without them is the true text.

use std::ops::Range;

use serde_json::Value;

use crate::data::records::{REASONING_KEYS, function_of_mut};

/// No end of this is also its start, so digits beside a mark cannot shift it.
const MARK_START: &str = "90817263544536";
const NUMBER_DIGITS: usize = 8;
/// The numbers of the marks around a `{% generation %}` block.
pub(super) const BLOCK_START: usize = 99_999_998;
pub(super) const BLOCK_END: usize = 99_999_999;
const THINK_END: &str = "</think>";

pub(super) fn mark(number: usize) -> String {
    format!("{MARK_START}{number:0NUMBER_DIGITS$}")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PartKind {
    Reasoning,
    Content,
    ToolCall,
}

/// A part of a message. Its index among all parts is its mark's number.
#[derive(Debug)]
pub(super) struct Part {
    pub message: usize,
    pub kind: PartKind,
    /// Its text before its mark.
    pub start: String,
}

/// Where in a text its mark goes.
#[derive(Clone, Copy)]
pub(super) enum Placement {
    /// After the last character that is not white space.
    AtEnd,
    /// After the last word but one, for a template that tests how a text ends.
    BeforeLastWord,
}

impl Placement {
    fn offset_in(self, text: &str) -> usize {
        let trimmed = text.trim_end();
        let earlier_words =
            trimmed.rsplit_once(char::is_whitespace).map(|(rest, _)| rest.trim_end());
        match (self, earlier_words) {
            (Self::BeforeLastWord, Some(words)) if !words.is_empty() => words.len(),
            _ => trimmed.len(),
        }
    }
}

/// Messages with a mark in each part that is not blank.
pub(super) struct MarkedMessages {
    pub messages: Vec<Value>,
    /// In the order of the messages.
    pub parts: Vec<Part>,
    placement: Placement,
}

impl MarkedMessages {
    pub fn new(messages: &[Value], placement: Placement) -> Self {
        let mut marked = Self { messages: Vec::new(), parts: Vec::new(), placement };
        for message in messages {
            let mut message = message.clone();
            marked.mark_message(&mut message);
            marked.messages.push(message);
        }
        marked
    }

    fn mark_message(&mut self, message: &mut Value) {
        if let Some(reasoning) = message["reasoning_content"].as_str().map(String::from) {
            let marked = self.marked(&reasoning, PartKind::Reasoning);
            for key in REASONING_KEYS {
                if message[key] == reasoning {
                    message[key] = marked.as_str().into();
                }
            }
        }
        let content = message["content"].as_str().unwrap_or_default();
        let thought = content.rsplit_once(THINK_END).filter(|_| message["role"] == "assistant");
        message["content"] = Value::String(match thought {
            Some((reasoning, answer)) => {
                let reasoning = match reasoning.trim() {
                    "<think>" => reasoning.into(),
                    _ => self.marked(reasoning, PartKind::Reasoning),
                };
                [reasoning, THINK_END.into(), self.marked(answer, PartKind::Content)].concat()
            }
            None => self.marked(content, PartKind::Content),
        });
        for call in
            message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
        {
            let name = &mut function_of_mut(call)["name"];
            *name = self.marked(name.as_str().unwrap_or_default(), PartKind::ToolCall).into();
        }
    }

    fn marked(&mut self, text: &str, kind: PartKind) -> String {
        if text.trim().is_empty() {
            return text.into();
        }
        let (start, rest) = text.split_at(self.placement.offset_in(text));
        self.parts.push(Part { message: self.messages.len(), kind, start: start.into() });
        [start, &mark(self.parts.len() - 1), rest].concat()
    }

    /// The numbers of the parts of message `index`.
    pub fn parts_of(&self, index: usize) -> Range<usize> {
        let before = |message: usize| self.parts.partition_point(|part| part.message < message);
        before(index)..before(index + 1)
    }
}

/// A rendered text with its marks taken out.
pub(super) struct MarkedText {
    pub text: String,
    /// Where each part's mark first stood, if it was written.
    pub offsets: Vec<Option<usize>>,
    /// What the template put in `{% generation %}` blocks.
    pub blocks: Vec<Range<usize>>,
}

impl MarkedText {
    pub fn new(rendered: &str, part_count: usize) -> Self {
        let mut pieces = rendered.split(MARK_START);
        let text = pieces.next().unwrap_or_default().into();
        let mut found = Self { text, offsets: vec![None; part_count], blocks: Vec::new() };
        let mut open_blocks = Vec::new();
        for piece in pieces {
            let (digits, rest) = piece.split_at_checked(NUMBER_DIGITS).unwrap_or_default();
            let offset = found.text.len();
            match digits.parse() {
                Ok(BLOCK_START) => open_blocks.push(offset),
                Ok(BLOCK_END) => {
                    let outermost = open_blocks.pop().filter(|_| open_blocks.is_empty());
                    found.blocks.extend(outermost.map(|start| start..offset));
                }
                Ok(number) if number < part_count => {
                    found.offsets[number].get_or_insert(offset);
                }
                _ => {
                    // The data's own digits.
                    found.text.extend([MARK_START, piece]);
                    continue;
                }
            }
            found.text.push_str(rest);
        }
        found
    }

    /// The offset and the message of each of `marked`'s parts that is written, in the text's order.
    pub fn written_marks(&self, marked: &MarkedMessages) -> Vec<(usize, usize)> {
        let parts = self.offsets.iter().zip(&marked.parts);
        let mut written =
            Vec::from_iter(parts.filter_map(|(at, part)| Some(((*at)?, part.message))));
        written.sort_unstable();
        written
    }

    /// The text after the mark of part `number`, or all of it for none.
    pub fn after(&self, number: Option<usize>) -> Option<&str> {
        let offset = number.map_or(Some(0), |number| self.offsets[number])?;
        Some(&self.text[offset..])
    }
}
