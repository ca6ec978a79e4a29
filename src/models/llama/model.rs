//! The whole model: embedding, decoder layers and output layer.

use std::rc::Rc;

use super::LlamaConfig;
use super::block::{Block, Maker};
use super::turns::Turns;
use crate::error::ensure;
use crate::models::KvCache;
use crate::nn::{Embedding, Layer, Linear, Module, RmsNorm};
use crate::{Device, Result, Tensor, no_grad, parts};

struct Decoder {
    embed_tokens: Layer<Embedding>,
    layers: Vec<Layer<Block>>,
    norm: Layer<RmsNorm>,
}

impl Decoder {
    fn embed(&self, ids: &Tensor) -> Result<Tensor> {
        ensure!(ids.ndim() == 2, "Llama", "the ids {ids:?} are not [batch, positions]");
        self.embed_tokens.forward(ids)
    }

    fn continue_from(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let mut layers = self.layers.iter().zip(cache.layers(self.layers.len())?);
        let hidden = layers.try_fold(self.embed(ids)?, |x, (layer, cache)| {
            layer.call(&x, |block, x| block.decode(x, Some(cache)))
        })?;
        self.norm.forward(&hidden)
    }
}

impl Module for Decoder {
    parts!(embed_tokens, layers, norm);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let hidden = self.layers.iter().try_fold(self.embed(ids)?, |x, layer| layer.forward(&x))?;
        self.norm.forward(&hidden)
    }
}

/// A Llama language model, with the parameter names and the arithmetic of transformers.
///
/// `forward` takes ids, `[batch, positions]`, and gives logits, `[batch, positions, vocabulary]`.
/// Its [`Layer`] also has `loss`, `loss_sum`, `next_logits` and `save`.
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
        let (make, turns) = (Maker { config, device }, Rc::new(Turns::new(config)));
        let table = make.matrix(config.vocab_size, config.hidden_size);
        let model = Layer::new(Decoder {
            embed_tokens: Embedding::from_param(table.clone(), config.pad_token_id),
            layers: (0..config.num_hidden_layers).map(|_| Block::new(make, &turns)).collect(),
            norm: make.norm(),
        });
        let head = match config.tie_word_embeddings {
            true => table,
            false => make.matrix(config.vocab_size, config.hidden_size),
        };
        let lm_head = Linear::from_params(head, None);
        Ok(Layer::new(Self { model, lm_head, config: config.clone() }))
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

impl Layer<Llama> {
    /// The mean cross-entropy of predicting `targets` from `ids`, both `[batch, positions]`.
    /// Targets that are [`IGNORED_TARGET`](crate::IGNORED_TARGET) do not count.
    pub fn loss(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.loss_sum(ids, targets)?.mean_over_targets(targets)
    }

    /// Like [`loss`](Self::loss), but the sum. The logits never exist whole.
    pub fn loss_sum(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.call(ids, |llama, ids| {
            llama.lm_head.call(&llama.model.forward(ids)?, |head, hidden| {
                hidden.linear_cross_entropy_sum(&head.weight.value()?, targets)
            })
        })
    }

    /// The logits, `[batch, vocabulary]`, of the token that follows those in `cache` and then
    /// `ids`, which are added to it. There is no gradient.
    pub fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let positions = ids.shape().last().copied().unwrap_or_default();
        ensure!(positions > 0, "next_logits", "the ids {ids:?} hold no token to go on from");
        no_grad(|| {
            self.call(ids, |llama, ids| {
                let hidden = llama.model.call(ids, |own, ids| own.continue_from(ids, cache))?;
                let whole = hidden.piece_along(1).is_none();
                ensure!(whole, "next_logits", "it cannot run under a sequence-parallel plan");
                llama.lm_head.forward(&hidden.narrow(1, positions - 1, 1)?.squeeze(1)?)
            })
        })
    }
}
