//! What every family's `config.json` has in common.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::config_keys::{Checked, ConfigKeys, excerpt};
use crate::models::has_gguf_extension;
use crate::text_file::{bad_file, is_listed, read_text};
use crate::{DType, Error, Result};

const WHAT: &str = "model config";
const LIMIT_BYTES: u64 = 1 << 20;
pub(crate) const MAX_WIDTH: usize = 1 << 24;
pub(crate) const MAX_LAYERS: usize = 1 << 12;
/// The names in transformers 5 and 4.
const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];
const BF16_NAME: &str = "bfloat16";
/// The key under which a multimodal config has that of its text model.
pub(crate) const TEXT_CONFIG: &str = "text_config";
const MAX_PARAMETERS: u128 = 1 << 41;

/// Keys that an export sets itself, or that would be untrue of it.
pub(crate) const NOT_CARRIED_OVER: &[&str] = &[
    "_name_or_path",
    "architectures",
    "auto_map",
    "dtype",
    "model_type",
    "pretraining_tp",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
];

/// A key that changes the arithmetic in an unsupported way, unless its value is harmless.
pub(crate) struct KeyCheck {
    key: &'static str,
    is_harmless: fn(&Value) -> bool,
    /// What the user can do about any other value.
    fix: &'static str,
}

impl KeyCheck {
    pub const fn new(
        key: &'static str,
        is_harmless: fn(&Value) -> bool,
        fix: &'static str,
    ) -> Self {
        Self { key, is_harmless, fix }
    }
}

/// A key whose value must be from 1 to `limit`.
pub(crate) struct BoundedSize {
    pub key: &'static str,
    pub value: usize,
    limit: usize,
}

impl BoundedSize {
    pub fn new(key: &'static str, value: usize, limit: usize) -> Self {
        Self { key, value, limit }
    }
}

const USE_UNQUANTIZED: &str = "use the model's unquantized weights";
const USE_DECODER: &str = "use a model that is a decoder alone";
const USE_UNIFORM_LAYERS: &str = "use a model whose layers all have one shape";

/// The rules of every family.
const COMMON_CHECKS: &[KeyCheck] = &[
    KeyCheck::new("quantization_config", is_off, USE_UNQUANTIZED),
    KeyCheck::new("quantization", is_off, USE_UNQUANTIZED),
    KeyCheck::new("compression_config", is_off, USE_UNQUANTIZED),
    KeyCheck::new("is_causal", |value| value == true, USE_DECODER),
    KeyCheck::new("is_encoder_decoder", is_off, USE_DECODER),
    KeyCheck::new("add_cross_attention", is_off, USE_DECODER),
    KeyCheck::new("pruned_heads", is_off, USE_UNIFORM_LAYERS),
    KeyCheck::new("per_layer_config", is_off, USE_UNIFORM_LAYERS),
    KeyCheck::new(
        "transformers_weights",
        |value| value == "model.safetensors" || value == "model.safetensors.index.json",
        "rename the weights to model.safetensors and remove the key",
    ),
];

/// Gives `parse` the text of the folder's `config.json`, and names that file in any error.
pub(crate) fn read_config<T>(folder: &Path, parse: impl FnOnce(&str) -> Checked<T>) -> Result<T> {
    let path = folder.join("config.json");
    if folder.is_dir() && !is_listed(&path) {
        return Err(bad_file("model folder", folder, missing_config_problem(folder)));
    }
    parse(&read_text(&path, WHAT, LIMIT_BYTES)?).map_err(|problem| bad_file(WHAT, &path, problem))
}

/// The `model_type` in the text of a config.
pub(crate) fn model_type(text: &str) -> Checked<Option<String>> {
    ConfigKeys::parse(text)?.text("model_type")
}

/// Adds the end tokens of the folder's `generation_config.json` to `ids`.
pub(crate) fn add_end_tokens(folder: &Path, ids: &mut Vec<u32>) -> Result<()> {
    let path = folder.join("generation_config.json");
    if is_listed(&path) {
        let mut more = ConfigKeys::parse(&read_text(&path, WHAT, LIMIT_BYTES)?)
            .and_then(|mut keys| keys.token_ids("eos_token_id", &[]))
            .map_err(|problem| bad_file(WHAT, &path, problem))?;
        more.retain(|id| !ids.contains(id));
        ids.extend(more);
    }
    Ok(())
}

fn missing_config_problem(folder: &Path) -> String {
    let (exported, adapter) = (folder.join("model"), folder.join("adapter"));
    if exported.join("config.json").is_file() {
        format!("it has no config.json; did you mean {}?", exported.display())
    } else if folder.join("adapter_config.json").is_file() {
        "it holds an adapter and no config.json; name the merged model, or the base model, \
         and give this folder as --adapter"
            .into()
    } else if adapter.join("adapter_config.json").is_file() {
        format!("it has no merged model; name the base model, with --adapter {}", adapter.display())
    } else if let Some(file) = first_gguf_in(folder) {
        format!("it has no config.json; did you mean {}?", file.display())
    } else {
        "it has no config.json; name a folder in the form that transformers saves, or a GGUF file"
            .into()
    }
}

