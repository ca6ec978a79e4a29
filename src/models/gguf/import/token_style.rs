//! llama.cpp's kinds of tokenizer, as the parts of a `tokenizer.json` that give the same ids.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::tokenizer::Token;
use crate::messages::shortened;
use crate::models::gguf::format::{self, TokenType};
use crate::models::gguf::pre_tokenizers::{PRE_TOKENIZERS, PreTokenizer};
use crate::models::gguf::reader::Keys;
use crate::models::gguf::token_names::SPACE_MARK;
use crate::models::hf::config_keys::Checked;

/// Finding a token's merges takes the square of its length. Gemma's longest has 93 bytes.
const MAX_PIECE_BYTES: usize = 256;
/// Gemma's tokens give about half a million.
const MAX_MERGES: usize = 1 << 21;

pub(super) enum TokenStyle {
    ByteLevel(&'static PreTokenizer),
    /// It merges the pair that gives the token of the highest score.
    SentencePiece,
    /// As `SentencePiece`, but with a list of merges.
    Gemma4,
}

type Merge<'a> = (&'a str, &'a str);

impl TokenStyle {
    /// `None` if the file says that it has no tokenizer.
    pub fn read(keys: &Keys) -> Checked<Option<Self>> {
        let unknown = |key: &str, found: &str, known: &str| {
            format!(
                "its {} is \"{}\", which gradmesh does not know, and a guess would give wrong token \
                 ids; use the model's safetensors, or a file with one of {known}",
                keys.name(key),
                shortened(found)
            )
        };
        match keys.text("model")?.ok_or_else(|| keys.missing("model"))? {
            "none" | "no_vocab" => Ok(None),
            "llama" => Ok(Some(Self::SentencePiece)),
            "gemma4" => Ok(Some(Self::Gemma4)),
            "gpt2" => {
                let name = keys.text("pre")?.ok_or_else(|| keys.missing("pre"))?;
                let names = PRE_TOKENIZERS.iter().flat_map(|known| known.names).copied();
                let refusal = || unknown("pre", name, &Vec::from_iter(names).join(", "));
                PreTokenizer::named(name)
                    .map(|known| Some(Self::ByteLevel(known)))
                    .ok_or_else(refusal)
            }
            other => Err(unknown("model", other, "gpt2, llama, gemma4")),
        }
    }

    /// The token that llama.cpp takes if a file lacks `key`.
    pub fn default_id(&self, key: &str) -> Option<usize> {
        let in_order = ["unknown_token_id", "bos_token_id", "eos_token_id"];
        in_order
            .iter()
            .position(|known| *known == key)
            .filter(|_| matches!(self, Self::SentencePiece))
    }

    pub fn adds_start_by_default(&self) -> bool {
        match self {
            Self::ByteLevel(known) => ["llama-bpe", "tekken"].contains(&known.names[0]),
            Self::SentencePiece | Self::Gemma4 => true,
        }
    }

    /// A `tokenizer.json` without its added tokens and its post-processor.
    pub fn definition(
        &self,
        keys: &Keys,
        tokens: &[Token],
        unknown: Option<usize>,
    ) -> Checked<Value> {
        // Added tokens are in it too, which keeps their ids. Of two alike, llama.cpp takes the last.
        let used =
            || tokens.iter().enumerate().filter(|(_, token)| token.kind != TokenType::Unused);
        let ids = HashMap::from_iter(used().map(|(id, token)| (token.text, id)));
        let vocab =
            Map::from_iter(used().map(|(_, token)| (token.text.into(), ids[token.text].into())));
        let merges = match self {
            Self::SentencePiece => merges_by_score(keys, tokens, &ids)?,
            Self::ByteLevel(_) | Self::Gemma4 => listed_merges(keys, &ids)?,
        };
        let mut definition = match self {
            Self::ByteLevel(known) => byte_level(known),
            Self::SentencePiece | Self::Gemma4 => {
                let by_default = matches!(self, Self::SentencePiece);
                let adds_space = keys.flag("add_space_prefix")?.unwrap_or(by_default);
                let unknown =
                    unknown.map(|id| tokens[id].text).filter(|text| ids.contains_key(text));
                sentencepiece(adds_space, unknown)
            }
        };
        definition["version"] = json!("1.0");
        definition["model"]["vocab"] = vocab.into();
        definition["model"]["merges"] = json!(merges);
        Ok(definition)
    }
}

fn byte_level(known: &PreTokenizer) -> Value {
    json!({
        "normalizer": known.normalizer_json(),
        "pre_tokenizer": known.pre_tokenizer_json(),
        "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false},
        "model": {"type": "BPE", "ignore_merges": known.ignore_merges},
    })
}

fn sentencepiece(adds_space: bool, unknown: Option<&str>) -> Value {
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", SPACE_MARK)];
    let mut decoders =
        vec![replace(SPACE_MARK, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if adds_space {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE_MARK}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": true, "fuse_unk": true, "unk_token": unknown},
    })
}

/// Each is two tokens with a space between them. The first may itself start with a space.
fn listed_merges<'a>(keys: &Keys<'a>, ids: &HashMap<&str, usize>) -> Checked<Vec<Merge<'a>>> {
    let merges = keys.list("merges", "texts", format::Value::as_text)?;
    let split = |merge: &'a str| {
        let space = merge.match_indices(' ').map(|(at, _)| at).find(|&at| at > 0)?;
        let (left, right) = (&merge[..space], &merge[space + 1..]);
        let are_tokens =
            [left, right, &[left, right].concat()].iter().all(|text| ids.contains_key(text));
        are_tokens.then_some((left, right))
    };
    let refusal = |merge| {
        let (name, merge) = (keys.name("merges"), shortened(merge));
        format!(
            "its {name} have \"{merge}\", which does not join two tokens into one; convert it again"
        )
    };
    let merges = merges.ok_or_else(|| keys.missing("merges"))?.into_iter();
    merges.map(|merge| split(merge).ok_or_else(|| refusal(merge))).collect()
}

/// Every way to join two tokens into one, in the order of that one's score.
fn merges_by_score<'a>(
    keys: &Keys,
    tokens: &[Token<'a>],
    ids: &HashMap<&str, usize>,
) -> Checked<Vec<Merge<'a>>> {
    let score = |value: &format::Value| {
        if let format::Value::F32(score) = value { Some(*score) } else { None }
    };
    let scores = keys.list("scores", "f32 numbers", score)?.filter(|all| all.len() == tokens.len());
    let scores = scores.ok_or_else(|| {
        format!("{} lacks a score for each token; convert it again", keys.name("scores"))
    })?;
    let mut best_first =
        Vec::from_iter((0..tokens.len()).filter(|&id| tokens[id].kind == TokenType::Normal));
    best_first.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let mut merges = Vec::new();
    for text in best_first.into_iter().map(|id| tokens[id].text) {
        if text.len() > MAX_PIECE_BYTES || merges.len() > MAX_MERGES {
            return Err(format!(
                "its {} are past the limit of {MAX_PIECE_BYTES} bytes each, or of {MAX_MERGES} \
                 merges in all; use the model's safetensors",
                keys.name("tokens")
            ));
        }
        let cuts = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
        merges
            .extend(cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)));
    }
    Ok(merges)
}
