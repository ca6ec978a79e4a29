//! Looking up rows of a table, and adding to them.

use std::iter::successors;
use std::mem::swap;

use super::operand::{Argument, Array, Scratch, lanes};
use super::runtime::{Grid, launch};
use super::{Cuda, CudaView};
use crate::Result;
use crate::accel::DType;
use crate::accel::shapes::dims;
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

/// `FAN` of `embedding.cu`: the most rows, or sums of rows, that one thread adds.
const FAN: usize = 32;
/// The sorted runs that one launch merges.
const MERGED_RUNS: usize = 16;

/// As in `embedding.cu`.
#[repr(C)]
struct Tree {
    keys: u64,
    repeats: u64,
    partials: u64,
    span: usize,
}

impl Argument for Tree {}

/// The powers of `base` below `count`, and 1 in any case.
fn powers_below(base: usize, count: usize) -> impl Iterator<Item = usize> {
    successors(Some(1), move |power| Some(power * base).filter(|&next| next < count))
}

/// A key of 64 bits for each row, sorted by its id and then by its number.
fn sorted_keys(gpu: &Cuda, lookup: &Lookup) -> Result<Scratch> {
    let (room, grid) = (|| gpu.scratch(DType::U32, 2 * lookup.rows), Grid::items(lookup.rows));
    let (mut keys, mut spare) = (room()?, room()?);
    for run in powers_below(MERGED_RUNS, lookup.rows) {
        // Runs of one are the ids themselves.
        let from = if run == 1 { Array::NONE } else { keys.array };
        let (from, to, merged_run) = (from.address, spare.array.address, run * MERGED_RUNS);
        launch!(gpu, "embedding", "merge_keys", grid, *lookup, from, to, run, merged_run)?;
        swap(&mut keys, &mut spare);
    }
    Ok(keys)
}

pub(super) fn scatter_add_rows(
    gpu: &Cuda,
    [rows, ids, table]: [CudaView; 3],
    first_id: u32,
) -> Result<()> {
    let (lookup, [table, terms]) = Lookup::new(gpu, [table, ids, rows], first_id)?;
    let (count, width) = (lookup.rows, lookup.packs * lookup.lanes as usize);
    ensure!(u32::try_from(count).is_ok(), "scatter_add_rows", "{count} rows are more than 2³²");
    let scratch = [
        sorted_keys(gpu, &lookup)?,
        gpu.scratch(DType::U32, 2 * count)?,
        gpu.scratch(DType::F32, 2 * count.div_ceil(FAN) * width)?,
    ];
    let [keys, repeats, partials] = scratch.each_ref().map(|part| part.array.address);
    launch!(gpu, "embedding", "count_repeats", Grid::items(count), count, keys, repeats)?;
    powers_below(FAN, count).try_for_each(|span| {
        let tree = Tree { keys, repeats, partials, span };
        launch!(gpu, "embedding", "scatter_add_rows", lookup.grid(), lookup, tree, terms, table)
    })
}
