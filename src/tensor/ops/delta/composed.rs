//! Gated DeltaNet's operations from older kernels, for a back end that lacks its own. They are
//! slower, make their masks on the host, and keep each chunk's matrices for backward.

use crate::accel::{DType, DeltaHeads, Device, SampleBounds, places_in_samples};
use crate::{Result, Tensor};

const CHUNK: usize = 64;
/// A log decay whose exponential is exactly 0, and whose products with 0 are not NaN.
const FORGET_ALL: f32 = -1e4;

/// `[rows, columns]`: 1 where `holds(row, column)`, else 0.
fn mask(
    device: &Device,
    [rows, columns]: [usize; 2],
    holds: impl Fn(usize, usize) -> bool,
) -> Result<Tensor> {
    let values = (0..rows * columns).map(|index| holds(index / columns, index % columns));
    Tensor::from_slice(device, &Vec::from_iter(values.map(f32::from)), &[rows, columns])
}

pub(super) fn causal_conv_silu(
    x: &Tensor,
    weight: &Tensor,
    samples: Option<&SampleBounds>,
) -> Result<Tensor> {
    let (positions, channels, taps) = (x.shape()[1], x.shape()[2], weight.shape()[2]);
    let places = places_in_samples(samples, [1, positions]);
    let padded = x.to_dtype(DType::F32)?.pad(&[0, 0, taps as isize - 1, 0], 0.0)?;
    let zero = Tensor::zeros(x.device(), &[])?;
    let mut sum = zero.clone();
    for tap in 0..taps {
        let is_seen =
            mask(x.device(), [positions, 1], |row, _| places[row] as usize + tap + 1 >= taps)?;
        let inputs = padded.narrow(1, tap, positions)?.select(&is_seen, &zero)?;
        sum = sum.add(&inputs.mul(&weight.narrow(2, tap, 1)?.reshape(&[channels])?)?)?;
    }
    sum.silu()?.to_dtype(x.dtype())
}

/// It goes on from `state`, and leaves the final state there.
pub(super) fn gated_delta_rule(
    [packed, log_decay, beta]: &[Tensor; 3],
    heads: DeltaHeads,
    samples: Option<&SampleBounds>,
    state: &mut Tensor,
) -> Result<Tensor> {
    let DeltaHeads { key_heads, value_heads, key_width, value_width } = heads;
    let (device, batch, positions) = (packed.device(), packed.shape()[0], packed.shape()[1]);
    let parts = packed.to_dtype(DType::F32)?.split(&heads.channels(), 2)?;
    let normalized = |x: &Tensor| {
        let x = x.reshape(&[batch, positions, key_heads, 1, key_width])?;
        let squares = x.mul(&x)?.sum_dim(-1)?.affine(1.0, DeltaHeads::NORM_EPS)?;
        x.mul(&squares.powf(-0.5)?)?
            .broadcast_to(&[batch, positions, key_heads, heads.group(), key_width])?
            .reshape(&[batch, positions, value_heads, key_width])
    };
    let places = places_in_samples(samples, [1, positions]);
    let resets = mask(device, [positions, 1], |row, _| samples.is_some() && places[row] == 0)?;
    let log_decay = Tensor::full(device, FORGET_ALL, &[])?
        .select(&resets, &log_decay.to_dtype(DType::F32)?.clamp(FORGET_ALL, f32::MAX)?)?;
    let tokens = [
        normalized(&parts[0])?.scale(heads.query_scale())?,
        normalized(&parts[1])?,
        parts[2].reshape(&[batch, positions, value_heads, value_width])?,
        log_decay.unsqueeze(-1)?,
        beta.to_dtype(DType::F32)?.unsqueeze(-1)?,
    ];
    let mut outputs = Vec::new();
    // With no positions, one empty chunk gives the inputs their empty gradients.
    for start in (0..positions.max(1)).step_by(CHUNK) {
        let len = CHUNK.min(positions - start);
        let [query, key, value, log_decay, beta] =
            tokens.each_ref().map(|x| x.narrow(1, start, len)?.transpose(1, 2));
        outputs.push(chunk([query?, key?, value?, log_decay?, beta?], state)?.transpose(1, 2)?);
    }
    Tensor::cat(&outputs, 1)?.to_dtype(packed.dtype())
}

/// The outputs of one chunk, whose operands are `[batch, heads, tokens, …]`.
fn chunk([query, key, value, log_decay, beta]: [Tensor; 5], state: &mut Tensor) -> Result<Tensor> {
    let (device, len) = (query.device(), query.shape()[2]);
    let lower = mask(device, [len, len], |row, column| column <= row)?;
    let strictly_lower = mask(device, [len, len], |row, column| column < row)?;
    // Each span is summed by itself, since a difference of two long sums loses the small decays.
    let terms = log_decay.mul(&strictly_lower)?;
    let decays = lower.matmul(&terms)?.exp()?.mul(&lower)?;
    let from_start = lower.matmul(&log_decay)?.exp()?;
    let to_end = terms.sum_dim(2)?.exp()?;

    let key_columns = key.transpose(2, 3)?;
    let inverse = unit_lower_inverse(&key.matmul(&key_columns)?.mul(&decays)?.mul(&beta)?)?;
    let errors = value.sub(&key.matmul(state)?.mul(&from_start)?)?;
    let updates = inverse.matmul(&errors.mul(&beta)?)?;
    let within = query.matmul(&key_columns)?.mul(&decays)?.matmul(&updates)?;
    let out = query.matmul(state)?.mul(&from_start)?.add(&within)?;
    let kept = state.mul(&log_decay.sum_dim(2)?.exp()?)?;
    *state = kept.add(&key_columns.mul(&to_end)?.matmul(&updates)?)?;
    Ok(out)
}

/// The inverse of the identity plus the strictly lower part of each of the square `matrices`.
///
/// Each round joins the inverses of neighbouring diagonal blocks. A series in the matrix's powers
/// would be as short, but its terms grow huge when keys repeat.
fn unit_lower_inverse(matrices: &Tensor) -> Result<Tensor> {
    let (device, len) = (matrices.device(), matrices.shape()[2]);
    let mut inverse = mask(device, [len, len], |row, column| row == column)?;
    for size in (0..).map(|round| 1 << round).take_while(|&size| size < len) {
        let joins = |row: usize, column: usize| {
            (column / size).is_multiple_of(2) && row / size == column / size + 1
        };
        let links = matrices.mul(&mask(device, [len, len], joins)?)?;
        inverse = inverse.sub(&inverse.matmul(&links)?.matmul(&inverse)?)?;
    }
    Ok(inverse)
}
