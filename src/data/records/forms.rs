//! The forms of a record: a text, a prompt with its completion, a conversation, an instruction.

use serde_json::{Value, json};

use super::fields::Fields;
use super::{Columns, Conversation, Preference, cells, exclusion};
use crate::data::notes::Note;
use crate::messages::{Checked, SettingNames};

const FORMS: &str =
    "a record has `text`, `messages`, `prompt` and `completion`, or `instruction` and `output`";

pub(crate) enum Record {
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    Chat(Conversation),
    Preference(Preference),
    /// The data marks it as not to be learnt.
    Excluded,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Messages,
    Completion,
    Instruction,
    Text,
}

impl Form {
    fn keys(self) -> &'static [&'static str] {
        match self {
            Self::Messages => &["messages"],
            Self::Completion => &["prompt", "completion"],
            Self::Instruction => &["instruction", "output"],
            Self::Text => &["text"],
        }
    }
}

/// Decides what records mean.
pub(crate) struct RecordReader<'a> {
    pub columns: &'a Columns,
    pub names: SettingNames,
    /// Whether every record must be a preference pair.
    pub wants_preferences: bool,
    pub has_chat_template: bool,
}

impl RecordReader<'_> {
    /// Adds to `notes` what the record has and the run will not use.
    pub fn read(&self, json: Value, notes: &mut Vec<Note>) -> Checked<Record> {
        let Value::Object(keys) = json else {
            return Err(format!("it is not a JSON object; {FORMS}"));
        };
        let mut fields = Fields::new(keys, self.columns, self.names, notes);
        let form = (!self.wants_preferences).then(|| self.form_of(&fields)).transpose()?;
        let has_class = form == Some(Form::Text);
        if let Some(key) = exclusion::key_that_excludes_record(
            &mut fields.keys,
            has_class,
            self.names,
            fields.notes,
        )? {
            notes.push(Note::ExcludedRecord(key));
            return Ok(Record::Excluded);
        }
        let record = match form {
            None => Record::Preference(Preference::read(&mut fields)?),
            Some(Form::Text) => Record::Text(read_text(&mut fields)?),
            Some(Form::Completion) => read_completion(&mut fields)?,
            Some(Form::Messages) => Record::Chat(read_messages(&mut fields)?),
            Some(Form::Instruction) => Record::Chat(read_instruction(&mut fields)?),
        };
        if matches!(&record, Record::Chat(chat) if chat.answers.is_empty()) {
            refuse_preferences(&fields)?;
        }
        fields.finish();
        Ok(record)
    }

    /// The first form whose keys the record has. One that the user named comes before the others,
    /// and one whose cells are all empty after them.
    fn form_of(&self, fields: &Fields) -> Checked<Form> {
        // Alpaca often has its instruction and its output once more, joined as a `text`.
        let mut forms = match self.has_chat_template {
            true => [Form::Messages, Form::Completion, Form::Instruction, Form::Text],
            false => [Form::Messages, Form::Completion, Form::Text, Form::Instruction],
        };
        let is_named = |form: &Form| form.keys().iter().any(|key| self.columns.names(key));
        let is_filled = |form: &Form| form.keys().iter().any(|key| fields.is_filled(key));
        let is_whole = |form: &Form| form.keys().iter().all(|key| fields.is_filled(key));
        forms.sort_by_key(|form| (!is_filled(form), !is_named(form), !is_whole(form)));
        let found = forms.into_iter().find(|form| form.keys().iter().all(|key| fields.has(key)));
        // A misspelt key must not make a lesser form pass for the record's.
        let misspelt = fields.has("prompt").then(|| fields.misspelling_of(Form::Completion.keys()));
        let lacks_named_form = forms.iter().any(is_named) && !found.as_ref().is_some_and(is_named);
        match found {
            Some(Form::Text) if lacks_named_form => {}
            Some(Form::Text) if misspelt.flatten().is_some() => {}
            Some(form) if is_filled(&form) || !forms.iter().any(is_filled) => return Ok(form),
            _ => {}
        }
        refuse_preferences(fields)?;
        let all_keys = Vec::from_iter(forms.iter().flat_map(|form| form.keys()).copied());
        for key in &all_keys {
            let checked = self.columns.check_any_is_present(key, &fields.keys);
            checked.map_err(|problem| format!("{problem}; {}", fields.advice()))?;
        }
        Err(match fields.misspelling_of(&all_keys) {
            Some((key, meant)) => format!("it has `{key}`; did you mean `{meant}`? ({FORMS})"),
            None => format!("it has nothing to learn: {FORMS}; {}", fields.advice()),
        })
    }
}

