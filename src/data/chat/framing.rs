//! What a template writes around every answer, learnt from a made-up conversation.

use std::sync::LazyLock;

use fancy_regex::Regex;
use serde_json::Value;

use super::Message;
use super::jinja::Renderer;
use super::markers::{Markers, common_prefix};
use super::marks::{MarkedMessages, MarkedText, Placement};
use crate::data::Tokenizer;
use crate::data::records::Conversation;
use crate::text_file::Problem;

const QUESTION: &str = "Where?";
const ANSWER: &str = "Here";

/// An opened or empty block of reasoning, with which a generation prompt may start the answer.
static PREFILL: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let tag = r"(?:[<\[][^<>\[\]\s]*(?i:think|thought|reason)[^<>\[\]\s]*[>\]])";
    Regex::new(&format!(r"(?:{tag}\s*){{1,2}}$|<\|channel>thought\s*(?:<channel\|>)?$")).ok()
});

/// `prompt` up to the end of the answer's header.
pub(super) fn without_prefill(prompt: &str) -> &str {
    let prefill = PREFILL.as_ref().and_then(|prefill| prefill.find(prompt).ok()?);
    &prompt[..prefill.map_or(prompt.len(), |found| found.start())]
}

pub(super) struct Framing {
    pub markers: Markers,
    /// What ends a plain answer that is the last message, up to its end marker.
    pub ending: String,
    /// What ends one that a question follows.
    pub earlier_ending: String,
    /// What follows the last answer's end marker, and is no part of any turn.
    pub epilogue: String,
    /// Whether a turn has no marker of its own, so that the next turn's first marker ends it.
    pub ends_at_next_header: bool,
    /// What the generation prompt adds after a question, up to where the answer starts.
    pub header: String,
    /// For a template with no generation prompt: how a text that ends with a question ends, and
    /// what stands there instead when an answer follows.
    pub unprompted_header: Option<(String, String)>,
}

impl Framing {
    /// `context` gives the tools. `None` if the template leaves its last answer out.
    pub fn find(
        renderer: &Renderer,
        context: &Conversation,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>, Problem> {
        let exchange = [Message::user(QUESTION), Message::assistant(ANSWER)];
        let messages = Vec::from_iter(exchange.iter().chain(&exchange).map(Message::to_json));
        let marked = MarkedMessages::new(&messages, Placement::AtEnd);
        let render = |messages: &[Value], opens_answer: bool| {
            let text = renderer.render(context, messages, opens_answer)?;
            Ok::<_, Problem>(MarkedText::new(&text, marked.parts.len()))
        };
        let one = render(&marked.messages[..2], false)?;
        // Some templates take only one exchange.
        let two = render(&marked.messages, false).ok();
        let Some(after_last) = one.after(Some(1)) else { return Ok(None) };
        let between = two.as_ref().and_then(|two| text_between(two, 1, QUESTION));
        let mut framing = Self::of_endings(after_last, between, tokenizer);

        let question = &marked.messages[..1];
        if let (Ok(closed), Ok(prompt)) = (render(question, false), render(question, true))
            && let (Some(closing), Some(cue)) = (closed.after(Some(0)), prompt.after(Some(0)))
        {
            framing.learn_header(closing, cue, text_between(&one, 0, ANSWER));
        }
        Ok(Some(framing))
    }

    /// A question is followed by `closing` if it is the last message, by `cue` in a generation
    /// prompt, and by `opening` before an answer.
    fn learn_header(&mut self, closing: &str, cue: &str, opening: Option<&str>) {
        if closing != cue {
            let closed = self.markers.shared_start(cue, closing).len();
            self.header = without_prefill(&cue[closed..]).into();
        } else if let Some(opening) = opening.map(without_prefill) {
            let closing = without_prefill(closing);
            let shared = common_prefix(closing, opening).len();
            // An epilogue that the opening starts with is a generation prompt that is always written.
            let lacks_header =
                self.epilogue.trim().is_empty() && !opening[shared..].trim().is_empty();
            let differs = shared < closing.len() || lacks_header;
            self.unprompted_header =
                differs.then(|| (closing[shared..].into(), opening[shared..].into()));
        }
    }

    /// `between` is the text from an earlier answer to the next question.
    fn of_endings(after_last: &str, between: Option<&str>, tokenizer: &Tokenizer) -> Self {
        let between = between.unwrap_or(after_last);
        let own_or_next = if after_last.trim().is_empty() { between } else { after_last };
        let markers = Markers::used_in(own_or_next, tokenizer);
        let shared = markers.shared_start(after_last, between);
        let closers = markers.all(shared);
        let eos_token = tokenizer.eos_token();
        let known =
            closers.iter().find(|marker| marker.token == eos_token).filter(|_| eos_token.is_some());
        // Where the two go on differently, their last shared marker may open the next turn.
        let likeliest = if shared == after_last { closers.last() } else { closers.first() };
        let own_first = markers.first(after_last);
        let closer = known.or(likeliest).or(own_first.as_ref());
        let ending = match closer {
            Some(marker) => through_marker(after_last, marker.bytes.end, &markers),
            None => after_last,
        };
        let next_header = markers.leading(&between[shared.len()..]).filter(|_| closers.is_empty());
        let earlier_ending = match &next_header {
            Some(marker) => &between[..shared.len() + marker.bytes.end],
            None => common_prefix(ending, shared),
        };
        Self {
            ends_at_next_header: closer.is_none() && next_header.is_some(),
            ending: ending.into(),
            earlier_ending: earlier_ending.into(),
            epilogue: after_last[ending.len()..].into(),
            header: String::new(),
            unprompted_header: None,
            markers,
        }
    }

    /// What the model writes to end a plain answer.
    pub fn generated_ending(&self) -> &str {
        if self.ends_at_next_header { &self.earlier_ending } else { &self.ending }
    }
}

/// `text` up to a marker's `end`. A marker that is spelt out is known to be over only by the white
/// space after it, so that is kept.
fn through_marker<'a>(text: &'a str, end: usize, markers: &Markers) -> &'a str {
    match markers {
        Markers::Tokens(_) => &text[..end],
        Markers::Tags => &text[..text.len() - text[end..].trim_start().len()],
    }
}

/// The text from the mark of part `number` to the `content` of the next part.
fn text_between<'a>(rendered: &'a MarkedText, number: usize, content: &str) -> Option<&'a str> {
    let (start, end) = (rendered.offsets[number]?, rendered.offsets[number + 1]?);
    rendered.text.get(start..end)?.strip_suffix(content)
}
