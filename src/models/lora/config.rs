//! Reads PEFT's `adapter_config.json`, and refuses what gradmesh does not implement.

use serde_json::{Map, Value};

use super::ALL_LINEAR;
use super::patterns::{Modules, Overrides, Pattern, Selection};
use super::tokens::{self, SavedIds, parse_saved_ids};
use crate::models::hf::config_file::{check_fractions, is_off, refusal};
use crate::models::hf::config_keys::{Checked, ConfigKeys, excerpt};

/// Keys that describe the adapter, or that acted only when it was first initialised. PEFT sets
/// `fan_in_fan_out` from each layer's type, and ties the rows of tied tables whatever
/// `ensure_weight_tying` says.
const WITHOUT_EFFECT: &[&str] = &[
    "auto_mapping",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "loftq_config",
    "lora_ga_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
];

/// Keys that say which layers have which rank and scale. A saved adapter repeats them.
const SHAPING_KEYS: &[&str] = &[
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
];

/// Variants that even an empty object turns on.
const VARIANTS: &[&str] =
    &["arrow_config", "kasa_config", "monteclora_config", "use_bdlora", "velora_config"];

/// The initialisations that leave the base model's weights alone, and both matrices trainable.
const PLAIN_INITS: &[&str] = &["gaussian", "eva", "orthogonal"];

/// PEFT's default targets for the Llama families and for GPT-2.
const DEFAULT_TARGETS: [&str; 3] = ["q_proj", "v_proj", "c_attn"];

pub(super) const MERGE_FIRST: &str =
    "merge the adapter into its base model with PEFT's `merge_and_unload`, and use that model";

#[derive(Clone, Debug)]
pub(super) struct AdapterConfig {
    pub base_model: Option<String>,
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,
    /// Whether the scale is `alpha / √rank`.
    pub rank_stabilized: bool,
    pub selection: Selection,
    pub ranks: Overrides<usize>,
    pub alphas: Overrides<f64>,
    pub token_ids: Vec<SavedIds>,
    /// The [`SHAPING_KEYS`] in the file, as they were written.
    pub shaping_keys: Map<String, Value>,
}

impl AdapterConfig {
    /// Missing keys take PEFT's defaults.
    pub fn parse(text: &str) -> Checked<Self> {
        let mut keys = ConfigKeys::parse(text)?;
        check_is_plain_lora(&mut keys)?;
        // PEFT has a default for a missing one, and fails on a null.
        let is_null = |key: &&str| keys.contains(key) && keys.peek(key).is_none();
        if let Some(key) = ["r", "lora_alpha"].into_iter().find(is_null) {
            return Err(format!("`{key}` is null; give it the number that it was trained with"));
        }
        let shaping =
            SHAPING_KEYS.iter().filter_map(|&key| Some((key.into(), keys.peek(key)?.clone())));
        let config = Self {
            shaping_keys: shaping.collect(),
            base_model: keys.text("base_model_name_or_path")?.filter(|name| !name.is_empty()),
            rank: rank(&mut keys, "r")?.unwrap_or(8),
            alpha: keys.positive("lora_alpha")?.unwrap_or(8.0),
            dropout: keys.number("lora_dropout")?.unwrap_or(0.0),
            rank_stabilized: keys.flag("use_rslora")?.unwrap_or(false),
            selection: selection(&keys)?,
            ranks: overrides(&mut keys, "rank_pattern", rank)?,
            alphas: overrides(&mut keys, "alpha_pattern", ConfigKeys::positive)?,
            token_ids: parse_saved_ids(keys.peek(tokens::CONFIG_KEY))?,
        };
        check_fractions(&[("lora_dropout", config.dropout as f32)])?;
        keys.discard(&[WITHOUT_EFFECT, SHAPING_KEYS, &[tokens::CONFIG_KEY]].concat());
        match keys.into_unread().iter().find(|(key, value)| !is_neutral(key, value)) {
            Some((key, value)) => Err(refusal(&key.escape_debug().to_string(), value, MERGE_FIRST)),
            None => Ok(config),
        }
    }
}

fn is_neutral(key: &str, value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(_) if VARIANTS.contains(&key) => false,
        _ => is_off(value),
    }
}

