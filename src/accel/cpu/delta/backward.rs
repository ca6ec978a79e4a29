//! The gated delta rule's gradients. A task runs through its chunks again, keeping each one's state
//! and solution, and then goes back through them.

use super::chunk::{Chunk, Solution};
use super::gradients::{Outputs, Work};
use super::products::write_scaled;
use super::{CHUNK, Problem, Task, aligned, task_len};
use crate::Result;
use crate::accel::cpu::floats::{Floats, FloatsMut, carve};
use crate::accel::cpu::math::simd;
use crate::accel::cpu::matmul::{MatrixMut, Product, Tiles, pieces};
use crate::accel::cpu::{Cpu, CpuBuffer, CpuView};
use crate::accel::{DeltaHeads, DeltaInputs, SampleBounds};

/// What is kept of one value head in one chunk: the state before it, and its [`Solution`].
fn record_rooms(heads: DeltaHeads) -> [usize; 4] {
    let values = CHUNK * heads.value_width;
    aligned([heads.state_len(), CHUNK * CHUNK, values, values])
}

fn open_record(heads: DeltaHeads, record: &mut [f32]) -> (&mut [f32], Solution<'_>) {
    let [state, inverse, errors, updates] = carve(record, record_rooms(heads));
    (&mut state[..heads.state_len()], Solution { inverse, errors, updates })
}

/// The records of a sample of `tokens`, the gradients of the states, and a [`Work`]'s fields.
pub(super) fn rooms(heads: DeltaHeads, tokens: usize) -> [usize; 7] {
    let records = tokens.div_ceil(CHUNK) * heads.group();
    aligned([
        records * record_rooms(heads).iter().sum::<usize>(),
        heads.group() * heads.state_len(),
        2 * CHUNK * heads.key_width,
        2 * CHUNK * CHUNK,
        2 * CHUNK * heads.value_width,
        2 * CHUNK * CHUNK,
        2 * CHUNK * heads.key_width,
    ])
}

pub(in crate::accel::cpu) fn backward(
    cpu: &Cpu,
    heads: DeltaHeads,
    samples: Option<&SampleBounds>,
    inputs: &DeltaInputs<CpuBuffer>,
    dy: CpuView,
    gradients: &DeltaInputs<CpuBuffer>,
) -> Result<()> {
    let problem = Problem::new(cpu, heads, samples, inputs)?;
    let (tokens, gates) = (problem.tokens, problem.tokens * heads.value_heads);
    let dy = cpu.floats(dy, gates * heads.value_width)?;
    let mut dpacked = cpu.floats_mut(gradients.packed, tokens * heads.packed_width())?;
    let mut dlog_decay = cpu.output(gradients.log_decay, gates, false)?;
    let mut dbeta = cpu.output(gradients.beta, gates, false)?;
    if gates > 0 {
        let outputs = cut(&problem, dpacked.floats_mut(), [&mut dlog_decay, &mut dbeta]);
        let longest = problem.samples.iter().map(ExactSizeIterator::len).max();
        let (tiles, dy) = (cpu.tiles, dy.floats());
        problem.run(cpu, task_len(heads, longest), outputs.into_iter(), |task, out, scratch| {
            run_task(tiles, task, dy, out, scratch);
        })?;
    }
    dlog_decay.finish()?;
    dbeta.finish()
}

/// Cuts the gradients into the blocks of each task, in the tasks' order.
fn cut<'a>(
    problem: &Problem,
    packed: FloatsMut<'a>,
    gates: [&'a mut [f32]; 2],
) -> Vec<Outputs<'a>> {
    let Problem { heads, tokens, ref samples, .. } = *problem;
    let first_value = 2 * heads.key_heads * heads.key_width;
    let values = problem.columns(heads.value_width).into_iter();
    let values = values.map(|columns| first_value + columns.start..first_value + columns.end);
    let columns = Vec::from_iter(pieces(first_value, heads.key_width).chain(values));
    let mut parts = [const { Vec::new() }; 3];
    let blocks = Product::new(packed, [tokens, heads.packed_width()]).into_grid(samples, &columns);
    for (index, (_, block)) in blocks.into_iter().enumerate() {
        parts[index / heads.key_heads % 3].push(block);
    }
    let gate_columns = problem.columns(1);
    let [log_decays, betas] = gates.map(|gate| {
        let whole = MatrixMut::new(gate, [tokens, heads.value_heads], heads.value_heads);
        whole.into_grid(samples, &gate_columns).map(|(_, block)| block)
    });
    let [queries, keys, values] = parts;
    (queries.into_iter().zip(keys).zip(values).zip(log_decays.zip(betas)))
        .map(|(((query, key), value), (log_decay, beta))| Outputs {
            query,
            key,
            value,
            log_decay,
            beta,
        })
        .collect()
}

fn run_task(tiles: Tiles, task: &Task, dy: Floats, out: Outputs, scratch: &mut [f32]) {
    let heads = task.heads;
    let (mut chunk, scratch) = Chunk::new(tiles, task, scratch);
    let [records, dstates, dkeys_queries, ddots, dreads, dweights, through_state] =
        carve(scratch, rooms(heads, task.tokens.len()));
    let record_len = record_rooms(heads).iter().sum::<usize>();
    record_chunks(&mut chunk, records, record_len);

    let mut work = Work { dy, out, dkeys_queries, ddots, dreads, dweights, through_state };
    dstates.fill(0.0);
    let chunks = task.chunks().zip(records.chunks_exact_mut(heads.group() * record_len));
    for (tokens, records) in chunks.rev() {
        chunk.load(tokens, true);
        work.dkeys_queries.fill(0.0);
        work.ddots.fill(0.0);
        let members =
            records.chunks_exact_mut(record_len).zip(dstates.chunks_exact_mut(heads.state_len()));
        for (member, (record, dstate)) in members.enumerate() {
            let (state, solution) = open_record(heads, record);
            chunk.load_gates(member);
            work.value_head(&mut chunk, member, (state, &solution), dstate);
        }
        work.write_keys_and_queries(&mut chunk);
    }
}

/// Fills a record for each chunk and value head.
fn record_chunks(chunk: &mut Chunk, mut records: &mut [f32], record_len: usize) {
    let (arch, task, heads) = (chunk.arch, chunk.task, chunk.task.heads);
    for tokens in task.chunks() {
        let (present, later) = records.split_at_mut(heads.group() * record_len);
        let mut next_records = later.chunks_exact_mut(record_len);
        chunk.load(tokens.clone(), false);
        for (member, record) in present.chunks_exact_mut(record_len).enumerate() {
            let (state, mut solution) = open_record(heads, record);
            if tokens.start == 0 {
                state.fill(0.0);
            }
            chunk.load_gates(member);
            chunk.solve(member, state, &mut solution);
            if let Some(next) = next_records.next() {
                let (next_state, decay) = (open_record(heads, next).0, chunk.whole_decay());
                simd!(arch, write_scaled(next_state, state, decay));
                chunk.add_updates(next_state, solution.updates);
            }
        }
        records = later;
    }
}
