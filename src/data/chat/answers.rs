//! Finds the answers in a conversation's text, whatever the template does around them.
//!
//! The conversation is rendered again with marks around each answer. If the text differs only by
//! the marks, they show the places. An answer with more than content, such as a tool call, is
//! found by one mark within it, and starts where the end of the prompt for it last stands.

use std::ops::Range;

use serde_json::{Value, json};

use super::{ChatTemplate, Checked};
use crate::data::record::Chat;

/// Noncharacters, which Unicode keeps for such use.
const MARKS: [char; 2] = ['\u{fdd0}', '\u{fdd1}'];
/// As much of a prompt's end as tells it from an answer's text.
const MOST_TAIL_BYTES: usize = 64;

impl ChatTemplate {
    /// The text, and the bytes of each answer with its ending.
    pub(in crate::data) fn text_and_answers(
        &self,
        chat: &Chat,
    ) -> Checked<(String, Vec<Range<usize>>)> {
        let text = self.render(&chat.messages, &chat.tools, false)?;
        let marked =
            [false, true].into_iter().find_map(|trims| self.marked_places(chat, &text, trims));
        let mut places: Vec<Range<usize>> = Vec::new();
        for (number, &index) in chat.answers.iter().enumerate() {
            let content = marked.as_ref().and_then(|all| all[number].clone());
            let earliest = places.last().map_or(0, |own| own.end);
            let Range { start, end } = match content.filter(|_| is_plain(&chat.messages[index])) {
                Some(content) => content,
                None => self.start_and_inside(chat, index, &text, earliest).ok_or_else(|| {
                    let part = if chat.messages[index].get("tool_calls").is_some() { "the tool call of " } else { "" };
                    format!("the chat template does not write {part}message {}; give another with --chat-template", index + 1)
                })?,
            };
            let ending = match text[end..].starts_with(&self.last_ending) {
                true => self.last_ending.len(),
                false => text[end..].find(&self.ending).map_or(0, |at| at + self.ending.len()),
            };
            places.push(start..end + ending);
        }
        Ok((text, places))
    }

    /// From the start of message `index` in `text`, which is not before `earliest`, to a place in it.
    fn start_and_inside(
        &self,
        chat: &Chat,
        index: usize,
        text: &str,
        earliest: usize,
    ) -> Option<Range<usize>> {
        let mut messages = chat.messages.clone();
        let message = &mut messages[index];
        let parts = ["/tool_calls/0/function/name", "/tool_calls/0/name", "/content"];
        let part =
            parts.into_iter().find(|own| message.pointer(own).is_some_and(Value::is_string))?;
        let part = message.pointer_mut(part)?;
        *part = format!("{}{}", part.as_str()?.trim_end(), MARKS[1]).into();
        let marked = self.render(&messages, &chat.tools, false).ok().filter(|own| own != text)?;
        let inside = common_start(text, &marked).len();
        let prompt = self.render(&chat.messages[..index], &chat.tools, true).ok()?;
        let before = text.get(earliest..inside)?;
        let mut tails = (prompt.len().saturating_sub(MOST_TAIL_BYTES)..prompt.len())
            .filter_map(|at| prompt.get(at..));
        tails.find_map(|tail| Some(earliest + before.rfind(tail)? + tail.len()..inside))
    }

    /// Those of the answers that have content, unless the marks disturb the template.
    fn marked_places(
        &self,
        chat: &Chat,
        text: &str,
        trims: bool,
    ) -> Option<Vec<Option<Range<usize>>>> {
        let (mut messages, [open, close]) = (chat.messages.clone(), MARKS);
        let mut mark = |&index: &usize| {
            let content = chat.messages[index]["content"].as_str()?;
            let inner = if trims { content.trim() } else { content };
            messages[index]["content"] =
                content.replacen(inner, &format!("{open}{inner}{close}"), 1).into();
            Some(())
        };
        let has_content = Vec::from_iter(chat.answers.iter().map(&mut mark));
        let marked = self.render(&messages, &chat.tools, false).ok()?;
        let edges = marked
            .match_indices(MARKS)
            .enumerate()
            .map(|(before, own)| own.0 - before * open.len_utf8());
        let edges = Vec::from_iter(edges);
        let holds = marked.replace(MARKS, "") == text
            && edges.len() == 2 * has_content.iter().flatten().count();
        let mut places = edges.chunks_exact(2).map(|own| own[0]..own[1]);
        holds.then(|| has_content.iter().map(|own| own.and_then(|()| places.next())).collect())
    }

    /// What the template writes after an earlier answer, and after the last.
    pub(super) fn texts_after_answers(&self) -> Checked<[String; 2]> {
        let turns =
            [("user", '?'), ("assistant", MARKS[0]), ("user", '?'), ("assistant", MARKS[1])];
        let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
        // Some templates take only one exchange.
        let render = |messages| self.render(messages, &Value::Null, false);
        let text = render(&messages).or_else(|_| render(&messages[2..]))?;
        let problem = "the chat template leaves the answers out; give another with --chat-template";
        let last = text.rsplit_once(MARKS[1]).ok_or(problem)?.1;
        Ok([text.split_once(MARKS[0]).map_or(last, |own| own.1).into(), last.into()])
    }
}

pub(super) fn common_start<'a>(a: &'a str, b: &str) -> &'a str {
    &a[..a.floor_char_boundary(a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count())]
}

fn is_plain(message: &Value) -> bool {
    ["tool_calls", "reasoning_content", "reasoning", "thinking"]
        .iter()
        .all(|key| message.get(key).is_none())
}