fn check_is_plain_lora(keys: &mut ConfigKeys) -> Checked<()> {
    if keys.peek("peft_type").is_none() {
        return Err("it has no `peft_type`; name an adapter that PEFT or gradmesh saved".into());
    }
    for (key, expected, fix) in [
        ("peft_type", "LORA", MERGE_FIRST),
        ("task_type", "CAUSAL_LM", "use an adapter that was trained to predict the next token"),
        ("bias", "none", MERGE_FIRST),
    ] {
        if let Some(found) = keys.text(key)?.filter(|found| found != expected) {
            return Err(refusal(key, &found.into(), fix));
        }
    }
    let is_plain = |init: &&Value| {
        init.is_boolean() || init.as_str().is_some_and(|name| PLAIN_INITS.contains(&name))
    };
    if let Some(init) = keys.peek("init_lora_weights").filter(|init| !is_plain(init)) {
        return Err(refusal("init_lora_weights", init, MERGE_FIRST));
    }
    keys.discard(&["init_lora_weights"]);
    Ok(())
}

fn rank(keys: &mut ConfigKeys, key: &str) -> Checked<Option<usize>> {
    match keys.count(key)? {
        Some(0) => Err(format!("{} is 0; make it 1 or more", keys.name(key))),
        rank => Ok(rank),
    }
}

fn overrides<T>(
    keys: &mut ConfigKeys,
    key: &'static str,
    read: fn(&mut ConfigKeys, &str) -> Checked<Option<T>>,
) -> Checked<Overrides<T>> {
    let Some(mut entries) = keys.object(key)? else { return Ok(Overrides(Vec::new())) };
    let mut overrides = Vec::new();
    for text in entries.clone().into_unread().keys() {
        let missing = format!("{} is null; give it a number", entries.name(text));
        overrides.push((Pattern::ending(key, text)?, read(&mut entries, text)?.ok_or(missing)?));
    }
    Ok(Overrides(overrides))
}

fn selection(keys: &ConfigKeys) -> Checked<Selection> {
    let targets = match keys.peek("target_modules") {
        None => Modules::Endings(DEFAULT_TARGETS.map(String::from).into()),
        Some(Value::String(text)) if text.eq_ignore_ascii_case(ALL_LINEAR) => Modules::AllLinear,
        Some(_) => modules(keys, "target_modules")?,
    };
    let index = |item: &Value| item.as_u64()?.try_into().ok();
    let layers = one_or_list(keys, "layers_to_transform", "a layer's index", index)?;
    if !layers.is_empty() && !matches!(targets, Modules::Endings(_)) {
        return Err("`layers_to_transform` needs a list in `target_modules`; give one".into());
    }
    let mut words = one_or_list(keys, "layers_pattern", "a name", Value::as_str)?;
    words.retain(|word| !word.is_empty());
    let words = if words.is_empty() { vec![None] } else { words.into_iter().map(Some).collect() };
    let index_patterns =
        words.into_iter().map(|word| Pattern::before_index("layers_pattern", word));
    Ok(Selection {
        targets,
        excluded: modules(keys, "exclude_modules")?,
        layers,
        index_patterns: index_patterns.collect::<Checked<_>>()?,
    })
}

/// A string is a regular expression, and a list holds the ends of names.
fn modules(keys: &ConfigKeys, key: &'static str) -> Checked<Modules> {
    match keys.peek(key) {
        Some(Value::String(text)) => Pattern::whole(key, text).map(Modules::Matching),
        _ => one_or_list(keys, key, "a name", |item| item.as_str().map(String::from))
            .map(Modules::Endings),
    }
}

fn one_or_list<'a, T>(
    keys: &'a ConfigKeys,
    key: &str,
    expected: &str,
    convert: impl Fn(&'a Value) -> Option<T>,
) -> Checked<Vec<T>> {
    let Some(value) = keys.peek(key) else { return Ok(Vec::new()) };
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let items: Option<Vec<T>> = items.iter().map(convert).collect();
    items.ok_or_else(|| format!("`{key}` is {}; make it {expected}, or a list", excerpt(value)))
}
