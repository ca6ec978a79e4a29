//! `--prompts`: a line of JSON for each prompt of a file.

use serde_json::{Value, json};

use super::prompts::{Entry, Prompt, PromptsFile};
use super::writer::{Ending, Writer};
use super::{Options, is_still_read};
use crate::Result;
use crate::cli::console::{note, show_text};
use crate::data::Message;
use crate::units::counted;

pub(super) fn answer_all(options: &Options, writer: &Writer, file: &PromptsFile) -> Result<()> {
    // A long batch should not fail on its last prompt.
    for entry in &file.entries {
        writer.encode(&prompt_of(entry, options)).map_err(|error| file.error_at(entry, error))?;
    }
    let answered = file.entries.iter().filter(|entry| entry.had_answer).count();
    if answered > 0 {
        let chats = counted(answered, "conversation");
        note(format!("note: the model does not see the answer at the end of {chats}"));
    }
    let mut cut_short = 0;
    for (index, entry) in file.entries.iter().enumerate() {
        let written = writer.write(&prompt_of(entry, options), options.sampling(index), |_| true);
        let (text, ending) = written?;
        cut_short += usize::from(ending != Ending::Stop);
        let mut record = entry.record.clone();
        record.insert("generated_text".into(), text.into());
        record.insert("finish_reason".into(), json!(ending));
        if !is_still_read(show_text(&format!("{}\n", Value::Object(record))))? {
            return Ok(());
        }
    }
    if cut_short > 0 {
        let texts = counted(file.entries.len(), "text");
        note(format!("note: a limit cut {cut_short} of {texts} short; `finish_reason` names it"));
    }
    Ok(())
}

/// With `--chat` a text is the user's message. A conversation's own system message wins over `--system`.
fn prompt_of(entry: &Entry, options: &Options) -> Prompt {
    let mut messages = match &entry.prompt {
        Prompt::Text(text) if options.chat => vec![Message::user(text)],
        Prompt::Text(_) => return entry.prompt.clone(),
        Prompt::Chat(messages) => messages.clone(),
    };
    if let Some(system) = &options.system
        && messages.iter().all(|message| message.role != "system")
    {
        messages.insert(0, Message::system(system));
    }
    Prompt::Chat(messages)
}
