//! Finds what the assistant generates in each of its turns, or proves that this cannot be told.
//!
//! An answer starts where the generation prompt for the messages before it ends. It ends where the
//! text would end if it were the last message. A template may write the earlier turns differently
//! in those two texts, so only what follows the nearest mark is compared.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::Value;

use super::Message;
use super::framing::{Framing, without_prefill};
use super::jinja::Renderer;
use super::markers::common_prefix;
use super::marks::{MarkedMessages, MarkedText, PartKind, mark};
use crate::data::records::Conversation;
use crate::text_file::Problem;

/// Each of these renders the conversation up to some message, so their work grows as a square.
const MAX_RENDERS: usize = 2048;

pub(super) struct TargetFinder<'a> {
    renderer: &'a Renderer,
    framing: &'a Framing,
    conversation: &'a Conversation,
    marked: &'a MarkedMessages,
    whole: &'a MarkedText,
    /// The text from a message of some role to the answer after it, once that has been proved.
    headers: HashMap<&'a str, &'a str>,
    /// The same for the ending of a plain answer that a message of some role follows.
    endings: HashMap<&'a str, &'a str>,
    renders: usize,
}

impl<'a> TargetFinder<'a> {
    pub fn new(
        renderer: &'a Renderer,
        framing: &'a Framing,
        conversation: &'a Conversation,
        marked: &'a MarkedMessages,
        whole: &'a MarkedText,
    ) -> Self {
        let (headers, endings) = (HashMap::new(), HashMap::new());
        Self { renderer, framing, conversation, marked, whole, headers, endings, renders: 0 }
    }

    /// The bytes of each answer to learn, or why one cannot be found.
    pub fn find_all(mut self) -> Result<Vec<Range<usize>>, Problem> {
        let written = self.whole.written_marks(self.marked);
        let mut answers: Vec<Range<usize>> = Vec::new();
        for &index in &self.conversation.answers {
            let start = self.start_of(index)?;
            let end = self.end_of(index, start)?;
            let first_after = |offset| written.partition_point(|&(mark, _)| mark <= offset);
            let inside = written.get(first_after(start)..first_after(end)).unwrap_or_default();
            let own_count = self.written_parts(self.marked.parts_of(index)).count();
            let is_whole = inside.len() == own_count && inside.iter().all(|&(_, of)| of == index);
            if !is_whole || end < start || answers.last().is_some_and(|last| last.end > start) {
                return Err(undecidable(index, "mixes", "with other messages"));
            }
            answers.push(start..end);
        }
        Ok(answers)
    }

    fn start_of(&mut self, index: usize) -> Result<usize, Problem> {
        let anchor = self.last_written_part(0..self.marked.parts_of(index).start);
        let actual = self.whole.after(anchor).unwrap_or_default();
        let offset = self.whole.text.len() - actual.len();
        let previous_role = self.role_if_plain(anchor, index.wrapping_sub(1));
        let known = previous_role.and_then(|role| self.headers.get(role));
        if let Some(header) = known.filter(|header| actual.starts_with(**header)) {
            return Ok(offset + header.len());
        }

        let mismatch = || undecidable(index, "starts", "otherwise than its generation prompt does");
        if !self.has_question_before(index) {
            let len = self.greeting_header_len(index, anchor, actual)?;
            return Ok(offset + len.ok_or_else(mismatch)?);
        }
        let prompt = self.render(index, true)?;
        let cue = without_prefill(prompt.after(anchor).ok_or_else(mismatch)?);
        if let Some(len) = self.whole_header_len(cue, actual) {
            self.headers.extend(previous_role.map(|role| (role, &actual[..len])));
            return Ok(offset + len);
        }
        let history = self.render(index, false)?;
        let closing = common_prefix(cue, history.after(anchor).ok_or_else(mismatch)?);
        let len = shared_header_len(cue, actual).filter(|&len| {
            // The generation prompt's own header must be there, and not only the last turn's end.
            cue[len..].trim().is_empty() || cue.get(closing.len()..len).is_some_and(is_not_blank)
        });
        Ok(offset + len.ok_or_else(mismatch)?)
    }

