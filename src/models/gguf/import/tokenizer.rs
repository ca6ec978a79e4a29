//! A file's vocabulary, special tokens and chat templates, as the tokenizer files of a model folder.

use serde_json::{Map, Value, json};

use super::token_style::TokenStyle;
use crate::models::gguf::format::{self, Metadata, TokenType};
use crate::models::gguf::reader::Keys;
use crate::models::gguf::token_names::{END_KEYS, ENDS_BY_TEXT, PHI3_NAMES, PHI3_UNSTRIPPED};
use crate::models::hf::config_keys::Checked;

/// Building the search for added tokens takes a second and 80 MiB for each MiB of their texts.
const MAX_ADDED_BYTES: usize = 2 << 20;

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub text: &'a str,
    pub kind: TokenType,
}

impl Token<'_> {
    fn is_special(self) -> bool {
        matches!(self.kind, TokenType::Control | TokenType::Unknown)
    }

    /// Whether it is found in a text before the text is split.
    fn is_added(self) -> bool {
        self.is_special() || self.kind == TokenType::UserDefined
    }
}

pub(super) struct FileTokenizer<'a> {
    metadata: &'a Metadata,
    /// Those under `tokenizer.ggml`.
    keys: Keys<'a>,
    /// `None` if the file has no tokenizer.
    style: Option<TokenStyle>,
    tokens: Vec<Token<'a>>,
}

impl<'a> FileTokenizer<'a> {
    /// For a model with `vocab_size` rows.
    pub fn read(metadata: &'a Metadata, vocab_size: usize) -> Checked<Self> {
        let keys = Keys::new(metadata, "tokenizer.ggml");
        let style = TokenStyle::read(&keys)?;
        let tokens = if style.is_some() { read_tokens(&keys, vocab_size)? } else { Vec::new() };
        Ok(Self { metadata, keys, style, tokens })
    }

    /// Sets the config's special tokens, since its family's defaults are another tokenizer's.
    pub fn write_ids(&self, config: &mut Value) -> Checked<()> {
        let is_start = |id: &usize| self.tokens[*id].is_added() || self.adds_start() == Ok(true);
        config["bos_token_id"] = json!(self.id("bos_token_id")?.filter(is_start));
        config["eos_token_id"] = json!(self.end_tokens()?);
        config["pad_token_id"] = json!(self.id("padding_token_id")?);
        Ok(())
    }

    /// Each file's name and content.
    pub fn files(&self) -> Checked<Vec<(String, Vec<u8>)>> {
        let Some(style) = &self.style else { return Ok(Vec::new()) };
        let mut definition =
            style.definition(&self.keys, &self.tokens, self.id("unknown_token_id")?)?;
        definition["added_tokens"] = self.added_tokens()?;
        definition["post_processor"] = self.post_processor()?;

        let mut config = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
        for (name, key) in [
            ("bos_token", "bos_token_id"),
            ("eos_token", "eos_token_id"),
            ("unk_token", "unknown_token_id"),
            ("pad_token", "padding_token_id"),
        ] {
            // Naming an ordinary token would make it an added one.
            let token = self.id(key)?.map(|id| self.tokens[id]).filter(|token| token.is_added());
            config[name] = json!(token.map(|token| token.text));
        }
        let mut files = vec![("tokenizer.json", definition.to_string())];
        match &self.chat_templates()?[..] {
            [] => {}
            [("default", source)] => files.push(("chat_template.jinja", (*source).into())),
            several => {
                let entry =
                    |(name, source): &(&str, &str)| json!({"name": name, "template": source});
                config["chat_template"] = several.iter().map(entry).collect();
            }
        }
        files.push(("tokenizer_config.json", format!("{config:#}\n")));
        Ok(files.into_iter().map(|(name, text)| (name.into(), text.into())).collect())
    }

    /// The token that `key` names. llama.cpp too ignores an id that no token has.
    fn id(&self, key: &str) -> Checked<Option<usize>> {
        let id =
            self.keys.count(key)?.or(self.style.as_ref().and_then(|style| style.default_id(key)));
        Ok(id.filter(|&id| id < self.tokens.len()))
    }

    fn end_tokens(&self) -> Checked<Vec<usize>> {
        // Ollama's key for the whole list.
        let listed = self.keys.list("eos_token_ids", "ids", format::Value::as_count)?;
        let keys = ["eos_token_id"].into_iter().chain(END_KEYS);
        let named: Vec<usize> =
            keys.filter_map(|key| self.id(key).transpose()).collect::<Checked<_>>()?;
        let mut ends = match listed {
            // The model has no end token, and llama.cpp was given one that is never written.
            Some(listed) if listed.is_empty() => listed,
            Some(listed) => [listed, named].concat(),
            None => {
                let is_end = |token: Token| token.is_added() && ENDS_BY_TEXT.contains(&token.text);
                let by_text = (0..self.tokens.len()).filter(|&id| is_end(self.tokens[id]));
                named.into_iter().chain(by_text).collect()
            }
        };
        let mut seen = std::collections::HashSet::new();
        ends.retain(|&id| id < self.tokens.len() && seen.insert(id));
        Ok(ends)
    }

