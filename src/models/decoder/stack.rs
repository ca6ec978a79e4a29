//! The whole decoder: embeddings, blocks and the final norm.

use std::cell::RefCell;

use super::block::Block;
use super::builder::Builder;
use super::cache::LayerCache;
use super::norm::Norm;
use super::per_layer_inputs::{self, PerLayerEmbedding, with_per_layer_inputs};
use super::{AttentionSpec, DecoderSpec, KvCache, LayerSpec, Projections};
use crate::error::ensure;
use crate::models::hf::TensorNaming;
use crate::nn::{Context, Dropout, Embedding, Entry, Init, Layer, Linear, Module, Param, Parts};
use crate::{Device, Result, Tensor};

/// Turns ids, `[batch, positions]`, into hidden states, `[batch, positions, hidden_size]`.
pub(in crate::models) struct Decoder {
    pub spec: DecoderSpec,
    token_embedding: Layer<Embedding>,
    position_embedding: Option<Layer<Embedding>>,
    dropout: Option<Layer<Dropout>>,
    per_layer_embedding: Option<PerLayerEmbedding>,
    blocks: Vec<Layer<Block>>,
    final_norm: Norm,
}

impl Decoder {
    /// A decoder with random weights.
    pub fn new(spec: DecoderSpec, device: &Device) -> Result<Layer<Self>> {
        let builder = Builder { spec: &spec, device, rotary_embeddings: &RefCell::default() };
        let embedding = |rows, padding_id| Embedding::from_param(builder.table(rows), padding_id);
        let per_layer_inputs = spec.extras.per_layer_inputs;
        Ok(Layer::new(Self {
            token_embedding: embedding(spec.vocab_size, spec.padding_id),
            position_embedding: spec.learned_positions.map(|rows| embedding(rows, None)),
            dropout: spec.embedding_dropout.map(Dropout::new),
            per_layer_embedding: per_layer_inputs.map(|spec| PerLayerEmbedding::new(builder, spec)),
            blocks: spec
                .layers
                .iter()
                .map(|layer| Block::new(builder, layer))
                .collect::<Result<_>>()?,
            final_norm: builder.norm(spec.hidden_size),
            spec,
        }))
    }

    /// The patterns that name the units of FSDP and of recomputation.
    pub fn units(&self) -> Vec<String> {
        let names = self.spec.names;
        let mut units = vec![format!("{}.{}.*", names.decoder, names.blocks)];
        if self.per_layer_embedding.is_some() {
            // The table has several GB, and is not needed once the first block runs.
            units.push(format!("{}.{}", names.decoder, per_layer_inputs::EMBEDDING));
        }
        units
    }

    /// Makes the output layer that follows this decoder.
    pub fn new_lm_head(&self) -> Layer<Linear> {
        let embedding = &self.token_embedding.weight;
        let weight = if self.spec.tie_embeddings {
            embedding.clone()
        } else {
            Param::new(embedding.device(), embedding.shape(), Init::Normal(self.spec.init_std))
        };
        Linear::from_params(weight, None)
    }

    /// Hidden states that end with those of the `ids` that follow the ones in `cache`. There is no
    /// dropout.
    pub fn decode(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.check_ids(ids, true)?;
        let ids = &self.ids_to_decode(ids, cache)?;
        let embeddings = self.embed(ids, cache.positions())?;
        self.run_blocks(ids, embeddings, Some(cache.layers_mut(self.blocks.len())?))
    }

    /// `ids`, or the whole text if they take it past a length at which the rotation changes.
    fn ids_to_decode(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let rotations = self.attentions().filter_map(|attention| attention.rotation.as_ref());
        let limits = Vec::from_iter(rotations.filter_map(|rotation| rotation.rope.short_limit()));
        if limits.is_empty() {
            return Ok(ids.clone());
        }
        let passed = cache.positions()..cache.positions() + ids.shape()[1];
        cache.ids_to_run(ids, limits.iter().any(|limit| passed.contains(limit)))
    }

    fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.spec.layers.iter().filter_map(LayerSpec::attention)
    }

    /// Runs the blocks and the final norm on `hidden`, the embeddings of `ids`.
    fn run_blocks(
        &self,
        ids: &Tensor,
        mut hidden: Tensor,
        mut caches: Option<&mut [LayerCache]>,
    ) -> Result<Tensor> {
        let mut per_layer_inputs = match &self.per_layer_embedding {
            Some(embedding) => embedding.inputs(ids, &hidden)?.into_iter(),
            None => Vec::new().into_iter(),
        };
        let mut shared_context = Context::current();
        for (index, block) in self.blocks.iter().enumerate() {
            let context =
                with_per_layer_inputs(shared_context.clone(), per_layer_inputs.as_slice());
            per_layer_inputs.next();
            let cache = caches.as_mut().map(|caches| &mut caches[index]);
            let run = || {
                context.scope(|| match cache {
                    Some(cache) => block.call(&hidden, |block, x| block.decode(x, Some(cache))),
                    None => block.forward(&hidden),
                })
            };
            let reuses =
                |later: &AttentionSpec| later.projections == Projections::SharedFrom(index);
            hidden = match block.outlet().filter(|_| self.attentions().any(reuses)) {
                Some(outlet) => outlet.share(index, &mut shared_context, run)?,
                None => run()?,
            };
        }
        self.final_norm.forward(&hidden)
    }

    /// The embeddings of `ids`, which start at position `first`.
    fn embed(&self, ids: &Tensor, first: usize) -> Result<Tensor> {
        let Some(position_embedding) = &self.position_embedding else {
            let embeddings = self.token_embedding.forward(ids)?;
            return match self.spec.extras.scales_embeddings {
                true => embeddings.scale((self.spec.hidden_size as f32).sqrt()),
                false => Ok(embeddings),
            };
        };
        let len = ids.shape()[1];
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
        if let Some(embedding) = &self.per_layer_embedding {
            embedding.add_to(parts);
        }
        parts.add(names.blocks, &self.blocks);
        parts.add(names.final_norm, &self.final_norm);
    }

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.check_ids(ids, false)?;
        let mut hidden = self.embed(ids, 0)?;
        if let Some(dropout) = &self.dropout {
            hidden = dropout.forward(&hidden)?;
        }
        self.run_blocks(ids, hidden, None)
    }
}

/// How weight files name the parameters of `model`. A built-in family's decoder knows, and any
/// other module's files use the parameters' names.
pub(in crate::models) fn naming_of(model: &Layer) -> TensorNaming {
    decoder_of(model).map_or(TensorNaming::PLAIN, |decoder| decoder.spec.naming)
}

/// The decoder of a model of a built-in family.
pub(in crate::models) fn decoder_of(model: &Layer) -> Option<Layer<Decoder>> {
    model.entries().into_iter().find_map(|(_, entry)| match entry {
        Entry::Layer(layer) => layer.downcast::<Decoder>(),
        _ => None,
    })
}