    /// No generation prompt comes before an answer that opens a conversation. So it is rendered as
    /// one word, before which the template's own text must have the usual header.
    fn greeting_header_len(
        &mut self,
        index: usize,
        anchor: Option<usize>,
        actual: &str,
    ) -> Result<Option<usize>, Problem> {
        let number = self.marked.parts.len();
        let mut messages = self.marked.messages.clone();
        messages[index] = Message::assistant(mark(number)).to_json();
        let plain = self.render_messages(&messages, false)?;
        let start = plain.after(anchor).map(|rest| plain.text.len() - rest.len());
        let opening =
            start.zip(plain.offsets[number]).and_then(|(start, end)| plain.text.get(start..end));
        Ok(opening.and_then(|opening| {
            let len = match self.framing.header.as_str() {
                "" => without_prefill(opening).len(),
                header => opening.rfind(header)? + header.len(),
            };
            actual.starts_with(&opening[..len]).then_some(len)
        }))
    }

    /// How much of `actual` is the generation prompt's `cue`, and any header that this leaves out.
    fn whole_header_len(&self, cue: &str, actual: &str) -> Option<usize> {
        let Framing { header, unprompted_header, .. } = self.framing;
        let with_header = match unprompted_header {
            Some((closing, opening)) => {
                cue.strip_suffix(closing).map(|rest| rest.to_owned() + opening)
            }
            None => (!cue.ends_with(header)).then(|| cue.to_owned() + header),
        };
        let found =
            with_header.as_deref().into_iter().chain([cue]).find(|start| actual.starts_with(start));
        found.map(str::len)
    }

    fn end_of(&mut self, index: usize, start: usize) -> Result<usize, Problem> {
        let text = &self.whole.text;
        if index + 1 == self.conversation.messages.len() {
            return Ok(self.without_epilogue(text).len());
        }
        let anchor = self.last_written_part(self.marked.parts_of(index));
        let offset = anchor.and_then(|number| self.whole.offsets[number]).unwrap_or(start);
        let actual = &text[offset..];
        let next_role = self.role_if_plain(anchor, index).map(|_| self.role(index + 1));
        let known = next_role.and_then(|role| self.endings.get(role));
        if let Some(ending) = known.filter(|ending| actual.starts_with(**ending)) {
            return Ok(offset + ending.len());
        }

        let mismatch = || undecidable(index, "ends", "otherwise than it ends a last message");
        let len = if anchor.is_some() {
            let as_last = self.render_as_last(index)?;
            let ending = self.without_epilogue(as_last.after(anchor).ok_or_else(mismatch)?);
            self.ending_len(ending, actual)
        } else {
            self.empty_answer_len(actual)
        };
        let len = len.ok_or_else(mismatch)?;
        self.endings.extend(next_role.map(|role| (role, &actual[..len])));
        Ok(offset + len)
    }

    /// How much of `actual` belongs to an answer that has this `ending` when it is the last.
    fn ending_len(&self, ending: &str, actual: &str) -> Option<usize> {
        let Framing { markers, ends_at_next_header, earlier_ending, .. } = self.framing;
        let through_next_marker =
            |len: usize| Some(len + markers.leading(&actual[len..])?.bytes.end);
        if actual.starts_with(ending) {
            let with_header = ends_at_next_header.then(|| through_next_marker(ending.len()));
            return Some(with_header.flatten().unwrap_or(ending.len()));
        }
        // The last message may have an end marker of its own, or white space after it.
        let marker = markers.trailing(ending);
        let stem = marker.map_or(ending.trim_end(), |marker| &ending[..marker.bytes.start]);
        if !actual.starts_with(stem) {
            return None;
        }
        let has_no_marker = markers.first(earlier_ending).is_none();
        if has_no_marker { Some(stem.len()) } else { through_next_marker(stem.len()) }
    }

