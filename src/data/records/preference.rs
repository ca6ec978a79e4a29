//! A record with a prompt, a better answer and a worse one.

use serde_json::Value;

use super::fields::Fields;
use super::forms::{instruction_turns, prompt_before, turn};
use super::{Conversation, cells};
use crate::messages::Checked;

const FORM: &str = "a preference pair has `prompt`, `chosen` and `rejected`";
const SIDES: [&str; 2] = ["chosen", "rejected"];

/// In each array, the chosen answer comes first.
pub(crate) enum Preference {
    Texts {
        prompt: String,
        answers: [String; 2],
    },
    /// Each conversation starts with the same `prompt_len` messages.
    Chats {
        prompt_len: usize,
        conversations: Box<[Conversation; 2]>,
    },
}

impl Preference {
    pub(super) fn read(fields: &mut Fields) -> Checked<Self> {
        if let Some(absent) = SIDES.iter().find(|key| !fields.has(key)) {
            return Err(format!("it has no `{absent}`: {FORM}; {}", fields.advice()));
        }
        let answers = SIDES.map(|key| fields.take(key));
        let [chosen, rejected] = [0, 1].map(|side| cells::messages_in(SIDES[side], &answers[side]));
        let answer_messages = match (chosen?, rejected?) {
            (Some(chosen), Some(rejected)) => Some([chosen, rejected]),
            _ if answers.iter().any(|answer| answer.is_array() || answer.is_object()) => {
                return Err("make `chosen` and `rejected` both text, or both messages".into());
            }
            _ => None,
        };
        let (prompt, answers) = match (prompt_messages(fields, &answer_messages)?, answer_messages)
        {
            (None, None) => return Self::of_texts(fields, answers),
            (prompt, Some(answers)) => (prompt.unwrap_or_default(), answers),
            (Some(prompt), None) => (prompt, answers.map(|text| vec![turn("assistant", text)])),
        };
        Self::of_messages(fields, prompt, answers)
    }

    fn of_texts(fields: &mut Fields, [chosen, rejected]: [Value; 2]) -> Checked<Self> {
        let (chosen, rejected) =
            (cells::text("chosen", chosen)?, cells::text("rejected", rejected)?);
        if fields.is_filled("prompt") {
            return Ok(Self::Texts {
                prompt: fields.take_text("prompt")?,
                answers: [chosen, rejected],
            });
        }
        let shared = crate::data::chat::common_prefix(&chosen, &rejected);
        // The space before the first word that differs belongs to that word.
        let prompt = shared.strip_suffix(' ').unwrap_or(shared).to_owned();
        if prompt.is_empty() {
            return Err(no_prompt(fields));
        }
        let answers = [chosen, rejected].map(|whole| whole[prompt.len()..].to_owned());
        Ok(Self::Texts { prompt, answers })
    }

    fn of_messages(
        fields: &mut Fields,
        mut prompt: Vec<Value>,
        mut answers: [Vec<Value>; 2],
    ) -> Checked<Self> {
        if prompt.is_empty() {
            let [chosen, rejected] = &answers;
            let shared = chosen.iter().zip(rejected).take_while(|(a, b)| a == b).count();
            // Equal sides keep their last message as their answer.
            let shared = shared.min(chosen.len().min(rejected.len()).saturating_sub(1));
            prompt = chosen[..shared].to_vec();
            answers = answers.map(|whole| whole[shared..].to_vec());
        }
        if prompt.is_empty() {
            return Err(no_prompt(fields));
        }
        let mut start = Conversation::start(fields, prompt.first())?;
        start.append(fields, prompt, false)?;
        let prompt_len = start.messages.len();
        let mut conversations = [start.clone(), start];
        for ((conversation, messages), key) in conversations.iter_mut().zip(answers).zip(SIDES) {
            conversation.append(fields, messages, true).map_err(|why| format!("`{key}`: {why}"))?;
            let own = &conversation.messages[prompt_len..];
            if own.iter().filter(|message| message["role"] == "assistant").count()
                > conversation.answers.len()
            {
                return Err(format!(
                    "`{key}` has an answer that is marked as not to be learnt, but DPO weighs all \
                     that follows the prompt; remove the mark, or the pair"
                ));
            }
            if conversation.answers.first() != Some(&prompt_len) {
                return Err(format!(
                    "`{key}` does not go on from the prompt with an answer to learn; give both \
                     sides the same messages up to the `assistant`'s"
                ));
            }
        }
        Ok(Self::Chats { prompt_len, conversations: conversations.into() })
    }
}

/// The prompt, if it is messages or if the `answers` are. It is empty if they hold it themselves.
fn prompt_messages(
    fields: &mut Fields,
    answers: &Option<[Vec<Value>; 2]>,
) -> Checked<Option<Vec<Value>>> {
    let chosen = answers.as_ref().map(|[chosen, _]| chosen);
    if let Some(prompt) = fields.keys.get("prompt").filter(|_| fields.is_filled("prompt")) {
        return Ok(match (cells::messages_in("prompt", prompt)?, chosen) {
            (None, None) => None,
            (None, Some(chosen)) => Some(prompt_before(chosen, fields.take("prompt"), fields)),
            (Some(messages), _) => {
                fields.take("prompt");
                let is_repeated = chosen.is_some_and(|chosen| chosen.starts_with(&messages));
                Some(if is_repeated { Vec::new() } else { messages })
            }
        });
    }
    // A chosen side of several messages has its own prompt.
    if chosen.is_some_and(|chosen| chosen.len() > 1) {
        return Ok(None);
    }
    if fields.is_filled("messages") {
        return cells::list(fields.name_in_data("messages"), fields.take("messages")).map(Some);
    }
    fields.is_filled("instruction").then(|| instruction_turns(fields)).transpose()
}

fn no_prompt(fields: &Fields) -> String {
    format!("it has no prompt, and its answers share no start: {FORM}; {}", fields.advice())
}
