//! A conversation, with its messages in the one form that chat templates read.

use serde_json::{Value, json};

use super::fields::Fields;
use super::{Object, cells, exclusion, tools};
use crate::data::notes::Note;
use crate::messages::{Checked, nearest, shortened};

const FORM: &str = "a message has `role` and `content`";
const ROLES: [&str; 6] = ["system", "user", "assistant", "tool", "developer", "ipython"];
/// The roles of ShareGPT and of OpenAI's older form.
const OTHER_ROLES: &[(&str, &str)] = &[
    ("human", "user"),
    ("gpt", "assistant"),
    ("chatgpt", "assistant"),
    ("bot", "assistant"),
    ("model", "assistant"),
    ("function_call", "assistant"),
    ("function", "tool"),
    ("function_response", "tool"),
    ("observation", "tool"),
];
/// The first that a message has holds its reasoning.
pub(crate) const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

#[derive(Clone, Default)]
pub(crate) struct Conversation {
    /// Objects whose `role` and `content` are text.
    pub messages: Vec<Value>,
    /// The indices of the messages that are targets.
    pub answers: Vec<usize>,
    /// Null if there are none.
    pub tools: Value,
    /// The record's `chat_template_kwargs`.
    pub variables: Object,
    /// Whether the data gave any call's `arguments` as JSON text.
    pub has_text_arguments: bool,
}

impl Conversation {
    /// Takes the `system`, the tools and the variables of the record whose `prompt` this is. No
    /// message is an answer to learn until it is [appended](Self::append).
    pub(super) fn start(fields: &mut Fields, first_message: Option<&Value>) -> Checked<Self> {
        let mut conversation = Self::default();
        let key = if fields.is_filled("tools") { "tools" } else { "functions" };
        conversation.tools = tools::read_tools(key, fields.take(key), fields.notes)?;
        if let Some(variables) = fields.take_unless_blank("chat_template_kwargs") {
            let Value::Object(mut variables) = cells::nested("chat_template_kwargs", variables)?
            else {
                return Err("`chat_template_kwargs` is not an object; give {name: value}".into());
            };
            variables.retain(|_, value| !value.is_null());
            if let Some(tools) = variables.shift_remove("tools") {
                conversation.tools = tools::read_tools("tools", tools, fields.notes)?;
            }
            conversation.variables = variables;
        }
        if let Some(system) = fields.take_unless_blank("system") {
            let is_system =
                |message: &&Value| message["role"] == "system" || message["from"] == "system";
            match first_message.filter(is_system) {
                Some(first) if first["content"] == system || first["value"] == system => {}
                Some(_) => fields.notes.push(Note::unused_key("system")),
                None => {
                    let message = json!({"role": "system", "content": system});
                    conversation.append(fields, vec![message], false)?;
                }
            }
        }
        Ok(conversation)
    }

    /// Checks `messages` and adds them. Their answers are targets if they `are_learnt`.
    pub(super) fn append(
        &mut self,
        fields: &mut Fields,
        messages: Vec<Value>,
        are_learnt: bool,
    ) -> Checked<()> {
        for (number, mut message) in (1..).zip(messages) {
            let is_answer = (self.normalize(&mut message, fields))
                .map_err(|problem| format!("message {number}: {problem}"))?;
            if is_answer && are_learnt {
                if is_empty(&message) {
                    fields.notes.push(Note::EmptyAnswer);
                }
                self.answers.push(self.messages.len());
            }
            self.messages.push(message);
        }
        Ok(())
    }

