//! The forms of a JSON record: a text, a prompt with its completion, or a conversation.

use serde_json::{Map, Value};

use crate::Result;
use crate::data::formats::RawRecord;
use crate::messages::{Checked, nearest};

type Object = Map<String, Value>;

const FORMS: &str = "a record has `text`, `prompt` and `completion`, or `messages`";
const ROLES: [&str; 6] = ["system", "user", "assistant", "tool", "developer", "ipython"];
/// Keys and roles that other tools' data has, each with the name that is expected here.
const ALIASES: &[(&str, &str)] = &[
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

pub(crate) enum Record {
    Text(String),
    Completion { prompt: String, completion: String },
    Chat(Conversation),
}

pub(crate) struct Conversation {
    /// Objects with a `role`, and a `content` that is text or null.
    pub messages: Vec<Value>,
    /// The indices of the messages that are targets.
    pub answers: Vec<usize>,
    pub tools: Value,
}

impl Record {
    pub fn parse(raw: &RawRecord) -> Result<Self> {
        match raw.parse()? {
            Value::Object(keys) => Self::from_keys(keys).map_err(|problem| raw.error(problem)),
            _ => Err(raw.error(format!("it is not a JSON object; {FORMS}"))),
        }
    }

    fn from_keys(mut keys: Object) -> Checked<Self> {
        // A table of mixed records has nulls in the columns that a row does not use.
        keys.retain(|_, value| !value.is_null());
        let tools = match keys.shift_remove("tools").unwrap_or_default() {
            // Tables keep nested values as text.
            Value::String(text) if text.trim().is_empty() => Value::Null,
            Value::String(text) => serde_json::from_str(&text)
                .map_err(|_| "`tools` is text that is not JSON; give a list")?,
            tools => tools,
        };
        let system = keys.shift_remove("system").filter(|system| system != "");
        if let (Some(system), Some(Value::Array(messages))) = (system, keys.get_mut("messages"))
            && messages.first().is_none_or(|first| first["role"] != "system")
        {
            messages.insert(0, serde_json::json!({"role": "system", "content": system}));
        }
        let mut take = |key: &str| keys.shift_remove(key);
        match (take("messages"), take("prompt"), take("completion"), take("text")) {
            (Some(Value::Array(messages)), ..) => {
                Conversation::new(messages, 0, tools).map(Self::Chat)
            }
            (Some(_), ..) => Err("`messages` is not a list; give a list of {role, content}".into()),
            (_, Some(Value::String(prompt)), Some(Value::String(completion)), _) => {
                Ok(Self::Completion { prompt, completion })
            }
            (_, Some(Value::Array(prompt)), Some(Value::Array(completion)), _) => {
                let first_answer = prompt.len();
                Conversation::new([prompt, completion].concat(), first_answer, tools)
                    .map(Self::Chat)
            }
            (_, Some(_), Some(_), _) => {
                Err("make `prompt` and `completion` both text, or both lists of messages".into())
            }
            (_, Some(_), None, _)
                if keys.keys().any(|key| nearest(key, ["completion"].into_iter()).is_some()) =>
            {
                Err(missing_key(&keys, &["completion"], FORMS))
            }
            (.., Some(Value::String(text))) => Ok(Self::Text(text)),
            (.., Some(_)) => Err("`text` is not a string; put it in quotes".into()),
            (_, Some(_), ..) => Err(missing_key(&keys, &["completion", "messages"], FORMS)),
            (_, _, Some(_), _) => Err(missing_key(&keys, &["prompt"], FORMS)),
            _ => Err(missing_key(&keys, &["text", "prompt", "completion", "messages"], FORMS)),
        }
    }
}

impl Conversation {
    fn new(mut messages: Vec<Value>, first_answer: usize, tools: Value) -> Checked<Self> {
        let mut answers = Vec::new();
        for (index, message) in messages.iter_mut().enumerate() {
            let is_answer = normalize_message(message)
                .map_err(|problem| format!("message {}: {problem}", index + 1))?;
            if is_answer && index >= first_answer {
                answers.push(index);
            }
        }
        Ok(Self { messages, answers, tools })
    }
}

/// Checks a message and joins the parts of its content. Returns whether it is an answer to learn.
fn normalize_message(message: &mut Value) -> Checked<bool> {
    const FORM: &str = "a message has `role` and `content`";
    let keys = message.as_object_mut().ok_or(format!("it is not an object; {FORM}"))?;
    keys.retain(|key, value| key == "content" || !value.is_null());
    let role = keys.get("role").ok_or_else(|| missing_key(keys, &["role"], FORM))?;
    let role = role.as_str().ok_or("its `role` is not a string; put it in quotes")?;
    if !ROLES.contains(&role) {
        let hint = match suggestion(role, &ROLES) {
            Some(role) => format!("did you mean `{role}`?"),
            None => format!("the roles are {}", ROLES.join(", ")),
        };
        return Err(format!("`{}` is not a role; {hint}", shortened(role)));
    }
    let has_weight = keys.get("weight").is_none_or(|weight| weight != 0.0 && weight != false);
    let is_answer = role == "assistant" && has_weight;
    match keys.get("content") {
        Some(Value::String(_)) => {}
        Some(Value::Array(parts)) => {
            let texts: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
            let text = texts.ok_or("a part of its `content` is not text; remove it")?;
            keys.insert("content".into(), text.into());
        }
        None | Some(Value::Null) if keys.contains_key("tool_calls") => {}
        None => return Err(missing_key(keys, &["content"], FORM)),
        Some(_) => return Err("its `content` is not a string; put it in quotes".into()),
    }
    Ok(is_answer)
}

/// The one of `wanted` that `word` is a misspelling of, or another tool's name for.
fn suggestion<'a>(word: &str, wanted: &[&'a str]) -> Option<&'a str> {
    let word = shortened(word);
    let alias = ALIASES.iter().find(|(alias, _)| *alias == word);
    let word = alias.map_or(word.as_str(), |(_, expected)| expected);
    nearest(word, wanted.iter().copied())
}

/// The problem with an object that has none of the `wanted` keys.
fn missing_key(keys: &Object, wanted: &[&str], form: &str) -> String {
    let mut others = keys.keys().filter(|key| !["role", "content"].contains(&key.as_str()));
    match others.find_map(|key| Some((key, suggestion(key, wanted)?))) {
        Some((key, meant)) => {
            format!("it has `{}`; did you mean `{meant}`? ({form})", shortened(key))
        }
        None if wanted.len() > 2 => format!("it has nothing to learn; {form}"),
        None => format!("it has no `{}`; {form}", wanted[0]),
    }
}

fn shortened(word: &str) -> String {
    word.escape_debug().take(40).collect()
}
