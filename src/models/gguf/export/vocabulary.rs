//! A tokenizer's vocabulary and chat templates, as GGUF metadata.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;

use super::merges::{Bpe, byte_character, byte_token};
use super::special_tokens::{model_name, special_token_metadata};
use super::token_style::{Pipeline, TokenStyle};
use crate::models::gguf::architectures::{Architecture, USE_HF};
use crate::models::gguf::format::{Metadata, TokenType, Value, ValueType};
use crate::models::gguf::pre_tokenizers::PRE_TOKENIZERS;
use crate::models::gguf::token_names::SPACE_MARK;
use crate::models::hf::config_keys::Checked;
use crate::models::quoted_names;

/// Special tokens of Gemma 4 that llama.cpp's parser of answers has to see.
const SHOWN_TOKENS: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// All that a GGUF file holds of a tokenizer.
pub(crate) struct TokenizerParts {
    /// Its `tokenizer.json`, as the `tokenizers` crate writes it. `None` if the tokens are bytes.
    pub definition: Option<String>,
    /// The texts of `bos_token` and of the other keys like it.
    pub named_tokens: BTreeMap<String, String>,
    /// The tokens that it puts before a text.
    pub start_tokens: Vec<u32>,
    pub end_tokens: Vec<u32>,
    /// The one of those with which the chat template ends an answer.
    pub end_of_turn: Option<u32>,
    /// By name, of which one may be `default`.
    pub chat_templates: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
struct Definition<Model> {
    added_tokens: Vec<AddedToken>,
    normalizer: serde_json::Value,
    pre_tokenizer: serde_json::Value,
    model: Model,
}

#[derive(Deserialize)]
struct ModelType {
    r#type: String,
}

#[derive(Deserialize)]
pub(super) struct AddedToken {
    pub id: u32,
    pub content: String,
    pub special: bool,
    pub single_word: bool,
    pub lstrip: bool,
    pub rstrip: bool,
}

#[derive(Clone)]
pub(super) struct Token {
    pub text: String,
    pub kind: TokenType,
}

impl TokenizerParts {
    /// The metadata for a model with `vocab_size` rows, with its `general.name`, which also bears on
    /// how llama.cpp tokenizes.
    pub(super) fn metadata(
        &self,
        architecture: &Architecture,
        vocab_size: usize,
        name: &str,
        notes: &mut Vec<String>,
    ) -> Checked<Metadata> {
        let (definition, style) = self.definition_and_style(notes)?;
        let tokens = tokens_by_id(&definition, &style, vocab_size, notes)?;
        let mut entries = style_entries(&definition.model, &style, architecture, vocab_size);
        if entries.contains(&("model", Value::text("gemma4"))) && self.start_tokens.is_empty() {
            notes
                .push("unlike this tokenizer, llama.cpp starts every text with `bos_token`".into());
        }
        entries.extend(special_token_metadata(self, &tokens)?);
        let name = model_name(name, &definition.added_tokens, notes);
        entries.push(("token_type", Value::integers(tokens.iter().map(|token| token.kind as i32))));
        entries.push(("tokens", Value::texts(tokens.into_iter().map(|token| token.text))));

        let entries =
            entries.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
        let mut metadata = Metadata::from_iter(entries);
        metadata.insert("general.name".into(), Value::String(name));
        self.add_chat_templates(&mut metadata);
        Ok(metadata)
    }

