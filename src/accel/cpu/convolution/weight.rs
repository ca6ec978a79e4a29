//! The weight's gradient: patches times the result's gradient, summed over every position.
//!
//! The positions are cut into shares by size alone, and the shares' sums are added in order.

use std::ops::Range;

use super::canvas::Canvas;
use super::patches::{Panels, Patches, Run};
use super::product::ROWS_FOR_A_PLAN;
use crate::Result;
use crate::accel::cpu::Cpu;
use crate::accel::cpu::math::{self, simd};
use crate::accel::cpu::matmul::{
    MOST_DEPTH, Matrix, MatrixMut, TASK_WORK, TILE_ROWS, Tiles, cached_len, even_size, pieces, thin,
};
use crate::accel::cpu::reduce::sum_rows;

const MOST_OUTPUTS: usize = 128;
/// Enough to keep a large processor busy. Each costs a block of sums in memory.
const TASKS: usize = 64;
/// Added to the rows of a block, to keep them from sharing cache sets.
const ROW_GAP: usize = 16;

struct Gradient<'a> {
    tiles: Tiles,
    patches: &'a Patches<'a>,
    outputs: usize,
    dy: &'a [f32],
    /// The most groups, rows of patches and outputs in a task.
    block: [usize; 3],
    /// The most positions that it holds at once.
    positions: usize,
}

struct Task {
    groups: Range<usize>,
    rows: Range<usize>,
    outputs: Range<usize>,
    positions: Range<usize>,
    /// Where the sums of its share start.
    start: usize,
}

/// Adds to `dweight`, `[groups, outputs, depth]`.
pub(super) fn add_gradient(
    cpu: &Cpu,
    patches: &Patches,
    outputs: usize,
    dy: &[f32],
    dweight: &mut [f32],
) -> Result<()> {
    let (tiles, depth, all_positions) = (cpu.tiles, patches.depth(), patches.positions());
    let rows = even_size(depth, MOST_DEPTH, TILE_ROWS).min(depth);
    let columns = even_size(outputs, MOST_OUTPUTS, tiles.width).min(outputs);
    let groups = even_size(patches.groups, ROWS_FOR_A_PLAN.div_ceil(rows.max(columns)), 1);
    let most = patches.most_positions(rows + 2 * columns, cached_len(tiles) * 3 / 4);
    let positions = even_size(all_positions, most, 16);
    let gradient =
        Gradient { tiles, patches, outputs, dy, block: [groups, rows, columns], positions };

    let blocks = patches.groups.div_ceil(groups) * depth.div_ceil(rows) * outputs.div_ceil(columns);
    // A share is long enough to outweigh writing its sums and adding them again.
    let least = (TASK_WORK / (groups * rows * columns)).max(2048);
    let share = all_positions.div_ceil(TASKS.div_ceil(blocks)).max(least);
    let share = share.next_multiple_of(positions);
    let mut tasks = Vec::new();
    for (index, positions) in pieces(all_positions, share).enumerate() {
        for groups in pieces(patches.groups, groups) {
            for outputs in pieces(outputs, columns) {
                tasks.extend(pieces(depth, rows).map(|rows| Task {
                    groups: groups.clone(),
                    rows,
                    outputs: outputs.clone(),
                    positions: positions.clone(),
                    start: index * dweight.len(),
                }));
            }
        }
    }
    let run = |out: &mut [f32], accumulate: bool| {
        let (out, scratch) = (Canvas::new(out), gradient.rooms().iter().sum());
        cpu.each_with_scratch(scratch, tasks.iter(), |scratch, task| {
            gradient.store(task, gradient.sum(task, scratch), &out, accumulate);
        })
    };
    if share >= all_positions {
        return run(dweight, true);
    }
    let mut shares = cpu.temporary(all_positions.div_ceil(share) * dweight.len())?;
    let mut total = cpu.temporary(dweight.len())?;
    run(&mut shares, false)?;
    sum_rows(cpu, &shares, &mut total)?;
    simd!(tiles.arch, math::add_to(dweight, &total));
    Ok(())
}

