//! Looking up rows of a table, and adding to them.

use super::kernel::Kernel;
use super::operand::{Operand, lanes_for};
use super::source::{Form, shader};
use super::{Wgpu, WgpuView};
use crate::Result;
use crate::accel::shapes::dims;
use crate::accel::{Accelerator, DType};

/// The rows that are chained at once. Each is compared with all the others.
const MOST_LINKED: usize = 1024;

/// A kernel over the elements of `rows` and a window of a table, and its count of threads.
fn kernel<'a>(
    gpu: &'a Wgpu,
    name: &'static str,
    [table, ids, rows]: [&'a Operand; 3],
    first_id: usize,
) -> (Kernel<'a>, usize) {
    let lanes = lanes_for([table, rows]);
    // No id reaches the entries past the largest u32.
    let entries = table.shape[0].min((1usize << 32).saturating_sub(first_id));
    let kernel = (gpu.kernel(shader!("embedding"), name, lanes).bind("ids", ids, Form::Ids, false))
        .uint("rows", rows.shape[0])
        .uint("width", rows.shape[1] / lanes)
        .uint("pitch", rows.strides[0] / lanes)
        .uint("first_id", first_id)
        .uint("entries", entries);
    (kernel, rows.numel() / lanes)
}

pub(super) fn gather_rows(
    gpu: &Wgpu,
    [table, ids, out]: [WgpuView; 3],
    first_id: u32,
) -> Result<()> {
    let (shape @ [entries, width], count) = (dims(table)?, ids.numel());
    let (table, ids) = (Operand::dense(table, &shape)?, Operand::ids(ids, count)?);
    let out = Operand::dense(out, &[count, width])?;
    if entries == 0 {
        return gpu.fill(0.0, out.view());
    }
    gpu.each_window(
        [entries, count, width],
        |[entries, rows, columns]| {
            let [table, out] = [table.narrow(0, entries), out.narrow(0, rows)];
            [table.narrow(1, columns), ids.narrow(0, rows), out.narrow(1, columns)]
        },
        |[entries, ..], [table, ids, out]| {
            let first_id = first_id as usize + entries.start;
            let (kernel, threads) = kernel(gpu, "gather_rows", [&table, &ids, &out], first_id);
            (kernel.input("table", &table).output("out", &out))
                .uint("clears", (entries.start == 0).into())
                .run_threads(threads)
        },
    )
}

pub(super) fn scatter_add_rows(
    gpu: &Wgpu,
    [rows, ids, table]: [WgpuView; 3],
    first_id: u32,
) -> Result<()> {
    let (shape @ [_, width], count) = (dims(table)?, ids.numel());
    let (terms, ids) = (Operand::dense(rows, &[count, width])?, Operand::ids(ids, count)?);
    let most = (gpu.window_bytes() / (width.max(1) * terms.dtype.size())).clamp(1, MOST_LINKED);
    gpu.update_in_f32(&Operand::dense(table, &shape)?, true, |table| {
        (0..count).step_by(most).try_for_each(|first| {
            let chunk = first..count.min(first + most);
            add_linked(gpu, [table, &ids.narrow(0, &chunk), &terms.narrow(0, &chunk)], first_id)
        })
    })
}

fn add_linked(gpu: &Wgpu, [table, ids, terms]: [&Operand; 3], first_id: u32) -> Result<()> {
    let links = gpu.scratch(DType::U32, &ids.shape)?;
    (gpu.kernel(shader!("embedding"), "link_rows", 1).threads(64).bind(
        "ids",
        ids,
        Form::Ids,
        false,
    ))
    .bind("links", &links, Form::Ids, true)
    .uint("rows", ids.numel())
    .run_threads(ids.numel())?;
    gpu.each_window(
        [table.shape[0], table.shape[1]],
        |window| [table.part(window), terms.narrow(1, &window[1])],
        |[entries, _], [table, terms]| {
            let first_id = first_id as usize + entries.start;
            let (kernel, threads) =
                kernel(gpu, "scatter_add_rows", [&table, ids, &terms], first_id);
            (kernel.input("terms", &terms).output("table", &table))
                .bind("links", &links, Form::Ids, false)
                .run_threads(threads)
        },
    )
}
