//! Weights times patches: a convolution's result, or one phase of its input's gradient.
//!
//! Each sum is split by the depth alone, so the result does not depend on the count of threads.

use std::ops::Range;

use super::canvas::Canvas;
use super::patches::{Panels, Patches, Plan, Run};
use crate::Result;
use crate::accel::cpu::Cpu;
use crate::accel::cpu::math::simd;
use crate::accel::cpu::matmul::{
    MOST_DEPTH, Matrix, MatrixMut, TASK_WORK, TILE_ROWS, Tiles, cached_len, even_size, pieces,
};

const MOST_OUTPUTS: usize = 44 * TILE_ROWS;
/// Small groups share a task, and so a plan, until they have this many rows of patches.
pub(super) const ROWS_FOR_A_PLAN: usize = 512;

pub(super) struct Product<'a> {
    pub patches: &'a Patches<'a>,
    /// `[groups, outputs, depth]`
    pub weight: &'a [f32],
    pub outputs: usize,
    pub bias: Option<&'a [f32]>,
    /// `[batch, groups, outputs, channel_len]`. Each channel starts with its positions.
    pub out: Canvas<'a>,
    pub channel_len: usize,
    pub accumulate: bool,
}

/// The most that a task holds at once.
#[derive(Clone, Copy)]
struct Block {
    depth: usize,
    positions: usize,
}

impl Product<'_> {
    pub fn run(&self, cpu: &Cpu) -> Result<()> {
        let (tiles, patches) = (cpu.tiles, self.patches);
        let (groups, positions) = (patches.groups, patches.positions());
        let depth = even_size(patches.depth(), MOST_DEPTH, 1);
        let outputs = even_size(self.outputs, MOST_OUTPUTS, TILE_ROWS).min(self.outputs);
        let task_groups = even_size(groups, ROWS_FOR_A_PLAN.div_ceil(depth), 1);
        let sharers = groups.div_ceil(task_groups) * self.outputs.div_ceil(outputs);
        let share = positions.div_ceil(cpu.threads.count().div_ceil(sharers));
        let worth = TASK_WORK / (task_groups * outputs).saturating_mul(patches.depth());
        let most = patches.most_positions(depth + outputs, cached_len(tiles));
        let most = most.min(share.max(worth).next_multiple_of(tiles.width));
        let block = Block { depth, positions: even_size(positions, most, tiles.width) };

        let mut tasks = Vec::new();
        for groups in pieces(groups, task_groups) {
            for outputs in pieces(self.outputs, outputs) {
                let task_at = |positions| (groups.clone(), outputs.clone(), positions);
                tasks.extend(pieces(positions, block.positions).map(task_at));
            }
        }
        let scratch = (depth + outputs) * block.positions;
        cpu.each_with_scratch(
            scratch,
            tasks.into_iter(),
            |scratch, (groups, outputs, positions)| {
                let runs = patches.runs(&positions);
                let panels = Panels { width: tiles.width, step: depth * tiles.width };
                let plan = patches.plan(tiles, &runs, panels);
                let (room, sums) = scratch.split_at_mut(depth * block.positions);
                let shape = [outputs.len(), positions.len().next_multiple_of(tiles.lanes)];
                for group in groups {
                    let first = group * self.outputs;
                    let filters = first + outputs.start..first + outputs.end;
                    let product = MatrixMut::new(sums, shape, block.positions);
                    self.multiply(tiles, block, &plan, filters.clone(), room, product);
                    simd!(tiles.arch, self.store(filters, &runs, sums, block.positions));
                }
            },
        )
    }

    /// Writes the product of `filters`, which are of one group, to `sums`.
    fn multiply(
        &self,
        tiles: Tiles,
        block: Block,
        plan: &Plan,
        filters: Range<usize>,
        room: &mut [f32],
        mut sums: MatrixMut,
    ) {
        let ([rows, columns], depth) = (sums.shape(), self.patches.depth());
        let weight = Matrix::new(&self.weight[filters.start * depth..], [rows, depth], [depth, 1]);
        for steps in pieces(depth, block.depth) {
            plan.gather(filters.start / self.outputs, steps.clone(), room);
            for tile_rows in pieces(rows, TILE_ROWS) {
                let left = weight.rows(tile_rows.clone()).columns(steps.clone());
                for tile_columns in pieces(columns, tiles.width) {
                    let panel = &room[tile_columns.start * block.depth..];
                    let tile = sums.block(tile_rows.clone(), tile_columns);
                    tiles.multiply(left, panel, tiles.width, tile, steps.start > 0);
                }
            }
        }
    }

    #[inline(always)]
    fn store(&self, filters: Range<usize>, runs: &[Run], sums: &[f32], pitch: usize) {
        let all_filters = self.patches.groups * self.outputs;
        for run in runs {
            for (row, filter) in filters.clone().enumerate() {
                let sums = &sums[row * pitch..][run.columns.clone()];
                let bias = self.bias.map_or(0.0, |bias| bias[filter]);
                let start = (run.image * all_filters + filter) * self.channel_len + run.place;
                // SAFETY: no other task has both this filter and any of these positions.
                let out = unsafe { self.out.run(start, sums.len()) };
                for (out, &sum) in out.iter_mut().zip(sums) {
                    *out = sum + if self.accumulate { *out + bias } else { bias };
                }
            }
        }
    }
}
