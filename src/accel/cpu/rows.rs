//! Runs a kernel that is written for rows of f32 on operands of either float type, in parallel.

use super::floats::{Floats, FloatsMut, RUN_LEN};
use super::math::LANES;
use super::{Cpu, rows_per_task};
use crate::Result;

/// Inputs and an output with equally many rows of one width.
pub(super) struct Rows<'a, const N: usize> {
    pub inputs: [Floats<'a>; N],
    pub out: FloatsMut<'a>,
    pub width: usize,
    /// Whether the kernel reads the output's present values.
    pub updates: bool,
}

impl<'a, const N: usize> Rows<'a, N> {
    /// For a kernel that overwrites `out`.
    pub fn new(inputs: [Floats<'a>; N], out: FloatsMut<'a>, width: usize) -> Self {
        Self { inputs, out, width, updates: false }
    }

    /// Gives `kernel` each row's number, its inputs and its output.
    pub fn each(
        self,
        cpu: &Cpu,
        kernel: impl Fn(usize, [&[f32]; N], &mut [f32]) + Sync,
    ) -> Result<()> {
        let group = rows_per_task(self.width);
        let tasks = self.out.len().div_ceil(group * self.width.max(1));
        self.each_in_groups(cpu, (group, 0..tasks), |_, row, inputs, out| kernel(row, inputs, out))
    }

    /// Like [`each`](Self::each), where the rows of each `group` share one of `states`.
    pub fn each_in_groups<S>(
        self,
        cpu: &Cpu,
        (group, states): (usize, impl ExactSizeIterator<Item = S> + Send),
        kernel: impl Fn(&mut S, usize, [&[f32]; N], &mut [f32]) + Sync,
    ) -> Result<()> {
        let Self { inputs, out, width, updates } = self;
        if out.len() == 0 {
            return Ok(());
        }
        let (arch, run_rows) = (cpu.arch, (RUN_LEN / width).max(1));
        let converts = inputs.iter().chain([&out.as_floats()]).any(|operand| operand.is_bf16());
        let room_len = if converts { (run_rows * width).next_multiple_of(LANES) } else { LANES };
        let tasks = out.chunks(group * width).zip(states).enumerate();
        cpu.each_with_scratch((N + 1) * room_len, tasks, |scratch, (task, (out, mut state))| {
            let (out_room, input_rooms) = scratch.split_at_mut(room_len);
            let first_rows = (task * group..).step_by(run_rows);
            for (first_row, out) in first_rows.zip(out.chunks(run_rows * width)) {
                let run = first_row * width..first_row * width + out.len();
                let mut values: [&[f32]; N] = [&[]; N];
                let rooms = input_rooms.chunks_exact_mut(room_len);
                for ((values, input), room) in values.iter_mut().zip(inputs).zip(rooms) {
                    *values = input.slice(run.clone()).read(arch, room);
                }
                let mut out = out.open(arch, out_room, updates);
                for (row, out) in out.chunks_exact_mut(width).enumerate() {
                    let inputs = values.map(|input| &input[row * width..][..width]);
                    kernel(&mut state, first_row + row, inputs, out);
                }
            }
        })
    }
}
