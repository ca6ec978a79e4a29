//! Finds the answers in a conversation's text, whatever the template does around them.
//!
//! The conversation is rendered again with marks around each answer. If the text differs only by
//! the marks, they show the places. An answer with more than content, such as a tool call, starts
//! where the prompt for it ends.

use std::ops::Range;

use serde_json::{Value, json};

use super::{ChatTemplate, Checked};
use crate::data::record::Chat;

/// Noncharacters, which Unicode keeps for such use.
const MARKS: [char; 2] = ['\u{fdd0}', '\u{fdd1}'];

impl ChatTemplate {
    /// The text, and the bytes of each answer with its ending.
    pub(in crate::data) fn text_and_answers(
        &self,
        chat: &Chat,
    ) -> Checked<(String, Vec<Range<usize>>)> {
        let text = self.render(&chat.messages, &chat.tools, false)?;
        let marked =
            [false, true].into_iter().find_map(|trims| self.marked_places(chat, &text, trims));
        let place = |(number, &index): (usize, &usize)| {
            let content = marked.as_ref().and_then(|all| all[number].clone());
            let after_prompt = || {
                let prompt = self.render(&chat.messages[..index], &chat.tools, true).ok()?;
                text.starts_with(&prompt).then_some(prompt.len())
            };
            let start = match &content {
                Some(own) if is_plain(&chat.messages[index]) => Some(own.start),
                _ => after_prompt().or(content.as_ref().map(|own| own.start)),
            };
            let start = start.ok_or_else(|| {
                format!("the chat template does not show where message {} is; give another with --chat-template", index + 1)
            })?;
            let end = content.map_or(start, |own| own.end.max(start));
            let ending = text[end..].find(&self.ending).map(|at| end + at + self.ending.len());
            Ok(start..ending.unwrap_or(if end > start { end } else { text.len() }))
        };
        let places = chat.answers.iter().enumerate().map(place).collect::<Checked<_>>()?;
        Ok((text, places))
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

    pub(super) fn text_after_an_answer(&self) -> Checked<String> {
        let turns = [("user", "?".into()), ("assistant", MARKS[1].to_string())];
        let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
        let text = self.render(&messages, &Value::Null, false)?;
        let problem = "the chat template leaves the answers out; give another with --chat-template";
        Ok(text.rsplit_once(MARKS[1]).ok_or(problem)?.1.into())
    }
}

fn is_plain(message: &Value) -> bool {
    ["tool_calls", "reasoning_content", "reasoning", "thinking"]
        .iter()
        .all(|key| message.get(key).is_none())
}
