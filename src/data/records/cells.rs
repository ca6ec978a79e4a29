//! Values that a table has saved as text.

use serde_json::Value;

use crate::messages::Checked;

/// Whether a value says nothing, as in a column that a table's row does not use.
pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.values().all(Value::is_null),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Whether `value` is a list, or text that starts like one.
pub(super) fn is_list(value: &Value) -> bool {
    value.is_array() || value.as_str().is_some_and(|text| text.trim_start().starts_with('['))
}

/// The value of `key`, which must be a list or an object, or the JSON of one. Blank text is null.
pub(super) fn nested(key: &str, value: Value) -> Checked<Value> {
    let Value::String(text) = &value else { return Ok(value) };
    if text.trim().is_empty() {
        return Ok(Value::Null);
    }
    serde_json::from_str(text).map_err(|cause| {
        if text.contains("{'") {
            return written_by_python(key);
        }
        format!("`{key}` is text that is not JSON ({cause}); correct it")
    })
}

/// Like [`nested`], for a list. Null is an empty one.
pub(super) fn list(key: &str, value: Value) -> Checked<Vec<Value>> {
    match nested(key, value)? {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) => Ok(items),
        _ => Err(format!("`{key}` is not a list; put it in square brackets")),
    }
}

/// The messages in a `key` that may also hold plain text. One message counts as a list of one.
pub(super) fn messages_in(key: &str, value: &Value) -> Checked<Option<Vec<Value>>> {
    const MESSAGE_KEYS: [&str; 4] = ["role", "content", "from", "value"];
    let text = match value {
        Value::Array(messages) => return Ok(Some(messages.clone())),
        Value::Object(_) => return Ok(Some(vec![value.clone()])),
        Value::String(text) => text.trim_start(),
        _ => return Ok(None),
    };
    if MESSAGE_KEYS.iter().any(|first| text.starts_with(&format!("[{{'{first}': "))) {
        return Err(written_by_python(key));
    }
    let has_speaker = |item: &Value| item["role"].is_string() || item["from"].is_string();
    let items = serde_json::from_str::<Vec<Value>>(text).ok();
    Ok(items.filter(|items| !items.is_empty() && items.iter().all(has_speaker)))
}

/// The value of `key` as text. A table may hold an answer such as `42` as a number.
pub(super) fn text(key: &str, value: Value) -> Checked<String> {
    match value {
        Value::String(text) => Ok(text),
        // A larger one has already lost digits.
        Value::Number(number) if !number.is_f64() || number.as_f64().map(f64::abs) < Some(1e15) => {
            Ok(number.to_string())
        }
        _ => Err(format!("`{key}` is not a string; store it as text, which in JSON has quotes")),
    }
}

/// A number or a flag as a number, where true is 1.
pub(super) fn number(value: &Value) -> Option<f64> {
    match value {
        Value::Number(number) => number.as_f64(),
        Value::String(text) if flag(value).is_none() => text.trim().parse().ok(),
        _ => flag(value).map(f64::from),
    }
}

pub(super) fn flag(value: &Value) -> Option<bool> {
    match value {
        Value::Bool(flag) => Some(*flag),
        Value::String(text) => match text.trim().to_lowercase().as_str() {
            "true" => Some(true),
            "false" => Some(false),
            _ => None,
        },
        _ => None,
    }
}

fn written_by_python(key: &str) -> String {
    format!("`{key}` is a Python value saved as text; write it with `json.dumps`, or use Parquet")
}
