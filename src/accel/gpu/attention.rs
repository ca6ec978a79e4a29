//! The checks of attention's shapes.

use super::operand::{GpuBuffer, dims};
use crate::Result;
use crate::accel::{Attention, AttentionGradients};
use crate::error::ensure;

/// The batch, the key heads, the query heads for each of them, the queries and the keys. `None`
/// if there is no query.
pub(crate) fn sizes<B: GpuBuffer>(operands: &Attention<B>) -> Result<Option<[usize; 5]>> {
    let Attention { query, key, value, output, scale, causal, .. } = *operands;
    let ([batch, queries, heads, width], [_, keys, kv_heads, _]) = (dims(query)?, dims(key)?);
    ensure!(width > 0, "attention", "its heads have no width");
    ensure!(scale > 0.0, "attention", "scale {scale} is not positive");
    if query.numel() == 0 {
        return Ok(None);
    }
    let fits = [key.shape, value.shape] == [[batch, keys, kv_heads, width]; 2]
        && output.shape == query.shape
        && heads.is_multiple_of(kv_heads)
        && keys >= if causal { queries } else { 1 };
    let shapes = [query, key, value, output].map(|own| own.shape);
    ensure!(fits, "attention", "its queries, keys, values and output cannot be {shapes:?}");
    Ok(Some([batch, kv_heads, heads / kv_heads, queries, keys]))
}

pub(crate) fn check_gradients<B>(
    operands: &Attention<B>,
    gradients: &AttentionGradients<B>,
) -> Result<()> {
    let Attention { query, key, .. } = operands;
    let like_query = [gradients.output, gradients.query].map(|own| own.shape == query.shape);
    let like_key = [gradients.key, gradients.value].map(|own| own.shape == key.shape);
    let fits = [like_query, like_key] == [[true; 2]; 2];
    ensure!(fits, "attention", "each gradient must have the shape of its operand");
    Ok(())
}
