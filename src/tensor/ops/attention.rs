//! Attention, and the rotary embedding of its queries and keys.

use super::check_floats;
use crate::accel::{AnyBuffer, Attention, AttentionGradients, DType, DropoutMask};
use crate::error::ensure;
use crate::tensor::Tensor;
use crate::{Error, Result};

fn operands(
    tensors: [&Tensor; 5],
    causal: bool,
    dropout: Option<DropoutMask>,
) -> Attention<'_, AnyBuffer> {
    let [query, key, value, output, log_sum_exp] = tensors.map(Tensor::view);
    let scale = (query.shape[3] as f64).powf(-0.5) as f32;
    Attention { query, key, value, output, log_sum_exp, scale, causal, dropout }
}

impl Tensor {
    /// Scaled dot-product attention of these queries, `[batch, queries, heads, width]`, in memory
    /// linear in the sequence. The result is shaped like them.
    ///
    /// `key` and `value` are `[batch, keys, kv_heads, width]`, and each of their heads serves
    /// `heads / kv_heads` consecutive query heads. If `causal`, the queries are the last positions
    /// of the keys' sequence, and each sees the keys up to its own.
    pub fn attention(&self, key: &Self, value: &Self, causal: bool) -> Result<Self> {
        self.attention_with_dropout(key, value, causal, 0.0)
    }

    /// [`attention`](Self::attention) with [`dropout`](Self::dropout) on its weights.
    #[track_caller]
    pub fn attention_with_dropout(
        &self,
        key: &Self,
        value: &Self,
        causal: bool,
        probability: f32,
    ) -> Result<Self> {
        check_floats("attention", &[self, key, value])?;
        let mismatch = |why: &str| {
            Error::invalid(
                "attention",
                format!("query {self:?}, key {key:?}, value {value:?}: {why}"),
            )
        };
        let (&[batch, queries, heads, width], &[key_batch, keys, kv_heads, key_width]) =
            (self.shape(), key.shape())
        else {
            return Err(mismatch("each must be [batch, positions, heads, width]"));
        };
        if (batch, width) != (key_batch, key_width) || key.shape() != value.shape() || width == 0 {
            return Err(mismatch("the batches and widths must agree, and keys must match values"));
        } else if !heads.is_multiple_of(kv_heads) {
            return Err(mismatch("the query heads must be a multiple of the key heads"));
        } else if keys < if causal { queries } else { queries.min(1) } {
            return Err(mismatch("some query has no key to see"));
        }

        let first_row = self.piece_along(2).map_or(0, |heads| heads.start() * queries);
        let dropout = self.next_mask("attention", probability)?.map(|mask| DropoutMask {
            first_column: first_row.wrapping_mul(keys) as u32,
            row_pitch: keys as u32,
            ..mask
        });
        let (query, key, value) = (self.contiguous()?, key.contiguous()?, value.contiguous()?);
        let out = self.sibling(self.shape())?;
        let log_sum_exp = Self::uninitialized(&self.device, DType::F32, &[batch, heads, queries])?;
        let tensors = [&query, &key, &value, &out, &log_sum_exp];
        self.kernels().attention(operands(tensors, causal, dropout))?;
        let saved = tensors.map(Self::save);
        Ok(out.with_gradient("attention", &[&query, &key, &value], move |dy, inputs| {
            let [query, key, value, out, log_sum_exp] = saved.map(|saved| saved.get());
            let (query, key, value, dy) = (query?, key?, value?, dy.contiguous()?);
            let [dquery, dkey, dvalue] = [&query, &key, &value].map(|x| x.sibling(x.shape()));
            let results = [dquery?, dkey?, dvalue?];
            let gradients = AttentionGradients {
                output: dy.view(),
                query: results[0].view(),
                key: results[1].view(),
                value: results[2].view(),
            };
            let tensors = [&query, &key, &value, &out?, &log_sum_exp?];
            dy.kernels().attention_backward(operands(tensors, causal, dropout), gradients)?;
            (results.into_iter().enumerate())
                .try_for_each(|(input, gradient)| inputs.add(input, || Ok(gradient)))
        }))
    }

    /// Rotary position embedding of `[batch, positions, heads, width]`, which turns the pair of
    /// elements `i` and `i + width/2` of each head, as transformers does.
    ///
    /// `turns` is a constant `[positions, 2, width/2]`: each position's cosines, then its sines.
    pub fn rotary(&self, turns: &Self) -> Result<Self> {
        check_floats("rotary", &[self, turns])?;
        let fits = matches!((self.shape(), turns.shape()),
            (&[_, positions, _, width], &[rows, 2, half]) if (positions, width) == (rows, 2 * half));
        ensure!(fits, "rotary", "{turns:?} is not [positions, 2, width/2] for {self:?}");
        ensure!(!turns.requires_grad(), "rotary", "it has no gradient for its angles; detach them");
        let turned = |x: &Self, turns: &Self, inverse: bool| {
            let (x, out) = (x.contiguous()?, x.sibling(x.shape())?.cut_like(x));
            x.kernels().rotary(inverse, x.view(), turns.contiguous()?.view(), out.view())?;
            Ok(out)
        };
        let saved = turns.save();
        Ok(turned(self, turns, false)?.with_gradient("rotary", &[self], move |dy, inputs| {
            inputs.add(0, || turned(&dy, &saved.get()?, true))
        }))
    }
}
