//! The shapes in which the fused loss makes its logits.

use std::ops::Range;

use crate::{DType, Tensor};

/// The most logits in a small chunk, unless that is under [`FEWEST_ROWS`] rows.
const MOST_LOGITS: usize = 1 << 24;
/// Each chunk reads the whole weight and its gradient, which fewer rows would not repay.
const FEWEST_ROWS: usize = 256;

/// A large chunk is this share of the rows, so that it shrinks with the micro-batch as activations
/// do. It is not sized by the card's memory, so that every card and every plan cuts alike.
const LARGE_CHUNKS: usize = 4;
/// Tensor cores take about so many rows to outlast the traffic of the weight's f32 gradient.
const FEWEST_LARGE_ROWS: usize = 2048;
const MOST_LARGE_BYTES: usize = 1 << 30;
/// A large chunk is whole tiles of a product.
const TILE_ROWS: usize = 128;

/// cuBLAS's fast kernels need rows whose length, and not only whose pitch, is a multiple of 16
/// bytes. A row that must be padded for that becomes whole cache lines.
const ALIGNED_CLASSES: usize = 8;
const PADDED_CLASSES: usize = 64;
/// Padding moves some targets, as f32.
const MOST_PADDED_CLASSES: usize = (1 << f32::MANTISSA_DIGITS) - PADDED_CLASSES;

#[derive(Clone, Copy)]
pub(super) struct Chunks {
    pub most_rows: usize,
    /// Whether they share the rows evenly. Otherwise all but the last are full, so that a batch
    /// never takes more memory than the longer one that a plan traced.
    pub are_even: bool,
    /// The classes that are added after this rank's own, and have no chance.
    pub padding: usize,
}

impl Chunks {
    /// For `rows` rows of logits in `dtype`, made by `weight`, a matrix.
    pub fn new(rows: usize, dtype: DType, weight: &Tensor) -> Self {
        let (classes, piece) = (weight.shape()[0], weight.piece_along(0));
        // The holders of a weight's pieces must all cut the same rows.
        let most_classes = piece.map_or(classes, |piece| piece.sizes[0]).max(1);
        let are_unlike = piece.is_some_and(|piece| piece.peers.are_unlike());
        if are_unlike || !weight.kernels().prefers_large_calls() {
            return Self { most_rows: small_len(most_classes), are_even: true, padding: 0 };
        }
        let pads = !classes.is_multiple_of(ALIGNED_CLASSES)
            && piece.map_or(classes, |piece| piece.total()) <= MOST_PADDED_CLASSES;
        let padding = if pads { classes.next_multiple_of(PADDED_CLASSES) - classes } else { 0 };
        Self { most_rows: large_len(rows, most_classes, dtype), are_even: false, padding }
    }

    /// Each chunk's part of `rows`. There is at least one.
    pub fn cut(self, rows: usize) -> impl Iterator<Item = Range<usize>> {
        let count = rows.div_ceil(self.most_rows).max(1);
        let start = move |chunk: usize| match self.are_even {
            true => chunk * rows / count,
            false => rows.min(chunk * self.most_rows),
        };
        (0..count).map(move |chunk| start(chunk)..start(chunk + 1))
    }
}

fn small_len(classes: usize) -> usize {
    FEWEST_ROWS.max(MOST_LOGITS / classes)
}

fn large_len(rows: usize, classes: usize, dtype: DType) -> usize {
    let wanted = rows.div_ceil(LARGE_CHUNKS).max(FEWEST_LARGE_ROWS).next_multiple_of(TILE_ROWS);
    let allowed = MOST_LARGE_BYTES / dtype.size() / classes / TILE_ROWS * TILE_ROWS;
    wanted.min(allowed).max(small_len(classes))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accel::{Trace, size_class};
    use crate::{Device, Result};

    #[test]
    fn a_device_that_prefers_it_gets_large_bounded_aligned_chunks() -> Result<()> {
        for (is_large, dtype, [rows, classes], expected) in [
            (false, DType::BF16, [16_384, 50_257], [50, 327, 0]),
            (true, DType::BF16, [16_384, 50_257], [4, 4096, 47]),
            (true, DType::BF16, [3000, 49_152], [2, 2048, 0]),
            (true, DType::BF16, [65_536, 128_256], [16, 4096, 0]),
            (true, DType::F32, [16_384, 262_144], [16, 1024, 0]),
            (true, DType::BF16, [16_384, 256], [1, 16_384, 0]),
            (true, DType::BF16, [0, 256], [1, 0, 0]),
        ] {
            let mut trace = Trace::new(size_class);
            trace.prefers_large_calls = is_large;
            let device = Device::new(trace);
            let weight = Tensor::uninitialized(&device, dtype, &[classes, 64])?;
            let chunks = Chunks::new(rows, dtype, &weight);
            let parts = Vec::from_iter(chunks.cut(rows));
            assert_eq!([parts.len(), parts[0].len(), chunks.padding], expected);
            assert!(parts.into_iter().flatten().eq(0..rows));
        }
        Ok(())
    }
}
