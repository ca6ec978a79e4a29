//! Turns a record into tokens, and marks the targets among them.

use std::ops::Range;

use serde_json::Value;

use super::options::Reading;
use crate::Result;
use crate::data::cache::RecordKind;
use crate::data::formats::RawRecord;
use crate::data::notes::Note;
use crate::data::records::{Columns, Conversation, Preference, Record, RecordReader};
use crate::data::tokenizer::Token;
use crate::data::{ChatTemplate, Tokenizer, Tokens, first_release};
use crate::messages::{Checked, SettingNames};
use crate::models::Vocabulary;
use crate::text_file::Problem;

/// Raise this whenever the same records could give other tokens or notes.
const VERSION: u64 = 3;
const NOT_OF_FIRST_RELEASE: &str = "the run to resume cannot have read it";

/// A tokenizer, with the template and the special tokens that frame a record.
pub(super) struct Encoder<'a> {
    pub tokenizer: &'a Tokenizer,
    reading: Reading,
    reader: RecordReader<'a>,
    /// Only a conversation needs the template, so an error here waits for the first one.
    template: Result<ChatTemplate>,
    first_release_template: Option<first_release::Template>,
    start_tokens: Vec<u32>,
    pub end_token: Option<u32>,
}

pub(super) struct EncodedRecord {
    /// One for most records, two for a preference pair, and none for a record that is excluded.
    pub sequences: Vec<(Tokens, RecordKind)>,
    pub notes: Vec<Note>,
}

