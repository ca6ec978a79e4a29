//! Jinja, set up as transformers sets it up for chat templates.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;

pub(super) const NAME: &str = "chat template";
/// Instructions for one conversation, so that no template runs for ever.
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

pub(super) fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_fuel(Some(FUEL));
    jinja.add_function("raise_exception", |words: String| -> Result<(), Error> {
        Err(Error::new(ErrorKind::InvalidOperation, words))
    });
    jinja.add_function("strftime_now", |format: String| {
        DATE.iter().fold(format, |text, (code, value)| text.replace(code, value))
    });
    jinja.add_filter("tojson", to_json);
    jinja.add_template_owned(NAME, without_generation_tags(source))?;
    Ok(jinja)
}

/// transformers' own `{% generation %}` block changes no text.
fn without_generation_tags(source: &str) -> String {
    let plain = |part: &str| match part
        .split_once("%}")
        .map(|(tag, _)| tag.trim_matches(['-', '+', ' ']))
    {
        Some("generation") => part.replacen("generation", "if true", 1),
        Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
        _ => part.into(),
    };
    Vec::from_iter(source.split("{%").map(plain)).join("{%")
}

/// The settings of Python's `json.dumps`.
struct Dump {
    indent: Option<usize>,
    separators: [String; 2],
}

fn to_json(value: Value, settings: Kwargs) -> Result<String, Error> {
    let failed =
        |cause: serde_json::Error| Error::new(ErrorKind::InvalidOperation, cause.to_string());
    let mut json = serde_json::to_value(value).map_err(failed)?;
    if settings.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let indent = settings.get::<Option<usize>>("indent")?.map(|own| own.min(64));
    let given =
        settings.get::<Option<Vec<String>>>("separators")?.and_then(|own| own.try_into().ok());
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let text = Dump { indent, separators: given.unwrap_or(usual) }.text(&json, 0);
    let is_ascii = settings.get::<Option<bool>>("ensure_ascii")? == Some(true);
    settings.assert_all_used()?;
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(if is_ascii { text.encode_utf16().map(escaped).collect() } else { text })
}

impl Dump {
    fn text(&self, json: &Json, depth: usize) -> String {
        let ([comma, colon], inner) = (&self.separators, |own| self.text(own, depth + 1));
        let entry =
            |(key, own): (&String, _)| format!("{}{colon}{}", Json::from(&key[..]), inner(own));
        let (open, items, close): (_, Vec<String>, _) = match json {
            Json::Array(items) if !items.is_empty() => {
                ('[', items.iter().map(inner).collect(), ']')
            }
            Json::Object(keys) if !keys.is_empty() => ('{', keys.iter().map(entry).collect(), '}'),
            other => {
                return other
                    .as_f64()
                    .filter(|_| other.is_f64())
                    .and_then(with_exponent)
                    .unwrap_or(other.to_string());
            }
        };
        let line = |depth: usize| {
            self.indent.map_or(String::new(), |own| format!("\n{}", " ".repeat(own * depth)))
        };
        let items = items.join(&format!("{comma}{}", line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
}

/// As Python writes it, if that is with an exponent.
fn with_exponent(number: f64) -> Option<String> {
    let text = format!("{number:e}");
    let (digits, exponent) = text.split_once('e')?;
    let exponent: i32 = exponent.parse().ok().filter(|own| !(-4..16).contains(own))?;
    Some(format!("{digits}e{exponent:+03}"))
}
