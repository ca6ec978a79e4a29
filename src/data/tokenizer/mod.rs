//! A model's tokenizer: its `tokenizer.json`, or plain bytes.

mod added_tokens;
mod decoder;
mod files;
#[cfg(test)]
pub(super) mod fixtures;
mod hf;
mod stream_encoder;

use std::fmt;
use std::path::Path;

use decoder::StreamDecoder;
pub(crate) use files::{PROCESSOR_FILES, TEMPLATES_FOLDER, TOKENIZER_FILES, TokenizerFiles};
use hf::HfTokenizer;
use stream_encoder::StreamEncoder;
pub(super) use stream_encoder::Token;

use crate::Result;
use crate::text_file::{bad_file, is_listed};

/// Files which show that a model has a tokenizer, so that bytes would be the wrong tokens.
const SIGNS_OF_A_TOKENIZER: &[&str] =
    &["tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "tokenizer_config.json"];

/// What messages call one of the tokenizer's files.
const TOKENIZER_FILE: &str = "tokenizer file";
const MAX_FILE_BYTES: u64 = 256 << 20;

/// Turns text into token ids and back. It also holds the model's special tokens and chat template.
///
/// ```
/// use gradmesh::data::Tokenizer;
///
/// let tokenizer = Tokenizer::bytes();
/// assert_eq!(tokenizer.encode("hi")?, [104, 105]);
/// assert_eq!(tokenizer.decode(&[104, 105])?, "hi");
/// # Ok::<(), gradmesh::Error>(())
/// ```
pub struct Tokenizer {
    /// `None` for bytes.
    hf_tokenizer: Option<HfTokenizer>,
    files: TokenizerFiles,
}

impl Tokenizer {
    /// A tokenizer for which each byte of the UTF-8 text is a token, and its value is the id.
    pub fn bytes() -> Self {
        Self { hf_tokenizer: None, files: TokenizerFiles::default() }
    }

    /// Reads the `tokenizer.json` of a Hugging Face model folder, and the files that go with it.
    /// Truncation, padding and BPE dropout are turned off.
    ///
    /// A folder with no `tokenizer.json` is an error. For a model that reads plain bytes, use
    /// [`bytes`](Self::bytes).
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let tokenizer = Self::from_folder_or_bytes(folder)?;
        if tokenizer.is_bytes() {
            let problem = "it has no tokenizer.json; copy the model's tokenizer files into it, or \
                           use `Tokenizer::bytes` if the model reads bytes";
            return Err(bad_file("model folder", folder, problem));
        }
        Ok(tokenizer)
    }

    /// Like [`from_folder`](Self::from_folder), but a folder with no sign of a tokenizer gives
    /// bytes, with the folder's chat template and generation config.
    pub(crate) fn from_folder_or_bytes(folder: &Path) -> Result<Self> {
        let refuse = |problem: &str| Err(bad_file("model folder", folder, problem));
        if !folder.is_dir() {
            return refuse("there is no such folder; check the path");
        }
        let has = |file: &str| is_listed(&folder.join(file));
        let mut hf_tokenizer = if has("tokenizer.json") {
            Some(HfTokenizer::read(folder.join("tokenizer.json"))?)
        } else if let Some(file) = SIGNS_OF_A_TOKENIZER.iter().find(|file| has(file)) {
            return refuse(&format!(
                "it has {file} but no tokenizer.json; write one with transformers, by \
                 `AutoTokenizer.from_pretrained(model).save_pretrained(folder)`"
            ));
        } else {
            None
        };
        let files = TokenizerFiles::read(folder)?;
        if let Some(hf_tokenizer) = &mut hf_tokenizer {
            hf_tokenizer.add_missing_tokens(added_tokens::listed_in(&files))?;
        }
        Ok(Self { hf_tokenizer, files })
    }

    /// The tokenizer whose `files`, each a name and a content, were made from the file at `path`.
    /// Without a `tokenizer.json` it is bytes.
    pub(crate) fn from_contents(files: &[(String, Vec<u8>)], path: &Path) -> Result<Self> {
        let definition = files.iter().find(|(name, _)| name == "tokenizer.json");
        let parse = |(_, json): &(_, Vec<u8>)| {
            HfTokenizer::from_json(&String::from_utf8_lossy(json), path.into())
        };
        let hf_tokenizer = definition.map(parse).transpose()?;
        Ok(Self { hf_tokenizer, files: TokenizerFiles::from_attachments(files) })
    }

    /// The same, without the tokens that only the files beside `tokenizer.json` list.
    pub(super) fn without_listed_tokens(&self) -> Result<Self> {
        let read_again = |hf_tokenizer: &HfTokenizer| HfTokenizer::read(hf_tokenizer.path().into());
        let hf_tokenizer = self.hf_tokenizer.as_ref().map(read_again).transpose()?;
        Ok(Self { hf_tokenizer, files: self.files.clone() })
    }

    /// Whether the tokens are plain [`bytes`](Self::bytes).
    pub fn is_bytes(&self) -> bool {
        self.hf_tokenizer.is_none()
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.stream_encoder("the text", 1).push(text, true, &mut |tokens| {
            ids.extend(tokens.iter().map(|token| token.id));
            Ok(())
        })?;
        Ok(ids)
    }

    /// The ids of `prompt`, after the special tokens that the tokenizer puts before a text. Those
    /// are not added twice.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        let start = self.start_tokens()?;
        let ids = self.encode(prompt)?;
        Ok(if ids.starts_with(&start) { ids } else { [start, ids].concat() })
    }

    /// The text of `ids`, special tokens included. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match &self.hf_tokenizer {
            Some(hf_tokenizer) => hf_tokenizer.decode(ids),
            None => Ok(String::from_utf8_lossy(&decoder::bytes_of(ids)).into_owned()),
        }
    }

    /// Replaces the model's chat templates with the Jinja file at `path`. Unless there are such
    /// files, `chatml` and `llama3` name the templates that are built in.
    pub fn set_chat_template(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.files.set_chat_template(path.as_ref())
    }

    /// Writes its files and its chat template into `folder`, such as beside a saved model. One rank
    /// calls it. The byte tokenizer has no files.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        crate::durable::create_folders(folder.as_ref())?;
        self.files.write(folder.as_ref())
    }

    /// Its `tokenizer.json` in today's form, with all added tokens. Bytes have none.
    pub(crate) fn definition(&self) -> Result<Option<String>> {
        self.hf_tokenizer.as_ref().map(HfTokenizer::to_json).transpose()
    }

    pub(crate) fn files(&self) -> &TokenizerFiles {
        &self.files
    }

    pub(crate) fn files_mut(&mut self) -> &mut TokenizerFiles {
        &mut self.files
    }

    /// What to tell the user if trained weights with this vocabulary are unlikely to read bytes.
    pub(crate) fn missing_file_warning(&self, vocab_size: usize) -> Option<String> {
        (self.is_bytes() && vocab_size > 1024).then(|| {
            format!(
                "the model has {vocab_size} tokens but no tokenizer.json, so text is read as \
                 bytes; copy its tokenizer's files into its folder"
            )
        })
    }

    pub(crate) fn stream_decoder(&self) -> StreamDecoder<'_> {
        StreamDecoder::new(self.hf_tokenizer.as_ref())
    }

    /// `text_name` is what messages call the text.
    pub(super) fn stream_encoder<'a>(
        &'a self,
        text_name: &'a str,
        threads: usize,
    ) -> StreamEncoder<'a> {
        StreamEncoder::new(self.hf_tokenizer.as_ref(), text_name, threads)
    }

    /// The special tokens that the tokenizer puts before a text.
    pub(crate) fn start_tokens(&self) -> Result<Vec<u32>> {
        self.hf_tokenizer.as_ref().map_or(Ok(Vec::new()), HfTokenizer::start_tokens)
    }

    /// The id of the `eos_token` that the tokenizer's files name.
    pub(crate) fn eos_token(&self) -> Option<u32> {
        let special_tokens = self.files.special_tokens().ok()?;
        self.hf_tokenizer.as_ref()?.id_of(special_tokens.get("eos_token")?.as_str()?)
    }

    /// The text of token `id`, if it is ordinary text, at which no model should stop. An added token
    /// is that only if it is one character, and any other unless it is a word in brackets.
    pub(crate) fn ordinary_text(&self, id: u32) -> Option<String> {
        let hf_tokenizer = self.hf_tokenizer.as_ref()?;
        let text = hf_tokenizer.decode(&[id]).ok().filter(|_| hf_tokenizer.has_id(id))?;
        let is_added = hf_tokenizer.added_tokens().any(|(_, added)| added == id);
        let is_bracketed =
            text.len() > 2 && text.starts_with(['<', '[']) && text.ends_with(['>', ']']);
        let is_character = text.chars().count() == 1 && text.is_ascii();
        (is_character || !is_added && !is_bracketed).then_some(text)
    }

    /// The added tokens that a chat template may write between turns. White space is never one.
    pub(super) fn marker_tokens(&self) -> Vec<(String, u32)> {
        let added = self.hf_tokenizer.iter().flat_map(HfTokenizer::added_tokens);
        added
            .filter(|(token, _)| !token.trim().is_empty())
            .map(|(token, id)| (token.into(), id))
            .collect()
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let path = self.hf_tokenizer.as_ref().map(HfTokenizer::path);
        formatter.debug_struct("Tokenizer").field("file", &path).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::fixtures::{byte_level, load, sentencepiece};
    use super::*;
    use crate::test_files::{assert_refused, folder, saved_forms, write};

    #[test]
    fn a_model_without_a_tokenizer_reads_bytes_only_on_request() {
        assert_refused(Tokenizer::from_folder(folder().path()), &["`Tokenizer::bytes`"]);
        let tokenizer = Tokenizer::from_folder_or_bytes(folder().path()).unwrap();
        assert!(tokenizer.is_bytes());
        assert_eq!(tokenizer.encode_prompt("aé").unwrap(), [97, 0xc3, 0xa9]);
    }

    #[test]
    fn another_form_of_tokenizer_is_not_taken_for_bytes() {
        for file in SIGNS_OF_A_TOKENIZER {
            let folder = folder();
            write(&folder, file, "x");
            assert_refused(Tokenizer::from_folder(folder.path()), &[file, "save_pretrained"]);
        }
    }

    #[test]
    fn only_prompts_get_the_start_token() {
        let tokenizer = load(&sentencepiece());
        let text = tokenizer.encode("the otter").unwrap();
        assert_ne!(text[0], 0);
        assert_eq!(tokenizer.encode_prompt("the otter").unwrap(), [vec![0], text].concat());
    }

    #[test]
    fn truncation_padding_and_dropout_are_off() {
        let mut definition = byte_level();
        let expected = load(&definition).encode_prompt("the otter and the heron").unwrap();
        definition["model"]["dropout"] = json!(0.9);
        definition["truncation"] =
            json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
        definition["padding"] = json!({"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 0,
            "pad_type_id": 0, "pad_token": "<s>"});
        assert_eq!(load(&definition).encode_prompt("the otter and the heron").unwrap(), expected);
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
            assert_refused(Tokenizer::from_folder(folder.path()), &["tokenizer.json", "download"]);
        }
    }

    #[test]
    fn every_saved_form_loads_and_is_copied_clean() {
        let clean = format!("{:#}\n", byte_level());
        for form in saved_forms(&clean) {
            let (from, to) = (folder(), folder());
            write(&from, "tokenizer.json", form);
            let tokenizer = Tokenizer::from_folder(from.path()).unwrap();
            assert!(!tokenizer.is_bytes());
            tokenizer.files().write(to.path()).unwrap();
            assert_eq!(std::fs::read_to_string(to.path().join("tokenizer.json")).unwrap(), clean);
        }
    }
}
