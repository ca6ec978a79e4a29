//! Tools and tool calls, in the form that chat templates expect.

use serde_json::{Value, json};

use super::{Object, cells};
use crate::data::notes::Note;
use crate::messages::Checked;

/// The part of a tool or a call that has its `name`.
fn function_of(item: &Value) -> &Value {
    item.get("function").unwrap_or(item)
}

pub(crate) fn function_of_mut(item: &mut Value) -> &mut Value {
    if item.get("function").is_some() { &mut item["function"] } else { item }
}

/// A record's tools as a list, or null if it has none.
pub(super) fn read_tools(key: &str, tools: Value, notes: &mut Vec<Note>) -> Checked<Value> {
    let tools = match cells::nested(key, tools)? {
        tools if cells::is_blank(&tools) => return Ok(Value::Null),
        Value::Array(tools) => tools,
        other => return Ok(other),
    };
    // A table keeps tools with different parameters as texts.
    let parse = |tool: Value| match tool.as_str().map(serde_json::from_str) {
        Some(Ok(parsed @ Value::Object(_))) => parsed,
        _ => tool,
    };
    let tools = Vec::from_iter(tools.into_iter().map(parse));
    for tool in &tools {
        let parameters = &function_of(tool)["parameters"]["properties"];
        notes.extend(std::iter::repeat_n(Note::NullToolParameter, count_nulls(parameters)));
    }
    Ok(tools.into())
}

/// Leaves `message` with a list of calls whose `arguments` are objects, or with no `tool_calls`.
/// Returns whether any arguments were JSON text.
pub(super) fn normalize_calls(message: &mut Object, notes: &mut Vec<Note>) -> Checked<bool> {
    let mut calls =
        cells::list("tool_calls", message.shift_remove("tool_calls").unwrap_or_default())?;
    // OpenAI's older form has one call.
    let function = message.shift_remove("function_call").unwrap_or_default();
    if !cells::is_blank(&function) {
        calls.push(as_call(cells::nested("function_call", function)?));
    }
    let mut has_text_arguments = false;
    for call in &mut calls {
        *call = cells::nested("tool_calls", call.take())?;
        let not_a_call =
            "a tool call has no `name`; give {\"function\": {\"name\", \"arguments\"}}";
        call.as_object_mut().ok_or(not_a_call)?.retain(|_, value| !value.is_null());
        let function = function_of_mut(call);
        if !function["name"].is_string() {
            return Err(not_a_call.into());
        }
        let Some(arguments) = function.get_mut("arguments") else { continue };
        has_text_arguments |= arguments.is_string();
        *arguments = match cells::nested("arguments", arguments.take())? {
            Value::Null => json!({}),
            parsed => parsed,
        };
        notes.extend(std::iter::repeat_n(Note::NullArgument, count_nulls(arguments)));
    }
    if !calls.is_empty() {
        message.insert("tool_calls".into(), calls.into());
    }
    Ok(has_text_arguments)
}

/// The calls of a ShareGPT `function_call` turn, whose text is one function or a list of them.
pub(super) fn calls_in_text(text: Value) -> Checked<Value> {
    Ok(match cells::nested("value", text)? {
        Value::Array(functions) => functions.into_iter().map(as_call).collect(),
        function => json!([as_call(function)]),
    })
}

fn as_call(function: Value) -> Value {
    json!({"type": "function", "function": function})
}

fn count_nulls(object: &Value) -> usize {
    object.as_object().map_or(0, |entries| entries.values().filter(|value| value.is_null()).count())
}
