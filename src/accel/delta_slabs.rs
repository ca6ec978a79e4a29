//! How a GPU cuts the gated delta rule into parts with bounded scratch. Plans read it too.

#[cfg(any(feature = "cuda", feature = "wgpu"))]
use std::ops::Range;

use super::DeltaHeads;

/// The most tokens in a chunk. The kernels have a thread for each.
pub(crate) const GPU_CHUNK: usize = 64;
/// The scratch of one slab in backward: 256 MiB. Each of its kernels still fills a GPU.
const SLAB_VALUES: usize = 1 << 26;
/// Narrow heads gain nothing from more matrices in one product.
const MOST_MATRICES: usize = 512;

/// A slab is some chunks of some rows of the batch. It has a matrix of each kind for each of its
/// chunks, rows and value heads.
#[derive(Clone, Copy)]
pub(crate) struct DeltaSlabs {
    heads: DeltaHeads,
    positions: usize,
    /// The most rows in a slab.
    pub rows: usize,
    /// The most chunks in a slab.
    chunks: usize,
}

/// The most values of scratch for one value head in a chunk of `len` tokens.
fn matrix_values(heads: DeltaHeads, len: usize, is_backward: bool) -> usize {
    let [like_keys, like_values, squares, states] =
        if is_backward { [12, 5, 6, 2] } else { [9, 3, 5, 1] };
    let of_token = like_keys * heads.key_width + like_values * heads.value_width + squares * len;
    len * (of_token + 12) + heads.key_width.pow(2) + states * heads.state_len()
}

impl DeltaSlabs {
    pub fn new(heads: DeltaHeads, [batch, positions]: [usize; 2]) -> Self {
        let of_matrix = matrix_values(heads, positions.min(GPU_CHUNK), true);
        let matrices = (SLAB_VALUES / of_matrix.max(1)).min(MOST_MATRICES);
        let row_chunks = (matrices / heads.value_heads.max(1)).max(1);
        // More rows come first, since only chunks have to follow each other.
        let rows = row_chunks.min(batch).max(1);
        Self { heads, positions, rows, chunks: row_chunks / rows }
    }

    /// Each slab's positions, and the length of its chunks.
    ///
    /// Whole chunks and slabs are counted from the end, since backward computes every slab but the
    /// last twice. Any tokens that are left over are a first slab of one short chunk.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn along_positions(self) -> Vec<(Range<usize>, usize)> {
        let (short, len) = (self.positions % GPU_CHUNK, self.chunks * GPU_CHUNK);
        let ends = (short + 1..=self.positions).rev().step_by(len);
        let whole = ends.map(|end| (end.saturating_sub(len).max(short)..end, GPU_CHUNK));
        let mut slabs = Vec::from_iter(whole.chain((short > 0).then_some((0..short, short))));
        slabs.reverse();
        slabs
    }

    /// Backward also holds the state at each slab's start.
    pub fn scratch_bytes(self, is_backward: bool) -> usize {
        let Self { heads, positions, rows, chunks } = self;
        let of_matrix = matrix_values(heads, positions.min(GPU_CHUNK), is_backward);
        let slabs = 1 + positions.div_ceil(chunks * GPU_CHUNK);
        let states = if is_backward { 4 + slabs } else { 3 };
        let of_head = chunks.min(positions.div_ceil(GPU_CHUNK)) * of_matrix;
        size_of::<f32>() * rows * heads.value_heads * (of_head + states * heads.state_len())
    }
}
