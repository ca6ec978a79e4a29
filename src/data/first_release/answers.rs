//! The first release's search for the answers in a conversation's text.
//!
//! The conversation is rendered again with marks around each answer. If the text differs only by
//! the marks, they show where the answers are. An answer with more than content, such as a tool
//! call, is found by one mark within it. It starts after the last copy, before that mark, of the
//! end of its generation prompt.

use std::ops::Range;

use serde_json::{Value, json};

use crate::data::Tokenizer;
use crate::data::chat::{Markers, RenderedConversation, Renderer, common_prefix};
use crate::data::records::Conversation;

/// The marks are noncharacters, which Unicode keeps for such use.
const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';
/// This much of a generation prompt's end is enough to tell it from an answer's text.
const MAX_PROMPT_TAIL_BYTES: usize = 64;

pub(crate) struct Template {
    renderer: Renderer,
    /// The text that follows every answer, up to its first special token.
    after_any: String,
    /// The text that follows the last answer, where some templates write more.
    after_last: String,
}

impl Template {
    pub fn new(tokenizer: &Tokenizer) -> Option<Self> {
        let source = tokenizer.files().chat_template("default").ok()??;
        let special_tokens = tokenizer.files().special_tokens().ok()?;
        let renderer = Renderer::with_minijinja_tests(&source, special_tokens).ok()?;
        let turns = [("user", '?'), ("assistant", OPEN), ("user", '?'), ("assistant", CLOSE)];
        let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
        let render = |messages| renderer.render(&Conversation::default(), messages, false);
        // Some templates take only one exchange.
        let text = render(&messages).or_else(|_| render(&messages[2..])).ok()?;
        let (_, after_last) = text.rsplit_once(CLOSE)?;
        let after_first = text.split_once(OPEN).map_or(after_last, |(_, after)| after);

        let special = Markers::Tokens(tokenizer.marker_tokens()).first(after_last);
        let after_last = special.map_or(after_last, |token| &after_last[..token.bytes.end]);
        let mut after_any = common_prefix(after_last, after_first);
        if after_any != after_last {
            // The two may also share the first characters of different markers.
            after_any = after_any.trim_end_matches(|c: char| !c.is_whitespace());
        }
        Some(Self { after_any: after_any.into(), after_last: after_last.into(), renderer })
    }

    /// The count of bytes at the start of `rest` that still belong to the answer before it.
    fn ending_len(&self, rest: &str) -> usize {
        if rest.starts_with(&self.after_last) {
            return self.after_last.len();
        }
        rest.find(&self.after_any).map_or(0, |offset| offset + self.after_any.len())
    }

    pub fn render_with_targets(&self, conversation: &Conversation) -> Option<RenderedConversation> {
        let text = self.renderer.render(conversation, &conversation.messages, false).ok()?;
        let contents = self
            .find_contents(conversation, &text, |content| content)
            .or_else(|| self.find_contents(conversation, &text, str::trim));
        let mut answers: Vec<Range<usize>> = Vec::new();
        for (number, &index) in conversation.answers.iter().enumerate() {
            let message = &conversation.messages[index];
            let content = contents.as_ref().and_then(|contents| contents[number].clone());
            let earliest = answers.last().map_or(0, |answer| answer.end);
            let Range { start, end } = content
                .filter(|_| has_only_content(message))
                .or_else(|| self.find_by_prompt(conversation, index, &text, earliest))?;
            answers.push(start..end + self.ending_len(&text[end..]));
        }
        Some(RenderedConversation { text, targets: answers })
    }

    /// Where in `text` each answer's content is, for the answers that have any. `written_part`
    /// guesses what the template keeps of a content. `None` if the marks disturb the template.
    fn find_contents(
        &self,
        conversation: &Conversation,
        text: &str,
        written_part: fn(&str) -> &str,
    ) -> Option<Vec<Option<Range<usize>>>> {
        let content_of = |index: usize| conversation.messages[index]["content"].as_str();
        let mut messages = conversation.messages.clone();
        let mut marked_count = 0;
        for &index in &conversation.answers {
            if let Some(content) = content_of(index) {
                let part = written_part(content);
                let marked = content.replacen(part, &format!("{OPEN}{part}{CLOSE}"), 1);
                messages[index]["content"] = marked.into();
                marked_count += 1;
            }
        }
        let marked = self.renderer.render(conversation, &messages, false).ok()?;
        let offsets: Vec<usize> = (marked.match_indices([OPEN, CLOSE]).enumerate())
            .map(|(earlier_marks, (offset, _))| offset - earlier_marks * OPEN.len_utf8())
            .collect();
        if offsets.len() != 2 * marked_count || marked.replace([OPEN, CLOSE], "") != text {
            return None;
        }
        let mut ranges = offsets.chunks_exact(2).map(|pair| pair[0]..pair[1]);
        let range_of = |&index: &usize| content_of(index).and_then(|_| ranges.next());
        Some(conversation.answers.iter().map(range_of).collect())
    }

    /// The bytes of `text` from the start of message `index` to some place inside that message.
    /// The message starts at byte `earliest` or later.
    fn find_by_prompt(
        &self,
        conversation: &Conversation,
        index: usize,
        text: &str,
        earliest: usize,
    ) -> Option<Range<usize>> {
        let mut marked_messages = conversation.messages.clone();
        let message = &mut marked_messages[index];
        let pointer = ["/tool_calls/0/function/name", "/tool_calls/0/name", "/content"]
            .into_iter()
            .find(|pointer| message.pointer(pointer).is_some_and(Value::is_string))?;
        let field = message.pointer_mut(pointer)?;
        *field = format!("{}{CLOSE}", field.as_str()?.trim_end()).into();
        let marked = self.renderer.render(conversation, &marked_messages, false).ok()?;
        if marked == text {
            return None;
        }
        let inside = common_prefix(text, &marked).len();
        let searched = text.get(earliest..inside)?;

        let prompt =
            self.renderer.render(conversation, &conversation.messages[..index], true).ok()?;
        let tail_starts = prompt.len().saturating_sub(MAX_PROMPT_TAIL_BYTES)..prompt.len();
        let mut tails = tail_starts.filter_map(|start| prompt.get(start..));
        let start = tails.find_map(|tail| Some(searched.rfind(tail)? + tail.len()))?;
        Some(earliest + start..inside)
    }
}

fn has_only_content(message: &Value) -> bool {
    ["tool_calls", "reasoning_content", "reasoning", "thinking"]
        .iter()
        .all(|key| message.get(key).is_none())
}
