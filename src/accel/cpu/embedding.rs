//! Looking up rows of a table, and adding to them.

use super::math::{self, simd};
use super::softmax::local_index;
use super::{Cpu, CpuView, TASK_ELEMENTS};
use crate::Result;
use crate::accel::shapes::dims;

pub(super) fn gather_rows(cpu: &Cpu, [table, ids, out]: [CpuView; 3], first_id: u32) -> Result<()> {
    let ([entries, width], count) = (dims(table)?, ids.numel());
    let (table, ids) = (cpu.input(table, entries * width)?, cpu.ids(ids, count)?);
    let mut out = cpu.output(out, count * width, false)?;
    cpu.each_row(&mut out, width, |row, out| match local_index(ids[row], first_id, entries) {
        Some(entry) => out.copy_from_slice(&table[entry * width..][..width]),
        None => out.fill(0.0),
    });
    out.finish()
}

pub(super) fn scatter_add_rows(
    cpu: &Cpu,
    [rows, ids, table]: [CpuView; 3],
    first_id: u32,
) -> Result<()> {
    let (arch, [entries, width], count) = (cpu.arch, dims(table)?, ids.numel());
    let (rows, ids) = (cpu.input(rows, count * width)?, cpu.ids(ids, count)?);
    let mut table = cpu.output(table, entries * width, true)?;
    if !rows.is_empty() && entries > 0 {
        // Each task owns a range of entries, so repeated ids add in order with no locks.
        let tasks = cpu.threads.count().min(rows.len().div_ceil(TASK_ELEMENTS));
        let share = entries.div_ceil(tasks);
        cpu.threads.each(table.chunks_mut(share * width).enumerate(), |(task, own)| {
            for (&id, row) in ids.iter().zip(rows.chunks_exact(width)) {
                let entry =
                    local_index(id, first_id, entries).filter(|entry| entry / share == task);
                if let Some(entry) = entry {
                    simd!(arch, math::add_to(&mut own[entry % share * width..][..width], row));
                }
            }
        });
    }
    table.finish()
}
