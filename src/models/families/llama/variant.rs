//! What may differ between the families that share Llama's config and layer names.

use std::fmt;

use super::WindowKeys;

/// One family of the Llama kind.
#[derive(PartialEq)]
pub(in crate::models) struct Variant {
    /// The start of its class names in transformers.
    pub name: &'static str,
    pub model_type: &'static str,
    /// The value of `attention_bias`, if the family's config has no such key.
    pub fixed_attention_bias: Option<bool>,
    /// The value of `mlp_bias`, if the family's config has no such key.
    pub fixed_mlp_bias: Option<bool>,
    /// Whether `attention_bias` applies to the output projection too.
    pub allows_output_bias: bool,
    /// Whether each head of the queries and keys is normalised.
    pub qk_norm: bool,
    pub window_keys: WindowKeys,
    pub defaults: Defaults,
}

/// The values that transformers takes for missing keys.
#[derive(PartialEq)]
pub(in crate::models) struct Defaults {
    pub vocab_size: usize,
    pub intermediate_size: usize,
    pub max_position_embeddings: usize,
    /// `None` is one for each query head.
    pub num_key_value_heads: Option<usize>,
    /// `None` is `hidden_size / num_attention_heads`.
    pub head_dim: Option<usize>,
    pub start_tokens: &'static [u32],
    pub end_tokens: &'static [u32],
}

impl Variant {
    pub fn causal_lm_class(&self) -> String {
        format!("{}ForCausalLM", self.name)
    }

    /// The class without an output layer.
    pub fn base_class(&self) -> String {
        format!("{}Model", self.name)
    }
}

impl fmt::Debug for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
