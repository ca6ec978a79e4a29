//! Attention with an explicit mask.

use super::{AttentionConfig, NAME, check_floats, composed};
use crate::error::ensure;
use crate::{DType, Result, Tensor};

impl Tensor {
    /// [`attention_with`](Self::attention_with) that adds `mask` to the scores, after their scale
    /// and soft cap, as a float `attn_mask` does in PyTorch's `scaled_dot_product_attention`.
    ///
    /// `mask` broadcasts to `[batch, heads, queries, keys]`, and may have a gradient. −∞ hides a
    /// key, besides those that `config` hides. A query that sees no key gives zeros, and passes no
    /// gradient on.
    ///
    /// It is made of matrix products and keeps its weights for backward, so it takes memory in
    /// proportion to `queries × keys`. Prefer `config` alone where that can express the mask.
    #[track_caller]
    pub fn attention_with_mask(
        &self,
        key: &Self,
        value: &Self,
        mask: &Self,
        config: &AttentionConfig,
    ) -> Result<Self> {
        check_floats(NAME, &[self, mask])?;
        let settings = self.attention_settings(key, value, config)?;
        let [batch, queries, heads] = [0, 1, 2].map(|dim| self.shape()[dim]);
        let keys = key.shape()[1];
        let scores = [batch, heads, queries, keys];
        ensure!(
            mask.layout.broadcast(&scores).is_some(),
            NAME,
            "the mask {mask:?} does not broadcast to [batch, heads, queries, keys], {scores:?}"
        );
        if self.numel() == 0 {
            // The sum reaches no element, but gives the mask its gradient of zeros.
            let out = composed::attention([self, key, value], None, &settings)?;
            return out.add(&mask.sum()?.to_dtype(out.dtype)?);
        }
        // Blocks are cut from the last two dimensions. The others can stay small.
        let leading = &mask.shape()[..mask.ndim().saturating_sub(2)];
        let shape = [leading, &scores[2..]].concat();
        let mask = mask.to_dtype(DType::F32)?.broadcast_to(&shape)?;
        composed::attention([self, key, value], Some(&mask), &settings)
    }
}
