//! Moves a slab's values between the call's operands and its own matrices.

use std::ops::Range;

use super::matrices::Matrices;
use crate::Result;
use crate::accel::delta_slabs::DeltaSlabs;
use crate::accel::gpu::operand::{GpuBuffer, Operand};
use crate::accel::{Accelerator, DeltaHeads, DeltaInputs, SampleBounds};

/// A log decay whose exponential is 0, and of which a chunk's sum is finite.
const FORGET_ALL: f32 = -1e30;

/// The inputs or their gradients, each `[batch, positions, channels]`.
pub(super) struct Tokens<B> {
    pub packed: Operand<B>,
    pub log_decay: Operand<B>,
    pub beta: Operand<B>,
}

impl<B: GpuBuffer> Tokens<B> {
    pub fn new(
        views: &DeltaInputs<B>,
        heads: DeltaHeads,
        [batch, positions]: [usize; 2],
    ) -> Result<Self> {
        let gate = |view| Operand::dense(view, &[batch, positions, heads.value_heads]);
        Ok(Self {
            packed: Operand::dense(views.packed, &[batch, positions, heads.packed_width()])?,
            log_decay: gate(views.log_decay)?,
            beta: gate(views.beta)?,
        })
    }
}

/// `[tokens]`: what to add to the log decays, so that each of `samples` starts from zeros.
pub(super) fn resets<B: GpuBuffer>(
    matrices: &Matrices<impl Accelerator<Buffer = B>>,
    samples: Option<&SampleBounds>,
) -> Result<Option<Operand<B>>> {
    let Some(samples) = samples else { return Ok(None) };
    let (mut terms, resets) = (vec![0.0; samples.tokens()], matrices.empty(&[samples.tokens()])?);
    samples.ranges().for_each(|sample| terms[sample.start] = FORGET_ALL);
    matrices.0.write(&resets.buffer, 0, bytemuck::cast_slice(&terms))?;
    Ok(Some(resets))
}

/// Its matrices go by chunk, then by row, and then by head, so those of one chunk lie together.
pub(super) struct Slab {
    pub heads: DeltaHeads,
    rows: Range<usize>,
    pub positions: Range<usize>,
    /// The tokens of each chunk.
    pub len: usize,
}

impl Slab {
    /// For each group of rows, its slabs in order. No list is empty.
    pub fn all(heads: DeltaHeads, sizes @ [batch, positions]: [usize; 2]) -> Vec<Vec<Self>> {
        if positions == 0 || heads.value_heads == 0 {
            return Vec::new();
        }
        let plan = DeltaSlabs::new(heads, sizes);
        let of_rows = |first: usize| {
            let rows = first..batch.min(first + plan.rows);
            let slab = |(positions, len)| Self { heads, rows: rows.clone(), positions, len };
            plan.along_positions().into_iter().map(slab).collect()
        };
        (0..batch).step_by(plan.rows).map(of_rows).collect()
    }

    pub fn chunks(&self) -> usize {
        self.positions.len() / self.len
    }

    /// The matrices of some `chunks`.
    pub fn matrices_of(&self, chunks: Range<usize>) -> Range<usize> {
        let of_chunk = self.rows.len() * self.heads.value_heads;
        chunks.start * of_chunk..chunks.end * of_chunk
    }

    /// Its part of a state for the whole batch, `[batch·value_heads, …]`.
    pub fn state_rows(&self) -> Range<usize> {
        self.rows.start * self.heads.value_heads..self.rows.end * self.heads.value_heads
    }

    pub fn state_shape(&self) -> [usize; 3] {
        [self.state_rows().len(), self.heads.key_width, self.heads.value_width]
    }

    /// `[chunks, rows, heads, len, width]`: its part of `tokens`, from channel `first` on.
    fn part<B: GpuBuffer>(
        &self,
        tokens: &Operand<B>,
        first: usize,
        [heads, width]: [usize; 2],
    ) -> Operand<B> {
        let part =
            tokens.part(&[self.rows.clone(), self.positions.clone(), first..first + heads * width]);
        let (row_step, token_step) = (tokens.strides[0], tokens.strides[1]);
        Operand {
            shape: [self.chunks(), self.rows.len(), heads, self.len, width][..].into(),
            strides: [self.len * token_step, row_step, width, token_step, 1][..].into(),
            ..part
        }
    }

    /// `[matrices, len, width]`: some `heads` of a `width` from `tokens`, from channel `first` on.
    pub fn gather<B: GpuBuffer>(
        &self,
        matrices: &Matrices<impl Accelerator<Buffer = B>>,
        tokens: &Operand<B>,
        first: usize,
        sizes @ [heads, width]: [usize; 2],
    ) -> Result<Operand<B>> {
        let copy = matrices.copy_of(&self.part(tokens, first, sizes))?;
        Ok(copy.reshaped(&[self.chunks() * self.rows.len() * heads, self.len, width]))
    }

    /// The reverse of [`gather`](Self::gather).
    pub fn scatter<B: GpuBuffer>(
        &self,
        gpu: &impl Accelerator<Buffer = B>,
        values: &Operand<B>,
        tokens: &Operand<B>,
        first: usize,
    ) -> Result<()> {
        let heads = values.shape[0] / (self.chunks() * self.rows.len());
        let part = self.part(tokens, first, [heads, values.shape[2]]);
        gpu.copy(values.reshaped(&part.shape).view(), part.view())
    }
}
