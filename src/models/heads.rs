//! The part of attention that the families share.

use crate::error::ensure;
use crate::nn::{AttentionConfig, Context, Layer, Linear};
use crate::{Error, Result, Tensor};

/// The projection of `x` as `[batch, positions, heads, head_width]`. The count of heads comes from
/// the result's width, since a layout may give this rank only some.
pub(super) fn heads(projection: &Layer<Linear>, x: &Tensor, head_width: usize) -> Result<Tensor> {
    let flat = projection.forward(x)?;
    let &[batch, positions, width] = flat.shape() else {
        return Err(Error::invalid("attention", format!("{x:?} is not a batch of sequences")));
    };
    flat.reshape(&[batch, positions, width / head_width, head_width])
}

/// Causal attention, within each sample of the current context.
pub(super) fn causal_attention(dropout: f32) -> AttentionConfig {
    AttentionConfig::new(true).samples(Context::current().samples()).dropout(dropout)
}

/// Checks that `ids` are a batch of sequences, and the one that the current context describes.
pub(super) fn check_ids(model: &'static str, ids: &Tensor, has_cache: bool) -> Result<()> {
    ensure!(ids.ndim() == 2, model, "the ids {ids:?} are not [batch, positions]");
    if let Some(samples) = Context::current().samples() {
        ensure!(!has_cache, model, "a cache cannot continue samples that lie end to end");
        let fits = ids.shape() == [1, samples.tokens()];
        ensure!(fits, model, "the ids {ids:?} are not one row of the context's {samples:?}");
    }
    Ok(())
}