impl Gradient<'_> {
    /// Whether a group has too few outputs to fill a vector, as a depthwise one has.
    fn is_thin(&self) -> bool {
        self.outputs <= thin::MOST_ROWS
    }

    /// The steps from one row of patches to the next in a group's sums, and from one output.
    fn sum_strides(&self) -> [usize; 2] {
        let [_, rows, outputs] = self.block;
        if self.is_thin() { [1, rows] } else { [outputs.next_multiple_of(16) + ROW_GAP, 1] }
    }

    fn group_len(&self) -> usize {
        let ([_, rows, outputs], strides) = (self.block, self.sum_strides());
        (rows * strides[0]).max(outputs * strides[1])
    }

    /// The scratch for patches, the rows of `dy`, those rows packed, and the sums.
    fn rooms(&self) -> [usize; 4] {
        let ([groups, rows, outputs], pitch) = (self.block, self.positions + ROW_GAP);
        let packed = self.tiles.panels_len([self.positions, outputs]);
        [rows * pitch, outputs * pitch, packed, groups * self.group_len()]
    }

    /// The sums of each of a task's groups.
    fn sum<'a>(&self, task: &Task, scratch: &'a mut [f32]) -> &'a [f32] {
        let (tiles, rooms, pitch) = (self.tiles, self.rooms(), self.positions + ROW_GAP);
        let (block, rest) = scratch.split_at_mut(rooms[0]);
        let (dy_rows, rest) = rest.split_at_mut(rooms[1]);
        let (packed, sums) = rest.split_at_mut(rooms[2]);
        let (rows, outputs, strides) = (task.rows.len(), task.outputs.len(), self.sum_strides());
        for chunk in pieces(task.positions.len(), self.positions) {
            let first = task.positions.start + chunk.start;
            let runs = self.patches.runs(&(first..first + chunk.len()));
            let plan = self.patches.plan(tiles, &runs, Panels { width: pitch, step: 0 });
            let add = chunk.start > 0;
            for (group, sums) in task.groups.clone().zip(sums.chunks_exact_mut(self.group_len())) {
                plan.gather(group, task.rows.clone(), block);
                self.copy_dy(group, &task.outputs, &runs, dy_rows);
                let patches = Matrix::new(block, [rows, chunk.len()], [pitch, 1]);
                let dy = Matrix::new(dy_rows, [outputs, chunk.len()], [pitch, 1]);
                if self.is_thin() {
                    let sums = MatrixMut::new(sums, [outputs, rows], strides[1]);
                    thin::multiply(tiles.arch, dy, patches.transposed(), sums, add);
                    continue;
                }
                let panels = tiles.pack(dy.transposed(), packed);
                let shape = [rows, outputs.next_multiple_of(tiles.lanes)];
                let mut sums = MatrixMut::new(sums, shape, strides[0]);
                for tile_rows in pieces(rows, TILE_ROWS) {
                    panels.multiply(patches.rows(tile_rows.clone()), sums.rows(tile_rows), add);
                }
            }
        }
        sums
    }

    fn copy_dy(&self, group: usize, outputs: &Range<usize>, runs: &[Run], rows: &mut [f32]) {
        let (area, pitch) = (self.patches.area(), self.positions + ROW_GAP);
        for run in runs {
            let first = (run.image * self.patches.groups + group) * self.outputs;
            for (output, row) in outputs.clone().zip(rows.chunks_exact_mut(pitch)) {
                let from = &self.dy[(first + output) * area + run.place..][..run.columns.len()];
                row[run.columns.clone()].copy_from_slice(from);
            }
        }
    }

    fn store(&self, task: &Task, sums: &[f32], out: &Canvas, accumulate: bool) {
        let (depth, strides) = (self.patches.depth(), self.sum_strides());
        for (group, sums) in task.groups.clone().zip(sums.chunks_exact(self.group_len())) {
            for (column, output) in task.outputs.clone().enumerate() {
                let start = task.start + (group * self.outputs + output) * depth + task.rows.start;
                // SAFETY: no other task of this share has this output and any of these rows.
                let out = unsafe { out.run(start, task.rows.len()) };
                for (out, sums) in
                    out.iter_mut().zip(sums[column * strides[1]..].chunks(strides[0]))
                {
                    *out = if accumulate { *out + sums[0] } else { sums[0] };
                }
            }
        }
    }
}
