//! Turns generated tokens into text as they arrive.

use std::char::REPLACEMENT_CHARACTER;

use super::HfTokenizer;
use crate::Result;

/// No UTF-8 text has this byte, so it decodes as U+FFFD.
const INVALID_BYTE: u8 = 0xff;

/// The text of a byte tokenizer's `ids`, which may not be valid UTF-8.
pub(super) fn bytes_of(ids: &[u32]) -> Vec<u8> {
    ids.iter().map(|&id| u8::try_from(id).unwrap_or(INVALID_BYTE)).collect()
}

/// Holds tokens back until they make whole characters. Special tokens give no text.
pub(crate) struct StreamDecoder<'a> {
    /// `None` for bytes.
    hf_tokenizer: Option<&'a HfTokenizer>,
    /// The tokens given out last. A token's text depends on whether any come before it.
    context: Vec<u32>,
    /// The tokens whose text has not been given out yet.
    held: Vec<u32>,
}

impl<'a> StreamDecoder<'a> {
    pub(super) fn new(hf_tokenizer: Option<&'a HfTokenizer>) -> Self {
        Self { hf_tokenizer, context: Vec::new(), held: Vec::new() }
    }

    /// Takes the prompt without giving its text, so that the next token keeps its leading space.
    pub(crate) fn prime(&mut self, prompt: &[u32]) -> Result<()> {
        prompt.iter().try_for_each(|&id| self.push(id).map(drop))
    }

    /// Takes one token and gives the text that is now certain, which may be none.
    pub(crate) fn push(&mut self, id: u32) -> Result<String> {
        self.held.push(id);
        if self.hf_tokenizer.is_none() {
            return Ok(self.take_whole_characters());
        }
        let text = self.held_text()?;
        if text.is_empty() || text.ends_with(REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.context = std::mem::take(&mut self.held);
        Ok(text)
    }

    /// Gives what was held back, with U+FFFD for an unfinished character.
    pub(crate) fn finish(&mut self) -> String {
        // A failure on these same tokens was already returned by `push`.
        let text = self.held_text().unwrap_or_default();
        self.held.clear();
        text
    }

    fn held_text(&self) -> Result<String> {
        let Some(hf_tokenizer) = self.hf_tokenizer else {
            return Ok(String::from_utf8_lossy(&bytes_of(&self.held)).into_owned());
        };
        let before = hf_tokenizer.decode_without_special_tokens(&self.context)?;
        let after = hf_tokenizer
            .decode_without_special_tokens(&[self.context.as_slice(), &self.held].concat())?;
        match after.strip_prefix(&before) {
            Some(text) => Ok(text.into()),
            // One stray byte token turns the whole run of them, context included, into U+FFFD.
            None => hf_tokenizer.decode_without_special_tokens(&self.held),
        }
    }

    fn take_whole_characters(&mut self) -> String {
        let bytes = bytes_of(&self.held);
        let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = bytes.len() - if may_continue { tail.len() } else { 0 };
        self.held.drain(..settled);
        String::from_utf8_lossy(&bytes[..settled]).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use crate::data::Tokenizer;
    use crate::data::tokenizer::fixtures::{byte_level, load, sentencepiece};

    fn stream(tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32]) -> Vec<String> {
        let mut decoder = tokenizer.stream_decoder();
        decoder.prime(prompt).unwrap();
        let mut texts: Vec<_> = ids.iter().map(|&id| decoder.push(id).unwrap()).collect();
        texts.push(decoder.finish());
        texts
    }

    #[test]
    fn bytes_wait_only_for_unfinished_characters() {
        let texts =
            stream(&Tokenizer::bytes(), &[], &[0xc3, 0xa9, 300, 0x80, 0xc3, 97, 0xe2, 0x82]);
        let bad = "\u{fffd}";
        assert_eq!(texts, ["", "é", bad, bad, "", "\u{fffd}a", "", "", bad]);
    }

    #[test]
    fn the_stream_continues_the_prompt_from_any_token() {
        let text = "the otter  sings 日本語🦀 and\n the café";
        for tokenizer in [Tokenizer::bytes(), load(&byte_level()), load(&sentencepiece())] {
            let ids = tokenizer.encode_prompt(text).unwrap();
            let whole = stream(&tokenizer, &[], &ids);
            assert_eq!(whole.concat(), text);
            for cut in 0..ids.len() {
                assert_eq!(stream(&tokenizer, &ids[..cut], &ids[cut..]), whole[cut..]);
            }
        }
    }

    #[test]
    fn a_special_token_gives_no_text_and_costs_no_space() {
        let tokenizer = load(&sentencepiece());
        let word = tokenizer.encode_prompt("the").unwrap();
        assert_eq!(stream(&tokenizer, &word, &word).concat(), " the");
    }

    #[test]
    fn a_stray_byte_token_spoils_nothing_around_it() {
        let tokenizer = load(&sentencepiece());
        let crab = tokenizer.encode("🦀").unwrap();
        let ids = [&crab[..], &crab[crab.len() - 1..], &tokenizer.encode("the").unwrap()];
        assert_eq!(stream(&tokenizer, &[], &ids.concat()).concat(), "🦀\u{fffd} the");
    }
}
