//! A model's chat template, which makes one text of a conversation.

mod blocks;
mod budget;
mod framing;
mod jinja;
mod markers;
mod marks;
mod message;
mod omissions;
mod operands;
mod python;
mod targets;
#[cfg(test)]
mod tests;
mod to_json;
mod variant;

use std::fmt;

pub(super) use jinja::Renderer;
pub(super) use markers::{Markers, common_prefix};
pub use message::Message;
pub(super) use to_json::python_json;
pub(super) use variant::RenderedConversation;
use variant::Variant;

use super::Tokenizer;
use super::notes::Note;
use super::records::Conversation;
use crate::messages::SettingNames;
use crate::text_file::Problem;
use crate::{Error, Result};

/// The templates that need no file, by name.
pub(super) const BUILTIN_TEMPLATES: [(&str, &str); 2] = [
    ("chatml", include_str!("builtin/chatml.jinja")),
    ("llama3", include_str!("builtin/llama3.jinja")),
];

/// A model's Jinja chat template. It gives the text that transformers' `apply_chat_template` gives.
///
/// That text has its special tokens already, so tokenize it with [`Tokenizer::encode`].
///
/// ```no_run
/// use gradmesh::data::{ChatTemplate, Message, Tokenizer};
///
/// let tokenizer = Tokenizer::from_folder("SmolLM2-135M-Instruct")?;
/// let prompt = ChatTemplate::new(&tokenizer)?.render_prompt(&[Message::user("Hello!")])?;
/// let ids = tokenizer.encode(&prompt)?;
/// # Ok::<(), gradmesh::Error>(())
/// ```
pub struct ChatTemplate {
    default: Variant,
    /// The model's `tool_use` template, if it has one. Its faults wait for a conversation with tools.
    tool_use: Option<std::result::Result<Variant, String>>,
    end_tokens: Vec<u32>,
}

impl ChatTemplate {
    /// Compiles the template of `tokenizer`'s model, or the one that was given to
    /// [`Tokenizer::set_chat_template`]. It is an error if there is none.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        Self::with_setting_names(tokenizer, SettingNames::LIBRARY)
    }

    /// The text of a whole conversation.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let text = self.render_messages(messages, false);
        text.map_err(|problem| cannot_use("the conversation", problem))
    }

    /// The text after which the model writes its answer to `messages`. In transformers this is
    /// `add_generation_prompt=True`.
    pub fn render_prompt(&self, messages: &[Message]) -> Result<String> {
        let text = self.render_messages(messages, true);
        text.map_err(|problem| cannot_use("the prompt", problem))
    }

    /// The special token with which the template ends an answer, if it has one.
    pub fn end_token(&self) -> Option<u32> {
        let framing = &self.default.framing;
        framing.markers.trailing(framing.generated_ending())?.token
    }

    /// Every special token with which the template ends an answer or its tool calls.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The text that follows an answer, up to its end marker.
    pub(crate) fn answer_ending(&self) -> &str {
        self.default.framing.generated_ending()
    }

    pub(crate) fn with_setting_names(tokenizer: &Tokenizer, names: SettingNames) -> Result<Self> {
        Self::compile(tokenizer, names).map_err(|problem| problem.into_error(Error::Input))
    }

    /// Adds to `notes` what the template leaves out.
    pub(super) fn render_with_targets(
        &self,
        conversation: &Conversation,
        notes: &mut Vec<Note>,
    ) -> std::result::Result<RenderedConversation, Problem> {
        self.variant_for(conversation)?.render_with_targets(conversation, notes)
    }

    /// The same with no search for targets.
    pub(super) fn render_whole(
        &self,
        conversation: &Conversation,
        notes: &mut Vec<Note>,
    ) -> std::result::Result<String, Problem> {
        let variant = self.variant_for(conversation)?;
        let (_, whole) = variant.trace(&variant.adapted(conversation), notes)?;
        Ok(whole.text)
    }

    /// The generation prompt after the first `len` messages.
    pub(super) fn render_prompt_of(
        &self,
        conversation: &Conversation,
        len: usize,
    ) -> std::result::Result<String, Problem> {
        let variant = self.variant_for(conversation)?;
        let conversation = &*variant.adapted(conversation);
        variant.renderer.render(conversation, &conversation.messages[..len], true)
    }

    fn render_messages(
        &self,
        messages: &[Message],
        opens_answer: bool,
    ) -> std::result::Result<String, Problem> {
        let messages = Vec::from_iter(messages.iter().map(Message::to_json));
        self.default.renderer.render(&Conversation::default(), &messages, opens_answer)
    }

    fn variant_for(&self, conversation: &Conversation) -> std::result::Result<&Variant, Problem> {
        match &self.tool_use {
            Some(variant) if !conversation.tools.is_null() => {
                variant.as_ref().map_err(|problem| problem.clone().into())
            }
            _ => Ok(&self.default),
        }
    }

    fn compile(tokenizer: &Tokenizer, names: SettingNames) -> std::result::Result<Self, Problem> {
        let (files, setting) = (tokenizer.files(), names.chat_template);
        let source = files.chat_template("default")?.ok_or_else(|| {
            format!(
                "the model has no chat template; use an instruction-tuned model, or give chatml, \
                 llama3 or a Jinja file with {setting}"
            )
        })?;
        let special_tokens = files.special_tokens()?;
        let compile = |source: &str, tools| {
            Variant::compile(source, tokenizer, special_tokens.clone(), tools, names)
        };
        let default = compile(&source, false)?;
        let tool_use = files.chat_template("tool_use")?.map(|source| {
            compile(&source, true).map_err(|problem| problem.into_error(Error::Input).to_string())
        });
        let mut end_tokens = Vec::new();
        let variants = [&default].into_iter().chain(tool_use.iter().flatten());
        for id in variants.flat_map(Variant::end_tokens) {
            if !end_tokens.contains(&id) {
                end_tokens.push(id);
            }
        }
        Ok(Self { default, tool_use, end_tokens })
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let end_token = self.end_token();
        formatter
            .debug_struct("ChatTemplate")
            .field("end_token", &end_token)
            .finish_non_exhaustive()
    }
}

fn cannot_use(what: &str, problem: Problem) -> Error {
    problem.into_error(|text| Error::Input(format!("cannot use {what}: {text}")))
}
