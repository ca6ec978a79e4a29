//! A `tokenizer.json`, run by the `tokenizers` crate.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use tokenizers::{AddedToken, Encoding, ModelWrapper};

use super::{MAX_FILE_BYTES, TOKENIZER_FILE};

use crate::text_file::{Problem, bad_file, parse_json, read_text_with_source};
use crate::{Error, Result};

pub(super) struct HfTokenizer {
    inner: tokenizers::Tokenizer,
    /// The length of the longest added token, in bytes.
    pub longest_added_token: usize,
    path: PathBuf,
}

impl HfTokenizer {
    pub fn read(path: PathBuf) -> Result<Self> {
        let json = read_text_with_source(&path, TOKENIZER_FILE, MAX_FILE_BYTES)?;
        Self::from_json(&json, path)
    }

    /// `path` is the file that `json` came from.
    pub fn from_json(json: &str, path: PathBuf) -> Result<Self> {
        let inner = parse(json).map_err(|problem| problem.in_file(TOKENIZER_FILE, &path))?;
        let added_tokens = inner.get_added_vocabulary().get_vocab().keys();
        let longest_added_token = added_tokens.map(String::len).max().unwrap_or(0);
        Ok(Self { inner, longest_added_token, path })
    }

    /// Adds those of `tokens` that are not added tokens yet. A new one takes the next free id.
    pub fn add_missing_tokens(&mut self, mut tokens: Vec<AddedToken>) -> Result<()> {
        let mut known =
            HashSet::<String>::from_iter(self.added_tokens().map(|(token, _)| token.into()));
        tokens.retain(|token| known.insert(token.content.clone()));
        if let Some(longest) = tokens.iter().map(|token| token.content.len()).max() {
            self.longest_added_token = self.longest_added_token.max(longest);
            self.inner.add_tokens(tokens).map_err(|cause| self.error(cause))?;
        }
        Ok(())
    }

    pub fn to_json(&self) -> Result<String> {
        self.inner.to_string(false).map_err(|cause| self.error(cause))
    }

    pub fn has_id(&self, id: u32) -> bool {
        self.inner.id_to_token(id).is_some()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_bpe(&self) -> bool {
        matches!(self.inner.get_model(), ModelWrapper::BPE(_))
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The text and the id of each added token.
    pub fn added_tokens(&self) -> impl Iterator<Item = (&str, u32)> {
        let tokens = self.inner.get_added_vocabulary().get_vocab();
        tokens.iter().map(|(token, &id)| (token.as_str(), id))
    }

    /// The special tokens that the post-processor puts before a text.
    pub fn start_tokens(&self) -> Result<Vec<u32>> {
        let probe = self.inner.encode_fast("a", true).map_err(|cause| self.error(cause))?;
        let count = probe.get_special_tokens_mask().iter().take_while(|&&mask| mask == 1).count();
        Ok(probe.get_ids()[..count].into())
    }

    /// The tokens of `text` and their offsets, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Encoding> {
        self.inner.encode(text, false).map_err(|cause| self.error(cause))
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(|cause| self.error(cause))
    }

    pub fn decode_without_special_tokens(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(|cause| self.error(cause))
    }

    fn error(&self, cause: tokenizers::Error) -> Error {
        let problem = format!("it fails on this text ({cause}); use the model's original file");
        bad_file(TOKENIZER_FILE, &self.path, problem).with_source(cause)
    }
}

fn parse(json: &str) -> std::result::Result<tokenizers::Tokenizer, Problem> {
    let invalid = |cause: &str| format!("it is not a valid tokenizer ({cause}); download it again");
    let rejected =
        |cause: tokenizers::Error| Problem::caused_by(invalid(&cause.to_string()), cause);
    // The crate panics on some malformed JSON, and on some parts that contradict each other.
    parse_json::<IgnoredAny>(json)?;
    let mut tokenizer = std::panic::catch_unwind(|| json.parse::<tokenizers::Tokenizer>())
        .map_err(|_| invalid("its parts do not agree"))?
        .map_err(rejected)?;
    tokenizer.with_padding(None);
    tokenizer.with_truncation(None).map_err(rejected)?;
    if let ModelWrapper::BPE(model) = tokenizer.get_model()
        && model.dropout.is_some()
    {
        let mut model = model.clone();
        model.dropout = None;
        tokenizer.with_model(model);
    }
    Ok(tokenizer)
}
