//! The checks of kernels' shapes that every back end makes.

use super::{Attention, AttentionGradients, AttentionOptions, Blocks, View};
use crate::error::ensure;
use crate::{Error, Result};

pub(crate) fn dims<B, const RANK: usize>(view: View<B>) -> Result<[usize; RANK]> {
    let problem =
        |_| Error::invalid("kernel", format!("shape {:?} is not of rank {RANK}", view.shape));
    view.shape.try_into().map_err(problem)
}

/// The batch, the key heads, the query heads for each of them, the queries and the keys. `None`
/// if there is no query.
pub(crate) fn attention_sizes<B>(operands: &Attention<B>) -> Result<Option<[usize; 5]>> {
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
    let shapes = [query, key, value, output].map(|view| view.shape);
    ensure!(fits, "attention", "its queries, keys, values and output cannot be {shapes:?}");
    Ok(Some([batch, kv_heads, heads / kv_heads, queries, keys]))
}

/// Checks `options` for a `batch` of `queries` and `keys`.
pub(crate) fn check_attention_options(
    options: &AttentionOptions,
    [batch, queries, keys]: [usize; 3],
    causal: bool,
) -> Result<()> {
    const NAME: &str = "attention";
    if let Some(window) = options.window {
        ensure!(window > 0, NAME, "a window of 0 holds no key");
        ensure!(causal, NAME, "a window needs causal attention");
    }
    if let Some(cap) = options.soft_cap {
        ensure!(cap > 0.0 && cap.is_finite(), NAME, "the soft cap {cap} is not a positive number");
    }
    if let Some(samples) = &options.samples {
        ensure!(
            [batch, queries, keys] == [1, samples.tokens(), samples.tokens()],
            NAME,
            "{samples:?} need a batch of 1 with as many queries and keys, not a batch of {batch} \
             with {queries} and {keys}"
        );
    }
    Ok(())
}

pub(crate) fn check_attention_gradients<B>(
    operands: &Attention<B>,
    gradients: &AttentionGradients<B>,
) -> Result<()> {
    let Attention { query, key, .. } = operands;
    let like_query = [gradients.output, gradients.query].map(|view| view.shape == query.shape);
    let like_key = [gradients.key, gradients.value].map(|view| view.shape == key.shape);
    let fits = [like_query, like_key] == [[true; 2]; 2];
    ensure!(fits, "attention", "each gradient must have the shape of its operand");
    Ok(())
}

pub(crate) fn check_conversions<B>(sources: &[View<B>], outs: &[View<B>]) -> Result<()> {
    const NAME: &str = "convert_each";
    let (given, needed) = (outs.len(), sources.len());
    ensure!(given == needed, NAME, "{needed} sources need as many outputs, not {given}");
    for (x, out) in sources.iter().zip(outs) {
        ensure!(x.shape == out.shape, NAME, "shapes {:?} and {:?} differ", x.shape, out.shape);
        ensure!(x.dtype.is_float() && out.dtype.is_float(), NAME, "it takes floats, not ids");
    }
    Ok(())
}

/// The batch, the rows, the depth and the columns.
pub(crate) fn matmul_sizes<B>(a: View<B>, b: View<B>) -> Result<[usize; 4]> {
    let ([batch, rows, depth], right @ [_, _, columns]) = (dims(a)?, dims(b)?);
    let fits = right == [batch, depth, columns];
    ensure!(fits, "matmul", "cannot multiply shape {:?} by {right:?}", a.shape);
    Ok([batch, rows, depth, columns])
}

/// The rows, the depth and the columns.
pub(crate) fn quantized_matmul_sizes<B>(
    transposed: bool,
    a: View<B>,
    weight: &Blocks<B>,
    out: View<B>,
) -> Result<[usize; 3]> {
    let ([rows, depth], mut right) = (dims(a)?, weight.shape()?);
    if transposed {
        right.reverse();
    }
    let fits = right[0] == depth && out.shape == [rows, right[1]];
    let (left, out) = (a.shape, out.shape);
    ensure!(fits, "quantized_matmul", "shape {left:?} times {right:?} is not {out:?}");
    Ok([rows, depth, right[1]])
}

/// The batch, the positions, the heads and their width.
pub(crate) fn rotary_sizes<B>(x: View<B>) -> Result<[usize; 4]> {
    let shape @ [_, _, _, width] = dims(x)?;
    ensure!(width % 2 == 0, "rotary", "the head width {width} is odd");
    Ok(shape)
}