fn refuse_preferences(fields: &Fields) -> Checked<()> {
    if !(fields.is_filled("chosen") && fields.is_filled("rejected")) {
        return Ok(());
    }
    let SettingNames { preferences, columns, .. } = fields.names;
    let has_messages = matches!(cells::messages_in("chosen", &fields.keys["chosen"]), Ok(Some(_)));
    let key = match (fields.has("prompt"), fields.has("instruction")) {
        (true, _) => "completion",
        _ if has_messages => "messages",
        (_, true) => "output",
        _ => "text",
    };
    Err(format!(
        "it is a preference pair; use {preferences}, or learn the better answers alone with \
         {columns} {key}=chosen"
    ))
}

fn read_text(fields: &mut Fields) -> Checked<String> {
    match fields.take("text") {
        Value::String(text) => Ok(text),
        _ => Err("`text` is not a string; store it as text, which in JSON has quotes".into()),
    }
}

fn read_messages(fields: &mut Fields) -> Checked<Conversation> {
    let messages = cells::list(fields.name_in_data("messages"), fields.take("messages"))?;
    let mut conversation = Conversation::start(fields, messages.first())?;
    conversation.append(fields, messages, true)?;
    Ok(conversation)
}

fn read_completion(fields: &mut Fields) -> Checked<Record> {
    let (prompt, completion) = (fields.take("prompt"), fields.take("completion"));
    let prompt_messages = cells::messages_in("prompt", &prompt)?;
    // A text that looks like messages may well be the answer to a prompt that is text.
    let completion_messages = match prompt_messages.is_none() && completion.is_string() {
        true => None,
        false => cells::messages_in("completion", &completion)?,
    };
    if prompt_messages.is_none() && completion_messages.is_none() {
        let (prompt, completion) =
            (cells::text("prompt", prompt)?, cells::text("completion", completion)?);
        if completion.trim().is_empty() {
            fields.notes.push(Note::EmptyAnswer);
        }
        return Ok(Record::Completion { prompt, completion });
    }
    let completion = completion_messages.unwrap_or_else(|| vec![turn("assistant", completion)]);
    let prompt = match prompt_messages {
        Some(messages) => messages,
        None => prompt_before(&completion, prompt, fields),
    };
    let mut conversation = Conversation::start(fields, prompt.iter().chain(&completion).next())?;
    conversation.append(fields, prompt, false)?;
    conversation.append(fields, completion, true)?;
    Ok(Record::Chat(conversation))
}

/// The messages that the text `prompt` adds before `messages`, which may start with their own.
pub(super) fn prompt_before(messages: &[Value], prompt: Value, fields: &mut Fields) -> Vec<Value> {
    let says = |message: &Value, keys: [&str; 2], wanted: &Value| {
        keys.iter().any(|key| message[key] == *wanted)
    };
    let is_question = |message: &Value| {
        ["user", "human"].iter().any(|role| says(message, ["role", "from"], &json!(role)))
    };
    if !messages.iter().any(is_question) {
        return vec![turn("user", prompt)];
    }
    if !messages.iter().any(|message| says(message, ["content", "value"], &prompt)) {
        fields.notes.push(Note::unused_key("prompt"));
    }
    Vec::new()
}

fn read_instruction(fields: &mut Fields) -> Checked<Conversation> {
    let mut messages = instruction_turns(fields)?;
    messages.push(turn("assistant", fields.take_text("output")?.into()));
    let mut conversation = Conversation::start(fields, None)?;
    conversation.append(fields, messages, true)?;
    Ok(conversation)
}

/// Alpaca's and Dolly's turns before the answer: any `history`, and then the instruction with its input.
pub(super) fn instruction_turns(fields: &mut Fields) -> Checked<Vec<Value>> {
    let mut turns = Vec::new();
    for exchange in cells::list("history", fields.take("history"))? {
        let Some([question, answer]) = exchange.as_array().map(Vec::as_slice) else {
            return Err("`history` is not a list of [question, answer]; correct it".into());
        };
        turns.extend([turn("user", question.clone()), turn("assistant", answer.clone())]);
    }
    let mut parts = Vec::new();
    for key in ["instruction", "input"] {
        if fields.is_filled(key) {
            parts.push(fields.take_text(key)?);
        }
    }
    turns.push(turn("user", parts.join("\n\n").into()));
    Ok(turns)
}

pub(super) fn turn(role: &str, content: Value) -> Value {
    json!({"role": role, "content": content})
}
