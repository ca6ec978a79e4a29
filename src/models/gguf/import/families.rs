//! The settings of each architecture that are no plain copy of a metadata key.

use serde_json::{Value, json};

use super::config::ConfigReader;
use super::rope::share_of;
use crate::models::gguf::conversion::gemma3_query_scalar;
use crate::models::gguf::format;
use crate::models::gguf::text_config::{FULL_ATTENTION, SLIDING_ATTENTION, TextConfig};
use crate::models::hf::config_keys::Checked;

const WINDOW: &str = "attention.sliding_window";
const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";

impl ConfigReader<'_> {
    pub(super) fn read_family(&mut self) -> Checked<()> {
        match self.architecture.name {
            "gpt2" => self.read_settings(),
            "llama" => self.read_llama(),
            "phi3" => self.read_phi3(),
            "gemma3" => self.read_gemma3(),
            "gemma4" => self.read_gemma4(),
            "qwen35" => self.read_qwen35(),
            // SmolLM3's default, of no rotation in every fourth layer, is llama.cpp's rule.
            _ => self.read_with_one_rope(),
        }
    }

    fn read_with_one_rope(&mut self) -> Checked<()> {
        self.read_settings()?;
        let head_dim = self.size("head_dim");
        let width = self.keys.count("rope.dimension_count")?.unwrap_or(head_dim);
        let mut rope = self.read_rope(width)?;
        if width != head_dim || self.architecture.name == "qwen35" {
            rope["partial_rotary_factor"] = json!(share_of(width, head_dim));
        }
        for key in ["partial_rotary_factor", "original_max_position_embeddings"] {
            // A family's default for these outer keys would win over the inner ones.
            if let Some(value) = rope.get(key) {
                self.config[key] = value.clone();
            }
        }
        self.config["rope_parameters"] = rope;
        Ok(())
    }

    fn read_llama(&mut self) -> Checked<()> {
        for (key, tensor) in [("attention_bias", "attn_q"), ("mlp_bias", "ffn_up")] {
            self.config[key] = json!(self.tensors.contains_key(&*format!("blk.0.{tensor}.bias")));
        }
        self.read_with_one_rope()
    }

    fn read_phi3(&mut self) -> Checked<()> {
        self.config["sliding_window"] = json!(self.keys.count(WINDOW)?.filter(|&size| size > 0));
        self.read_with_one_rope()
    }

    fn read_gemma3(&mut self) -> Checked<()> {
        self.read_settings()?;
        let window = self.keys.count(WINDOW)?.filter(|&size| size > 0);
        let period = self.keys.count(WINDOW_PATTERN)?.unwrap_or(6);
        self.set_layer_types(SLIDING_ATTENTION, |layer| {
            window.is_none() || (layer + 1).is_multiple_of(period)
        });
        let positions = self.size("max_position_embeddings");
        self.config["sliding_window"] = json!(window.unwrap_or(positions));
        let scalar = gemma3_query_scalar(&TextConfig::new(self.config.clone()))?;
        self.config["query_pre_attn_scalar"] = json!(scalar);
        let width = self.size("head_dim");
        self.expect("rope.dimension_count", width)?;
        let rope = self.read_rope(width)?;
        self.read_gemma_settings(rope, 0.0)
    }

    fn read_gemma4(&mut self) -> Checked<()> {
        let slides = self.keys.list(WINDOW_PATTERN, "flags", format::Value::as_flag)?;
        let slides = slides.ok_or_else(|| self.keys.missing(WINDOW_PATTERN))?;
        // transformers would make the last layer a full one.
        if slides.len() != self.layers || slides.last() == Some(&true) {
            return Err(self.unsupported(WINDOW_PATTERN));
        }
        self.set_layer_types(SLIDING_ATTENTION, |layer| !slides[layer]);
        let full_width = self.keys.required_count("attention.key_length")?;
        self.expect("attention.value_length", full_width)?;
        self.expect("rope.dimension_count", full_width)?;
        let mlp_widths = self.keys.count_by_layer("feed_forward_length", self.layers)?;
        let key_heads = self.keys.count_by_layer("attention.head_count_kv", self.layers)?;
        self.read_settings()?;

        // Layers that differ in other ways than these show in the shapes of their tensors.
        let first_full = slides.iter().position(|slides| !slides).unwrap_or(0);
        let first_sliding = slides.iter().position(|&slides| slides).unwrap_or(0);
        let lacks_values = !self.tensors.contains_key(&*format!("blk.{first_full}.attn_v.weight"));
        self.config["global_head_dim"] = json!(full_width);
        self.config["attention_k_eq_v"] = json!(lacks_values);
        self.config["num_key_value_heads"] = json!(key_heads[first_sliding]);
        self.config["num_global_key_value_heads"] = json!(key_heads[first_full]);
        self.config["intermediate_size"] = json!(mlp_widths[0]);
        self.config["use_double_wide_mlp"] = json!(mlp_widths[self.layers - 1] != mlp_widths[0]);
        self.config["vocab_size_per_layer_input"] = json!(self.size("vocab_size"));
        // Some files keep these in the layers that use an earlier layer's keys and values.
        for layer in self.layers.saturating_sub(self.size("num_kv_shared_layers"))..self.layers {
            for tensor in ["attn_k", "attn_v", "attn_k_norm"] {
                self.tensors.remove(&*format!("blk.{layer}.{tensor}.weight"));
            }
        }
        let rope = self.read_proportional_rope(full_width)?;
        self.read_gemma_settings(rope, 30.0)
    }

    /// `default_cap` is llama.cpp's for the logits, where 0 is none.
    fn read_gemma_settings(&mut self, full_rope: Value, default_cap: f64) -> Checked<()> {
        let cap = self.keys.number("final_logit_softcapping")?.unwrap_or(default_cap);
        self.config["final_logit_softcapping"] = json!((cap != 0.0).then_some(cap));
        let theta = self.keys.number("rope.freq_base_swa")?.unwrap_or(10_000.0);
        self.config["rope_parameters"] = json!({
            FULL_ATTENTION: full_rope,
            SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": theta},
        });
        Ok(())
    }

    fn read_qwen35(&mut self) -> Checked<()> {
        // The last blocks predict further tokens, and are no part of the decoder.
        let extra = self.keys.count("nextn_predict_layers")?.unwrap_or(0).min(self.layers);
        self.layers -= extra;
        self.config["num_hidden_layers"] = json!(self.layers);
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        let left_out = self.layers..self.layers + extra;
        self.tensors
            .retain(|name, _| layer_of(name).is_none_or(|layer| !left_out.contains(&layer)));

        self.read_with_one_rope()?;
        let interval = self.keys.count("full_attention_interval")?.unwrap_or(4);
        self.set_layer_types("linear_attention", |layer| (layer + 1).is_multiple_of(interval));
        let values = self.size("linear_value_head_dim") * self.size("linear_num_value_heads");
        self.expect("ssm.inner_size", values)?;
        self.check_every_pair_rotates()
    }

    /// The pairs take three axes in turn, as far as each axis's section lasts. Text has the same
    /// position on all three.
    fn check_every_pair_rotates(&self) -> Checked<()> {
        const KEY: &str = "rope.dimension_sections";
        let sections = self.keys.list(KEY, "counts", format::Value::as_count)?;
        let sections = sections.ok_or_else(|| self.keys.missing(KEY))?;
        let width = self.keys.count("rope.dimension_count")?.unwrap_or(self.size("head_dim"));
        let pairs = (width / 2).min(sections.iter().sum());
        let is_covered = |axis: usize| sections.get(axis) >= Some(&((pairs + 2 - axis) / 3));
        if pairs > 0 && (0..3).all(is_covered) { Ok(()) } else { Err(self.unsupported(KEY)) }
    }

    fn set_layer_types(&mut self, other_type: &str, is_full: impl Fn(usize) -> bool) {
        let type_of = |layer| if is_full(layer) { FULL_ATTENTION } else { other_type };
        self.config["layer_types"] = (0..self.layers).map(type_of).collect();
    }
}
