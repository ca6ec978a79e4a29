//! Turns a record into tokens, and marks those that are not to be learnt.

use std::ops::Range;

use super::json_stream::RawRecord;
use super::pieces::Token;
use super::record::Record;
use super::tokens::Tokens;
use super::{ChatTemplate, Tokenizer, TokenizerFiles};
use crate::Result;
use crate::models::any::Vocabulary;

/// A model's way of reading.
pub(crate) struct Encoder<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    pub(super) vocabulary_size: usize,
    /// Only a conversation needs one, so a problem with it waits until then.
    template: std::result::Result<ChatTemplate, String>,
    /// What the tokenizer puts before a text.
    start: Vec<u32>,
    pub(super) end: Option<u32>,
    /// Differs between encoders that could give other tokens.
    pub(super) identity: String,
}

pub(super) struct Encoded {
    pub tokens: Tokens,
    /// Whether its later parts make sense without its start.
    pub may_be_split: bool,
}

impl<'a> Encoder<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        files: &TokenizerFiles,
        vocabulary: &Vocabulary,
    ) -> Result<Self> {
        let named = files.special_tokens().unwrap_or_default();
        let end = named.get("eos_token").and_then(|own| tokenizer.id_of(own.as_str()?));
        let end = end.or(vocabulary.ends.first().copied());
        let hashes = files
            .files()
            .map(|(name, own)| format!("{name} {} {}", own.len(), crc32fast::hash(own)));
        Ok(Self {
            tokenizer,
            vocabulary_size: vocabulary.size,
            template: ChatTemplate::of(files, tokenizer),
            start: tokenizer.start_tokens()?,
            end,
            identity: format!("{end:?} {:?}", Vec::from_iter(hashes)),
        })
    }

    pub fn template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref().ok()
    }

    pub(super) fn encode(&self, raw: &RawRecord) -> Result<Encoded> {
        let (record, mut tokens) = (Record::parse(raw)?, Tokens::default());
        let may_be_split = matches!(record, Record::Text(_));
        match record {
            Record::Text(text) if text.trim().is_empty() => {}
            Record::Chat(chat) if chat.answers.is_empty() => {}
            Record::Text(text) => tokens = self.with_start_and_end(&text, 0)?,
            Record::Completion { prompt, completion } => {
                tokens = self.with_start_and_end(&format!("{prompt}{completion}"), prompt.len())?;
            }
            Record::Chat(chat) => {
                let template = self.template.as_ref().map_err(|why| raw.error(why))?;
                let (text, answers) =
                    template.text_and_answers(&chat).map_err(|why| raw.error(why))?;
                tokens = self.marked(&text, &answers)?;
            }
        }
        Ok(Encoded { tokens, may_be_split })
    }

    /// Those that the text has itself are not added again. It is learnt from byte `first` on.
    fn with_start_and_end(&self, text: &str, first: usize) -> Result<Tokens> {
        let (own, mut all) =
            (self.marked(text, std::slice::from_ref(&(first..text.len())))?, Tokens::default());
        if !own.ids().take(self.start.len()).eq(self.start.iter().copied()) {
            self.start.iter().for_each(|&id| all.push(id, false));
        }
        let end = self.end.filter(|&end| own.ids().next_back() != Some(end));
        all.0.extend(own.0);
        end.into_iter().for_each(|id| all.push(id, true));
        Ok(all)
    }

    /// A token is a target if any of it is in `learnt`, whose ranges are in order.
    fn marked(&self, text: &str, mut learnt: &[Range<usize>]) -> Result<Tokens> {
        let mut tokens = Tokens::default();
        self.tokenizer.cutter("a record", 1).push(text, true, &mut |found| {
            for Token { id, bytes, .. } in found {
                // A tokenizer that trims its offsets leaves a space with no width, at its end.
                let first = bytes.start.min(bytes.end.saturating_sub(1));
                learnt = &learnt[learnt.partition_point(|own| own.end <= first)..];
                tokens.push(*id, learnt.first().is_some_and(|own| own.start < bytes.end));
            }
            Ok(())
        })?;
        Ok(tokens)
    }
}
