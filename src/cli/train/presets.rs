//! The built-in models, which start from random weights and, if they read text, read bytes.

use std::path::Path;

use super::files::METRICS_FILE;
use crate::text_file::is_listed;
use crate::train::LOCK_FILE;
use serde_json::json;

use crate::Result;
use crate::models::{AnyConfig, LlamaConfig};

pub(crate) struct Preset {
    pub name: &'static str,
    /// `None` for the image classifier.
    llama: Option<LlamaShape>,
    pub learning_rate: f64,
}

struct LlamaShape {
    width: usize,
    mlp_width: usize,
    layers: usize,
    heads: usize,
    key_value_heads: usize,
    vocabulary: usize,
    seq_len: usize,
}

const TINY: LlamaShape = LlamaShape {
    width: 128,
    mlp_width: 352,
    layers: 4,
    heads: 4,
    key_value_heads: 2,
    vocabulary: 256,
    seq_len: 64,
};
const SMALL: LlamaShape =
    LlamaShape { width: 384, mlp_width: 1024, layers: 8, heads: 6, seq_len: 256, ..TINY };
const LLAMA3_8B: LlamaShape = LlamaShape {
    width: 4096,
    mlp_width: 14336,
    layers: 32,
    heads: 32,
    key_value_heads: 8,
    vocabulary: 128_256,
    seq_len: 8192,
};
const LLAMA3_70B: LlamaShape =
    LlamaShape { width: 8192, mlp_width: 28672, layers: 80, heads: 64, ..LLAMA3_8B };
const LLAMA3_405B: LlamaShape =
    LlamaShape { width: 16384, mlp_width: 53248, layers: 126, heads: 128, ..LLAMA3_8B };

/// The first is the default.
pub(super) const PRESETS: &[Preset] = &[
    Preset { name: "tiny", llama: Some(TINY), learning_rate: 3e-3 },
    Preset { name: "small", llama: Some(SMALL), learning_rate: 1e-3 },
    Preset { name: "cnn", llama: None, learning_rate: 1e-2 },
    Preset { name: "llama3-8b", llama: Some(LLAMA3_8B), learning_rate: 3e-4 },
    Preset { name: "llama3-70b", llama: Some(LLAMA3_70B), learning_rate: 1.5e-4 },
    Preset { name: "llama3-405b", llama: Some(LLAMA3_405B), learning_rate: 8e-5 },
];

impl Preset {
    /// The default length of a sample, if it reads text.
    pub fn seq_len(&self) -> Option<usize> {
        self.llama.as_ref().map(|shape| shape.seq_len)
    }

    pub fn config(&self) -> Result<AnyConfig> {
        let Some(shape) = &self.llama else { return Ok(AnyConfig::Cnn) };
        let keys = json!({
            "model_type": "llama",
            "vocab_size": shape.vocabulary,
            "max_position_embeddings": shape.seq_len.max(2048),
            "hidden_size": shape.width,
            "intermediate_size": shape.mlp_width,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.key_value_heads,
            "bos_token_id": null,
            "eos_token_id": null,
        });
        LlamaConfig::from_json(&keys.to_string()).map(AnyConfig::from)
    }
}

/// The preset `name`, unless a folder has that name. A run's folder is no model, and hides none.
pub(super) fn preset_named(name: &str) -> Option<&'static Preset> {
    let folder = Path::new(name);
    let has = |file: &str| is_listed(&folder.join(file));
    let is_run = (has(LOCK_FILE) || has(METRICS_FILE)) && !has("config.json");
    PRESETS.iter().find(|preset| preset.name == name).filter(|_| is_run || !folder.is_dir())
}
