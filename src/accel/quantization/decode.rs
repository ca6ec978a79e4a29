//! Widens blocks to the values that ggml gives them.
//!
//! Every format is decoded in runs of 32 values, so a read that starts inside a long block pays
//! only for the runs that it wants. Each product here is exact in f32, so a value is rounded at
//! most once, and every device gives the same bits.

use half::f16;

use super::{Quantization, RUN_LEN};

type Run = [f32; RUN_LEN];
/// The integers of a run, as signed bytes.
type Codes = [u8; RUN_LEN];

impl Quantization {
    /// Fills the whole runs of `values` from the start of `bytes`.
    #[inline(always)]
    pub(crate) fn dequantize(self, bytes: &[u8], values: &mut [f32]) {
        self.dequantize_from(bytes, 0, values);
    }

    /// Like [`dequantize`](Self::dequantize), from the run with the index `first_run` on.
    #[inline(always)]
    pub(crate) fn dequantize_from(self, bytes: &[u8], first_run: usize, values: &mut [f32]) {
        // A macro, since a function that is passed as a value may be left out of line, and so
        // compiled without the caller's vector instructions.
        macro_rules! each_run {
            ($decode:ident) => {{
                let blocks = bytes.as_chunks().0.iter().skip(first_run);
                for (block, run) in blocks.zip(values.as_chunks_mut().0) {
                    $decode(block, run);
                }
            }};
            ($decode:ident in long blocks with f16 at $($start:literal),+) => {{
                let blocks = bytes.as_chunks().0.iter().skip(first_run / RUNS_IN_K_BLOCK);
                let mut runs = values.as_chunks_mut().0.iter_mut();
                let mut first = first_run % RUNS_IN_K_BLOCK;
                for block in blocks.take((first + runs.len()).div_ceil(RUNS_IN_K_BLOCK)) {
                    let floats = [$(f16_at(block, $start)),+];
                    for (index, run) in (first..RUNS_IN_K_BLOCK).zip(&mut runs) {
                        $decode(block, floats, index, run);
                    }
                    first = 0;
                }
            }};
        }
        match self {
            Self::Q8_0 => each_run!(q8_0),
            Self::Q4_0 => each_run!(q4_0),
            Self::Q4_1 => each_run!(q4_1),
            Self::Q5_0 => each_run!(q5_0),
            Self::Q5_1 => each_run!(q5_1),
            Self::Q4K => each_run!(q4_k in long blocks with f16 at 0, 2),
            Self::Q5K => each_run!(q5_k in long blocks with f16 at 0, 2),
            Self::Q6K => each_run!(q6_k in long blocks with f16 at 208),
        }
    }
}

const RUNS_IN_K_BLOCK: usize = 8;

/// A copy of `N` bytes, which the compiler then knows to lie apart from the values.
#[inline(always)]
fn bytes_at<const N: usize>(block: &[u8], start: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&block[start..start + N]);
    bytes
}

/// The conversion that inlines: `to_f32` would ask the processor for F16C at each call.
#[inline(always)]
fn f16_at(block: &[u8], start: usize) -> f32 {
    f16::from_le_bytes(bytes_at(block, start)).to_f32_const()
}

/// Each value becomes `scale·code + offset`. Adding −0 changes nothing, not even a zero's sign.
#[inline(always)]
fn widen<const N: usize>(codes: [u8; N], scale: f32, offset: f32, values: &mut [f32; N]) {
    for (value, code) in values.iter_mut().zip(codes) {
        *value = scale * f32::from(code.cast_signed()) + offset;
    }
    // Without a barrier the compiler vectorises across runs, with gathers, which is much slower.
    std::hint::black_box(());
}

/// The field of `mask` at bit `shift` of each of the 32 bytes from `start` on.
#[inline(always)]
fn fields(block: &[u8], start: usize, shift: usize, mask: u8) -> Codes {
    let mut fields: Codes = bytes_at(block, start);
    fields.iter_mut().for_each(|byte| *byte = byte.wrapping_shr(shift as u32) & mask);
    fields
}

