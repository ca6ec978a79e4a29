//! A model's chat template, which makes one text of a conversation.

mod answers;
mod jinja;
mod message;
mod to_json;

use std::fmt;

use answers::AnswerEndings;
use jinja::Renderer;
pub use message::Message;
use serde_json::Value;

use super::Tokenizer;
use crate::messages::SettingNames;
use crate::text_file::Problem;
use crate::{Error, Result};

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
    renderer: Renderer,
    endings: AnswerEndings,
    names: SettingNames,
}

impl ChatTemplate {
    /// Compiles the template of `tokenizer`'s model, or the one that was given to
    /// [`Tokenizer::set_chat_template`]. It is an error if there is none.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        Self::with_setting_names(tokenizer, SettingNames::LIBRARY)
    }

    /// The text of a whole conversation.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let text = self.renderer.conversation(&to_json(messages), &Value::Null);
        text.map_err(|problem| cannot_use("the conversation", problem))
    }

    /// The text after which the model writes its answer to `messages`. In transformers this is
    /// `add_generation_prompt=True`.
    pub fn render_prompt(&self, messages: &[Message]) -> Result<String> {
        let text = self.renderer.prompt(&to_json(messages), &Value::Null);
        text.map_err(|problem| cannot_use("the prompt", problem))
    }

    /// The special token with which the template ends an answer, if it has one.
    pub fn end_token(&self) -> Option<u32> {
        self.endings.token
    }

    /// The text that follows each answer, up to its first special token.
    pub(crate) fn answer_ending(&self) -> &str {
        &self.endings.after_any
    }

    pub(crate) fn with_setting_names(tokenizer: &Tokenizer, names: SettingNames) -> Result<Self> {
        Self::compile(tokenizer, names).map_err(|problem| problem.into_error(Error::Input))
    }

    fn compile(tokenizer: &Tokenizer, names: SettingNames) -> std::result::Result<Self, Problem> {
        let setting = names.chat_template;
        let source = tokenizer.files().chat_template()?.ok_or_else(|| {
            format!(
                "the model has no chat template; use an instruction-tuned model, or give one with \
                 {setting}"
            )
        })?;
        let special_tokens = tokenizer.files().special_tokens()?;
        let renderer = Renderer::new(&source, special_tokens).map_err(|cause| {
            let text =
                format!("the chat template cannot be read ({cause}); give another with {setting}");
            Problem::caused_by(text, cause)
        })?;
        let endings = AnswerEndings::find(&renderer, tokenizer)?.ok_or_else(|| {
            format!("the chat template leaves the answers out; give another with {setting}")
        })?;
        Ok(Self { renderer, endings, names })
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

fn to_json(messages: &[Message]) -> Vec<Value> {
    messages.iter().map(Message::to_json).collect()
}
