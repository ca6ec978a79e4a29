//! The gated delta rule's result.

use super::chunk::{Chunk, Solution};
use super::products::{matrix, scale_rows};
use super::{CHUNK, Problem, Task, aligned, task_len};
use crate::Result;
use crate::accel::cpu::floats::{Floats, carve};
use crate::accel::cpu::matmul::{Product, Tiles};
use crate::accel::cpu::{Cpu, CpuBuffer, CpuView};
use crate::accel::{DeltaHeads, DeltaInputs, SampleBounds};

/// The states of a task's value heads, and a [`Solution`].
pub(super) fn rooms(heads: DeltaHeads) -> [usize; 4] {
    let values = CHUNK * heads.value_width;
    aligned([heads.group() * heads.state_len(), CHUNK * CHUNK, 2 * values, values])
}

pub(in crate::accel::cpu) fn forward(
    cpu: &Cpu,
    heads: DeltaHeads,
    samples: Option<&SampleBounds>,
    inputs: &DeltaInputs<CpuBuffer>,
    state: Option<CpuView>,
    out: CpuView,
) -> Result<()> {
    let problem = Problem::new(cpu, heads, samples, inputs)?;
    let shape = [problem.tokens, heads.value_heads * heads.value_width];
    let mut out = cpu.floats_mut(out, shape[0] * shape[1])?;
    if shape.contains(&0) {
        return Ok(());
    }
    let outs = Product::new(out.floats_mut(), shape)
        .into_grid(&problem.samples, &problem.columns(heads.value_width));
    let (tiles, states_len) = (cpu.tiles, heads.group() * heads.state_len());
    let mut state =
        state.map(|state| cpu.output(state, outs.len() * states_len, true)).transpose()?;
    let mut carried = state.as_deref_mut().unwrap_or_default().chunks_exact_mut(states_len);
    let outputs = outs.into_iter().map(|(_, out)| (out, carried.next()));
    problem.run(cpu, task_len(heads, None), outputs, |task, (out, carried), scratch| {
        run_task(tiles, task, out, carried, scratch);
    })?;
    state.map_or(Ok(()), |state| state.finish())
}

fn run_task(
    tiles: Tiles,
    task: &Task,
    mut out: Product,
    carried: Option<&mut [f32]>,
    scratch: &mut [f32],
) {
    let (heads, width, is_carried) = (task.heads, task.heads.value_width, carried.is_some());
    let (mut chunk, scratch) = Chunk::new(tiles, task, scratch);
    let [own_states, inverse, errors, updates] = carve(scratch, rooms(heads));
    let mut solution = Solution { inverse, errors, updates };
    let states = carried.unwrap_or_else(|| {
        own_states.fill(0.0);
        &mut own_states[..heads.group() * heads.state_len()]
    });
    for tokens in task.chunks() {
        let len = tokens.len();
        chunk.load(tokens.clone(), true);
        for (member, state) in states.chunks_exact_mut(heads.state_len()).enumerate() {
            chunk.load_gates(member);
            chunk.solve(member, state, &mut solution);

            let results = &mut solution.errors[len * width..2 * len * width];
            scale_rows(tiles.arch, results, width, &chunk.from_start);
            let updates = matrix(solution.updates, len, width);
            chunk.multiplier.add(results, matrix(chunk.scores, len, len), updates);
            let mut out = out.block(tokens.clone(), member * width..(member + 1) * width);
            for (row, result) in results.chunks_exact(width).enumerate() {
                out.row(row).assign(tiles.arch, Floats::F32(result));
            }
            if is_carried || tokens.end < task.tokens.len() {
                chunk.decay(state);
                chunk.add_updates(state, solution.updates);
            }
        }
    }
}
