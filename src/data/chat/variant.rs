//! One of a model's chat templates, which may have another for conversations with tools.

use std::borrow::Cow;
use std::ops::Range;

use serde_json::{Map, Value, json};

use super::blocks::learnt_blocks;
use super::framing::Framing;
use super::jinja::Renderer;
use super::marks::{MarkedMessages, MarkedText, PartKind, Placement};
use super::omissions;
use super::targets::TargetFinder;
use super::to_json::python_json;
use crate::data::Tokenizer;
use crate::data::notes::Note;
use crate::data::records::{Conversation, function_of_mut};
use crate::messages::SettingNames;
use crate::text_file::Problem;

pub(crate) struct RenderedConversation {
    pub text: String,
    /// The bytes to learn, in order.
    pub targets: Vec<Range<usize>>,
}

/// What a template does with a tool call's `arguments`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Arguments {
    TakesObjects,
    /// It writes them as they come, so an object would be written as Python's.
    Copies,
    NeedsText,
}

pub(super) struct Variant {
    pub renderer: Renderer,
    pub framing: Framing,
    arguments: Arguments,
    /// Whether the tokenizer has no special tokens, so that a marker can only be spelt out.
    reads_bytes: bool,
    names: SettingNames,
}

impl Variant {
    /// A template that `is_for_tools` may fail without any.
    pub fn compile(
        source: &str,
        tokenizer: &Tokenizer,
        special_tokens: Map<String, Value>,
        is_for_tools: bool,
        names: SettingNames,
    ) -> Result<Self, Problem> {
        let setting = names.chat_template;
        let mut renderer = Renderer::new(source, special_tokens).map_err(|cause| {
            let text =
                format!("the chat template cannot be read ({cause}); give another with {setting}");
            Problem::caused_by(text, cause)
        })?;
        let context = if is_for_tools { tool_exchange(0) } else { Conversation::default() };
        let mut framing = Framing::find(&renderer, &context, tokenizer);
        if !matches!(framing, Ok(Some(_))) {
            renderer.takes_parts = true;
            if let Ok(Some(found)) = Framing::find(&renderer, &context, tokenizer) {
                framing = Ok(Some(found));
            }
        }
        let framing = framing?.ok_or_else(|| {
            format!("the chat template leaves the answers out; give another with {setting}")
        })?;
        Ok(Self {
            arguments: arguments_of(&renderer),
            renderer,
            framing,
            reads_bytes: tokenizer.is_bytes(),
            names,
        })
    }

    /// The tokens at which the model ends an answer: a plain one's, and then a tool call's.
    pub fn end_tokens(&self) -> Vec<u32> {
        let plain = self.framing.markers.trailing(self.framing.generated_ending());
        let after_call = [2, 1].into_iter().find_map(|calls| self.token_after_calls(calls));
        plain.and_then(|marker| marker.token).into_iter().chain(after_call).collect()
    }

    /// A token that also stands between the calls does not end them.
    fn token_after_calls(&self, count: usize) -> Option<u32> {
        let rendered = self.render_with_targets(&tool_exchange(count), &mut Vec::new()).ok()?;
        let turn = &rendered.text[rendered.targets.first()?.clone()];
        let last = self.framing.markers.trailing(turn)?;
        let is_only_one = !turn[..last.bytes.start].contains(&turn[last.bytes.clone()]);
        last.token.filter(|_| is_only_one)
    }