    /// Returns whether the message is an answer that may be learnt.
    fn normalize(&mut self, message: &mut Value, fields: &mut Fields) -> Checked<bool> {
        let keys = message.as_object_mut().ok_or(format!("it is not an object; {FORM}"))?;
        let unused = fields.columns.apply_to_message(keys);
        fields.notes.extend(unused.iter().map(|key| Note::UnusedMessageKey(shortened(key))));
        for (key, other) in [("role", "from"), ("content", "value")] {
            if keys.get(key).is_none_or(Value::is_null)
                && let Some(value) = keys.shift_remove(other)
            {
                keys.insert(key.into(), value);
            }
        }
        let mut content = keys.get_mut("content").map(Value::take);
        keys.retain(|key, value| key == "content" || !value.is_null());
        if let Some(Value::Array(parts)) = &mut content
            && REASONING_KEYS.iter().all(|key| keys.get(*key).is_none_or(cells::is_blank))
            && let Some(reasoning) = take_reasoning(parts)
        {
            keys.insert("reasoning_content".into(), reasoning.into());
        }

        let given_role = keys.get("role").ok_or_else(|| missing_key(keys, "role", fields))?;
        let given_role = given_role
            .as_str()
            .ok_or("its `role` is not a string; store it as text, which in JSON has quotes")?;
        let (role, is_call) = (standard_role(given_role)?, given_role == "function_call");
        let content = if is_call {
            keys.insert("tool_calls".into(), tools::calls_in_text(content.unwrap_or_default())?);
            None
        } else {
            content
        };
        self.has_text_arguments |= tools::normalize_calls(keys, fields.notes)?;
        alias_reasoning(keys);

        let says_more = keys.contains_key("tool_calls") || keys.contains_key("reasoning_content");
        let content = match content {
            None if !says_more => return Err(missing_key(keys, "content", fields)),
            content => text_of(content.unwrap_or_default(), role)?,
        };
        keys.insert("role".into(), role.into());
        keys.insert("content".into(), content.into());
        let is_answer = role == "assistant";
        Ok(exclusion::may_be_learnt(keys, is_answer, fields.names, fields.notes)? && is_answer)
    }
}

/// Gives a message's reasoning the names that templates read, as transformers does.
fn alias_reasoning(message: &mut Object) {
    let given = || REASONING_KEYS.iter().filter_map(|key| message.get(*key));
    if let Some(reasoning) =
        given().find(|value| !cells::is_blank(value)).or(given().next()).cloned()
    {
        if message.get("thinking").is_none_or(cells::is_blank) {
            message.insert("thinking".into(), reasoning.clone());
        }
        message.insert("reasoning_content".into(), reasoning);
    }
}

/// Takes the parts of a content that are reasoning, and joins their texts.
fn take_reasoning(parts: &mut Vec<Value>) -> Option<String> {
    let text_of = |part: &Value| {
        let text = ["thinking", "reasoning", "text"].iter().find_map(|key| part[key].as_str());
        text.filter(|_| is_reasoning(part)).map(String::from)
    };
    let texts = Vec::from_iter(parts.iter().filter_map(text_of));
    parts.retain(|part| text_of(part).is_none());
    (!texts.is_empty()).then(|| texts.concat())
}

fn is_reasoning(part: &Value) -> bool {
    part["type"] == "thinking" || part["type"] == "reasoning"
}

fn is_empty(answer: &Value) -> bool {
    ["content", "tool_calls", "reasoning_content"].iter().all(|key| cells::is_blank(&answer[key]))
}

fn standard_role(given: &str) -> Checked<&'static str> {
    let role = given.trim().to_lowercase();
    let mut names = ROLES.iter().map(|&role| (role, role)).chain(OTHER_ROLES.iter().copied());
    if let Some((_, standard)) = names.find(|(name, _)| *name == role) {
        return Ok(standard);
    }
    let given = shortened(given);
    Err(match nearest(&given, ROLES.into_iter()) {
        Some(meant) => format!("`{given}` is not a role; did you mean `{meant}`?"),
        None => format!("`{given}` is not a role; the roles are {}", ROLES.join(", ")),
    })
}

fn text_of(content: Value, role: &str) -> Checked<String> {
    let is_result = matches!(role, "tool" | "ipython");
    let parts = content.as_array().map(|parts| {
        parts.iter().map(|part| part["text"].as_str().filter(|_| !is_reasoning(part)))
    });
    match (parts.map(Iterator::collect::<Option<String>>), content.clone()) {
        (Some(Some(text)), _) | (_, Value::String(text)) => Ok(text),
        (_, Value::Null) if is_result || role == "assistant" => Ok(String::new()),
        (_, result) if is_result => Ok(crate::data::chat::python_json(&result)),
        (Some(None), _) => Err("a part of its `content` is not text; remove it".into()),
        (None, other) => cells::text("content", other).map_err(|problem| format!("its {problem}")),
    }
}

fn missing_key(message: &Object, wanted: &'static str, fields: &Fields) -> String {
    let mut others = message.keys().filter(|key| !["role", "content"].contains(&key.as_str()));
    let setting = fields.names.columns;
    match others.find(|key| nearest(&shortened(key), [wanted].into_iter()).is_some()) {
        Some(key) => format!("it has `{}`; did you mean `{wanted}`? ({FORM})", shortened(key)),
        None => {
            format!("it has no `{wanted}`; {FORM}, and {setting} {wanted}=NAME reads another key")
        }
    }
}
