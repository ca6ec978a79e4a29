//! What every language model does, whatever its family.

use std::path::Path;

use super::KvCache;
use super::decoder::naming_of;
use super::hf::export::save_folder;
use super::hf::import::attach_weights;
use super::hf::weights::WeightFiles;
use crate::error::ensure;
use crate::nn::{Context, Layer, Linear, Module};
use crate::parallel::Style;
use crate::tensor::OutputWeight;
use crate::text_file::bad_file;
use crate::{DType, Error, Result, Tensor, no_grad};

/// A model that predicts the next token, such as a [`Llama`](super::Llama) or one of your own.
///
/// `forward` takes ids, `[batch, positions]`, and gives logits, `[batch, positions, vocabulary]`.
/// The logits must be [`lm_head`](Self::lm_head) applied to [`hidden_states`](Self::hidden_states),
/// and then any [`logit_soft_cap`](Self::logit_soft_cap).
/// The model's [`Layer`] then has `loss`, `loss_sum`, `log_probs`, `next_logits` and `save`.
///
/// ```
/// use gradmesh::models::LanguageModel;
/// use gradmesh::nn::{Embedding, Layer, Linear, Module};
/// use gradmesh::{Device, Result, Tensor, accel::Cpu};
///
/// struct Bigram {
///     embedding: Layer<Embedding>,
///     lm_head: Layer<Linear>,
/// }
///
/// impl Module for Bigram {
///     gradmesh::parts!(embedding, lm_head);
///
///     fn forward(&self, ids: &Tensor) -> Result<Tensor> {
///         self.lm_head.forward(&self.hidden_states(ids)?)
///     }
/// }
///
/// impl LanguageModel for Bigram {
///     fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
///         self.embedding.forward(ids)
///     }
///
///     fn lm_head(&self) -> &Layer<Linear> {
///         &self.lm_head
///     }
/// }
///
/// let device = Device::new(Cpu::new()?);
/// let model = Layer::new(Bigram {
///     embedding: Embedding::new(&device, 256, 16),
///     lm_head: Linear::without_bias(&device, 16, 256),
/// });
/// let ids = Tensor::from_ids(&device, &[1, 2, 3], &[1, 3])?;
/// let targets = Tensor::from_ids(&device, &[2, 3, 4], &[1, 3])?;
/// model.loss(&ids, &targets)?.backward()?;
/// # Ok::<(), gradmesh::Error>(())
/// ```
pub trait LanguageModel: Module {
    /// The output layer's input, `[batch, positions, width]`.
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor>;

    /// The output layer. [`Lora`](super::Lora) leaves it alone if its part is named `lm_head`.
    fn lm_head(&self) -> &Layer<Linear>;

    /// If this is `cap`, the logits are `cap·tanh(output / cap)` of the output layer's output, as
    /// in Gemma. `forward` must apply it too. The default is no cap.
    fn logit_soft_cap(&self) -> Option<f32> {
        None
    }

    /// Hidden states that end with those of `ids`, which continue the text in `cache`.
    ///
    /// The default keeps the ids in the cache, and runs the whole text again, in the model's
    /// current mode: call [`eval`](Layer::eval) first, or dropout applies and batch norm's running
    /// statistics move.
    ///
    /// A model with attention saves the repeated work by overriding this method and calling
    /// [`KvCache::append`].
    fn cached_hidden_states(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.hidden_states(&cache.append_ids(ids)?)
    }

    /// The patterns that name the model's repeated blocks, such as `layers.*`. Those are the units
    /// of FSDP, of gradient checkpointing and of pipeline stages. The default is none.
    fn blocks(&self) -> Vec<String> {
        Vec::new()
    }

    /// The plan for [`parallelize`](crate::parallel::parallelize). The default shards nothing.
    fn tp_plan(&self, _sequence_parallel: bool) -> Vec<(String, Style)> {
        Vec::new()
    }

    /// The `config.json` that `save` writes. By default there is none: `save` then writes only
    /// the weights, and warns that a [`Registry`](super::Registry) cannot open the folder.
    fn config_json(&self) -> Option<String> {
        None
    }
}

impl<M: LanguageModel> Layer<M> {
    /// The same layer, as a language model of any family.
    pub fn into_dyn(self) -> Layer<dyn LanguageModel> {
        self.viewed(|model| model as _)
    }
}

impl<M: LanguageModel + ?Sized> Layer<M> {
    /// The mean cross-entropy of predicting `targets` from `ids`, both `[batch, positions]`.
    /// Targets that are [`IGNORED_TARGET`](crate::IGNORED_TARGET) do not count.
    pub fn loss(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.loss_sum(ids, targets)?.mean_over_targets(targets)
    }

