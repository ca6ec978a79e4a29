//! The tokens that the files beside `tokenizer.json` list, which transformers adds to it.

use serde_json::Value;
use tokenizers::AddedToken;

use super::files::{ADDED_TOKENS_FILE, CONFIG_FILE, SPECIAL_TOKENS_FILE, TokenizerFiles};

/// The named tokens that are added first, in transformers' order.
const NAMED: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// In the order that gives new tokens their ids. A malformed file is reported when it is needed.
pub(super) fn listed_in(files: &TokenizerFiles) -> Vec<AddedToken> {
    let [config, special, added] = [CONFIG_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE]
        .map(|name| files.json_object(name).unwrap_or_default());
    let mut numbered: Vec<(Option<u64>, Option<AddedToken>)> = match config
        .get("added_tokens_decoder")
    {
        Some(Value::Object(by_id)) => {
            by_id.iter().map(|(id, token)| (id.parse().ok(), to_token(token, false))).collect()
        }
        _ => {
            let to_entry =
                |(text, id): (&String, &Value)| (id.as_u64(), Some(AddedToken::from(text, false)));
            added.iter().map(to_entry).collect()
        }
    };
    numbered.sort_by_key(|(id, _)| *id);

    let lookup = |key: &str| config.get(key).or(special.get(key));
    let named = NAMED.into_iter().filter_map(lookup);
    let lists =
        ["additional_special_tokens", "extra_special_tokens"].into_iter().filter_map(lookup);
    let listed = lists.flat_map(|list| match list {
        Value::Object(by_name) => by_name.values().collect(),
        list => Vec::from_iter(list.as_array().into_iter().flatten()),
    });
    let special_tokens = named.chain(listed).filter_map(|token| to_token(token, true));
    numbered.into_iter().filter_map(|(_, token)| token).chain(special_tokens).collect()
}

/// `token` is a text, or an object with its `content` and its options.
fn to_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let content = token.get("content").unwrap_or(token).as_str()?;
    let is_special = is_special || token["special"] == true;
    let added = AddedToken::from(content, is_special)
        .single_word(token["single_word"] == true)
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true);
    Some(added.normalized(token["normalized"].as_bool().unwrap_or(!is_special)))
}