    /// An answer with no text has no mark, and is all that comes before its ending.
    fn empty_answer_len(&self, actual: &str) -> Option<usize> {
        let ending = &self.framing.earlier_ending;
        Some(actual.find(ending)? + ending.len())
    }

    fn without_epilogue<'t>(&self, text: &'t str) -> &'t str {
        text.strip_suffix(&self.framing.epilogue).unwrap_or(text.trim_end())
    }

    /// The messages up to answer `index`. Some templates refuse any that hold no question.
    fn render_as_last(&mut self, index: usize) -> Result<MarkedText, Problem> {
        let rendered = self.render(index + 1, false);
        if rendered.is_ok() || self.has_question_before(index) {
            return rendered;
        }
        let mut messages = self.marked.messages[..=index].to_vec();
        messages.insert(index, Message::user("?").to_json());
        self.render_messages(&messages, false)
    }

    fn has_question_before(&self, index: usize) -> bool {
        (0..index).any(|earlier| self.role(earlier) == "user")
    }

    /// The first `count` messages, with their marks.
    fn render(&mut self, count: usize, opens_answer: bool) -> Result<MarkedText, Problem> {
        self.render_messages(&self.marked.messages[..count], opens_answer)
    }

    /// The messages may have one mark more than the conversation has parts.
    fn render_messages(
        &mut self,
        messages: &[Value],
        opens_answer: bool,
    ) -> Result<MarkedText, Problem> {
        self.renders += 1;
        if self.renders > MAX_RENDERS {
            let limit = MAX_RENDERS / 2;
            return Err(format!(
                "it is past the limit of {limit} turns with tool calls; divide it"
            )
            .into());
        }
        let text = self.renderer.render(self.conversation, messages, opens_answer)?;
        Ok(MarkedText::new(&text, self.marked.parts.len() + 1))
    }

    fn written_parts(&self, parts: Range<usize>) -> impl DoubleEndedIterator<Item = usize> {
        parts.filter(|&number| self.whole.offsets[number].is_some())
    }

    /// Of the latest message that has any of `parts` in the text, the one that stands last there.
    fn last_written_part(&self, parts: Range<usize>) -> Option<usize> {
        let message = self.marked.parts[self.written_parts(parts).next_back()?].message;
        let own = self.written_parts(self.marked.parts_of(message));
        own.max_by_key(|&number| self.whole.offsets[number])
    }

    /// The role of message `index`, if `anchor` is the mark of its content.
    fn role_if_plain(&self, anchor: Option<usize>, index: usize) -> Option<&'a str> {
        let part = &self.marked.parts[anchor?];
        (part.message == index && part.kind == PartKind::Content).then(|| self.role(index))
    }

    fn role(&self, index: usize) -> &'a str {
        self.conversation.messages[index]["role"].as_str().unwrap_or_default()
    }
}

/// Where `cue`, which `actual` does not start with, goes on from its header to the start of an
/// answer: at trailing white space, after a line, or between two tags.
fn shared_header_len(cue: &str, actual: &str) -> Option<usize> {
    let shared = common_prefix(cue, actual);
    if cue[shared.len()..].trim().is_empty() {
        return Some(shared.len());
    }
    let boundaries = shared.match_indices(['\n', '>']).map(|(offset, _)| offset + 1);
    boundaries.rev().find(|&len| cue[..len].ends_with('\n') || cue[len..].starts_with('<'))
}

fn is_not_blank(text: &str) -> bool {
    !text.trim().is_empty()
}

fn undecidable(index: usize, verb: &str, how: &str) -> Problem {
    let number = index + 1;
    format!(
        "the chat template {verb} message {number} {how}, so its targets cannot be told; put \
         {{% generation %}} and {{% endgeneration %}} around the assistant's text in the template"
    )
    .into()
}
