//! A model's tokenizer: its `tokenizer.json`, or plain bytes.

use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use tokenizers::{Encoding, ModelWrapper};

use super::decoder::Decoder;
use super::pieces::Cutter;
use crate::text_file::{bad_file, is_listed, parse_json, read_text};
use crate::{Error, Result};

/// Files which show that a model has a tokenizer, so that bytes would be the wrong tokens.
const SIGNS_OF_A_TOKENIZER: &[&str] =
    &["tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "tokenizer_config.json"];

const WHAT: &str = "tokenizer file";
pub(super) const LIMIT_BYTES: u64 = 256 << 20;

/// Turns text into token ids and back.
pub(crate) struct Tokenizer {
    /// `None` for bytes.
    pub(super) hf_tokenizer: Option<HfTokenizer>,
}

pub(super) struct HfTokenizer {
    pub rules: tokenizers::Tokenizer,
    pub longest_added_token: usize,
    path: PathBuf,
}

impl Tokenizer {
    /// Each byte of the UTF-8 text is a token, and its value is the id.
    pub(crate) fn bytes() -> Self {
        Self { hf_tokenizer: None }
    }

    /// The folder's `tokenizer.json`, or bytes if the model has no tokenizer at all.
    pub(crate) fn for_model(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        if is_listed(&path) {
            let text = read_text(&path, WHAT, LIMIT_BYTES)?;
            let rules = parse(&text).map_err(|problem| bad_file(WHAT, &path, problem))?;
            let added = rules.get_added_vocabulary().get_vocab().keys();
            let longest_added_token = added.map(String::len).max().unwrap_or(0);
            return Ok(Self {
                hf_tokenizer: Some(HfTokenizer { rules, longest_added_token, path }),
            });
        }
        let Some(file) = SIGNS_OF_A_TOKENIZER.iter().find(|file| is_listed(&folder.join(file)))
        else {
            return Ok(Self::bytes());
        };
        let problem = format!(
            "it has {file} but no tokenizer.json; write one with transformers, by \
             `AutoTokenizer.from_pretrained(model).save_pretrained(folder)`"
        );
        Err(bad_file("model folder", folder, problem))
    }

    pub(crate) fn is_bytes(&self) -> bool {
        self.hf_tokenizer.is_none()
    }

    /// What to tell the user if trained weights with this vocabulary are unlikely to read bytes.
    pub(crate) fn warning_for(&self, vocab_size: usize) -> Option<String> {
        (self.is_bytes() && vocab_size > 1024).then(|| {
            format!(
                "warning: the model has {vocab_size} tokens but no tokenizer.json, so text is read \
                 as bytes; copy its tokenizer's files into its folder"
            )
        })
    }

    /// The ids of a prompt, after the special tokens that the tokenizer puts before a text.
    pub(crate) fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        let (start, own) = (self.start_tokens()?, self.encode_text(prompt)?);
        Ok(if own.starts_with(&start) { own } else { [start, own].concat() })
    }

    /// The ids of a text, with no special tokens added.
    pub(crate) fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.cutter("the text", 1).push(text, true, &mut |tokens| {
            ids.extend(tokens.iter().map(|own| own.id));
            Ok(())
        })?;
        Ok(ids)
    }

    pub(super) fn cutter<'a>(&'a self, name: &'a str, cores: usize) -> Cutter<'a> {
        Cutter::new(self.hf_tokenizer.as_ref(), name, cores)
    }

    pub(super) fn start_tokens(&self) -> Result<Vec<u32>> {
        let Some(hf_tokenizer) = &self.hf_tokenizer else { return Ok(Vec::new()) };
        let probe = hf_tokenizer
            .rules
            .encode_fast("a", true)
            .map_err(|cause| hf_tokenizer.failure(cause))?;
        let added = probe.get_special_tokens_mask().iter().take_while(|&&own| own == 1).count();
        Ok(probe.get_ids()[..added].into())
    }

    pub(super) fn id_of(&self, token: &str) -> Option<u32> {
        self.hf_tokenizer.as_ref()?.rules.token_to_id(token)
    }

    /// Its id, and where in `text` it ends.
    pub(super) fn first_special_token(&self, text: &str) -> Option<(u32, usize)> {
        let added = self.hf_tokenizer.as_ref()?.rules.get_added_vocabulary().get_vocab().iter();
        let solid = added.filter(|(token, _)| !token.trim().is_empty());
        let found = solid.filter_map(|(token, &id)| Some((text.find(token)?, token.len(), id)));
        found.min_by_key(|&(start, len, _)| (start, !len)).map(|(start, len, id)| (id, start + len))
    }

    /// The text of `ids`, special tokens included.
    pub(crate) fn spell(&self, ids: &[u32]) -> Result<String> {
        let Some(hf_tokenizer) = &self.hf_tokenizer else {
            let bytes = Vec::from_iter(ids.iter().map(|&id| u8::try_from(id).unwrap_or(u8::MAX)));
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        };
        hf_tokenizer.rules.decode(ids, false).map_err(|cause| hf_tokenizer.failure(cause))
    }

    pub(crate) fn decoder(&self) -> Decoder<'_> {
        Decoder::new(self.hf_tokenizer.as_ref())
    }
}