fn first_gguf_in(folder: &Path) -> Option<PathBuf> {
    let files = folder.read_dir().ok()?.flatten().map(|entry| entry.path());
    files.filter(|file| has_gguf_extension(file)).min()
}

pub(crate) fn bad_config(problem: String) -> Error {
    Error::Input(format!("cannot use the model config: {problem}"))
}

/// Names the first key that fails one of `family_checks`, or a check of every family.
pub(crate) fn refuse_unsupported(keys: &ConfigKeys, family_checks: &[KeyCheck]) -> Checked<()> {
    for check in family_checks.iter().chain(COMMON_CHECKS) {
        if let Some(value) = keys.peek(check.key)
            && !(check.is_harmless)(value)
        {
            return Err(refusal(check.key, value, check.fix));
        }
    }
    Ok(())
}

/// Fails if `architectures` names a class other than the language model or its base.
pub(crate) fn check_class(keys: &ConfigKeys, causal_lm: &str, base: &str) -> Checked<()> {
    match keys.peek("architectures") {
        Some(value) if !all_are(value, causal_lm) && !all_are(value, base) => {
            Err(refusal("architectures", value, &format!("use a {causal_lm} model")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn refusal(key: &str, value: &Value, fix: &str) -> String {
    format!("`{key}` is {}, which is not supported; {fix}", excerpt(value))
}

pub(crate) fn is_off(value: &Value) -> bool {
    value == false || value.as_object().is_some_and(|entries| entries.is_empty())
}

/// Ignores case, since the first conversions wrote `LLaMAForCausalLM`.
pub(crate) fn all_are(list: &Value, name: &str) -> bool {
    let matches = |item: &Value| item.as_str().is_some_and(|text| text.eq_ignore_ascii_case(name));
    list.as_array().is_some_and(|items| items.iter().all(matches))
}

pub(crate) fn check_sizes(sizes: &[BoundedSize]) -> Checked<()> {
    for BoundedSize { key, value, limit } in sizes {
        if !(1..=*limit).contains(value) {
            return Err(format!("`{key}` is {value}; make it a number from 1 to {limit}"));
        }
    }
    Ok(())
}

/// Checks that each key's value is from 0 to 1, and that a dropout is below 1.
pub(crate) fn check_fractions(fractions: &[(&str, f32)]) -> Checked<()> {
    fractions.iter().try_for_each(|&(key, value)| match value {
        1.0 if key.contains("drop") => {
            Err(format!("`{key}` is 1, which drops everything; make it smaller"))
        }
        0.0..=1.0 => Ok(()),
        _ => Err(format!("`{key}` is {value}; make it a number from 0 to 1")),
    })
}

pub(crate) fn check_parameter_count(count: u128) -> Checked<()> {
    if count > MAX_PARAMETERS {
        return Err(format!(
            "its sizes make {count} parameters, past the limit of {MAX_PARAMETERS}; check them for \
             a typing mistake"
        ));
    }
    Ok(())
}

/// The `config.json` of an f32 export. `other_keys` are the keys that had no effect.
pub(crate) fn to_json(keys: Value, end_tokens: &[u32], other_keys: &Map<String, Value>) -> String {
    let mut keys = with_dtype_name(keys, "float32");
    keys["eos_token_id"] = match end_tokens {
        [] => Value::Null,
        [id] => json!(id),
        ids => json!(ids),
    };
    for (key, value) in other_keys {
        keys[key] = value.clone();
    }
    keys.sort_all_objects();
    format!("{keys:#}\n")
}

/// Changes the `config.json` of an f32 export to that of an export in `dtype`.
pub(crate) fn with_dtype(config: &str, dtype: DType) -> String {
    match serde_json::from_str::<Value>(config) {
        Ok(keys) if dtype == DType::BF16 && keys.is_object() => {
            format!("{:#}\n", with_dtype_name(keys, BF16_NAME))
        }
        _ => config.into(),
    }
}

/// Sets the dtype in the object `keys`, and in its text model's config if it has one.
pub(crate) fn with_dtype_name(mut keys: Value, name: &str) -> Value {
    for key in DTYPE_KEYS {
        keys[key] = json!(name);
        if keys[TEXT_CONFIG].is_object() {
            keys[TEXT_CONFIG][key] = json!(name);
        }
    }
    keys
}

/// Whether the folder's config says that its weights are bf16.
pub(crate) fn declares_bf16(folder: &Path) -> Result<bool> {
    read_config(folder, |text| {
        let keys = ConfigKeys::parse(text)?;
        let dtype = DTYPE_KEYS.iter().find_map(|key| keys.peek(key));
        let inner = || DTYPE_KEYS.iter().find_map(|key| keys.peek(TEXT_CONFIG)?.get(key));
        Ok(dtype.or_else(inner).is_some_and(|name| name == BF16_NAME))
    })
}

/// Whether the folder has a config with that of a text model inside.
pub(crate) fn is_multimodal(folder: &Path) -> bool {
    let has_text = |text: &str| Ok(ConfigKeys::parse(text)?.contains(TEXT_CONFIG));
    read_config(folder, has_text).unwrap_or(false)
}

/// Writes `1e-5` where a plain cast would write `9.999999747378752e-6`.
pub(crate) fn shortest_decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}
