//! The whole model: embedding, decoder layers and output layer.

use std::path::Path;
use std::rc::Rc;

use super::LlamaConfig;
use super::block::{Block, Builder};
use super::rotary_embedding::RotaryEmbedding;
use crate::models::export::Naming;
use crate::models::heads::check_ids;
use crate::models::language::Architecture;
use crate::models::{KvCache, LanguageModel};
use crate::nn::{Embedding, Layer, Linear, Module, RmsNorm};
use crate::parallel::Style;
use crate::{Device, Result, Tensor, parts};

struct Decoder {
    embed_tokens: Layer<Embedding>,
    layers: Vec<Layer<Block>>,
    norm: Layer<RmsNorm>,
}

impl Decoder {
    fn continue_from(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        check_ids("Llama", ids, true)?;
        let embedded = self.embed_tokens.forward(ids)?;
        self.norm.forward(&cache.pass_through(&self.layers, embedded, Block::decode)?)
    }
}

impl Module for Decoder {
    parts!(embed_tokens, layers, norm);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        check_ids("Llama", ids, false)?;
        let embedded = self.embed_tokens.forward(ids)?;
        let hidden = self.layers.iter().try_fold(embedded, |x, layer| layer.forward(&x))?;
        self.norm.forward(&hidden)
    }
}

/// A Llama, Mistral, Qwen2 or Qwen3 [`LanguageModel`], with the parameter names and the arithmetic
/// of transformers.
pub struct Llama {
    model: Layer<Decoder>,
    lm_head: Layer<Linear>,
    config: LlamaConfig,
}

impl Llama {
    /// The pattern that names its decoder layers, which make good FSDP units.
    pub const BLOCKS: &str = "model.layers.*";

    /// A model with random weights. See [`Device::set_seed`].
    pub fn new(config: &LlamaConfig, device: &Device) -> Result<Layer<Self>> {
        config.validate()?;
        let (builder, rotary_emb) =
            (Builder { config, device }, Rc::new(RotaryEmbedding::new(config)));
        let table = builder.matrix(config.vocab_size, config.hidden_size);
        let model = Layer::new(Decoder {
            embed_tokens: Embedding::from_param(table.clone(), config.pad_token_id),
            layers: (0..config.num_hidden_layers)
                .map(|at| Block::new(builder, &rotary_emb, at))
                .collect(),
            norm: builder.norm(),
        });
        let head = match config.tie_word_embeddings {
            true => table,
            false => builder.matrix(config.vocab_size, config.hidden_size),
        };
        let lm_head = Linear::from_params(head, None);
        Ok(Layer::new(Self { model, lm_head, config: config.clone() }))
    }

    /// The model in a folder that transformers saved.
    ///
    /// Names and shapes are checked now. Values are read at their first use, so after a layout has
    /// been applied each rank reads only its own part.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Layer<Self>> {
        let folder = folder.as_ref();
        Self::new(&LlamaConfig::from_folder(folder)?, device)?.with_weights_of(folder)
    }

    /// Its shape and settings.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }
}

impl Module for Llama {
    parts!(model, lm_head);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.lm_head.forward(&self.model.forward(ids)?)
    }
}

impl LanguageModel for Llama {}

impl Architecture for Llama {
    fn hidden(&self, ids: &Tensor, cache: Option<&mut KvCache>) -> Result<Tensor> {
        match cache {
            Some(cache) => self.model.call(ids, |own, ids| own.continue_from(ids, cache)),
            None => self.model.forward(ids),
        }
    }

    fn naming(&self) -> Naming {
        Naming { base_prefix: "model.", buffers: &[".rotary_emb.inv_freq"], ..Naming::PLAIN }
    }

    fn config_json(&self) -> String {
        self.config.to_json()
    }

    fn head(&self) -> &Layer<Linear> {
        &self.lm_head
    }

    fn plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        self.tp_plan(sequence_parallel)
    }
}
