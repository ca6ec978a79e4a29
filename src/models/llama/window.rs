//! Attention in a sliding window, for texts longer than the window. It is made of matrix products,
//! so it is slower than the fused kernel, and keeps its weights for backward.

use crate::{Result, Tensor};

const BLOCK_QUERIES: usize = 256;
/// Finite, so that no kernel meets an infinity.
const HIDDEN: f32 = -1e30;

/// As causal [`Tensor::attention`], where a query sees only the last `window` keys up to its own.
pub(super) fn windowed_attention(
    [query, key, value]: [&Tensor; 3],
    window: usize,
    dropout: f32,
) -> Result<Tensor> {
    let [batch, queries, heads, width] = [0, 1, 2, 3].map(|dim| query.shape()[dim]);
    let (past, key_heads) = (key.shape()[1] - queries, key.shape()[2]);
    let group = heads / key_heads.max(1);
    let by_head = |x: &Tensor, first: usize, len: usize| x.narrow(1, first, len)?.transpose(1, 2);
    let block = |first: usize| {
        let len = BLOCK_QUERIES.min(queries - first);
        let first_key = (past + first + 1).saturating_sub(window);
        let keys = past + first + len - first_key;
        let own = by_head(query, first, len)?.scale((width as f32).sqrt().recip())?;
        let own = own.reshape(&[batch, key_heads, group * len, width])?;
        let scores = own.matmul(&by_head(key, first_key, keys)?.transpose(2, 3)?)?;
        let bias = |at: usize| {
            let behind = (past + first + at / keys).checked_sub(first_key + at % keys);
            if behind.is_some_and(|own| own < window) { 0.0 } else { HIDDEN }
        };
        let mask = Vec::from_iter((0..len * keys).map(bias));
        let mask =
            Tensor::from_slice(query.device(), &mask, &[len, keys])?.to_dtype(query.dtype())?;
        let scores = scores.reshape(&[batch, heads, len, keys])?.add(&mask)?;
        let heads_held =
            query.piece_along(2).map(|own| crate::tensor::Piece { dim: 1, ..own.clone() });
        let weights = scores.softmax(-1)?.with_piece(heads_held).dropout(dropout)?;
        let weights = weights.reshape(&[batch, key_heads, group * len, keys])?;
        let mixed = weights.matmul(&by_head(value, first_key, keys)?)?;
        mixed.reshape(&[batch, heads, len, width])?.transpose(1, 2)
    };
    Tensor::cat(&(0..queries).step_by(BLOCK_QUERIES).map(block).collect::<Result<Vec<_>>>()?, 1)
}