/// Each of the `high` bits above the 4 `low` ones, less `zero`.
#[inline(always)]
fn joined(mut low: Codes, high: Codes, zero: u8) -> Codes {
    low.iter_mut().zip(high).for_each(|(low, high)| *low = (*low | high << 4).wrapping_sub(zero));
    low
}

/// The low halves of the 16 bytes from `start` on, and then their high halves.
#[inline(always)]
fn nibbles(block: &[u8], start: usize) -> Codes {
    let (bytes, mut codes) = (bytes_at::<16>(block, start), [0; RUN_LEN]);
    let (low, high) = codes.split_at_mut(16);
    low.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte & 15);
    high.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte >> 4);
    codes
}

/// Each bit of the 4 bytes from `start` on.
#[inline(always)]
fn bits(block: &[u8], start: usize) -> Codes {
    let (word, mut bits) = (u32::from_le_bytes(bytes_at(block, start)), [0; RUN_LEN]);
    bits.iter_mut().enumerate().for_each(|(index, bit)| *bit = u8::from(word & 1 << index != 0));
    bits
}

#[inline(always)]
fn q8_0(block: &[u8; 34], run: &mut Run) {
    widen(bytes_at(block, 2), f16_at(block, 0), -0.0, run);
}

#[inline(always)]
fn q4_0(block: &[u8; 18], run: &mut Run) {
    widen(joined(nibbles(block, 2), [0; RUN_LEN], 8), f16_at(block, 0), -0.0, run);
}

#[inline(always)]
fn q4_1(block: &[u8; 20], run: &mut Run) {
    widen(nibbles(block, 4), f16_at(block, 0), f16_at(block, 2), run);
}

#[inline(always)]
fn q5_0(block: &[u8; 22], run: &mut Run) {
    widen(joined(nibbles(block, 6), bits(block, 2), 16), f16_at(block, 0), -0.0, run);
}

#[inline(always)]
fn q5_1(block: &[u8; 24], run: &mut Run) {
    widen(joined(nibbles(block, 8), bits(block, 4), 0), f16_at(block, 0), f16_at(block, 2), run);
}

/// What run `index` of a Q4_K or Q5_K block multiplies its codes by, and then subtracts.
#[inline(always)]
fn scale_and_offset(block: &[u8], [d, m]: [f32; 2], index: usize) -> (f32, f32) {
    let at = 4 + index % 4;
    let (of_scale, of_offset, shared) = (block[at], block[at + 4], block[at + 8]);
    let (scale, offset) = match index < 4 {
        true => (of_scale & 63, of_offset & 63),
        false => (shared & 15 | of_scale >> 6 << 4, shared >> 4 | of_offset >> 6 << 4),
    };
    (d * f32::from(scale), m * f32::from(offset))
}

#[inline(always)]
fn q4_k(block: &[u8; 144], floats: [f32; 2], index: usize, run: &mut Run) {
    let (scale, offset) = scale_and_offset(block, floats, index);
    widen(fields(block, 16 + index / 2 * RUN_LEN, index % 2 * 4, 15), scale, -offset, run);
}

#[inline(always)]
fn q5_k(block: &[u8; 176], floats: [f32; 2], index: usize, run: &mut Run) {
    let (scale, offset) = scale_and_offset(block, floats, index);
    let low = fields(block, 48 + index / 2 * RUN_LEN, index % 2 * 4, 15);
    widen(joined(low, fields(block, 16, index, 1), 0), scale, -offset, run);
}

#[inline(always)]
fn q6_k(block: &[u8; 210], [scale]: [f32; 1], index: usize, run: &mut Run) {
    let (half, quarter) = (index / 4, index % 4);
    let low = fields(block, 64 * half + quarter % 2 * RUN_LEN, quarter / 2 * 4, 15);
    let codes = joined(low, fields(block, 128 + half * RUN_LEN, 2 * quarter, 3), 32);
    let factors = bytes_at::<2>(block, 192 + 2 * index);
    for (part, values) in run.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let factor = f32::from(factors[part].cast_signed());
        widen(bytes_at(&codes, 16 * part), scale * factor, -0.0, values);
    }
}