    /// `conversation` as this template must be given it.
    pub fn adapted<'c>(&self, conversation: &'c Conversation) -> Cow<'c, Conversation> {
        match self.arguments {
            Arguments::NeedsText => Cow::Owned(with_text_arguments(conversation)),
            Arguments::Copies if conversation.has_text_arguments => {
                Cow::Owned(with_text_arguments(conversation))
            }
            _ => Cow::Borrowed(conversation),
        }
    }

    pub fn render_with_targets(
        &self,
        conversation: &Conversation,
        notes: &mut Vec<Note>,
    ) -> Result<RenderedConversation, Problem> {
        let conversation = &*self.adapted(conversation);
        let (marked, whole) = self.trace(conversation, notes)?;
        let targets = if !whole.blocks.is_empty() {
            learnt_blocks(conversation, &marked, &whole)
        } else {
            TargetFinder::new(&self.renderer, &self.framing, conversation, &marked, &whole)
                .find_all()?
        };
        let is_unended = |target: &&Range<usize>| {
            let marker = self.framing.markers.trailing(&whole.text[(*target).clone()]);
            marker.is_none_or(|marker| marker.token.is_none() && !self.reads_bytes)
        };
        notes.extend(targets.iter().filter(is_unended).map(|_| Note::UnendedAnswer));
        Ok(RenderedConversation { text: whole.text, targets })
    }

    /// Renders `conversation`, finds where each of its parts went, and notes those that went nowhere.
    pub fn trace(
        &self,
        conversation: &Conversation,
        notes: &mut Vec<Note>,
    ) -> Result<(MarkedMessages, MarkedText), Problem> {
        let setting = self.names.chat_template;
        let text = self.renderer.render(conversation, &conversation.messages, false)?;
        let trace = |placement| {
            let marked = MarkedMessages::new(&conversation.messages, placement);
            let rendered = self.renderer.render_with_blocks(conversation, &marked.messages).ok()?;
            let whole = MarkedText::new(&rendered, marked.parts.len());
            (whole.text == text).then_some((marked, whole))
        };
        let traced = [Placement::AtEnd, Placement::BeforeLastWord].into_iter().find_map(trace);
        let (marked, whole) = traced.ok_or_else(|| {
            format!(
                "the chat template's output depends on the wording of its messages, so its \
                 targets cannot be told; give another with {setting}"
            )
        })?;
        for &index in &conversation.answers {
            for (kind, what) in [(PartKind::ToolCall, "the tool call of "), (PartKind::Content, "")]
            {
                let parts = marked.parts_of(index).filter(|&at| marked.parts[at].kind == kind);
                let is_lost = parts.map(|at| whole.offsets[at].is_none()).reduce(|a, b| a && b);
                let has_calls = conversation.messages[index].get("tool_calls").is_some();
                if is_lost == Some(true) && has_calls == (kind == PartKind::ToolCall) {
                    let number = index + 1;
                    return Err(Problem::from(format!(
                        "the chat template does not write {what}message {number}; give another \
                         with {setting}"
                    )));
                }
            }
        }
        omissions::note_all(&self.renderer, conversation, &marked, &whole, notes);
        Ok((marked, whole))
    }
}

/// A question, an answer with `count` calls, and a result for each.
fn tool_exchange(count: usize) -> Conversation {
    let function = json!({"name": "find", "arguments": {"what": "tide"}});
    let ids = (0..count).map(|index| format!("call0000{index}"));
    let calls = ids.clone().map(|id| json!({"id": id, "type": "function", "function": function}));
    let mut messages = vec![
        json!({"role": "user", "content": "When?"}),
        json!({"role": "assistant", "content": "", "tool_calls": Value::from_iter(calls)}),
    ];
    let result = |id| json!({"role": "tool", "name": "find", "tool_call_id": id, "content": "Now"});
    messages.extend(ids.map(result));
    let properties = json!({"what": {"type": "string", "description": "A thing"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["what"]});
    let tool = json!({"name": "find", "description": "Finds", "parameters": parameters});
    let tools = json!([{"type": "function", "function": tool}]);
    Conversation { messages, answers: vec![1], tools, ..Conversation::default() }
}

fn arguments_of(renderer: &Renderer) -> Arguments {
    let with_objects = tool_exchange(1);
    let render =
        |conversation: &Conversation| renderer.render(conversation, &conversation.messages, false);
    let takes_text = render(&with_text_arguments(&with_objects))
        .is_ok_and(|text| text.contains(r#"{"what": "tide"}"#));
    match render(&with_objects) {
        Err(_) if takes_text => Arguments::NeedsText,
        Ok(text) if takes_text && text.contains("{'what': 'tide'}") => Arguments::Copies,
        _ => Arguments::TakesObjects,
    }
}

fn with_text_arguments(conversation: &Conversation) -> Conversation {
    let mut conversation = conversation.clone();
    let calls =
        conversation.messages.iter_mut().filter_map(|message| message.get_mut("tool_calls"));
    for call in calls.filter_map(Value::as_array_mut).flatten() {
        if let Some(arguments) = function_of_mut(call).get_mut("arguments") {
            *arguments = python_json(arguments).into();
        }
    }
    conversation
}
