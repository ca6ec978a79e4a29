//! Jinja, set up as transformers sets it up for chat templates.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::to_json::to_json;
use crate::text_file::Problem;

const NAME: &str = "chat template";
/// The most instructions for one conversation, so that no template runs for ever.
const FUEL: u64 = 20_000_000;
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
pub(super) struct Renderer {
    environment: Environment<'static>,
    /// The texts of `bos_token` and the like.
    special_tokens: Map<String, Value>,
}

impl Renderer {
    pub fn new(source: &str, special_tokens: Map<String, Value>) -> Result<Self, Error> {
        Ok(Self { environment: compile(source)?, special_tokens })
    }

    pub fn conversation(&self, messages: &[Value], tools: &Value) -> Result<String, Problem> {
        self.render(messages, tools, false)
    }

    /// The conversation, and then the opening of an answer.
    pub fn prompt(&self, messages: &[Value], tools: &Value) -> Result<String, Problem> {
        self.render(messages, tools, true)
    }

    fn render(
        &self,
        messages: &[Value],
        tools: &Value,
        opens_answer: bool,
    ) -> Result<String, Problem> {
        let mut variables = self.special_tokens.clone();
        variables.extend([
            ("messages".into(), messages.into()),
            ("tools".into(), tools.clone()),
            ("documents".into(), Value::Null),
            ("add_generation_prompt".into(), opens_answer.into()),
        ]);
        let template = self.environment.get_template(NAME);
        template.and_then(|template| template.render(Serde(&variables))).map_err(|cause| {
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
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_fuel(Some(FUEL));
    jinja.add_function("raise_exception", |reason: String| -> Result<(), Error> {
        Err(Error::new(ErrorKind::InvalidOperation, reason))
    });
    jinja.add_function("strftime_now", |format: String| {
        DATE.iter().fold(format, |text, (code, value)| text.replace(code, value))
    });
    jinja.add_filter("tojson", to_json);
    jinja.add_template_owned(NAME, without_generation_tags(source))?;
    Ok(jinja)
}

/// transformers adds a `{% generation %}` block to Jinja, which changes no text.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |part: &str| {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag {
            Some("generation") => part.replacen("generation", "if true", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
            _ => part.into(),
        }
    };
    Vec::from_iter(source.split("{%").map(rewrite)).join("{%")
}
