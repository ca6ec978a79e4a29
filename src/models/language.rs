//! What every language model does, whatever its family.

use std::path::Path;

use super::KvCache;
use super::export::{Naming, save_folder};
use super::import::attach_weights;
use super::weights::WeightFiles;
use crate::error::ensure;
use crate::nn::{Layer, Linear, Module};
use crate::parallel::{Layout, Style};
use crate::text_file::bad_file;
use crate::{DType, Result, Tensor, no_grad};

/// The dimension of the positions in an activation.
pub(super) const SEQUENCE: isize = 1;

/// A [`Llama`](super::Llama) or a [`Gpt2`](super::Gpt2). No other crate can implement it.
///
/// `forward` takes ids, `[batch, positions]`, and gives logits, `[batch, positions, vocabulary]`.
/// Its [`Layer`] also has `loss`, `loss_sum`, `next_logits` and `save`.
pub trait LanguageModel: Architecture {}

pub trait Architecture: Module {
    /// The output layer's input, for the `ids` that follow those in `cache`.
    #[doc(hidden)]
    fn hidden(&self, ids: &Tensor, cache: Option<&mut KvCache>) -> Result<Tensor>;

    #[doc(hidden)]
    fn head(&self) -> &Layer<Linear>;

    #[doc(hidden)]
    fn plan(&self, sequence_parallel: bool) -> Vec<(String, Style)>;

    #[doc(hidden)]
    fn config_json(&self) -> String;

    #[doc(hidden)]
    fn naming(&self) -> Naming;
}

impl<M: LanguageModel + ?Sized> Layer<M> {
    /// The mean cross-entropy of predicting `targets` from `ids`, both `[batch, positions]`.
    /// Targets that are [`IGNORED_TARGET`](crate::IGNORED_TARGET) do not count.
    pub fn loss(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.loss_sum(ids, targets)?.mean_over_targets(targets)
    }

    /// Like [`loss`](Self::loss), but the sum. The logits never exist whole.
    pub fn loss_sum(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.call(ids, |model, ids| {
            model.head().call(&model.hidden(ids, None)?, |head, hidden| {
                hidden.linear_cross_entropy_sum(&head.weight.dense_weight()?, targets)
            })
        })
    }

    /// The logits, `[batch, vocabulary]`, of the token that follows those in `cache` and then
    /// `ids`, which are added to it. There is no gradient.
    pub fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let positions = ids.shape().last().copied().unwrap_or_default();
        ensure!(positions > 0, "next_logits", "the ids {ids:?} hold no token to go on from");
        let last = |x: &Tensor| x.narrow(1, positions - 1, 1)?.squeeze(1);
        no_grad(|| {
            self.call(ids, |model, ids| {
                let hidden = model.hidden(ids, Some(cache))?;
                match hidden.piece_along(1) {
                    // Only the output layer brings the ranks' positions together.
                    Some(_) => last(&model.head().forward(&hidden)?),
                    None => model.head().forward(&last(&hidden)?),
                }
            })
        })
    }

    /// Writes its config and f32 weights as transformers loads them, a slab of rows at a time.
    /// [`Lora`](super::Lora)'s adapters are merged into the weights.
    ///
    /// If it is sharded, every rank calls this: one with the folder, and the others with `None`.
    pub fn save(&self, folder: Option<&Path>) -> Result<()> {
        self.save_as(folder, DType::F32)
    }

    /// Like [`save`](Self::save), with the weights rounded to `dtype`, which is f32 or bf16.
    pub fn save_as(&self, folder: Option<&Path>, dtype: DType) -> Result<()> {
        save_folder(&self.erased(), self.naming(), (&self.config_json(), dtype), folder)
    }

    pub(super) fn with_weights_of(self, folder: &Path) -> Result<Self> {
        let problem = "it has no weights; download its model.safetensors";
        let files = WeightFiles::open(folder)?;
        let files = files.ok_or_else(|| bad_file("model folder", folder, problem))?;
        attach_weights(&self.erased(), folder, &files, self.naming()).map(|()| self)
    }
}

/// The styles of the layers that read the residual stream, and of those that add to it.
pub(super) fn stream_styles(sequence_parallel: bool) -> [Style; 2] {
    let stream = if sequence_parallel { Layout::Shard(SEQUENCE) } else { Layout::Replicate };
    [Style::column_wise().input(stream), Style::row_wise().output(stream)]
}
