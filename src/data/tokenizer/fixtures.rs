//! Small `tokenizer.json` files of the kinds that real models have. In each, `<s>` is id 0.

use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::Tokenizer;
use crate::test_files::{folder, write};

/// `_` stands for the tokenizer's sign for a space.
const MERGES: &[&str] = &[
    "_ t", "h e", "_t he", "e e", "ee ee", "_ _", "__ __", "e r", "t t", "_ o", "1 1", "1 2", "e _",
];

pub(crate) fn load(definition: &Value) -> Tokenizer {
    let folder = folder();
    write(&folder, "tokenizer.json", definition.to_string());
    Tokenizer::from_folder(folder.path()).unwrap()
}

/// The kind that GPT-2 and SmolLM have.
pub(crate) fn byte_level() -> Value {
    let mut alphabet: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    alphabet.sort();
    let step = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let mut definition = with_bpe(alphabet, "Ġ");
    for part in ["pre_tokenizer", "post_processor", "decoder"] {
        definition[part] = step.clone();
    }
    definition
}

/// Llama 2's kind: no splitting into words, a space put in front, bytes for rare characters.
pub(crate) fn sentencepiece() -> Value {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let mut definition = with_bpe(bytes.chain(characters()).collect(), "▁");
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    definition["model"]["byte_fallback"] = json!(true);
    definition["normalizer"] = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]});
    definition["decoder"] = json!({"type": "Sequence", "decoders": [
        replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0}]});
    let single = json!([
        {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    definition["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": single,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}});
    definition
}

pub(crate) fn every_kind() -> Vec<Value> {
    let metaspace = |split: bool| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": split});
    let mut unsplit = sentencepiece();
    unsplit["normalizer"] = Value::Null;
    unsplit["pre_tokenizer"] = metaspace(false);

    // Digits in threes, and white space that splits at its last line break, as in Llama 3.
    let mut by_pattern = byte_level();
    let pattern = r" ?\p{L}+|\p{N}{1,3}|\s*\n|\s+(?!\S)|\s+";
    by_pattern["normalizer"] = json!({"type": "NFC"});
    by_pattern["added_tokens"][0]["lstrip"] = json!(true);
    by_pattern["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false}]});

    let mut unigram = unsplit.clone();
    let tokens =
        ["<s>", "ee", "eee", "11", "▁the"].map(String::from).into_iter().chain(characters());
    let scored: Vec<_> = tokens.map(|token| json!([token, -1.1])).collect();
    unigram["model"] = json!({"type": "Unigram", "unk_id": 0, "vocab": scored});
    unigram["pre_tokenizer"] = metaspace(true);

    vec![byte_level(), sentencepiece(), unsplit, by_pattern, unigram]
}

fn characters() -> impl Iterator<Item = String> {
    ('!'..='~').chain(['▁']).map(String::from)
}

fn with_bpe(alphabet: Vec<String>, space: &str) -> Value {
    let merges: Vec<_> = MERGES.iter().map(|merge| merge.replace('_', space)).collect();
    let merged = merges.iter().map(|merge| merge.replace(' ', ""));
    let tokens = ["<s>".to_string()].into_iter().chain(alphabet).chain(merged);
    let vocab: Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    json!({
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<s>", "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false}],
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    })
}
