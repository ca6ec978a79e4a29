//! Reads a text model's settings from the JSON that its config wrote.

use serde_json::{Value, json};

use crate::models::hf::config_keys::Checked;

pub(super) const FULL_ATTENTION: &str = "full_attention";
pub(super) const SLIDING_ATTENTION: &str = "sliding_attention";

/// A text model's `config.json`, or an object in one. A null reads as missing. Its `layer_types`
/// and its `rope_parameters` for each of those are explicit.
#[derive(Clone, Debug)]
pub(super) struct TextConfig(Value);

impl TextConfig {
    /// Fills in `head_dim`.
    pub fn new(keys: Value) -> Self {
        let mut config = Self(keys);
        if config.get("head_dim").is_none()
            && let (Ok(width), Ok(heads)) =
                (config.count("hidden_size"), config.count("num_attention_heads"))
        {
            config.0["head_dim"] = json!(width.checked_div(heads));
        }
        config
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn count(&self, key: &str) -> Checked<usize> {
        self.number(key).map(|number| number as usize)
    }

    pub fn number(&self, key: &str) -> Checked<f64> {
        self.get(key).and_then(Value::as_f64).ok_or_else(|| format!("its config has no `{key}`"))
    }

    pub fn numbers(&self, key: &str) -> Option<Vec<f64>> {
        self.get(key)?.as_array()?.iter().map(Value::as_f64).collect()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_str()
    }

    /// For each entry of `layer_types`, whether it is `layer_type`.
    pub fn layers_of_type(&self, layer_type: &str) -> Vec<bool> {
        let listed = self.0["layer_types"].as_array().into_iter().flatten();
        listed.map(|kind| kind == layer_type).collect()
    }

    /// The rotary settings of the layers of `layer_type`. It has no keys if there are no such layers.
    pub fn rope(&self, layer_type: &str) -> Self {
        Self(self.0["rope_parameters"][layer_type].clone())
    }
}