    fn definition_and_style(
        &self,
        notes: &mut Vec<String>,
    ) -> Checked<(Definition<Bpe>, TokenStyle)> {
        let Some(json) = &self.definition else {
            // A byte-level BPE with no merges gives the bytes, however it splits the text.
            let mut definition = Definition::<Bpe>::default();
            let entry = |byte: u8| (byte_character(byte).into(), byte.into());
            definition.model.vocab = (0..=u8::MAX).map(entry).collect();
            return Ok((definition, TokenStyle::ByteLevel(&PRE_TOKENIZERS[0])));
        };
        let unreadable = |cause| format!("its tokenizer cannot be read ({cause}); {USE_HF}");
        let definition: Definition<Bpe> = serde_json::from_str(json).map_err(|cause| {
            match serde_json::from_str::<Definition<ModelType>>(json)
                .map(|other| other.model.r#type)
            {
                Ok(kind) if kind != "BPE" => {
                    format!("its tokenizer is {kind}, and only BPE is exported; {USE_HF}")
                }
                _ => unreadable(cause),
            }
        })?;
        let added: HashSet<u32> = definition.added_tokens.iter().map(|token| token.id).collect();
        let ordinary = definition.model.vocab.iter().filter(|(_, id)| !added.contains(id));
        let by_id = BTreeMap::from_iter(ordinary.map(|(text, id)| (id, text.as_str())));
        let pipeline = Pipeline {
            normalizer: &definition.normalizer,
            pre_tokenizer: &definition.pre_tokenizer,
            bpe: &definition.model,
            ordinary_tokens: by_id.into_values().collect(),
            has_chat_template: !self.chat_templates.is_empty(),
        };
        let style = pipeline.style(notes)?;
        Ok((definition, style))
    }

    fn add_chat_templates(&self, metadata: &mut Metadata) {
        let mut names = Vec::new();
        for (name, source) in &self.chat_templates {
            let mut key = String::from("tokenizer.chat_template");
            if name != "default" {
                let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
                key = format!("{key}.{name}");
                names.push(name);
            }
            metadata.insert(key, Value::text(source));
        }
        if !names.is_empty() {
            metadata.insert("tokenizer.chat_templates".into(), Value::texts(names));
        }
    }
}

fn style_entries(
    bpe: &Bpe,
    style: &TokenStyle,
    architecture: &Architecture,
    vocab_size: usize,
) -> Vec<(&'static str, Value)> {
    let merges = || Value::texts(bpe.merges.iter().map(|(left, right)| format!("{left} {right}")));
    let adds_space = match *style {
        TokenStyle::ByteLevel(known) => {
            let name = Value::text(known.names[0]);
            return vec![("model", Value::text("gpt2")), ("pre", name), ("merges", merges())];
        }
        TokenStyle::SentencePiece { adds_space } => adds_space,
    };
    let scores = bpe.scores(vocab_size).into_iter().map(Value::F32).collect();
    let mut entries = vec![
        ("scores", Value::Array(ValueType::F32, scores)),
        ("add_space_prefix", Value::Bool(adds_space)),
    ];
    if architecture.name == "gemma4" && !adds_space {
        entries.extend([("model", Value::text("gemma4")), ("merges", merges())]);
    } else {
        entries.extend([("model", Value::text("llama")), ("pre", Value::text("default"))]);
    }
    entries
}

/// A token for each row of the embedding. llama.cpp needs their texts to differ.
fn tokens_by_id(
    definition: &Definition<Bpe>,
    style: &TokenStyle,
    vocab_size: usize,
    notes: &mut Vec<String>,
) -> Checked<Vec<Token>> {
    let Definition { added_tokens, model: bpe, .. } = definition;
    let is_sentencepiece = matches!(style, TokenStyle::SentencePiece { .. });
    let byte_tokens: HashSet<String> = (0..=u8::MAX).map(byte_token).collect();
    let mut tokens = vec![None; vocab_size];
    for (text, &id) in &bpe.vocab {
        let is_byte = is_sentencepiece && byte_tokens.contains(text);
        let kind = if is_byte { TokenType::Byte } else { TokenType::Normal };
        *tokens.get_mut(id as usize).ok_or_else(|| {
            format!(
                "its tokenizer has {} tokens, and its `vocab_size` is only {vocab_size}; use the \
                 model's own tokenizer files",
                bpe.vocab.len()
            )
        })? = Some(Token { text: text.clone(), kind });
    }
    let mut without_a_row = Vec::new();
    for AddedToken { id, content, special, .. } in added_tokens {
        let Some(slot) = tokens.get_mut(*id as usize) else {
            without_a_row.push(content.clone());
            continue;
        };
        let is_byte = slot.as_ref().is_some_and(|token: &Token| token.kind == TokenType::Byte);
        // Gemma adds its runs of spaces, which merges make too. As added tokens they would be
        // printed with their marks.
        let is_spaces = is_sentencepiece && slot.is_some() && content.contains(SPACE_MARK);
        let kind = match special {
            _ if is_byte => continue,
            false if is_spaces => continue,
            true if bpe.unk_token.as_ref() == Some(content) && is_sentencepiece => {
                TokenType::Unknown
            }
            true if !SHOWN_TOKENS.contains(&content.as_str()) => TokenType::Control,
            _ => TokenType::UserDefined,
        };
        *slot = Some(Token { text: content.clone(), kind });
    }
    if !without_a_row.is_empty() {
        notes.push(format!(
            "these tokens have no row in the model, and are left out: {}",
            quoted_names(&without_a_row)
        ));
    }
    let taken: HashSet<String> = tokens.iter().flatten().map(|token| token.text.clone()).collect();
    let unused = |id: usize| {
        let mut text = format!("[PAD{id}]");
        while taken.contains(&text) {
            text.push('_');
        }
        Token { text, kind: TokenType::Unused }
    };
    Ok(tokens
        .into_iter()
        .enumerate()
        .map(|(id, token)| token.unwrap_or_else(|| unused(id)))
        .collect())
}
