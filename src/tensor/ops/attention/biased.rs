//! Attention with a bias that is added to the scores.

use super::{AttentionConfig, NAME, check_floats, composed};
use crate::error::ensure;
use crate::{DType, Result, Tensor};

impl Tensor {
    /// [`attention_with`](Self::attention_with) that adds `bias` to the scores, after their scale
    /// and soft cap, as a float `attn_mask` does in PyTorch's `scaled_dot_product_attention`.
    ///
    /// `bias` broadcasts to `[batch, heads, queries, keys]`, and may have a gradient. −∞ hides a
    /// key, besides those that `config` hides. A query that sees no key gives zeros, and passes no
    /// gradient on.
    ///
    /// **A mask of ones and zeros is not a bias**: adding it hides nothing. Convert it first:
    ///
    /// ```
    /// # use gradmesh::{Device, Tensor, accel::Cpu, nn::AttentionConfig};
    /// # let device = Device::new(Cpu::new()?);
    /// # let x = Tensor::from_slice(&device, &[1.0, 2.0], &[1, 2, 1, 1])?;
    /// let is_visible = Tensor::from_ids(&device, &[1, 0], &[2])?;
    /// let hidden = Tensor::full(&device, f32::NEG_INFINITY, &[])?;
    /// let bias = Tensor::zeros(&device, &[])?.select(&is_visible, &hidden)?;
    /// let output = x.attention_with_bias(&x, &x, &bias, &AttentionConfig::new(false))?;
    /// # assert_eq!(output.to_vec()?, [1.0, 1.0]);
    /// # Ok::<(), gradmesh::Error>(())
    /// ```
    ///
    /// It is made of matrix products and keeps its weights for backward, so it takes memory in
    /// proportion to `queries × keys`. Prefer `config` alone where that can express the mask.
    #[track_caller]
    pub fn attention_with_bias(
        &self,
        key: &Self,
        value: &Self,
        bias: &Self,
        config: &AttentionConfig,
    ) -> Result<Self> {
        ensure!(
            bias.dtype.is_float(),
            NAME,
            "the bias {bias:?} holds integers; use `select` to turn a mask into 0 for each visible \
             key and −∞ for each hidden one"
        );
        check_floats(NAME, &[self, bias])?;
        let settings = self.attention_settings(key, value, config)?;
        let [batch, queries, heads] = [0, 1, 2].map(|dim| self.shape()[dim]);
        let keys = key.shape()[1];
        let scores = [batch, heads, queries, keys];
        ensure!(
            bias.layout.broadcast(&scores).is_some(),
            NAME,
            "the bias {bias:?} does not broadcast to [batch, heads, queries, keys], {scores:?}"
        );
        if self.numel() == 0 {
            // The sum reaches no element, but gives the bias its gradient of zeros.
            let out = composed::attention([self, key, value], None, &settings)?;
            return out.add(&bias.sum()?.to_dtype(out.dtype)?);
        }
        // Blocks are cut from the last two dimensions. The others can stay small.
        let leading = &bias.shape()[..bias.ndim().saturating_sub(2)];
        let shape = [leading, &scores[2..]].concat();
        let bias = bias.to_dtype(DType::F32)?.broadcast_to(&shape)?;
        composed::attention([self, key, value], Some(&bias), &settings)
    }
}
