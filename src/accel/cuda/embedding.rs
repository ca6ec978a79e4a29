//! Looking up rows of a table, and adding to them.

use super::operand::{Argument, Array, lanes};
use super::runtime::{Grid, launch};
use super::{Cuda, CudaView};
use crate::Result;
use crate::accel::shapes::dims;
use crate::accel::{Accelerator, DType, View};
use crate::error::ensure;

/// As in `embedding.cu`.
#[repr(C)]
struct Lookup {
    ids: u64,
    rows: usize,
    entries: usize,
    packs: usize,
    first_id: u32,
    lanes: u32,
}

impl Argument for Lookup {}

impl Lookup {
    /// Also gives the arrays of the table and of the rows.
    fn new(
        gpu: &Cuda,
        [table, ids, rows]: [CudaView; 3],
        first_id: u32,
    ) -> Result<(Self, [Array; 2])> {
        let ([entries, width], count) = (dims(table)?, ids.numel());
        let arrays = [gpu.dense(table, entries * width)?, gpu.dense(rows, count * width)?];
        let (ids, lanes) = (gpu.ids(ids, count)?, lanes(width, &arrays));
        let packs = width / lanes;
        Ok((Self { ids, rows: count, entries, packs, first_id, lanes: lanes as u32 }, arrays))
    }

    fn grid(&self) -> Grid {
        Grid::items(self.rows * self.packs)
    }
}

pub(super) fn gather_rows(gpu: &Cuda, views: [CudaView; 3], first_id: u32) -> Result<()> {
    let (lookup, [table, out]) = Lookup::new(gpu, views, first_id)?;
    launch!(gpu, "embedding", "gather_rows", lookup.grid(), lookup, table, out)
}

pub(super) fn scatter_add_rows(
    gpu: &Cuda,
    [rows, ids, table]: [CudaView; 3],
    first_id: u32,
) -> Result<()> {
    let (lookup, [table, terms]) = Lookup::new(gpu, [table, ids, rows], first_id)?;
    let count = lookup.rows;
    ensure!(u32::try_from(count).is_ok(), "scatter_add_rows", "{count} rows are more than 2³²");
    let links = gpu.scratch(DType::U32, 2 * count)?;
    let (buffer, shape) = (&links.buffer, &[2 * count]);
    gpu.fill(0.0, View { buffer, dtype: DType::U32, offset: 0, shape, strides: &[1] })?;
    let (next, follows) = (links.array.address, links.array.skip(count).address);
    launch!(gpu, "embedding", "link_rows", Grid::items(count), lookup, next, follows)?;
    launch!(
        gpu,
        "embedding",
        "scatter_add_rows",
        lookup.grid(),
        lookup,
        next,
        follows,
        terms,
        table
    )
}
