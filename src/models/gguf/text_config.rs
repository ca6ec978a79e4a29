//! Reads a text model's settings from the JSON that its config wrote.

use serde_json::{Value, json};

use crate::models::hf::config_keys::Checked;

pub(super) const FULL_ATTENTION: &str = "full_attention";
pub(super) const SLIDING_ATTENTION: &str = "sliding_attention";

/// A `config.json` that its family has checked, or an object in one. A null reads as missing.
#[derive(Clone, Debug)]
pub(super) struct TextConfig(Value);

impl TextConfig {
    /// Takes the `text_config` of a multimodal model, and fills in `head_dim`.
    pub fn new(mut keys: Value) -> Self {
        let is_wrapper = keys["text_config"].is_object();
        let mut config = Self(if is_wrapper { keys["text_config"].take() } else { keys });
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

    /// Whether the key is there, even as a null.
    pub fn contains(&self, key: &str) -> bool {
        self.0.get(key).is_some()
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

    pub fn is_on(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| value == true)
    }

    /// For each entry of `layer_types`, whether it is `layer_type`.
    pub fn layers_of_type(&self, layer_type: &str) -> Option<Vec<bool>> {
        Some(self.get("layer_types")?.as_array()?.iter().map(|kind| kind == layer_type).collect())
    }

    /// The rotary settings of the layers of `layer_type`, as one object that has its `rope_theta`
    /// and any `partial_rotary_factor`, wherever the config keeps them.
    pub fn rope(&self, layer_type: &str) -> Self {
        let all = self.get("rope_scaling").or(self.get("rope_parameters"));
        let nested = self.get("rope_parameters").and_then(|by_type| by_type.get(layer_type));
        let local_theta = self.get("rope_local_base_freq");
        let mut keys = match (nested, local_theta) {
            (Some(nested), _) => nested.clone(),
            (None, Some(theta)) if layer_type == SLIDING_ATTENTION => json!({"rope_theta": theta}),
            (None, _) => all.cloned().unwrap_or_default(),
        };
        for key in ["rope_theta", "partial_rotary_factor"] {
            if keys[key].is_null() {
                keys[key] = json!(self.get(key));
            }
        }
        Self(keys)
    }
}
