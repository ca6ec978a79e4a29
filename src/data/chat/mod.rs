//! A model's chat template, which makes one text of a conversation.

mod answers;
mod jinja;

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use super::{Tokenizer, TokenizerFiles};

/// A value, or a problem and its mend.
type Checked<T> = Result<T, String>;

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    /// The texts of `bos_token` and the like.
    special_tokens: Map<String, Value>,
    /// What follows each answer, up to its first special token.
    pub ending: String,
    /// The same after the last answer, where some templates write more.
    last_ending: String,
    /// That one's special token.
    pub end_token: Option<u32>,
}

impl ChatTemplate {
    pub fn of(files: &TokenizerFiles, tokenizer: &Tokenizer) -> Checked<Self> {
        let source = files.chat_template()?.ok_or(
            "the model has no chat template; use an instruction-tuned model, or give one with \
             --chat-template",
        )?;
        let environment = jinja::compile(&source).map_err(|cause| {
            format!("the chat template cannot be read ({cause}); give another with --chat-template")
        })?;
        let special_tokens = files.special_tokens()?;
        let (ending, last_ending) = Default::default();
        let mut template =
            Self { environment, special_tokens, ending, last_ending, end_token: None };
        let [earlier, last] = template.texts_after_answers()?;
        let end = tokenizer.first_special_token(&last);
        let last = &last[..end.map_or(last.len(), |own| own.1)];
        // The two may also share the first signs of different markers.
        let shared = answers::common_start(last, &earlier);
        let ending = if shared == last {
            shared
        } else {
            shared.trim_end_matches(|own: char| !own.is_whitespace())
        };
        (template.ending, template.last_ending, template.end_token) =
            (ending.into(), last.into(), end.map(|own| own.0));
        Ok(template)
    }

    /// The text after which the model writes its answer to `messages`.
    pub fn prompt(&self, messages: &[Value]) -> Checked<String> {
        self.render(messages, &Value::Null, true)
    }

    fn render(&self, messages: &[Value], tools: &Value, opens_an_answer: bool) -> Checked<String> {
        let mut names = self.special_tokens.clone();
        names.extend([
            ("messages".into(), messages.into()),
            ("tools".into(), tools.clone()),
            ("documents".into(), Value::Null),
            ("add_generation_prompt".into(), json!(opens_an_answer)),
        ]);
        let template = self.environment.get_template(jinja::NAME);
        template.and_then(|own| own.render(Serde(&names))).map_err(|cause| {
            let words = cause.detail().map_or_else(|| cause.to_string(), String::from);
            format!("the chat template refuses it ({})", words.replace(char::is_control, " "))
        })
    }
}
