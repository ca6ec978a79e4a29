//! Turns a prompt into the model's text, through the chat template if it is a conversation.

use serde::Serialize;

use super::Options;
use super::prompts::Prompt;
use crate::cli::console::note;
use crate::cli::flag_values::FLAG_NAMES;
use crate::cli::train::ModelSource;
use crate::data::{ChatTemplate, Tokenizer};
use crate::generate::{FinishReason, Generator, Sampling};
use crate::messages::SettingNames;
use crate::models::{AnyModel, LanguageModel, Vocabulary};
use crate::nn::Layer;
use crate::{Error, Result};

/// Why a text ended. It serialises as a batch's `finish_reason`.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Ending {
    /// The model ended it.
    Stop,
    MaxTokens,
    LastPosition,
}

pub(super) struct Writer<'a> {
    model: &'a Layer<dyn LanguageModel>,
    tokenizer: &'a Tokenizer,
    vocabulary: Vocabulary,
    /// Present if any prompt is a conversation.
    template: Option<ChatTemplate>,
    max_tokens: usize,
}

impl<'a> Writer<'a> {
    pub fn new(
        options: &Options,
        source: &'a ModelSource,
        model: &'a AnyModel,
        has_chats: bool,
    ) -> Result<Self> {
        let refusal = |problem: &str| {
            Error::Input(format!("cannot use the model {}: {problem}", options.model.name))
        };
        let Some((model, vocabulary)) = model.language().zip(source.config.vocabulary()) else {
            return Err(refusal("it classifies images; name a language model"));
        };
        let tokenizer = &source.tokenizer;
        if let Some(warning) = tokenizer.missing_file_warning(vocabulary.size) {
            note(format!("warning: {warning}"));
        }
        // The error's advice names a flag that only `train` has.
        let without_advice =
            |error: Error| refusal(error.to_string().split(';').next().unwrap_or_default());
        let template = has_chats.then(|| source.chat_template()).transpose();
        let template = template.map_err(without_advice)?;
        Ok(Self { model, tokenizer, vocabulary, template, max_tokens: options.max_tokens })
    }

    fn generator(&self) -> Generator<'a> {
        // A prompt may come from a flag, a file or standard input.
        let names = SettingNames { prompt: "it", ..FLAG_NAMES };
        Generator::new(self.model, self.tokenizer, self.vocabulary.clone()).setting_names(names)
    }

    /// The ids of `prompt`. It is an error if the model cannot read them.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let generator = self.generator();
        let ids = match (prompt, &self.template) {
            (Prompt::Text(text), _) => generator.prompt_ids(text)?,
            (Prompt::Chat(messages), Some(template)) => {
                self.tokenizer.encode(&template.render_prompt(messages)?)?
            }
            (Prompt::Chat(_), None) => return Err(Error::invalid("generate", "no chat template")),
        };
        generator.room_after(&ids).map(|_| ids)
    }

    /// Gives `emit` the text as it comes, until that returns `false`.
    pub fn write(
        &self,
        prompt: &Prompt,
        sampling: Sampling,
        mut emit: impl FnMut(&str) -> bool,
    ) -> Result<(String, Ending)> {
        let template = self.template.as_ref().filter(|_| matches!(prompt, Prompt::Chat(_)));
        let end_token = template.and_then(ChatTemplate::end_token);
        let generator = self.generator().sampling(sampling);
        // A template with no end token ends an answer with plain text.
        let marker =
            template.filter(|_| end_token.is_none()).map_or("", ChatTemplate::answer_ending);
        let end_of = |text: &str| text.find(marker).filter(|_| !marker.is_empty());

        let (mut text, mut emitted) = (String::new(), 0);
        let reason =
            generator.stream_with_reason(&self.encode(prompt)?, self.max_tokens, |part| {
                text.push_str(part);
                let before_any_marker =
                    text.floor_char_boundary(text.len().saturating_sub(marker.len()));
                let certain = end_of(&text).unwrap_or(before_any_marker);
                let start = std::mem::replace(&mut emitted, certain);
                emit(&text[start..certain]) && end_of(&text).is_none()
            })?;
        let ending = match reason {
            _ if end_of(&text).is_some() => Ending::Stop,
            FinishReason::EndToken | FinishReason::Interrupted => Ending::Stop,
            FinishReason::MaxTokens => Ending::MaxTokens,
            FinishReason::LastPosition => Ending::LastPosition,
        };
        text.truncate(end_of(&text).unwrap_or(text.len()));
        emit(&text[emitted..]);
        Ok((text, ending))
    }
}