impl<'a> Encoder<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        vocabulary: Option<&Vocabulary>,
        reading: Reading,
        columns: &'a Columns,
        names: SettingNames,
    ) -> Result<Self> {
        let template = ChatTemplate::with_setting_names(tokenizer, names);
        let is_first_release = reading == Reading::FirstRelease;
        let mut model_ends = vocabulary.into_iter().flat_map(|vocabulary| vocabulary.ends.clone());
        let is_usable = |id: &u32| is_first_release || tokenizer.ordinary_text(*id).is_none();
        Ok(Self {
            reader: RecordReader {
                columns,
                names,
                wants_preferences: reading == Reading::Preferences,
                has_chat_template: template.is_ok(),
            },
            first_release_template: is_first_release
                .then(|| first_release::Template::new(tokenizer))
                .flatten(),
            start_tokens: tokenizer.start_tokens()?,
            end_token: tokenizer
                .eos_token()
                .filter(is_usable)
                .or_else(|| model_ends.find(is_usable)),
            tokenizer,
            reading,
            template,
        })
    }

    /// A text that differs between encoders that could give other tokens.
    pub fn cache_key(&self) -> String {
        let files = self.tokenizer.files().attachments();
        let hashes =
            files.iter().map(|(name, content)| (name, content.len(), crc32fast::hash(content)));
        let settings = (VERSION, self.reading, self.reader.columns, self.end_token);
        format!("{settings:?} {:?}", Vec::from_iter(hashes))
    }

    pub fn encode(&self, raw: &RawRecord) -> Result<EncodedRecord> {
        let mut notes = Vec::new();
        let whole = |tokens| vec![(tokens, RecordKind::Whole)];
        let sequences = match self.read(raw.parse()?, &mut notes).map_err(|why| raw.error(why))? {
            Record::Excluded => Vec::new(),
            Record::Text(text) => {
                let is_blank = text.trim().is_empty();
                let tokens = if is_blank { Tokens::empty() } else { self.encode_framed(&text, 0)? };
                vec![(tokens, RecordKind::Splittable)]
            }
            Record::Completion { prompt, completion } => {
                whole(self.encode_framed(&format!("{prompt}{completion}"), prompt.len())?)
            }
            Record::Chat(conversation) if conversation.answers.is_empty() => whole(Tokens::empty()),
            Record::Chat(conversation) => {
                whole(self.encode_chat(raw, &conversation, &mut notes)?)
            }
            Record::Preference(pair) => {
                let [chosen, rejected] = self.encode_pair(raw, &pair, &mut notes)?;
                notes.extend((chosen == rejected).then_some(Note::EqualAnswers));
                vec![(chosen, RecordKind::Chosen), (rejected, RecordKind::Rejected)]
            }
        };
        Ok(EncodedRecord { sequences, notes })
    }

    fn read(&self, json: Value, notes: &mut Vec<Note>) -> Checked<Record> {
        match self.reading {
            Reading::FirstRelease => {
                first_release::read_record(json).ok_or(NOT_OF_FIRST_RELEASE.into())
            }
            Reading::Samples | Reading::Preferences => self.reader.read(json, notes),
        }
    }

    fn template(&self, raw: &RawRecord) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(|error| raw.error(error).with_source(error.clone()))
    }

    fn encode_chat(
        &self,
        raw: &RawRecord,
        conversation: &Conversation,
        notes: &mut Vec<Note>,
    ) -> Result<Tokens> {
        let rendered = match &self.first_release_template {
            Some(template) => {
                template.render_with_targets(conversation).ok_or(NOT_OF_FIRST_RELEASE.into())
            }
            None => self.template(raw)?.render_with_targets(conversation, notes),
        };
        let rendered = rendered.map_err(|problem| problem.into_error(|text| raw.error(text)))?;
        self.encode_with_targets(&rendered.text, &rendered.targets)
    }

    /// As in TRL, the targets of both sides are all that follows the tokens that both share with
    /// the prompt.
    fn encode_pair(
        &self,
        raw: &RawRecord,
        pair: &Preference,
        notes: &mut Vec<Note>,
    ) -> Result<[Tokens; 2]> {
        let mut sides = [Vec::new(), Vec::new()];
        let prompt_ids = match pair {
            Preference::Texts { prompt, answers } => {
                for (ids, answer) in sides.iter_mut().zip(answers) {
                    ids.extend(self.encode_framed(&format!("{prompt}{answer}"), 0)?.ids());
                }
                self.tokenizer.encode_prompt(prompt)?
            }
            Preference::Chats { prompt_len, conversations } => {
                let template = self.template(raw)?;
                let in_record = |problem: Problem| problem.into_error(|text| raw.error(text));
                let mut side_notes = [Vec::new(), Vec::new()];
                for ((ids, side), notes) in
                    sides.iter_mut().zip(&**conversations).zip(&mut side_notes)
                {
                    *ids = self
                        .tokenizer
                        .encode(&template.render_whole(side, notes).map_err(in_record)?)?;
                }
                // What is said of the prompt would count twice.
                let [of_chosen, mut of_rejected] = side_notes;
                of_rejected
                    .retain(|note| *note == Note::DroppedReasoning || !of_chosen.contains(note));
                notes.extend([of_chosen, of_rejected].concat());
                let prompt = template.render_prompt_of(&conversations[0], *prompt_len);
                self.tokenizer.encode(&prompt.map_err(in_record)?)?
            }
        };
        let shared_len =
            |ids: &Vec<u32>| ids.iter().zip(&prompt_ids).take_while(|(a, b)| a == b).count();
        let first_target = sides.iter().map(shared_len).min().unwrap_or(0);
        Ok(sides.map(|ids| {
            let mut tokens = Tokens::empty();
            for (index, id) in ids.into_iter().enumerate() {
                tokens.push(id, index >= first_target);
            }
            tokens
        }))
    }

    /// Adds the start and end tokens, unless `text` has them. Targets begin at byte `first_target`.
    fn encode_framed(&self, text: &str, first_target: usize) -> Result<Tokens> {
        let target_bytes = first_target..text.len();
        let body = self.encode_with_targets(text, &[target_bytes])?;
        let start = self.start_tokens.iter().copied();
        let has_start = body.ids().take(start.len()).eq(start.clone());
        let last_id = body.ids().next_back();

        let mut tokens = Tokens::empty();
        if !has_start {
            for id in start {
                tokens.push(id, false);
            }
        }
        tokens.append(body);
        if let Some(end) = self.end_token
            && last_id != Some(end)
        {
            tokens.push(end, true);
        }
        Ok(tokens)
    }

    /// A token is a target if any of its bytes is in `targets`, whose ranges are in order.
    fn encode_with_targets(&self, text: &str, mut targets: &[Range<usize>]) -> Result<Tokens> {
        let mut tokens = Tokens::empty();
        self.tokenizer.stream_encoder("a record", 1).push(text, true, &mut |found| {
            for Token { id, bytes, .. } in found {
                // A tokenizer that trims its offsets leaves a space with no width, at its end.
                let first_byte = bytes.start.min(bytes.end.saturating_sub(1));
                targets = &targets[targets.partition_point(|range| range.end <= first_byte)..];
                tokens.push(*id, targets.first().is_some_and(|range| range.start < bytes.end));
            }
            Ok(())
        })?;
        Ok(tokens)
    }
}
