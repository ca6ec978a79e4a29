//! ggml's blocks: 32 neighbours in a row of a matrix, as small integers with one scale.

use std::fmt;

use half::f16;

use super::{DType, View};
use crate::Result;
use crate::error::ensure;

/// A format of blocks. Each starts with its scale `d`, a little-endian f16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// 34 bytes: `d`, then 32 signed bytes `q`. A value is `d·q`.
    Q8_0,
    /// 18 bytes: `d`, then 16 bytes, of which byte `j` has element `j` in its low half and element
    /// `j + 16` in its high half. A value is `d·(q − 8)`.
    Q4_0,
}

const BLOCK_LEN: usize = 32;

impl Quantization {
    /// The values in a block.
    pub fn block_len(self) -> usize {
        BLOCK_LEN
    }

    /// The bytes in a block.
    pub fn block_bytes(self) -> usize {
        match self {
            Self::Q8_0 => 2 + BLOCK_LEN,
            Self::Q4_0 => 2 + BLOCK_LEN / 2,
        }
    }

    /// The 32-bit words that hold a row of `columns` values. The last may end in padding.
    pub fn row_words(self, columns: usize) -> usize {
        (columns / self.block_len() * self.block_bytes()).div_ceil(size_of::<u32>())
    }

    /// Rounds the whole blocks of `values` into the start of `bytes`, to the same bits as ggml.
    pub(crate) fn quantize(self, values: &[f32], bytes: &mut [u8]) {
        let blocks = bytes.chunks_exact_mut(self.block_bytes());
        for (values, block) in values.as_chunks::<BLOCK_LEN>().0.iter().zip(blocks) {
            let (scale_bytes, codes) = block.split_at_mut(2);
            let scale = match self {
                Self::Q8_0 => encode_q8_0(values, codes),
                Self::Q4_0 => encode_q4_0(values, codes),
            };
            scale_bytes.copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        }
    }

    /// Fills the whole blocks of `values` from the start of `bytes`.
    #[inline(always)]
    pub(crate) fn dequantize(self, bytes: &[u8], values: &mut [f32]) {
        let values = values.as_chunks_mut::<BLOCK_LEN>().0.iter_mut();
        match self {
            Self::Q8_0 => {
                for (values, [low, high, codes @ ..]) in values.zip(bytes.as_chunks::<34>().0) {
                    let scale = widen_scale([*low, *high]);
                    for (value, &code) in values.iter_mut().zip(codes) {
                        *value = scale * f32::from(code.cast_signed());
                    }
                }
            }
            Self::Q4_0 => {
                for (values, [low, high, codes @ ..]) in values.zip(bytes.as_chunks::<18>().0) {
                    let (scale, codes) = (widen_scale([*low, *high]), *codes);
                    let (first, second) = values.split_at_mut(BLOCK_LEN / 2);
                    for (value, code) in first.iter_mut().zip(codes) {
                        *value = scale * ((i32::from(code) & 15) - 8) as f32;
                    }
                    for (value, code) in second.iter_mut().zip(codes) {
                        *value = scale * ((i32::from(code) >> 4) - 8) as f32;
                    }
                }
            }
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        })
    }
}

/// The conversion that inlines: `to_f32` would ask the processor for F16C at each call.
#[inline(always)]
fn widen_scale(bytes: [u8; 2]) -> f32 {
    f16::from_le_bytes(bytes).to_f32_const()
}

/// The first value of the largest magnitude, or NaN if there is one, so that none is hidden.
fn extreme(values: &[f32; BLOCK_LEN]) -> f32 {
    let magnitude = |value: &f32| value.abs().to_bits();
    let largest = values.iter().map(magnitude).max();
    values.iter().copied().find(|value| Some(magnitude(value)) == largest).unwrap_or_default()
}

fn reciprocal_or_zero(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

/// Returns the scale.
fn encode_q8_0(values: &[f32; BLOCK_LEN], codes: &mut [u8]) -> f32 {
    let scale = extreme(values).abs() / 127.0;
    let factor = reciprocal_or_zero(scale);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = ((value * factor).round() as i8).cast_unsigned();
    }
    scale
}

/// Returns the scale.
fn encode_q4_0(values: &[f32; BLOCK_LEN], codes: &mut [u8]) -> f32 {
    let scale = extreme(values) / -8.0;
    let factor = reciprocal_or_zero(scale);
    let nibble = |value: f32| ((value * factor + 8.5) as u8).min(15);
    let (first, second) = values.split_at(BLOCK_LEN / 2);
    for (code, (&low, &high)) in codes.iter_mut().zip(first.iter().zip(second)) {
        *code = nibble(low) | nibble(high) << 4;
    }
    scale
}

/// A matrix whose rows are held as blocks.
#[derive(Debug)]
#[non_exhaustive]
pub struct Blocks<'a, B> {
    /// Contiguous u32, `[rows, format.row_words(columns)]`: each row's blocks, one after another.
    pub words: View<'a, B>,
    /// The format of the blocks.
    pub format: Quantization,
    /// The values in a row, which are whole blocks.
    pub columns: usize,
}

impl<'a, B> Blocks<'a, B> {
    /// The matrix that `words` hold.
    pub fn new(words: View<'a, B>, format: Quantization, columns: usize) -> Self {
        Self { words, format, columns }
    }

    /// Its rows and columns, or an error if its words do not hold such a matrix.
    pub fn shape(&self) -> Result<[usize; 2]> {
        let Self { words, format, columns } = *self;
        let rows = words.shape.first().copied().unwrap_or_default();
        let fits = columns.is_multiple_of(format.block_len())
            && words.shape == [rows, format.row_words(columns)]
            && words.dtype == DType::U32
            && words.is_contiguous();
        let (dtype, shape) = (words.dtype, words.shape);
        ensure!(fits, "blocks", "{dtype}{shape:?} does not hold rows of {columns} in {format}");
        Ok([rows, columns])
    }
}
