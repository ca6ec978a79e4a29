//! Turns a text file's bytes into clean text, a part at a time.

use crate::text_file::{LFS_POINTER_PROBLEM, LFS_POINTER_START};

/// Takes UTF-8, or UTF-16 with a BOM. Its text has no BOM, and LF in place of CRLF.
#[derive(Default)]
pub(crate) struct TextDecoder {
    /// Bytes whose meaning depends on those to come.
    held: Vec<u8>,
    encoding: Option<Encoding>,
    holds_return: bool,
    lines_ended: usize,
}

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

impl TextDecoder {
    /// The text that `bytes` complete. The error is a problem, and its mend.
    pub fn push(&mut self, bytes: &[u8], is_end: bool) -> Result<String, String> {
        self.held.extend_from_slice(bytes);
        if self.encoding.is_none() && (is_end || self.held.len() >= LFS_POINTER_START.len()) {
            self.recognise()?;
        }
        let mut text = match self.encoding {
            None => return Ok(String::new()),
            Some(Encoding::Utf8) => self.take_utf8(is_end)?,
            Some(Encoding::Utf16(unit)) => self.take_utf16(unit, is_end)?,
        };
        self.refuse_zeros(text.as_bytes())?;
        if self.holds_return {
            text.insert(0, '\r');
        }
        self.holds_return = !is_end && text.ends_with('\r');
        text.truncate(text.len() - usize::from(self.holds_return));
        self.lines_ended = self.line_after(text.as_bytes()) - 1;
        Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text })
    }

    fn recognise(&mut self) -> Result<(), String> {
        let (encoding, mark) = match self.held[..] {
            [0xff, 0xfe, ..] => (Encoding::Utf16(u16::from_le_bytes), 2),
            [0xfe, 0xff, ..] => (Encoding::Utf16(u16::from_be_bytes), 2),
            [0xef, 0xbb, 0xbf, ..] => (Encoding::Utf8, 3),
            _ => (Encoding::Utf8, 0),
        };
        self.encoding = Some(encoding);
        self.held.drain(..mark);
        let is_pointer = self.held.starts_with(LFS_POINTER_START.as_bytes());
        if is_pointer { Err(LFS_POINTER_PROBLEM.into()) } else { Ok(()) }
    }

    fn take_utf8(&mut self, is_end: bool) -> Result<String, String> {
        let error = match String::from_utf8(std::mem::take(&mut self.held)) {
            Ok(text) => return Ok(text),
            Err(error) => error,
        };
        let (valid, rest) = error.as_bytes().split_at(error.utf8_error().valid_up_to());
        if is_end || error.utf8_error().error_len().is_some() {
            self.refuse_zeros(error.as_bytes())?;
            let line = self.line_after(valid);
            return Err(format!("line {line} is not valid UTF-8; save the file as UTF-8"));
        }
        self.held = rest.into();
        Ok(String::from_utf8_lossy(valid).into_owned())
    }

    fn take_utf16(&mut self, unit: fn([u8; 2]) -> u16, is_end: bool) -> Result<String, String> {
        let (mut pairs, mut text) = (self.held.as_chunks().0, String::new());
        let broken = |before: &str| {
            let line = self.line_after(before.as_bytes());
            format!("line {line} is not valid UTF-16; save the file as UTF-8")
        };
        if let [before @ .., last] = pairs
            && (0xd800..0xdc00).contains(&unit(*last))
        {
            pairs = before;
        }
        for character in char::decode_utf16(pairs.iter().map(|&pair| unit(pair))) {
            text.push(character.map_err(|_| broken(&text))?);
        }
        let used = 2 * pairs.len();
        if is_end && used < self.held.len() {
            return Err(broken(&text));
        }
        self.held.drain(..used);
        Ok(text)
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
        for (form, size) in saved_forms(&text).iter().flat_map(|own| (1..6).map(move |n| (own, n)))
        {
            let mut decoder = TextDecoder::default();
            let parts: String =
                form.chunks(size).map(|own| decoder.push(own, false).unwrap()).collect();
            assert_eq!(parts + &decoder.push(&[], true).unwrap(), text);
        }
    }
}
