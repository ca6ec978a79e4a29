//! The `tojson` filter, with the output of Python's `json.dumps`.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, State};
use serde_json::Value;

use super::budget::pay_to_print;

const MAX_INDENT: usize = 64;

pub(super) fn to_json(
    state: &State,
    value: minijinja::Value,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(MAX_INDENT));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let style = match separators.as_deref() {
        Some([comma, colon]) => Style { indent, comma, colon },
        _ if indent.is_some() => Style { indent, comma: ",", colon: ": " },
        _ => Style { indent, comma: ", ", colon: ": " },
    };
    // Each item has its separators and two line breaks, and a text is copied on its way.
    let spacing = style.comma.len() + style.colon.len() + 2 * indent.unwrap_or(0);
    pay_to_print(state, &value, 4 * spacing)?;
    let mut json = serde_json::to_value(value).map_err(|cause| {
        Error::new(ErrorKind::InvalidOperation, cause.to_string()).with_source(cause)
    })?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let text = style.format(&json, 0);
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    Ok(if is_ascii { escape_non_ascii(&text) } else { text })
}

/// `json` on one line, as `json.dumps` writes it.
pub(crate) fn python_json(json: &Value) -> String {
    Style { indent: None, comma: ", ", colon: ": " }.format(json, 0)
}

struct Style<'a> {
    /// `None` writes everything on one line.
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
}

impl Style<'_> {
    fn format(&self, json: &Value, depth: usize) -> String {
        match json {
            Value::Array(items) if !items.is_empty() => {
                let items = items.iter().map(|item| self.format(item, depth + 1));
                format!("[{}]", self.join(items.collect(), depth))
            }
            Value::Object(entries) if !entries.is_empty() => {
                let entries = entries.iter().map(|(key, value)| {
                    let key = Value::from(key.as_str());
                    format!("{key}{}{}", self.colon, self.format(value, depth + 1))
                });
                format!("{{{}}}", self.join(entries.collect(), depth))
            }
            Value::Number(number) if number.is_f64() => {
                number.as_f64().and_then(with_exponent).unwrap_or_else(|| number.to_string())
            }
            _ => json.to_string(),
        }
    }

    /// The text between the brackets of an array or an object that is `depth` levels deep.
    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let line_break = |depth: usize| match self.indent {
            Some(width) => format!("\n{}", " ".repeat(width * depth)),
            None => String::new(),
        };
        let (inner, outer) = (line_break(depth + 1), line_break(depth));
        format!("{inner}{}{outer}", items.join(&format!("{}{inner}", self.comma)))
    }
}

/// The number as Python writes it, if Python writes it with an exponent.
fn with_exponent(number: f64) -> Option<String> {
    let text = format!("{number:e}");
    let (digits, exponent) = text.split_once('e')?;
    let exponent: i32 = exponent.parse().ok()?;
    (!(-4..16).contains(&exponent)).then(|| format!("{digits}e{exponent:+03}"))
}

fn escape_non_ascii(text: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(escape).collect()
}
