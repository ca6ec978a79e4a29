//! Widens blocks to the values that ggml gives them.
//!
//! Every format is decoded in runs of 32 values, so a read that starts inside a long block pays
//! only for the runs that it wants. Each product here is exact in f32, so a value is rounded at
//! most once, and every device gives the same bits.

use half::f16;

use super::{Quantization, RUN_LEN};

type Run = [f32; RUN_LEN];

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
            ($decode:ident in long blocks) => {{
                let blocks = bytes.as_chunks().0;
                for (index, run) in (first_run..).zip(values.as_chunks_mut().0) {
                    $decode(&blocks[index / RUNS_IN_K_BLOCK], index % RUNS_IN_K_BLOCK, run);
                }
            }};
        }
        match self {
            Self::Q8_0 => each_run!(q8_0),
            Self::Q4_0 => each_run!(q4_0),
            Self::Q4_1 => each_run!(q4_1),
            Self::Q5_0 => each_run!(q5_0),
            Self::Q5_1 => each_run!(q5_1),
            Self::Q4K => each_run!(q4_k in long blocks),
            Self::Q5K => each_run!(q5_k in long blocks),
            Self::Q6K => each_run!(q6_k in long blocks),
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

#[inline(always)]
fn q8_0(block: &[u8; 34], run: &mut Run) {
    let (scale, codes) = (f16_at(block, 0), bytes_at::<RUN_LEN>(block, 2));
    for (value, code) in run.iter_mut().zip(codes) {
        *value = scale * f32::from(code.cast_signed());
    }
}

/// Gives each element the `value_of` its code: half a byte, below its bit of `fifth_bits`.
#[inline(always)]
fn from_nibbles(nibbles: [u8; 16], fifth_bits: u32, run: &mut Run, value_of: impl Fn(i32) -> f32) {
    for (half, values) in run.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        for (index, (value, byte)) in values.iter_mut().zip(nibbles).enumerate() {
            let fifth = if fifth_bits & 1 << (16 * half + index) == 0 { 0 } else { 16 };
            *value = value_of(i32::from(byte) >> (4 * half) & 15 | fifth);
        }
    }
}

#[inline(always)]
fn q4_0(block: &[u8; 18], run: &mut Run) {
    let scale = f16_at(block, 0);
    from_nibbles(bytes_at(block, 2), 0, run, |code| scale * (code - 8) as f32);
}

#[inline(always)]
fn q4_1(block: &[u8; 20], run: &mut Run) {
    let (scale, minimum) = (f16_at(block, 0), f16_at(block, 2));
    from_nibbles(bytes_at(block, 4), 0, run, |code| scale * code as f32 + minimum);
}

#[inline(always)]
fn q5_0(block: &[u8; 22], run: &mut Run) {
    let (scale, fifth_bits) = (f16_at(block, 0), u32::from_le_bytes(bytes_at(block, 2)));
    from_nibbles(bytes_at(block, 6), fifth_bits, run, |code| scale * (code - 16) as f32);
}

#[inline(always)]
fn q5_1(block: &[u8; 24], run: &mut Run) {
    let (scale, minimum) = (f16_at(block, 0), f16_at(block, 2));
    let fifth_bits = u32::from_le_bytes(bytes_at(block, 4));
    from_nibbles(bytes_at(block, 8), fifth_bits, run, |code| scale * code as f32 + minimum);
}

/// What run `index` of a Q4_K or Q5_K block multiplies its codes by, and then subtracts.
#[inline(always)]
fn scale_and_offset(block: &[u8], index: usize) -> (f32, f32) {
    let [of_scale, of_offset, shared] = [4, 8, 12].map(|start| block[start + index % 4]);
    let (scale, offset) = match index < 4 {
        true => (of_scale & 63, of_offset & 63),
        false => (shared & 15 | of_scale >> 6 << 4, shared >> 4 | of_offset >> 6 << 4),
    };
    (f16_at(block, 0) * f32::from(scale), f16_at(block, 2) * f32::from(offset))
}

#[inline(always)]
fn q4_k(block: &[u8; 144], index: usize, run: &mut Run) {
    let (scale, offset) = scale_and_offset(block, index);
    let nibbles = bytes_at::<RUN_LEN>(block, 16 + index / 2 * RUN_LEN);
    for (value, byte) in run.iter_mut().zip(nibbles) {
        *value = scale * (i32::from(byte) >> (index % 2 * 4) & 15) as f32 - offset;
    }
}

#[inline(always)]
fn q5_k(block: &[u8; 176], index: usize, run: &mut Run) {
    let (scale, offset) = scale_and_offset(block, index);
    let fifth_bits = bytes_at::<RUN_LEN>(block, 16);
    let nibbles = bytes_at::<RUN_LEN>(block, 48 + index / 2 * RUN_LEN);
    for ((value, low), high) in run.iter_mut().zip(nibbles).zip(fifth_bits) {
        let code = i32::from(low) >> (index % 2 * 4) & 15 | (i32::from(high) >> index & 1) << 4;
        *value = scale * code as f32 - offset;
    }
}

#[inline(always)]
fn q6_k(block: &[u8; 210], index: usize, run: &mut Run) {
    let (half, quarter) = (index / 4, index % 4);
    for (part, values) in run.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let scale = f16_at(block, 208) * f32::from(block[192 + 2 * index + part].cast_signed());
        let nibbles = bytes_at::<16>(block, 64 * half + quarter % 2 * 32 + 16 * part);
        let top_bits = bytes_at::<16>(block, 128 + 32 * half + 16 * part);
        for ((value, low), high) in values.iter_mut().zip(nibbles).zip(top_bits) {
            let low = i32::from(low) >> (quarter / 2 * 4) & 15;
            let high = i32::from(high) >> (2 * quarter) & 3;
            *value = scale * ((low | high << 4) - 32) as f32;
        }
    }
}
