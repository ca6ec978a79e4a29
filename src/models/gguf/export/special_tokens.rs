//! The tokens with which llama.cpp starts a text, and at which it stops.

use super::merges::{byte_character, byte_token};
use super::vocabulary::{AddedToken, Token, TokenizerParts};
use crate::models::gguf::architectures::USE_HF;
use crate::models::gguf::format::Value;
use crate::models::gguf::token_names::{END_KEYS, ENDS_BY_TEXT, PHI3_NAMES, PHI3_UNSTRIPPED};
use crate::models::hf::config_keys::Checked;
use crate::models::quoted_names;

/// The entries under `tokenizer.ggml`.
pub(super) fn special_token_metadata(
    tokenizer: &TokenizerParts,
    tokens: &[Token],
) -> Checked<Vec<(&'static str, Value)>> {
    let id_of = |text: &str| tokens.iter().position(|token| token.text == text).map(|id| id as u32);
    let named = |key: &str| id_of(tokenizer.named_tokens.get(key)?);
    let ends = &tokenizer.end_tokens;
    // Without the key, llama.cpp stops at an id of its own choosing. UTF-8 never has the byte 0xFF.
    let never_written = || id_of(&byte_token(0xff)).or(id_of(&byte_character(0xff).to_string()));
    let eos = named("eos_token").filter(|id| ends.contains(id)).or(ends.first().copied());
    let eos = eos.or_else(never_written).ok_or(
        "it has no end token, and llama.cpp needs one; name it as `eos_token` in \
         tokenizer_config.json",
    )?;
    let bos = match tokenizer.start_tokens[..] {
        [] => named("bos_token").unwrap_or(eos),
        [start] if (start as usize) < tokens.len() => start,
        _ => {
            return Err(format!(
                "its tokenizer starts a text with the ids {:?}, and llama.cpp can add only one of \
                 the model's tokens; {USE_HF}",
                tokenizer.start_tokens
            ));
        }
    };
    let mut entries = vec![
        ("bos_token_id", Value::U32(bos)),
        ("eos_token_id", Value::U32(eos)),
        ("add_bos_token", Value::Bool(!tokenizer.start_tokens.is_empty())),
        ("add_eos_token", Value::Bool(false)),
        // Ollama's key for the whole list.
        ("eos_token_ids", Value::integers(ends.iter().map(|&id| id as i32))),
    ];
    entries.extend(
        END_KEYS.into_iter().zip(other_ends(tokenizer, eos, tokens)?.into_iter().map(Value::U32)),
    );
    for (key, name) in [("unknown_token_id", "unk_token"), ("padding_token_id", "pad_token")] {
        entries.extend(named(name).map(|id| (key, Value::U32(id))));
    }
    Ok(entries)
}

/// The tokens for [`END_KEYS`]: the end of a turn, and then the others, as far as they fit.
fn other_ends(tokenizer: &TokenizerParts, eos: u32, tokens: &[Token]) -> Checked<Vec<u32>> {
    let text_of = |id: &u32| tokens[*id as usize].text.clone();
    let mut ends = tokenizer.end_tokens.clone();
    ends.sort_by_key(|&id| Some(id) != tokenizer.end_of_turn);
    let stops_anyway = |id: &u32| *id == eos || ENDS_BY_TEXT.contains(&text_of(id).as_str());
    ends.retain(|id| Some(*id) == tokenizer.end_of_turn || !stops_anyway(id));
    if ends.len() > END_KEYS.len() {
        ends.retain(|id| !stops_anyway(id));
    }
    if ends.len() > END_KEYS.len() {
        return Err(format!(
            "a file has room for 3 end tokens that llama.cpp does not know by their text, and it \
             has {} besides its `eos_token`; remove some from `eos_token_id` in config.json and \
             generation_config.json",
            quoted_names(&Vec::from_iter(ends.iter().map(text_of)))
        ));
    }
    Ok(ends)
}

/// `name`, changed so that llama.cpp strips white space as Phi-3 does only if the tokenizer does.
pub(super) fn model_name(name: &str, added: &[AddedToken], notes: &mut Vec<String>) -> String {
    let has = |text: &&str| added.iter().any(|token| token.content == *text);
    let strips_as_phi3 = PHI3_UNSTRIPPED.iter().chain(&["</s>"]).all(has)
        && added.iter().all(|token| token.rstrip != PHI3_UNSTRIPPED.contains(&&*token.content));
    let differs =
        |token: &&AddedToken| token.lstrip || token.single_word || token.rstrip && !strips_as_phi3;
    let differing = Vec::from_iter(added.iter().filter(differs).map(|token| token.content.clone()));
    if !differing.is_empty() {
        notes.push(format!(
            "llama.cpp ignores `lstrip`, `rstrip` and `single_word`, so the text beside these \
             tokens can get other ids there: {}",
            quoted_names(&differing)
        ));
    }
    let lowercase = name.to_ascii_lowercase();
    match (strips_as_phi3, PHI3_NAMES.iter().any(|phi3| lowercase.contains(phi3))) {
        (true, false) => format!("{name} (Phi-3)"),
        (false, true) => lowercase.replace("phi-3", "phi 3").replace("phi3", "phi 3"),
        _ => name.into(),
    }
}
