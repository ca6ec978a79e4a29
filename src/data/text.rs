//! A text as one stream of tokens, cut into windows.

use std::path::Path;

use super::order::mix;
use super::tokenizer::Tokenizer;
use crate::text_file::{bad_file, read_text};
use crate::{Error, Result};

/// The text that a run trains on when it is given none.
pub(crate) const BUILTIN_TEXT: &str = include_str!("builtin.txt");

const WHAT: &str = "data file";
const LIMIT_BYTES: u64 = 2 << 30;
const RECORD_FORMATS: &[&str] = &["arrow", "json", "jsonl", "ndjson", "parquet"];
const ARCHIVE_FORMATS: &[&str] = &["7z", "bz2", "gz", "tar", "tgz", "xz", "zip", "zst"];

/// The token ids of a whole text, with no special tokens added.
pub(crate) struct TokenStream {
    /// The text's name in messages.
    name: String,
    ids: Vec<u32>,
}

impl TokenStream {
    pub(crate) fn from_file(path: &Path, tokenizer: &Tokenizer, vocab_size: usize) -> Result<Self> {
        refuse_other_formats(path)?;
        let text = read_text(path, WHAT, LIMIT_BYTES)?;
        Self::from_text(&text, &format!("{WHAT} {}", path.display()), tokenizer, vocab_size)
    }

    /// `name` stands for the text in messages, such as "the built-in text".
    pub(crate) fn from_text(
        text: &str,
        name: &str,
        tokenizer: &Tokenizer,
        vocab_size: usize,
    ) -> Result<Self> {
        if text.trim().is_empty() {
            return Err(Error::Input(format!("{name} is empty; give a file with text in it")));
        }
        let ids = tokenizer.encode_text(text)?;
        if let Some(id) = ids.iter().copied().max().filter(|&id| id as usize >= vocab_size) {
            let mend = match tokenizer.is_bytes() {
                true => {
                    "a model with no tokenizer.json reads bytes, so give it a `vocab_size` of 256"
                }
                false => "use the tokenizer.json that belongs to this model",
            };
            return Err(Error::Input(format!(
                "{name} gives the token id {id}, but the model's `vocab_size` is {vocab_size}; {mend}"
            )));
        }
        Ok(Self { name: name.into(), ids })
    }

    /// The number of tokens.
    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    /// A hash of the ids, the same on every platform, by which ranks compare their data.
    pub(crate) fn fingerprint(&self) -> u64 {
        self.ids.iter().fold(self.ids.len() as u64, |hash, &id| mix(hash ^ u64::from(id)))
    }

    /// Tells it from other data. Checkpoints record it, so it cannot change.
    pub(crate) fn description(&self) -> String {
        format!("{} tokens with hash {:016x}", self.len(), self.fingerprint())
    }

    /// The number of windows with `seq_len` targets each. It is at least 1.
    pub(crate) fn windows(&self, seq_len: usize) -> Result<usize> {
        let targets = self.len().saturating_sub(1);
        match targets.checked_div(seq_len) {
            None => Err(Error::Input("--seq-len is 0; make it at least 1".into())),
            Some(0) => Err(Error::Input(format!(
                "{} is too short: one window of --seq-len {seq_len} needs {} tokens, and it has {}; \
                 use a longer text{}",
                self.name,
                seq_len.saturating_add(1),
                self.len(),
                if targets > 0 {
                    format!(", or --seq-len {targets} or less")
                } else {
                    String::new()
                }
            ))),
            Some(count) => Ok(count),
        }
    }

    /// The `seq_len + 1` tokens of a window. `index` must be below [`windows`](Self::windows).
    pub(crate) fn window(&self, index: usize, seq_len: usize) -> &[u32] {
        &self.ids[index * seq_len..][..=seq_len]
    }
}

/// Training on the markup of such a file would look like success.
fn refuse_other_formats(path: &Path) -> Result<()> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let mend = match extension.as_str() {
        format if RECORD_FORMATS.contains(&format) => "write its texts to a plain text file",
        format if ARCHIVE_FORMATS.contains(&format) => "unpack it to a plain text file",
        _ => return Ok(()),
    };
    Err(bad_file(WHAT, path, format!(".{extension} files are not supported; {mend}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::test_tokenizers::{byte_level, load};
    use crate::test_files::{assert_refused, folder, saved_forms, write};

    fn bytes(text: &str) -> TokenStream {
        TokenStream::from_text(text, "the text", &Tokenizer::bytes(), 256).unwrap()
    }

    #[test]
    fn a_window_starts_at_the_last_target_of_the_one_before() {
        let stream = bytes("abcdefg");
        assert_eq!([2, 3, 4, 6].map(|seq_len| stream.windows(seq_len).unwrap()), [3, 2, 1, 1]);
        assert_eq!(stream.window(0, 3), b"abcd".map(u32::from));
        assert_eq!(stream.window(1, 3), b"defg".map(u32::from));
    }

    #[test]
    fn a_text_shorter_than_one_window_is_refused() {
        assert_refused(
            bytes("abcdefg").windows(7),
            &["the text", "8 tokens", "has 7", "--seq-len 6"],
        );
        assert_refused(bytes("a").windows(usize::MAX), &["longer text"]);
        assert_refused(bytes("abc").windows(0), &["at least 1"]);
    }

    #[test]
    fn every_saved_form_gives_the_same_tokens() {
        let (folder, tokenizer) = (folder(), load(&byte_level()));
        let text = "the café\n\nthe otter\n";
        let clean = TokenStream::from_text(text, "clean", &tokenizer, 300).unwrap();
        for form in saved_forms(text) {
            let path = write(&folder, "contes d'été.txt", form);
            assert_eq!(TokenStream::from_file(&path, &tokenizer, 300).unwrap().ids, clean.ids);
        }
    }

    #[test]
    fn the_fingerprint_is_fixed_and_sees_order() {
        assert_eq!(bytes("abc").fingerprint(), 2288267609076171107);
        assert_ne!(bytes("abc").fingerprint(), bytes("acb").fingerprint());
    }

    #[test]
    fn what_is_not_plain_text_is_refused() {
        let folder = folder();
        let read = |path: &Path| TokenStream::from_file(path, &Tokenizer::bytes(), 256);
        for (name, content, words) in [
            ("a.txt", &b""[..], "is empty"),
            ("b.txt", b"\xef\xbb\xbf\r\n", "is empty"),
            ("c.txt", b"\x89PNG\0\0", "binary"),
            ("d.txt", b"one\ncaf\xe9", "line 2"),
            ("e.JSONL", b"{}", "not supported"),
            ("f.json", b"[]", "not supported"),
            ("g.txt.gz", b"x", "unpack"),
            ("h.parquet", b"PAR1", "not supported"),
        ] {
            assert_refused(read(&write(&folder, name, content)), &[name, words]);
        }
        assert_refused(read(folder.path()), &["is a folder"]);
    }

    #[test]
    fn ids_must_be_in_the_vocabulary() {
        let read = |tokenizer, size| TokenStream::from_text("the z", "the text", &tokenizer, size);
        assert!(read(Tokenizer::bytes(), 123).is_ok());
        assert_refused(read(Tokenizer::bytes(), 122), &["id 122", "reads bytes"]);
        assert_refused(read(load(&byte_level()), 200), &["is 200", "tokenizer.json"]);
    }

    #[test]
    fn the_builtin_text_is_plain_ascii_on_every_checkout() {
        assert!(BUILTIN_TEXT.starts_with("The "));
        assert!(BUILTIN_TEXT.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')));
    }
}
