//! Turns a record into tokens, and marks the targets among them.

use std::ops::Range;

use crate::Result;
use crate::data::formats::RawRecord;
use crate::data::records::Record;
use crate::data::tokenizer::Token;
use crate::data::{ChatTemplate, Tokenizer, Tokens};
use crate::messages::SettingNames;
use crate::models::Vocabulary;

/// A tokenizer, with the template and the special tokens that frame a record.
pub(super) struct Encoder<'a> {
    pub tokenizer: &'a Tokenizer,
    /// Only a conversation needs the template, so an error here waits for the first one.
    template: Result<ChatTemplate>,
    start_tokens: Vec<u32>,
    pub end_token: Option<u32>,
}

pub(super) struct EncodedRecord {
    pub tokens: Tokens,
    /// Whether the record's later parts make sense without its start.
    pub may_be_split: bool,
}

impl<'a> Encoder<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        vocabulary: Option<&Vocabulary>,
        names: SettingNames,
    ) -> Result<Self> {
        Ok(Self {
            tokenizer,
            template: ChatTemplate::with_setting_names(tokenizer, names),
            start_tokens: tokenizer.start_tokens()?,
            end_token: tokenizer.eos_token().or_else(|| vocabulary?.ends.first().copied()),
        })
    }

    /// A text that differs between encoders that could give other tokens.
    pub fn cache_key(&self) -> String {
        let hashes = self.tokenizer.files().iter().map(|(name, content)| {
            format!("{name} {} {}", content.len(), crc32fast::hash(content))
        });
        format!("{:?} {:?}", self.end_token, Vec::from_iter(hashes))
    }

    pub fn encode(&self, raw: &RawRecord) -> Result<EncodedRecord> {
        let record = Record::parse(raw)?;
        let may_be_split = matches!(record, Record::Text(_));
        let tokens = match record {
            Record::Text(text) if text.trim().is_empty() => Tokens::empty(),
            Record::Text(text) => self.encode_framed(&text, 0)?,
            Record::Completion { prompt, completion } => {
                self.encode_framed(&format!("{prompt}{completion}"), prompt.len())?
            }
            Record::Chat(conversation) if conversation.answers.is_empty() => Tokens::empty(),
            Record::Chat(conversation) => {
                let template = self
                    .template
                    .as_ref()
                    .map_err(|error| raw.error(error).with_source(error.clone()))?;
                let rendered = template
                    .render_with_answers(&conversation)
                    .map_err(|problem| problem.into_error(|text| raw.error(text)))?;
                self.encode_with_targets(&rendered.text, &rendered.answers)?
            }
        };
        Ok(EncodedRecord { tokens, may_be_split })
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
