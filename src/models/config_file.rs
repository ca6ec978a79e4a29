//! What every family's `config.json` has in common.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::config_keys::{Checked, ConfigKeys, excerpt};
use crate::text_file::{bad_file, is_listed, read_text};
use crate::{DType, Error, Result};

const WHAT: &str = "model config";
const LIMIT_BYTES: u64 = 1 << 20;
pub(super) const MAX_WIDTH: usize = 1 << 24;
pub(super) const MAX_LAYERS: usize = 1 << 12;
/// The names in transformers 5 and 4.
const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];
const BF16_NAME: &str = "bfloat16";
const MAX_PARAMETERS: u128 = 1 << 41;

/// Keys that an export sets itself, or that would be untrue of it.
pub(super) const NOT_CARRIED_OVER: &[&str] = &[
    "_name_or_path",
    "architectures",
    "dtype",
    "model_type",
    "pretraining_tp",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
];

/// A key, a test for its harmless values, and what to do about the others.
pub(super) type Rule = (&'static str, fn(&Value) -> bool, &'static str);

const USE_UNQUANTIZED: &str = "use the model's unquantized weights";
const USE_DECODER: &str = "use a model that is a decoder alone";
const USE_LIKE_LAYERS: &str = "use a model whose layers all have one shape";

const RULES: &[Rule] = &[
    ("auto_map", is_off, "gradmesh runs no custom code, so remove the key if the model needs none"),
    ("quantization_config", is_off, USE_UNQUANTIZED),
    ("quantization", is_off, USE_UNQUANTIZED),
    ("compression_config", is_off, USE_UNQUANTIZED),
    ("is_causal", |value| value == true, USE_DECODER),
    ("is_encoder_decoder", is_off, USE_DECODER),
    ("add_cross_attention", is_off, USE_DECODER),
    ("pruned_heads", is_off, USE_LIKE_LAYERS),
    ("per_layer_config", is_off, USE_LIKE_LAYERS),
    (
        "transformers_weights",
        |value| value == "model.safetensors" || value == "model.safetensors.index.json",
        "rename the weights to model.safetensors and remove the key",
    ),
];

pub(super) fn read_config<T>(folder: &Path, parse: impl FnOnce(&str) -> Checked<T>) -> Result<T> {
    let path = folder.join("config.json");
    if folder.is_dir() && !is_listed(&path) {
        return Err(bad_file("model folder", folder, missing_config_problem(folder)));
    }
    parse(&read_text(&path, WHAT, LIMIT_BYTES)?).map_err(|problem| bad_file(WHAT, &path, problem))
}

/// Adds those of the folder's `generation_config.json` to `ids`.
pub(super) fn add_end_tokens(folder: &Path, ids: &mut Vec<u32>) -> Result<()> {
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
    } else {
        "it has no config.json; name a folder in the form that transformers saves".into()
    }
}

pub(super) fn bad_config(problem: String) -> Error {
    Error::Input(format!("cannot use the model config: {problem}"))
}

/// Names the first key that breaks a rule of every family, or one of `own`.
pub(super) fn refuse_unsupported(keys: &ConfigKeys, own: &[Rule]) -> Checked<()> {
    own.iter().chain(RULES).try_for_each(|(key, is_harmless, mend)| match keys.peek(key) {
        Some(value) if !is_harmless(value) => Err(refusal(key, value, mend)),
        _ => Ok(()),
    })
}

/// Fails if `architectures` names a class other than these.
pub(super) fn check_class(keys: &ConfigKeys, classes: [&str; 2]) -> Checked<()> {
    match keys.peek("architectures") {
        Some(value) if !classes.iter().any(|class| all_are(value, class)) => {
            Err(refusal("architectures", value, &format!("use a {} model", classes[0])))
        }
        _ => Ok(()),
    }
}

pub(super) fn refusal(key: &str, value: &Value, mend: &str) -> String {
    format!("`{key}` is {}, which is not supported; {mend}", excerpt(value))
}

pub(super) fn is_off(value: &Value) -> bool {
    value == false || value.as_object().is_some_and(|entries| entries.is_empty())
}

/// Ignores case, since the first conversions wrote `LLaMAForCausalLM`.
pub(super) fn all_are(list: &Value, name: &str) -> bool {
    let matches = |item: &Value| item.as_str().is_some_and(|text| text.eq_ignore_ascii_case(name));
    list.as_array().is_some_and(|items| items.iter().all(matches))
}

/// Each is a key, its value and its limit.
pub(super) fn check_sizes(sizes: &[(&str, usize, usize)]) -> Checked<()> {
    sizes.iter().try_for_each(|&(key, value, limit)| match (1..=limit).contains(&value) {
        true => Ok(()),
        false => Err(format!("`{key}` is {value}; make it a number from 1 to {limit}")),
    })
}

pub(super) fn check_fractions(fractions: &[(&str, f32)]) -> Checked<()> {
    fractions.iter().try_for_each(|&(key, value)| match value {
        1.0 if key.contains("drop") => {
            Err(format!("`{key}` is 1, which drops everything; make it smaller"))
        }
        0.0..=1.0 => Ok(()),
        _ => Err(format!("`{key}` is {value}; make it a number from 0 to 1")),
    })
}

pub(super) fn check_parameter_count(count: u128) -> Checked<()> {
    if count > MAX_PARAMETERS {
        return Err(format!(
            "its sizes make {count} parameters, past the limit of {MAX_PARAMETERS}; check them for \
             a typing mistake"
        ));
    }
    Ok(())
}

/// The file of an f32 export. `others` are the keys that had no effect.
pub(super) fn to_json(mut keys: Value, end_tokens: &[u32], others: &Map<String, Value>) -> String {
    DTYPE_KEYS.iter().for_each(|&key| keys[key] = json!("float32"));
    keys["eos_token_id"] = match end_tokens {
        [] => Value::Null,
        [id] => json!(id),
        ids => json!(ids),
    };
    others.iter().for_each(|(key, value)| keys[key] = value.clone());
    keys.sort_all_objects();
    format!("{keys:#}\n")
}

/// The file of an f32 export, changed to that of an export in `dtype`.
pub(super) fn with_dtype(config: &str, dtype: DType) -> String {
    match serde_json::from_str::<Value>(config) {
        Ok(mut keys) if dtype == DType::BF16 => {
            DTYPE_KEYS.iter().for_each(|&key| keys[key] = json!(BF16_NAME));
            format!("{keys:#}\n")
        }
        _ => config.into(),
    }
}

/// Whether the folder's config says that its weights are bf16.
pub(crate) fn declares_bf16(folder: &Path) -> Result<bool> {
    read_config(folder, |text| {
        let keys = ConfigKeys::parse(text)?;
        Ok(DTYPE_KEYS.iter().find_map(|key| keys.peek(key)).is_some_and(|name| name == BF16_NAME))
    })
}

/// Writes `1e-5` where a plain cast would write `9.999999747378752e-6`.
pub(super) fn shortest_decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}
