//! The whole decoder: embeddings, blocks and the final norm.

use std::rc::Rc;

use super::block::Block;
use super::builder::Builder;
use super::norm::Norm;
use super::rotary_embedding::RotaryEmbedding;
use super::{DecoderSpec, KvCache, Positions};
use crate::error::ensure;
use crate::models::hf::TensorNaming;
use crate::nn::{Context, Dropout, Embedding, Entry, Layer, Linear, Module, Parts};
use crate::{Device, Result, Tensor};

/// Turns ids, `[batch, positions]`, into hidden states, `[batch, positions, hidden_size]`.
pub(in crate::models) struct Decoder {
    pub spec: DecoderSpec,
    token_embedding: Layer<Embedding>,
    position_embedding: Option<Layer<Embedding>>,
    dropout: Option<Layer<Dropout>>,
    blocks: Vec<Layer<Block>>,
    final_norm: Norm,
}

impl Decoder {
    /// A decoder with random weights.
    pub fn new(spec: DecoderSpec, device: &Device) -> Layer<Self> {
        let builder = Builder { spec: &spec, device };
        let token_embedding =
            Embedding::from_param(builder.table(spec.vocab_size), spec.padding_id);
        let (position_embedding, rotary) = match &spec.positions {
            Positions::Learned { max_positions } => {
                (Some(Embedding::from_param(builder.table(*max_positions), None)), None)
            }
            Positions::Rotary { rope, max_positions } => {
                let rotary =
                    RotaryEmbedding::new(rope.clone(), spec.attention.head_dim, *max_positions);
                (None, Some(Rc::new(rotary)))
            }
        };
        let new_block = |layer| Block::new(builder, rotary.clone(), layer);
        Layer::new(Self {
            token_embedding,
            position_embedding,
            dropout: spec.embedding_dropout.map(Dropout::new),
            blocks: (0..spec.layer_count).map(new_block).collect(),
            final_norm: builder.norm(spec.hidden_size),
            spec,
        })
    }

    /// Makes the output layer that follows this decoder.
    pub fn new_lm_head(&self) -> Layer<Linear> {
        let embedding = &self.token_embedding.weight;
        let weight = if self.spec.tie_embeddings {
            embedding.clone()
        } else {
            Builder { spec: &self.spec, device: embedding.device() }.table(self.spec.vocab_size)
        };
        Linear::from_params(weight, None)
    }

    /// The hidden states of the `ids` that follow those in `cache`. There is no dropout.
    pub fn decode(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let mut hidden = self.embed(ids, Some(cache))?;
        for (block, cache) in self.blocks.iter().zip(cache.layers_mut(self.blocks.len())?) {
            hidden = block.call(&hidden, |block, x| block.decode(x, Some(cache)))?;
        }
        self.final_norm.forward(&hidden)
    }

    fn embed(&self, ids: &Tensor, cache: Option<&KvCache>) -> Result<Tensor> {
        self.check_ids(ids, cache.is_some())?;
        let Some(position_embedding) = &self.position_embedding else {
            return self.token_embedding.forward(ids);
        };
        let (first, len) = (cache.map_or(0, KvCache::positions), ids.shape()[1]);
        let positions = Context::current().positions();
        let positions = positions.unwrap_or_else(|| (first as u32..(first + len) as u32).collect());
        let end = positions.iter().max().map_or(0, |&last| last as usize + 1);
        let limit = position_embedding.weight.shape()[0];
        ensure!(
            end <= limit,
            self.spec.model_name,
            "the sequence has {end} tokens, but the model's `n_positions` is {limit}"
        );
        let positions = Tensor::from_ids(ids.device(), &positions, &[1, len])?;
        self.token_embedding.forward(ids)?.add(&position_embedding.forward(&positions)?)
    }

    /// Checks that `ids` are a batch of sequences, and the batch that the current context describes.
    fn check_ids(&self, ids: &Tensor, has_cache: bool) -> Result<()> {
        let model = self.spec.model_name;
        ensure!(ids.ndim() == 2, model, "the ids {ids:?} are not [batch, positions]");
        if let Some(samples) = Context::current().samples() {
            ensure!(!has_cache, model, "a cache cannot continue packed samples");
            let fits = ids.shape() == [1, samples.tokens()];
            ensure!(fits, model, "the ids {ids:?} are not one row of the context's {samples:?}");
        }
        Ok(())
    }
}

impl Module for Decoder {
    fn parts(&self, parts: &mut Parts) {
        let names = self.spec.names;
        parts.add(names.token_embedding, &self.token_embedding);
        parts.add("wpe", &self.position_embedding);
        parts.add("drop", &self.dropout);
        parts.add(names.blocks, &self.blocks);
        parts.add(names.final_norm, &self.final_norm);
    }

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let mut hidden = self.embed(ids, None)?;
        if let Some(dropout) = &self.dropout {
            hidden = dropout.forward(&hidden)?;
        }
        for block in &self.blocks {
            hidden = block.forward(&hidden)?;
        }
        self.final_norm.forward(&hidden)
    }
}

/// How weight files name the parameters of `model`. A built-in family's decoder knows, and any
/// other module's files use the parameters' names.
pub(in crate::models) fn naming_of(model: &Layer) -> TensorNaming {
    for (_, entry) in model.entries() {
        if let Entry::Layer(layer) = entry
            && let Some(decoder) = layer.downcast::<Decoder>()
        {
            return decoder.spec.naming;
        }
    }
    TensorNaming::PLAIN
}