    /// Like [`loss`](Self::loss), but the sum. The logits never exist whole, unless the output
    /// layer has a bias or an adapter.
    pub fn loss_sum(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.cross_entropy(
            ids,
            |output, hidden| output.cross_entropy_sum(hidden, targets),
            |logits| logits.cross_entropy_each(targets)?.sum(),
        )
    }

    /// Each sample's log-probability of its `targets`, as a vector. The samples are those of the
    /// current [`Context`], or else the rows. The logits exist as in [`loss_sum`](Self::loss_sum).
    pub fn log_probs(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let losses = self.cross_entropy(
            ids,
            |output, hidden| output.cross_entropy_each(hidden, targets),
            |logits| logits.cross_entropy_each(targets),
        )?;
        match Context::current().samples() {
            Some(samples) => losses.sum_by_sample(samples)?.neg(),
            None => losses.sum_dim(-1)?.squeeze(-1)?.neg(),
        }
    }

    /// The `fused` loss of the hidden states if the output layer allows it, or else `of_logits`.
    fn cross_entropy(
        &self,
        ids: &Tensor,
        fused: impl FnOnce(OutputWeight, &Tensor) -> Result<Tensor>,
        of_logits: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.call(ids, |model, ids| {
            let (hidden, lm_head) = (model.hidden_states(ids)?, model.lm_head());
            if lm_head.bias.is_some() || lm_head.adapter().is_some() {
                return of_logits(logits_of(model, &hidden)?);
            }
            lm_head.call_for_loss(&hidden, |lm_head, hidden| {
                let (weight, rows) = (lm_head.weight.weight()?, lm_head.token_adapter.read()?);
                let soft_cap = model.logit_soft_cap();
                fused(OutputWeight { weight: &weight, replaced: rows.as_ref(), soft_cap }, hidden)
            })
        })
    }

    /// The logits, `[batch, vocabulary]`, of the token that follows those in `cache` and then
    /// `ids`, which are added to the cache. There is no gradient.
    pub fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let positions = ids.shape().last().copied().unwrap_or_default();
        ensure!(positions > 0, "next_logits", "the ids {ids:?} hold no token to go on from");
        no_grad(|| {
            self.call(ids, |model, ids| {
                let hidden = model.cached_hidden_states(ids, cache)?;
                match hidden.piece_along(1) {
                    // Only the output layer brings the ranks' positions together.
                    Some(_) => last_position(&logits_of(model, &hidden)?),
                    None => logits_of(model, &last_position(&hidden)?),
                }
            })
        })
    }

    /// Writes the config and the f32 weights as transformers loads them, a slab of rows at a time.
    /// [`Lora`](super::Lora)'s adapters are merged into the weights. Buffers are written under
    /// their names, floats as f32 and integers as i64.
    ///
    /// If the model is sharded, every rank calls this: one with the folder, the others with `None`.
    pub fn save(&self, folder: Option<&Path>) -> Result<()> {
        self.save_as(folder, DType::F32)
    }

    /// Like [`save`](Self::save), with the weights rounded to `dtype`, which is f32 or bf16.
    /// Buffers are not rounded.
    pub fn save_as(&self, folder: Option<&Path>, dtype: DType) -> Result<()> {
        let model = self.erased();
        save_folder(&model, naming_of(&model), self.config_json().as_deref(), dtype, folder)
    }

    /// Makes the parameters and buffers start from the weights in `folder`.
    pub(super) fn with_weights_of(self, folder: &Path) -> Result<Self> {
        let Some(files) = WeightFiles::open(folder)? else {
            let problem = "it has no weights; download its model.safetensors";
            return Err(bad_file("model folder", folder, problem));
        };
        let model = self.erased();
        attach_weights(&model, folder, &files, naming_of(&model))?;
        Ok(self)
    }
}

fn logits_of(model: &(impl LanguageModel + ?Sized), hidden: &Tensor) -> Result<Tensor> {
    let output = model.lm_head().forward(hidden)?;
    match model.logit_soft_cap() {
        Some(cap) => output.soft_cap(cap),
        None => Ok(output),
    }
}

fn last_position(x: &Tensor) -> Result<Tensor> {
    match *x.shape() {
        [_, positions, _] if positions > 0 => x.narrow(1, positions - 1, 1)?.squeeze(1),
        _ => {
            let problem = format!("the model gave {x:?}, which is not [batch, positions, width]");
            Err(Error::invalid("next_logits", problem))
        }
    }
}
