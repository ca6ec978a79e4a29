//! Turns a text file's bytes into clean text, a part at a time.

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use crate::text_file::{LFS_POINTER_PROBLEM, LFS_POINTER_START};

/// Takes UTF-8, or UTF-16 with a BOM. Its text has no BOM, and LF in place of CRLF.
#[derive(Default)]
pub(crate) struct TextDecoder {
    /// Bytes that wait until there are enough to tell what kind of file it is.
    held: Vec<u8>,
    decoder: Option<Decoder>,
    /// Whether a last CR is held back, since an LF may follow it.
    holds_return: bool,
    lines_ended: usize,
}

impl TextDecoder {
    /// Returns the text that `bytes` complete. The error is a problem and its fix.
    pub fn push(&mut self, bytes: &[u8]) -> Result<String, String> {
        self.decode(bytes, false)
    }

    /// Like [`push`](Self::push), for the last bytes. It consumes the decoder, because encoding_rs
    /// panics if one is used after its last input.
    pub fn finish(mut self, bytes: &[u8]) -> Result<String, String> {
        self.decode(bytes, true)
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool) -> Result<String, String> {
        self.held.extend_from_slice(bytes);
        if self.decoder.is_none() && (is_last || self.held.len() >= LFS_POINTER_START.len()) {
            self.detect_encoding()?;
        }
        let mut text = self.decode_held(is_last)?;
        self.refuse_zeros(text.as_bytes())?;
        if self.holds_return {
            text.insert(0, '\r');
        }
        self.holds_return = !is_last && text.ends_with('\r');
        text.truncate(text.len() - usize::from(self.holds_return));
        self.lines_ended = self.line_after(text.as_bytes()) - 1;
        Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text })
    }

    fn detect_encoding(&mut self) -> Result<(), String> {
        let (encoding, bom_length) = Encoding::for_bom(&self.held).unwrap_or((UTF_8, 0));
        self.decoder = Some(encoding.new_decoder_without_bom_handling());
        self.held.drain(..bom_length);
        let is_pointer = self.held.starts_with(LFS_POINTER_START.as_bytes());
        if is_pointer { Err(LFS_POINTER_PROBLEM.into()) } else { Ok(()) }
    }

    fn decode_held(&mut self, is_last: bool) -> Result<String, String> {
        let Some(decoder) = &mut self.decoder else {
            return Ok(String::new());
        };
        let bytes = std::mem::take(&mut self.held);
        let capacity = decoder
            .max_utf8_buffer_length_without_replacement(bytes.len())
            .ok_or("its text does not fit in memory; use a smaller file")?;
        // With this much room, only malformed input stops the decoder early.
        let mut text = String::with_capacity(capacity);
        let (outcome, _) = decoder.decode_to_string_without_replacement(&bytes, &mut text, is_last);
        if outcome == DecoderResult::InputEmpty {
            return Ok(text);
        }
        let encoding = if decoder.encoding() == UTF_8 {
            // A zero byte is the better clue to what the file is.
            self.refuse_zeros(&bytes)?;
            "UTF-8"
        } else {
            "UTF-16"
        };
        let line = self.line_after(text.as_bytes());
        Err(format!("line {line} is not valid {encoding}; save the file as UTF-8"))
    }

    fn refuse_zeros(&self, bytes: &[u8]) -> Result<(), String> {
        if !bytes.contains(&0) {
            return Ok(());
        }
        let line = self.line_after(bytes.split(|&byte| byte == 0).next().unwrap_or_default());
        Err(format!(
            "line {line} has a zero byte, so it is binary, or UTF-16 without a BOM; save it as \
             UTF-8 text"
        ))
    }

    /// The line that is reached after the text so far and then `bytes`.
    fn line_after(&self, bytes: &[u8]) -> usize {
        self.lines_ended + 1 + bytes.iter().filter(|&&byte| byte == b'\n').count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_files::saved_forms;

    #[test]
    fn parts_of_any_size_give_the_clean_text() {
        let text = "café\n\n🦀 a lone \r stays\n".repeat(4);
        for form in saved_forms(&text) {
            for size in 1..6 {
                let mut decoder = TextDecoder::default();
                let parts = form.chunks(size).map(|bytes| decoder.push(bytes).unwrap());
                assert_eq!(String::from_iter(parts) + &decoder.finish(&[]).unwrap(), text);
            }
        }
    }
}