    fn adds_start(&self) -> Checked<bool> {
        let by_default = self.style.as_ref().is_some_and(TokenStyle::adds_start_by_default);
        Ok(self.keys.flag("add_bos_token")?.unwrap_or(by_default))
    }

    fn added_tokens(&self) -> Checked<Value> {
        let name = Keys::new(self.metadata, "general").text("name")?.unwrap_or_default();
        let is_phi3 = PHI3_NAMES.iter().any(|phi3| name.to_ascii_lowercase().contains(phi3));
        let added = self.tokens.iter().enumerate().filter(|(_, token)| token.is_added());
        let entry = |(id, token): (usize, &Token)| {
            json!({
                "id": id, "content": token.text, "special": token.is_special(), "normalized": false,
                "single_word": false, "lstrip": false,
                "rstrip": is_phi3 && !PHI3_UNSTRIPPED.contains(&token.text),
            })
        };
        Ok(added.map(entry).collect())
    }

    /// It puts the start and end tokens around a text, if the file asks for them.
    fn post_processor(&self) -> Checked<Value> {
        let adds_end = self.keys.flag("add_eos_token")? == Some(true);
        let mut special_tokens = Map::new();
        let mut piece = |key: &str, is_added: bool| -> Checked<Option<Value>> {
            if !is_added {
                return Ok(None);
            }
            let id = self.id(key)?.ok_or_else(|| self.keys.missing(key))?;
            let text = self.tokens[id].text;
            special_tokens.insert(text.into(), json!({"id": text, "ids": [id], "tokens": [text]}));
            Ok(Some(json!({"SpecialToken": {"id": text, "type_id": 0}})))
        };
        let (start, end) =
            (piece("bos_token_id", self.adds_start()?)?, piece("eos_token_id", adds_end)?);
        let around = |id: &str| {
            let text = json!({"Sequence": {"id": id, "type_id": 0}});
            Vec::from_iter([start.clone(), Some(text), end.clone()].into_iter().flatten())
        };
        let pair = [around("A"), around("B")].concat();
        Ok(json!({
            "type": "TemplateProcessing", "single": around("A"), "pair": pair,
            "special_tokens": special_tokens,
        }))
    }

    /// The name and source of each.
    fn chat_templates(&self) -> Checked<Vec<(&'a str, &'a str)>> {
        let default = Keys::new(self.metadata, "tokenizer").text("chat_template")?;
        let named = Keys::new(self.metadata, "tokenizer.chat_template").unread();
        let named = named.into_iter().filter_map(|(name, source)| Some((name, source.as_text()?)));
        Ok(default.map(|source| ("default", source)).into_iter().chain(named).collect())
    }
}

fn read_tokens<'a>(keys: &Keys<'a>, vocab_size: usize) -> Checked<Vec<Token<'a>>> {
    let texts = keys.list("tokens", "texts", format::Value::as_text)?;
    let texts = texts.ok_or_else(|| keys.missing("tokens"))?;
    let kinds = keys.list("token_type", "token types", |kind| {
        use TokenType::*;
        let all = [Normal, Unknown, Control, UserDefined, Unused, Byte];
        all.into_iter().find(|&known| kind.as_count() == Some(known as usize))
    })?;
    let kinds = kinds.unwrap_or_else(|| vec![TokenType::Normal; texts.len()]);
    if texts.len() > vocab_size || kinds.len() != texts.len() {
        return Err(format!(
            "it has {} tokens, {} token types and {vocab_size} rows in `token_embd.weight`; convert \
             the model again",
            texts.len(),
            kinds.len()
        ));
    }
    let token = |(text, kind): (&'a str, _)| Token {
        text,
        kind: if text.is_empty() { TokenType::Unused } else { kind },
    };
    let tokens = Vec::from_iter(texts.into_iter().zip(kinds).map(token));
    let added = tokens.iter().filter(|token| token.is_added());
    let added_bytes: usize = added.map(|token| token.text.len()).sum();
    if added_bytes > MAX_ADDED_BYTES {
        return Err(format!(
            "its special tokens have {added_bytes} bytes, past the limit of {MAX_ADDED_BYTES}; \
             convert the model again"
        ));
    }
    Ok(tokens)
}
