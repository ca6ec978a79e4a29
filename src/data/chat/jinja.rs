//! Jinja, set up as transformers sets it up for chat templates.

use std::collections::HashSet;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State};
use serde_json::{Map, Value, json};

use super::marks::{BLOCK_END, BLOCK_START, mark};
use super::operands::with_paid_operands;
use super::to_json::to_json;
use super::{budget, python};
use crate::data::records::Conversation;
use crate::text_file::Problem;

const NAME: &str = "chat template";
/// The variable that makes `{% generation %}` blocks show.
const MARKS_BLOCKS: &str = "gradmesh_marks_blocks";
/// A template that asks for the date gets this one, so that data is the same on every day.
const DATE: &[(&str, &str)] = &[
    ("%Y", "2024"),
    ("%y", "24"),
    ("%m", "07"),
    ("%B", "July"),
    ("%b", "Jul"),
    ("%d", "26"),
    ("%-d", "26"),
    ("%A", "Friday"),
    ("%a", "Fri"),
    ("%H", "00"),
    ("%M", "00"),
    ("%S", "00"),
];

/// A compiled template, with the variables that are the same for every conversation.
pub(crate) struct Renderer {
    environment: Environment<'static>,
    /// The texts of `bos_token` and the like.
    special_tokens: Map<String, Value>,
    /// Every word of the source, among which is each key and variable that it reads.
    words: HashSet<String>,
    /// Whether a content must be a list of parts, as in the templates of models that also see images.
    pub(super) takes_parts: bool,
}

impl Renderer {
    pub(super) fn new(source: &str, special_tokens: Map<String, Value>) -> Result<Self, Error> {
        let mut renderer = Self::with_minijinja_tests(source, special_tokens)?;
        python::add_tests(&mut renderer.environment);
        Ok(renderer)
    }

    /// Tests such as `is iterable` keep minijinja's meaning, where that is not Python's.
    pub fn with_minijinja_tests(
        source: &str,
        special_tokens: Map<String, Value>,
    ) -> Result<Self, Error> {
        let words =
            source.split(|c: char| !c.is_alphanumeric() && c != '_').map(String::from).collect();
        Ok(Self { environment: compile(source)?, special_tokens, words, takes_parts: false })
    }

    pub(super) fn may_read(&self, name: &str) -> bool {
        self.words.contains(name)
    }

    /// The text of `messages`, with the tools and the variables of `conversation`. With
    /// `opens_answer`, the generation prompt follows.
    pub fn render(
        &self,
        conversation: &Conversation,
        messages: &[Value],
        opens_answer: bool,
    ) -> Result<String, Problem> {
        self.run(conversation, messages, opens_answer, false)
    }

    /// The text of `messages`, with marks around each `{% generation %}` block.
    pub(super) fn render_with_blocks(
        &self,
        conversation: &Conversation,
        messages: &[Value],
    ) -> Result<String, Problem> {
        self.run(conversation, messages, false, true)
    }

    fn run(
        &self,
        conversation: &Conversation,
        messages: &[Value],
        opens_answer: bool,
        marks_blocks: bool,
    ) -> Result<String, Problem> {
        let (count, mut messages) = (messages.len(), messages.to_vec());
        if self.takes_parts {
            for content in messages.iter_mut().map(|message| &mut message["content"]) {
                *content = json!([{"type": "text", "text": content.take()}]);
            }
        }
        let mut variables = self.special_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        variables.extend(conversation.variables.clone());
        variables.extend([
            ("messages".into(), messages.into()),
            ("tools".into(), conversation.tools.clone()),
            ("add_generation_prompt".into(), opens_answer.into()),
            (MARKS_BLOCKS.into(), marks_blocks.into()),
        ]);
        budget::render(&self.environment, NAME, &variables.into(), count).map_err(|cause| {
            let reason = cause.detail().map_or_else(|| cause.to_string(), String::from);
            let reason = reason.replace(char::is_control, " ");
            Problem::caused_by(format!("the chat template refuses it ({reason})"), cause)
        })
    }
}

fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    budget::impose(&mut jinja);
    jinja.add_function("raise_exception", |state: &State, reason: &minijinja::Value| {
        budget::pay_to_print(state, reason, 0)?;
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, reason.to_string()))
    });
    jinja.add_function("strftime_now", |state: &State, format: &minijinja::Value| {
        budget::pay_to_print(state, format, 0)?;
        Ok(DATE.iter().fold(format.to_string(), |text, (code, value)| text.replace(code, value)))
    });
    jinja.add_filter("tojson", to_json);
    jinja.add_filter("generation", |state: &State, text: &str| {
        let is_marked = state.lookup(MARKS_BLOCKS).is_some_and(|flag| flag.is_true());
        if is_marked { [&mark(BLOCK_START), text, &mark(BLOCK_END)].concat() } else { text.into() }
    });
    let source = with_paid_operands(&with_generation_filter(source), jinja.syntax());
    jinja.add_template_owned(NAME, source)?;
    Ok(jinja)
}

/// transformers adds a `{% generation %}` block to Jinja, which changes no text. Here it is a filter.
fn with_generation_filter(source: &str) -> String {
    let rewrite = |part: &str| {
        let tag = part
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(|c: char| c.is_whitespace() || "-+".contains(c)));
        match tag {
            Some("generation") => part.replacen("generation", "filter generation", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endfilter", 1),
            _ => part.into(),
        }
    };
    Vec::from_iter(source.split("{%").map(rewrite)).join("{%")
}
