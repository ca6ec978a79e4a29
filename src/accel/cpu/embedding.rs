//! Looking up rows of a table, and adding to them.

use super::math::{self, simd};
use super::softmax::local_index;
use super::{Cpu, CpuView, TASK_ELEMENTS, rows_per_task};
use crate::Result;
use crate::accel::shapes::dims;

pub(super) fn gather_rows(cpu: &Cpu, [table, ids, out]: [CpuView; 3], first_id: u32) -> Result<()> {
    let ([entries, width], count) = (dims(table)?, ids.numel());
    let (table, ids) = (cpu.floats(table, entries * width)?, cpu.ids(ids, count)?);
    let (arch, table, mut out) = (cpu.arch, table.floats(), cpu.floats_mut(out, count * width)?);
    if width == 0 {
        return Ok(());
    }
    let group = rows_per_task(width);
    cpu.threads.each(
        out.floats_mut().chunks(group * width).zip(ids.chunks(group)),
        |(out, ids)| {
            for (out, &id) in out.chunks(width).zip(ids) {
                match local_index(id, first_id, entries) {
                    Some(entry) => {
                        out.assign(arch, table.slice(entry * width..(entry + 1) * width))
                    }
                    None => out.fill_with_zeros(),
                }
            }
        },
    );
    Ok(())
}

pub(super) fn scatter_add_rows(
    cpu: &Cpu,
    [rows, ids, table]: [CpuView; 3],
    first_id: u32,
) -> Result<()> {
    let (arch, [entries, width], count) = (cpu.arch, dims(table)?, ids.numel());
    let (rows, ids) = (cpu.floats(rows, count * width)?, cpu.ids(ids, count)?);
    // In f32, so that the sum of a repeated id's rows is rounded once.
    let mut table = cpu.output(table, entries * width, true)?;
    let rows = rows.floats();
    if rows.len() > 0 && entries > 0 {
        // Each task owns a range of entries, so repeated ids add in order with no locks.
        let tasks = cpu.threads.count().min(rows.len().div_ceil(TASK_ELEMENTS));
        let share = entries.div_ceil(tasks);
        let shares = table.chunks_mut(share * width).enumerate();
        cpu.each_with_scratch(width, shares, |room, (task, task_entries)| {
            for (index, &id) in ids.iter().enumerate() {
                let entry =
                    local_index(id, first_id, entries).filter(|entry| entry / share == task);
                if let Some(entry) = entry {
                    let row = rows.slice(index * width..(index + 1) * width).read(arch, room);
                    simd!(
                        arch,
                        math::add_to(&mut task_entries[entry % share * width..][..width], row)
                    );
                }
            }
        })?;
    }
    table.finish()
}
