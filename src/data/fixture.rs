//! A model's files and some data, for tests.

use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::tokenizer::fixtures::byte_level;
use super::{Dataset, TextDataset, TextOptions, TextSpan, Tokenizer, Tokens};
use crate::Result;
use crate::messages::SettingNames;
use crate::models::Vocabulary;
use crate::test_files::{folder, write};

pub const TURNS: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}<s>\n{% endfor %}\
                     {% if add_generation_prompt %}assistant: {% endif %}";

/// A model's files and some data in one folder. `<s>`, id 0, both starts and ends a text.
pub struct Fixture {
    pub folder: TempDir,
    pub tokenizer: Tokenizer,
    pub vocabulary_size: usize,
    pub columns: &'static [&'static str],
}

impl Fixture {
    pub fn new(definition: Option<Value>, template: &str) -> Self {
        let folder = folder();
        write(&folder, "chat_template.jinja", template);
        if let Some(definition) = definition {
            write(&folder, "tokenizer.json", definition.to_string());
            write(
                &folder,
                "tokenizer_config.json",
                r#"{"bos_token": {"content": "<s>"}, "eos_token": "<s>"}"#,
            );
        }
        Self {
            tokenizer: Tokenizer::from_folder_or_bytes(folder.path()).unwrap(),
            folder,
            vocabulary_size: 400,
            columns: &[],
        }
    }

    pub fn bytes() -> Self {
        Self::new(None, TURNS)
    }

    /// A byte-level tokenizer that has each of `markers` as a special token.
    pub fn with_markers(template: &str, markers: &[&str]) -> Self {
        let mut fixture = Self::new(Some(byte_level()), template);
        let config =
            json!({"bos_token": "<s>", "eos_token": "<s>", "additional_special_tokens": markers});
        write(&fixture.folder, "tokenizer_config.json", config.to_string());
        fixture.reload();
        fixture
    }

    pub fn reload(&mut self) {
        self.tokenizer = Tokenizer::from_folder_or_bytes(self.folder.path()).unwrap();
    }

    pub fn options(&self, seq_len: usize) -> TextOptions<'static> {
        let vocabulary = Vocabulary::new(self.vocabulary_size, 99);
        let names = SettingNames { seq_len: "--seq-len", ..SettingNames::LIBRARY };
        TextOptions::new(seq_len)
            .vocabulary(&vocabulary)
            .setting_names(names)
            .columns(self.columns.iter().copied())
    }

    pub fn open_all(&self, paths: &[PathBuf], seq_len: usize) -> Result<TextDataset> {
        self.options(seq_len).open(paths, &self.tokenizer)
    }

    pub fn open(
        &self,
        name: &str,
        content: impl AsRef<[u8]>,
        seq_len: usize,
    ) -> Result<TextDataset> {
        self.open_all(&[write(&self.folder, name, content)], seq_len)
    }

    /// Each sample's text, with its targets in brackets.
    pub fn shown(&self, dataset: &TextDataset) -> Vec<String> {
        (0..dataset.len()).map(|index| self.bracketed(&dataset.sample(index).unwrap())).collect()
    }

    pub fn bracketed(&self, tokens: &Tokens) -> String {
        let bracket =
            |TextSpan { text, is_target }| if is_target { format!("[{text}]") } else { text };
        tokens.spans(&self.tokenizer).unwrap().into_iter().map(bracket).collect()
    }

    pub fn open_record(&self, record: &Value) -> Result<TextDataset> {
        self.open("a.jsonl", record.to_string(), 999)
    }

    /// The sample of one record.
    pub fn record(&self, record: Value) -> String {
        self.shown(&self.open_record(&record).unwrap()).remove(0)
    }

    /// What a run says of `records`.
    pub fn warnings(&self, records: &[Value]) -> Vec<String> {
        let changes = self.open("a.json", json!(records).to_string(), 999).unwrap().changes();
        changes.into_iter().map(|change| change.description).collect()
    }
}

pub fn chat(turns: &[(&str, &str)]) -> Value {
    let messages = turns.iter().map(|(role, text)| json!({"role": role, "content": text}));
    json!({"messages": Vec::from_iter(messages)})
}
