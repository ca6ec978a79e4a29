//! The models whose work is timed.

use serde::Serialize;
use serde_json::json;

/// A Llama whose output layer shares its embedding, and a batch for it.
#[derive(Clone, Copy, Serialize)]
pub struct Shape {
    pub vocabulary: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub batch: usize,
    pub length: usize,
}

impl Shape {
    /// Llama 3.2 1B.
    pub const LLAMA_1B: Self = Self {
        vocabulary: 128_256,
        width: 2048,
        mlp_width: 8192,
        layers: 16,
        heads: 32,
        kv_heads: 8,
        batch: 8,
        length: 2048,
    };

    /// SmolLM2-135M.
    pub const SMOLLM2: Self = Self {
        vocabulary: 49_152,
        width: 576,
        mlp_width: 1536,
        layers: 30,
        heads: 9,
        kv_heads: 3,
        batch: 8,
        length: 2048,
    };

    /// Quick even on the stand-ins for CUDA.
    pub const TINY: Self = Self {
        vocabulary: 256,
        width: 128,
        mlp_width: 128,
        layers: 1,
        heads: 2,
        kv_heads: 1,
        batch: 2,
        length: 32,
    };

    pub fn tokens(&self) -> usize {
        self.batch * self.length
    }

    pub fn head_width(&self) -> usize {
        self.width / self.heads
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_width()
    }

    /// The same width, in heads of `head_width`.
    pub fn with_head_width(self, head_width: usize) -> Self {
        let kv_heads = self.kv_width().div_ceil(head_width);
        Self { heads: self.width / head_width, kv_heads, ..self }
    }

    /// The values in one layer's matrices.
    pub fn layer_weights(&self) -> usize {
        self.width * (2 * self.width + 2 * self.kv_width() + 3 * self.mlp_width)
    }

    /// Of one layer's causal attention over a sample of `length`, in which a query sees half of the
    /// keys. Backward counts twice as many.
    pub fn attention_flops(&self, length: usize) -> f64 {
        2.0 * (length * length * self.width) as f64
    }

    /// Of the matrix products of a training step.
    pub fn step_flops(&self) -> f64 {
        let weights = self.layers * self.layer_weights() + self.vocabulary * self.width;
        let attention = (self.layers * self.batch) as f64 * self.attention_flops(self.length);
        3.0 * (2.0 * self.tokens() as f64 * weights as f64 + attention)
    }

    pub fn config_json(&self) -> String {
        let config = json!({
            "model_type": "llama",
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": self.length,
            "tie_word_embeddings": true,
            "bos_token_id": null,
            "eos_token_id": null,
        });
        config.to_string()
    }
}
