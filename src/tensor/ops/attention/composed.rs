//! Attention with options, from matrix products, for an explicit bias or a back end that has no
//! kernel for it. It is slower, makes its masks on the host, and keeps its weights for backward.

use std::ops::Range;

use super::Settings;
use crate::accel::{DType, DropoutMask};
use crate::{Result, Tensor};

const BLOCK_QUERIES: usize = 256;

/// `explicit_bias` is f32 and `[…, queries, keys]`, and is added to the scores.
pub(super) fn attention(
    operands: [&Tensor; 3],
    explicit_bias: Option<&Tensor>,
    settings: &Settings,
) -> Result<Tensor> {
    if operands[0].numel() == 0 {
        // Whatever the options, there is nothing to compute, and the gradients are 0.
        return operands[0].attention(operands[1], operands[2], settings.causal);
    }
    let mut blocks = Vec::new();
    let mut add_sample =
        |index: usize, start: usize, [query, key, value]: [&Tensor; 3]| -> Result<()> {
            let queries = query.shape()[1];
            for first in (0..queries).step_by(BLOCK_QUERIES) {
                let block = Block {
                    settings,
                    explicit_bias,
                    sample: index,
                    start,
                    sizes: [queries, key.shape()[1]],
                    queries: first..queries.min(first + BLOCK_QUERIES),
                };
                blocks.push(block.attend([query, key, value])?);
            }
            Ok(())
        };
    match &settings.options.samples {
        None => add_sample(0, 0, operands)?,
        Some(samples) => {
            for (index, tokens) in samples.ranges().enumerate() {
                let [query, key, value] =
                    operands.map(|operand| operand.narrow(1, tokens.start, tokens.len()));
                add_sample(index, tokens.start, [&query?, &key?, &value?])?;
            }
        }
    }
    Tensor::cat(&blocks, 1)?.to_dtype(operands[0].dtype())
}

/// Some queries of one sample, or of every row of a plain batch.
struct Block<'a> {
    settings: &'a Settings,
    /// The caller's bias, for the whole batch.
    explicit_bias: Option<&'a Tensor>,
    sample: usize,
    /// The sample's first token in a packed row.
    start: usize,
    /// The sample's queries and keys.
    sizes: [usize; 2],
    queries: Range<usize>,
}

impl Block<'_> {
    fn visible_keys(&self, query: usize) -> Range<usize> {
        self.settings.options.visible_keys(query, self.sizes, self.settings.causal)
    }

    fn attend(&self, [query, key, value]: [&Tensor; 3]) -> Result<Tensor> {
        let keys = self.visible_keys(self.queries.start).start
            ..self.visible_keys(self.queries.end - 1).end;
        let [batch, _, heads, width] = [0, 1, 2, 3].map(|dim| query.shape()[dim]);
        let (kv_heads, len) = (key.shape()[2], self.queries.len());
        let by_head = |x: &Tensor, positions: &Range<usize>| {
            x.narrow(1, positions.start, positions.len())?.transpose(1, 2)?.to_dtype(DType::F32)
        };
        let grouped =
            |x: Tensor, last: usize| x.reshape(&[batch, kv_heads, heads / kv_heads * len, last]);

        let scaled_queries =
            grouped(by_head(query, &self.queries)?.scale(self.settings.scale)?, width)?;
        let mut scores = scaled_queries.matmul(&by_head(key, &keys)?.transpose(2, 3)?)?;
        if let Some(cap) = self.settings.options.soft_cap {
            scores = scores.scale(cap.recip())?.tanh()?.scale(cap)?;
        }
        let shape = [batch, heads, len, keys.len()];
        let (bias, is_fully_masked) = self.with_explicit_bias(self.bias(query, &keys)?, &keys)?;
        let mut weights = scores.reshape(&shape)?.add(&bias)?.softmax(-1)?;
        if let Some(mask) = self.settings.dropout {
            let factors = self.dropout_factors(mask, [batch, heads], &keys);
            weights = weights.mul(&Tensor::from_slice(query.device(), &factors, &shape)?)?;
        }
        let mixed = grouped(weights, keys.len())?.matmul(&by_head(value, &keys)?)?;
        let mut mixed = mixed.reshape(&[batch, heads, len, width])?;
        if let Some(is_fully_masked) = is_fully_masked {
            // A product with 0 would keep the NaN that a hidden infinite value leaves here.
            mixed = Tensor::zeros(query.device(), &[])?.select(&is_fully_masked, &mixed)?;
        }
        mixed.transpose(1, 2)
    }

    /// Adds its part of the explicit bias, if there is one, to `bias`. The second result is then
    /// `[…, queries, 1]`: 1 for a query that sees no key, and 0 for any other.
    fn with_explicit_bias(
        &self,
        bias: Tensor,
        keys: &Range<usize>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let Some(explicit) = self.explicit_bias else { return Ok((bias, None)) };
        let rows = explicit.narrow(-2, self.start + self.queries.start, self.queries.len())?;
        let bias = rows.narrow(-1, self.start + keys.start, keys.len())?.add(&bias)?;
        let hidden = Tensor::full(bias.device(), f32::NEG_INFINITY, &[])?;
        let is_fully_masked = bias.detach().max_dim(-1)?.equal(&hidden)?;
        // The softmax of a row of −∞ is NaN, so such a row gets zeros and its result is cleared.
        let bias = Tensor::zeros(bias.device(), &[])?.select(&is_fully_masked, &bias)?;
        Ok((bias, Some(is_fully_masked)))
    }

    /// `[queries, keys]`: 0 for a key that the query sees, and −∞ for any other.
    fn bias(&self, like: &Tensor, keys: &Range<usize>) -> Result<Tensor> {
        let mut bias = Vec::new();
        for visible in self.queries.clone().map(|query| self.visible_keys(query)) {
            bias.extend(
                keys.clone()
                    .map(|key| if visible.contains(&key) { 0.0 } else { f32::NEG_INFINITY }),
            );
        }
        Tensor::from_slice(like.device(), &bias, &[self.queries.len(), keys.len()])
    }

    /// `[batch, heads, queries, keys]`
    fn dropout_factors(
        &self,
        mask: DropoutMask,
        [batch, heads]: [usize; 2],
        keys: &Range<usize>,
    ) -> Vec<f32> {
        let is_packed = self.settings.options.samples.is_some();
        let head_rows = if is_packed { mask.row_pitch as usize } else { self.sizes[0] };
        let mut factors = Vec::new();
        for sample in self.sample..self.sample + batch {
            for head in 0..heads {
                for row in self.queries.clone().map(|query| head * head_rows + query) {
                    let keeps = |key: usize| mask.keeps(sample as u32, row as u32, key as u32);
                    factors
                        .extend(keys.clone().map(|key| if keeps(key) { mask.scale } else { 0.0 }));
                }
            }
        }
        factors
    }
}
