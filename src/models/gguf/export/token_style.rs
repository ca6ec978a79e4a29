//! Recognises which of llama.cpp's tokenizers gives the ids of a `tokenizer.json`.

use serde_json::{Value, json};

use super::merges::{Bpe, byte_token};
use crate::models::gguf::architectures::USE_HF;
use crate::models::gguf::pre_tokenizers::{PreTokenizer, steps_of};
use crate::models::gguf::token_names::SPACE_MARK;
use crate::models::hf::config_keys::Checked;

pub(super) enum TokenStyle {
    ByteLevel(&'static PreTokenizer),
    SentencePiece { adds_space: bool },
}

/// The parts of a `tokenizer.json` that decide its style.
pub(super) struct Pipeline<'a> {
    pub normalizer: &'a Value,
    pub pre_tokenizer: &'a Value,
    pub bpe: &'a Bpe,
    /// The tokens that are not added ones.
    pub ordinary_tokens: Vec<&'a str>,
    pub has_chat_template: bool,
}

impl Pipeline<'_> {
    /// `notes` gets the texts for which llama.cpp's ids will differ.
    pub fn style(&self, notes: &mut Vec<String>) -> Checked<TokenStyle> {
        let Bpe { continuing_subword_prefix: prefix, end_of_word_suffix: suffix, .. } = self.bpe;
        for (key, mark) in [("continuing_subword_prefix", prefix), ("end_of_word_suffix", suffix)] {
            if mark.as_ref().is_some_and(|mark| !mark.is_empty()) {
                return Err(unknown(key, &json!(mark)));
            }
        }
        let steps = steps_of(self.pre_tokenizer, "pretokenizers");
        if self.bpe.byte_fallback && steps.iter().all(|step| step["type"] != "ByteLevel") {
            self.sentencepiece(notes)
        } else {
            self.byte_level(notes)
        }
    }

    fn byte_level(&self, notes: &mut Vec<String>) -> Checked<TokenStyle> {
        let matching = PreTokenizer::matching(self.pre_tokenizer);
        let exact = matching.iter().find(|known| known.ignore_merges == self.bpe.ignore_merges);
        let Some(&known) = exact.or(matching.first()) else {
            return Err(unknown("pre_tokenizer", self.pre_tokenizer));
        };
        if exact.is_none()
            && let Some(token) = self.bpe.first_unreachable(self.ordinary_tokens.iter().copied())
        {
            return Err(format!(
                "its tokenizer's `ignore_merges` is {}, and with this pre-tokenizer llama.cpp takes \
                 the opposite, which changes the ids of {token:?}; {USE_HF}",
                self.bpe.ignore_merges
            ));
        }
        match steps_of(self.normalizer, "normalizers") {
            [] => {}
            [step] if step["type"] == "NFC" => notes.push(
                "llama.cpp does not normalise text to NFC as this tokenizer does, so a letter with \
                 a separate accent gets other ids there"
                    .into(),
            ),
            _ => return Err(unknown("normalizer", self.normalizer)),
        }
        if known.is_approximate {
            notes.push(format!(
                "llama.cpp only approximates the pre-tokenizer {:?}, so combining marks and \
                 capitals beyond ASCII can get other ids there",
                known.names[0]
            ));
        }
        Ok(TokenStyle::ByteLevel(known))
    }

    fn sentencepiece(&self, notes: &mut Vec<String>) -> Checked<TokenStyle> {
        let prepend = json!({"type": "Prepend", "prepend": SPACE_MARK});
        let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK});
        let normalizers = steps_of(self.normalizer, "normalizers");
        let prepends = normalizers == [prepend, replace.clone()];
        let replaces = prepends || normalizers == [replace];
        if !replaces && !normalizers.is_empty() {
            return Err(unknown("normalizer", self.normalizer));
        }
        let is_metaspace = |step: &Value| {
            step["type"] == "Metaspace"
                && step["replacement"] == SPACE_MARK
                && step["split"] == false
        };
        let adds_space = match steps_of(self.pre_tokenizer, "pretokenizers") {
            [] if replaces => prepends,
            // No space is left to split at.
            [step] if replaces && step["pattern"]["String"] == " " && step["invert"] == false => {
                prepends
            }
            [step] if !replaces && is_metaspace(step) => self.metaspace_adds_space(step, notes),
            _ => return Err(unknown("pre_tokenizer", self.pre_tokenizer)),
        };
        if self.bpe.ignore_merges {
            return Err(unknown("ignore_merges", &json!(true)));
        }
        // llama.cpp aborts at a byte that has no token.
        let has = |token: String| self.bpe.vocab.contains_key(&token);
        let is_known =
            |&byte: &u8| has(byte_token(byte)) || byte.is_ascii() && has(char::from(byte).into());
        match (0..=u8::MAX).find(|byte| !is_known(byte)) {
            Some(byte) => Err(format!(
                "its tokenizer has no token {}, and llama.cpp needs one for each byte; {USE_HF}",
                byte_token(byte)
            )),
            None => Ok(TokenStyle::SentencePiece { adds_space }),
        }
    }

    /// llama.cpp adds a space at the start and after each special token, or nowhere. No `Metaspace`
    /// that adds one is quite either.
    fn metaspace_adds_space(&self, step: &Value, notes: &mut Vec<String>) -> bool {
        let (adds_space, difference) = match step["prepend_scheme"].as_str() {
            Some("never") => return false,
            // A conversation has many special tokens, and mostly starts with one.
            Some("first") if self.has_chat_template => {
                (false, "no space before a text that starts with no special token")
            }
            Some("first") => (true, "a space after each special token, and before a leading space"),
            _ => (true, "a space even to a text that starts with one"),
        };
        notes.push(format!("unlike this tokenizer, llama.cpp adds {difference}"));
        adds_space
    }
}

fn unknown(key: &str, value: &Value) -> String {
    const MAX_CHARACTERS: usize = 600;
    let shown = String::from_iter(value.to_string().chars().take(MAX_CHARACTERS));
    format!(
        "its tokenizer's `{key}` matches none of llama.cpp's that gradmesh knows, and a guess would \
         give wrong token ids; {USE_HF}. It is {shown}"
    )
}
