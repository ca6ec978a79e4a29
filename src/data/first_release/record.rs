//! The first release's forms of a record.

use serde_json::{Value, json};

use crate::data::records::{Conversation, Record};

/// `None` if the first release refused it.
pub(crate) fn read_record(json: Value) -> Option<Record> {
    let Value::Object(mut keys) = json else { return None };
    keys.retain(|_, value| !value.is_null());
    let mut take = |key: &str| keys.shift_remove(key);
    let tools = match take("tools").unwrap_or_default() {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => serde_json::from_str(&text).ok()?,
        tools => tools,
    };
    match (take("messages"), take("prompt"), take("completion"), take("text")) {
        (Some(Value::Array(mut messages)), ..) => {
            if let Some(system) = take("system").filter(|system| system != "")
                && messages.first().is_none_or(|first| first["role"] != "system")
            {
                messages.insert(0, json!({"role": "system", "content": system}));
            }
            conversation(messages, 0, tools)
        }
        (None, Some(Value::String(prompt)), Some(Value::String(completion)), _) => {
            Some(Record::Completion { prompt, completion })
        }
        (None, Some(Value::Array(prompt)), Some(Value::Array(completion)), _) => {
            let first_answer = prompt.len();
            conversation([prompt, completion].concat(), first_answer, tools)
        }
        (None, .., Some(Value::String(text))) => Some(Record::Text(text)),
        _ => None,
    }
}

fn conversation(mut messages: Vec<Value>, first_answer: usize, tools: Value) -> Option<Record> {
    let mut answers = Vec::new();
    for (index, message) in messages.iter_mut().enumerate() {
        let keys = message.as_object_mut()?;
        keys.retain(|key, value| key == "content" || !value.is_null());
        let has_weight = keys.get("weight").is_none_or(|weight| weight != 0.0 && weight != false);
        if keys.get("role")? == "assistant" && has_weight && index >= first_answer {
            answers.push(index);
        }
        if let Some(Value::Array(parts)) = keys.get("content") {
            let text: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
            keys.insert("content".into(), text?.into());
        }
    }
    Some(Record::Chat(Conversation { messages, answers, tools, ..Conversation::default() }))
}
