//! The values of a block, one element at a time.

use half::f16;

use crate::accel::Quantization::{self, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};

/// The bytes at which a block's f16s start.
pub(super) fn f16_starts(format: Quantization) -> &'static [usize] {
    match format {
        Q8_0 | Q4_0 | Q5_0 => &[0],
        Q4_1 | Q5_1 | Q4K | Q5K => &[0, 2],
        Q6K => &[208],
    }
}

/// Computed exactly, and then rounded to f32.
pub(super) fn values(format: Quantization, block: &[u8]) -> impl Iterator<Item = f64> {
    (0..format.block_len()).map(move |index| f64::from(value(format, block, index) as f32))
}

fn value(format: Quantization, block: &[u8], index: usize) -> f64 {
    let float = |start: usize| f16::from_le_bytes([block[start], block[start + 1]]).to_f64();
    let signed = |byte: usize| f64::from(block[byte].cast_signed());
    let bits = |byte: usize, shift: usize, count: usize| {
        f64::from(block[byte] >> shift & ((1 << count) - 1))
    };
    // From `start` on, each `span` bytes give all their lowest fields of `count` bits, then the next.
    let field = |start: usize, span: usize, count: usize| {
        let in_span = span * 8 / count;
        bits(start + index / in_span * span + index % span, index % in_span / span * count, count)
    };
    let with_offset = |code: f64| {
        let run = index / 32;
        let [scale, offset] = [0, 1].map(|which| match run {
            0..4 => bits(4 + 4 * which + run, 0, 6),
            _ => bits(8 + run, 4 * which, 4) + 16.0 * bits(4 * which + run, 6, 2),
        });
        float(0) * scale * code - float(2) * offset
    };
    match format {
        Q8_0 => float(0) * signed(2 + index),
        Q4_0 => float(0) * (field(2, 16, 4) - 8.0),
        Q4_1 => float(0) * field(4, 16, 4) + float(2),
        Q5_0 => float(0) * (field(6, 16, 4) + 16.0 * field(2, 1, 1) - 16.0),
        Q5_1 => float(0) * (field(8, 16, 4) + 16.0 * field(4, 1, 1)) + float(2),
        Q4K => with_offset(field(16, 32, 4)),
        Q5K => with_offset(field(48, 32, 4) + 16.0 * field(16, 32, 1)),
        Q6K => {
            let code = field(0, 64, 4) + 16.0 * field(128, 32, 2);
            float(208) * signed(192 + index / 16) * (code - 32.0)
        }
    }
}
