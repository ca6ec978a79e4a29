//! What one JSON record asks to be learnt.

use serde_json::{Map, Value};

use super::json_stream::RawRecord;
use crate::Result;
use crate::console::nearest;

/// A value, or a problem and its mend.
type Checked<T> = std::result::Result<T, String>;
type Object = Map<String, Value>;

const FORMS: &str = "a record has `text`, `prompt` and `completion`, or `messages`";
const ROLES: [&str; 6] = ["system", "user", "assistant", "tool", "developer", "ipython"];
/// The names that other tools' data has, and ours.
const OTHER_NAMES: &[(&str, &str)] = &[
    ("conversations", "messages"),
    ("conversation", "messages"),
    ("instruction", "prompt"),
    ("question", "prompt"),
    ("output", "completion"),
    ("response", "completion"),
    ("answer", "completion"),
    ("from", "role"),
    ("value", "content"),
    ("human", "user"),
    ("gpt", "assistant"),
    ("model", "assistant"),
];

pub(super) enum Record {
    Text(String),
    Completion { prompt: String, completion: String },
    Chat(Chat),
}

pub(super) struct Chat {
    /// Objects with a `role`, and a `content` that is text or null.
    pub messages: Vec<Value>,
    /// The indices of the messages to learn.
    pub answers: Vec<usize>,
    pub tools: Value,
}

impl Record {
    pub fn parse(raw: &RawRecord) -> Result<Self> {
        match serde_json::from_slice(&raw.json) {
            Ok(Value::Object(keys)) => Self::of(keys).map_err(|problem| raw.error(problem)),
            Ok(_) => Err(raw.error(format!("it is not a JSON object; {FORMS}"))),
            Err(cause) => {
                let (line, text) = (raw.line + cause.line().saturating_sub(1), cause.to_string());
                let problem = match text.split(" at line ").next().unwrap_or_default() {
                    "recursion limit exceeded" => {
                        "it is nested past the limit of 128 levels".into()
                    }
                    words => {
                        format!("its JSON is malformed ({words}, at column {})", cause.column())
                    }
                };
                Err(RawRecord { line, json: Vec::new(), ..*raw }.error(problem + "; correct it"))
            }
        }
    }

    fn of(mut keys: Object) -> Checked<Self> {
        // A table of mixed records has nulls in the columns that a row does not use.
        keys.retain(|_, value| !value.is_null());
        let tools = match keys.shift_remove("tools").unwrap_or_default() {
            // Tables keep nested values as text.
            Value::String(text) if text.trim().is_empty() => Value::Null,
            Value::String(text) => serde_json::from_str(&text)
                .map_err(|_| "`tools` is text that is not JSON; give a list")?,
            tools => tools,
        };
        let system = keys.shift_remove("system").filter(|own| own != "");
        if let (Some(system), Some(Value::Array(messages))) = (system, keys.get_mut("messages"))
            && messages.first().is_none_or(|first| first["role"] != "system")
        {
            messages.insert(0, serde_json::json!({"role": "system", "content": system}));
        }
        let mut take = |key: &str| keys.shift_remove(key);
        match (take("messages"), take("prompt"), take("completion"), take("text")) {
            (Some(Value::Array(messages)), ..) => Chat::new(messages, 0, tools).map(Self::Chat),
            (Some(_), ..) => Err("`messages` is not a list; give a list of {role, content}".into()),
            (_, Some(Value::String(prompt)), Some(Value::String(completion)), _) => {
                Ok(Self::Completion { prompt, completion })
            }
            (_, Some(Value::Array(prompt)), Some(Value::Array(completion)), _) => {
                let first_answer = prompt.len();
                Chat::new([prompt, completion].concat(), first_answer, tools).map(Self::Chat)
            }
            (_, Some(_), Some(_), _) => {
                Err("make `prompt` and `completion` both text, or both lists of messages".into())
            }
            (_, Some(_), None, _)
                if keys.keys().any(|key| nearest(key, ["completion"].into_iter()).is_some()) =>
            {
                Err(lacking(&keys, &["completion"], FORMS))
            }
            (.., Some(Value::String(text))) => Ok(Self::Text(text)),
            (.., Some(_)) => Err("`text` is not a string; put it in quotes".into()),
            (_, Some(_), ..) => Err(lacking(&keys, &["completion", "messages"], FORMS)),
            (_, _, Some(_), _) => Err(lacking(&keys, &["prompt"], FORMS)),
            _ => Err(lacking(&keys, &["text", "prompt", "completion", "messages"], FORMS)),
        }
    }
}

impl Chat {
    fn new(mut messages: Vec<Value>, first_answer: usize, tools: Value) -> Checked<Self> {
        let mut answers = Vec::new();
        for (index, message) in messages.iter_mut().enumerate() {
            let is_answer = tidy(message).map_err(|why| format!("message {}: {why}", index + 1))?;
            answers.extend((is_answer && index >= first_answer).then_some(index));
        }
        Ok(Self { messages, answers, tools })
    }
}

/// Checks a message, makes its content one text, and gives whether it is to be learnt.
fn tidy(message: &mut Value) -> Checked<bool> {
    const FORM: &str = "a message has `role` and `content`";
    let keys = message.as_object_mut().ok_or(format!("it is not an object; {FORM}"))?;
    keys.retain(|key, value| key == "content" || !value.is_null());
    let role = keys.get("role").ok_or_else(|| lacking(keys, &["role"], FORM))?;
    let role = role.as_str().ok_or("its `role` is not a string; put it in quotes")?;
    if !ROLES.contains(&role) {
        let known = || format!("the roles are {}", ROLES.join(", "));
        let mend = meant(role, &ROLES).map_or_else(known, |own| format!("did you mean `{own}`?"));
        return Err(format!("`{}` is no role; {mend}", shortened(role)));
    }
    let is_answer =
        role == "assistant" && keys.get("weight").is_none_or(|own| own != 0.0 && own != false);
    match keys.get("content") {
        Some(Value::String(_)) => {}
        Some(Value::Array(parts)) => {
            let texts: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
            let text = texts.ok_or("a part of its `content` is not text; remove it")?;
            keys.insert("content".into(), text.into());
        }
        None | Some(Value::Null) if keys.contains_key("tool_calls") => {}
        None => return Err(lacking(keys, &["content"], FORM)),
        Some(_) => return Err("its `content` is not a string; put it in quotes".into()),
    }
    Ok(is_answer)
}

/// The one of `wanted` that `word` is a misspelling of, or another tool's name for.
fn meant<'a>(word: &str, wanted: &[&'a str]) -> Option<&'a str> {
    let word = shortened(word);
    let ours = OTHER_NAMES.iter().find(|own| own.0 == word).map_or(&*word, |own| own.1);
    nearest(ours, wanted.iter().copied())
}

fn lacking(keys: &Object, wanted: &[&str], form: &str) -> String {
    let mut others = keys.keys().filter(|key| !["role", "content"].contains(&key.as_str()));
    match others.find_map(|key| Some((key, meant(key, wanted)?))) {
        Some((key, own)) => format!("it has `{}`; did you mean `{own}`? ({form})", shortened(key)),
        None if wanted.len() > 2 => format!("it has nothing to learn; {form}"),
        None => format!("it has no `{}`; {form}", wanted[0]),
    }
}

fn shortened(word: &str) -> String {
    word.escape_debug().take(40).collect()
}