impl HfTokenizer {
    /// With each token's place, and no special tokens added.
    pub(super) fn encode(&self, text: &str) -> Result<Encoding> {
        self.rules.encode(text, false).map_err(|cause| self.failure(cause))
    }

    /// The text of `ids`, without special tokens.
    pub(super) fn decode(&self, ids: &[u32]) -> Result<String> {
        self.rules.decode(ids, true).map_err(|cause| self.failure(cause))
    }

    fn failure(&self, cause: tokenizers::Error) -> Error {
        let problem = format!("it fails on this text ({cause}); use the model's original file");
        bad_file(WHAT, &self.path, problem)
    }
}

fn parse(text: &str) -> std::result::Result<tokenizers::Tokenizer, String> {
    let unusable =
        |cause: &str| format!("it is not a valid tokenizer ({cause}); download it again");
    // The crate panics on some malformed JSON, and on some parts that contradict each other.
    parse_json::<IgnoredAny>(text)?;
    let mut rules = std::panic::catch_unwind(|| text.parse::<tokenizers::Tokenizer>())
        .map_err(|_| unusable("its parts do not agree"))?
        .map_err(|cause| unusable(&cause.to_string()))?;
    rules.with_padding(None).with_truncation(None).map_err(|cause| unusable(&cause.to_string()))?;
    if let ModelWrapper::BPE(model) = rules.get_model()
        && model.dropout.is_some()
    {
        let mut model = model.clone();
        model.dropout = None;
        rules.with_model(model);
    }
    Ok(rules)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::data::test_tokenizers::{byte_level, load, sentencepiece};
    use crate::test_files::{assert_refused, folder, saved_forms, write};

    #[test]
    fn a_model_without_a_tokenizer_reads_bytes() {
        let tokenizer = Tokenizer::for_model(folder().path()).unwrap();
        assert!(tokenizer.is_bytes());
        assert_eq!(tokenizer.encode_prompt("aé").unwrap(), [97, 0xc3, 0xa9]);
    }

    #[test]
    fn another_form_of_tokenizer_is_not_taken_for_bytes() {
        for file in SIGNS_OF_A_TOKENIZER {
            let folder = folder();
            write(&folder, file, "x");
            assert_refused(Tokenizer::for_model(folder.path()), &[file, "save_pretrained"]);
        }
    }

    #[test]
    fn only_prompts_get_the_start_token() {
        let tokenizer = load(&sentencepiece());
        let text = tokenizer.encode_text("the otter").unwrap();
        assert_ne!(text[0], 0);
        assert_eq!(tokenizer.encode_prompt("the otter").unwrap(), [vec![0], text].concat());
    }

    #[test]
    fn truncation_padding_and_dropout_are_off() {
        let mut rules = byte_level();
        let expected = load(&rules).encode_prompt("the otter and the heron").unwrap();
        rules["model"]["dropout"] = json!(0.9);
        rules["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
        rules["padding"] = json!({"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 0,
            "pad_type_id": 0, "pad_token": "<s>"});
        assert_eq!(load(&rules).encode_prompt("the otter and the heron").unwrap(), expected);
    }

    #[test]
    fn a_damaged_file_is_refused() {
        let whole = byte_level().to_string();
        let inside_decoder = whole.find("\"decoder\"").unwrap() + 20;
        let mut contradictory = byte_level();
        contradictory["model"]["merges"] = json!([["Ġthe", "Ġthe"]]);
        for text in ["", "{}", "[1]", &whole[..inside_decoder], &contradictory.to_string()] {
            let folder = folder();
            write(&folder, "tokenizer.json", text);
            assert_refused(Tokenizer::for_model(folder.path()), &["tokenizer.json", "download"]);
        }
    }

    #[test]
    fn every_saved_form_loads_and_is_copied_clean() {
        let clean = format!("{:#}\n", byte_level());
        for form in saved_forms(&clean) {
            let (from, to) = (folder(), folder());
            write(&from, "tokenizer.json", form);
            assert!(!Tokenizer::for_model(from.path()).unwrap().is_bytes());
            crate::data::TokenizerFiles::read(from.path()).unwrap().write(to.path()).unwrap();
            assert_eq!(std::fs::read_to_string(to.path().join("tokenizer.json")).unwrap(), clean);
        }
    }
}
