//! How the fused kernels' work is cut into blocks, and in which order those start.

use std::cmp::Reverse;

use super::variant::{Pass, Variant};
use crate::Result;
use crate::accel::cuda::attention::Sizes;
use crate::accel::cuda::operand::Argument;
use crate::accel::cuda::{Cuda, CudaBuffer};
use crate::accel::{Accelerator, SampleBounds};

/// The bytes that the running blocks may stream, so that all but the first find them in L2.
const SECTION_BYTES: usize = 16 << 20;
/// Somewhat more than the largest cards run at once. It is no property of the card, so that sums
/// are added in the same order on all.
const ENOUGH_BLOCKS: usize = 384;

/// `Schedule` of `problem.cuh`.
#[repr(C)]
pub(super) struct Schedule {
    sample_tiles: u64,
    tiles: u32,
    units_per_entry: u32,
    units_per_section: u32,
}

impl Argument for Schedule {}

/// How one pass divides one problem.
#[derive(Clone, Copy)]
pub(super) struct Division {
    pass: Pass,
    sizes: Sizes,
    block_rows: usize,
    /// Of each unit.
    tiles: usize,
    /// The query heads that one block takes.
    pub heads_per_block: usize,
}

impl Division {
    pub fn new(variant: Variant, pass: Pass, sizes: Sizes, samples: Option<&SampleBounds>) -> Self {
        let block_rows = variant.block_rows(pass);
        let rows = if pass == Pass::KeyGradients { sizes.keys } else { sizes.queries };
        let tiles = match samples {
            Some(samples) => samples.ranges().map(|sample| sample.len().div_ceil(block_rows)).sum(),
            None => rows.div_ceil(block_rows),
        };
        let heads_per_block = if pass == Pass::KeyGradients {
            let parts = ENOUGH_BLOCKS.div_ceil(sizes.batch * sizes.kv_heads * tiles);
            (sizes.heads / sizes.kv_heads).div_ceil(parts)
        } else {
            1
        };
        Self { pass, sizes, block_rows, tiles, heads_per_block }
    }

    /// As for a problem that fills a card: one block takes all query heads of a key head.
    pub fn with_whole_groups(self) -> Self {
        Self { heads_per_block: self.sizes.heads / self.sizes.kv_heads, ..self }
    }

    /// The units that share one key head.
    pub fn parts(&self) -> usize {
        (self.sizes.heads / self.sizes.kv_heads).div_ceil(self.heads_per_block)
    }

    pub fn blocks(&self) -> usize {
        self.sizes.batch * self.sizes.kv_heads * self.parts() * self.tiles
    }

    pub fn schedule(
        &self,
        gpu: &Cuda,
        samples: Option<&SampleBounds>,
        causal: bool,
    ) -> Result<Schedule> {
        let Sizes { batch, queries, keys, heads, kv_heads, width } = self.sizes;
        // Each key head streams rows of two operands in bf16.
        let streamed_rows =
            if self.pass == Pass::KeyGradients { queries * heads / kv_heads } else { keys };
        let most_kv_heads = (SECTION_BYTES / (4 * width * streamed_rows)).max(1);
        let sections = (batch * kv_heads).div_ceil(most_kv_heads);

        let order = TileOrder { pass: self.pass, block_rows: self.block_rows, causal };
        let mut tables = gpu.runtime.fused_attention.sample_tables.borrow_mut();
        let sample_tiles =
            samples.map(|samples| tables.address(gpu, samples, order)).transpose()?;
        Ok(Schedule {
            sample_tiles: sample_tiles.unwrap_or(0),
            tiles: self.tiles as u32,
            units_per_entry: (kv_heads * self.parts()) as u32,
            units_per_section: ((batch * kv_heads).div_ceil(sections) * self.parts()) as u32,
        })
    }
}

/// What decides a table of tiles, besides the samples.
#[derive(Clone, Copy, PartialEq)]
struct TileOrder {
    pass: Pass,
    block_rows: usize,
    causal: bool,
}

impl TileOrder {
    /// A `SampleTile` of `problem.cuh` for each block of a unit, those with most columns first.
    fn tiles(self, samples: &SampleBounds) -> Vec<[u32; 4]> {
        let mut tiles = Vec::new();
        for (sample, tokens) in samples.ranges().enumerate() {
            for first_row in (0..tokens.len()).step_by(self.block_rows) {
                tiles.push([sample, tokens.start, tokens.len(), first_row].map(|n| n as u32));
            }
        }
        let columns = |&[_, _, len, first_row]: &[u32; 4]| match (self.causal, self.pass) {
            (false, _) => len,
            (true, Pass::KeyGradients) => len - first_row,
            (true, _) => len.min(first_row + self.block_rows as u32),
        };
        tiles.sort_by_key(|tile| Reverse(columns(tile)));
        tiles
    }
}

/// The tables of the latest samples, on the device. Every layer of a model reads the same ones.
#[derive(Default)]
pub(super) struct SampleTables {
    samples: Option<SampleBounds>,
    tables: Vec<(TileOrder, CudaBuffer)>,
}

impl SampleTables {
    fn address(&mut self, gpu: &Cuda, samples: &SampleBounds, order: TileOrder) -> Result<u64> {
        if self.samples.as_ref() != Some(samples) {
            *self = Self { samples: Some(samples.clone()), tables: Vec::new() };
        }
        if let Some((_, table)) = self.tables.iter().find(|(known, _)| *known == order) {
            return Ok(table.address());
        }
        let tiles = order.tiles(samples);
        let table = gpu.allocate(size_of_val(&tiles[..]))?;
        gpu.write(&table, 0, bytemuck::cast_slice(tiles.as_flattened()))?;
        let address = table.address();
        self.tables.push((order, table));
        Ok(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_key_heads_are_shared_among_enough_blocks_in_bounded_scratch() {
        let variant = Variant { width: 128, soft_cap: false, dropout: false };
        let divide = |batch, keys| {
            let sizes = Sizes { batch, queries: keys, keys, heads: 14, kv_heads: 2, width: 128 };
            Division::new(variant, Pass::KeyGradients, sizes, None)
        };
        assert_eq!(
            [divide(1, 512), divide(1, 4096), divide(8, 4096)].map(|d| d.parts()),
            [7, 3, 1]
        );
        for division in (1..100).map(|tiles| divide(2, 64 * tiles)) {
            assert!(division.parts() == 1 || division.blocks() < 2 * ENOUGH_BLOCKS);
        }
    }

    #[test]
    fn the_tiles_with_most_work_come_first() {
        let samples = SampleBounds::from_lengths([70, 200]).unwrap();
        let order = |pass| {
            let tiles = TileOrder { pass, block_rows: 128, causal: true }.tiles(&samples);
            Vec::from_iter(tiles.into_iter().map(|[sample, _, _, first_row]| [sample, first_row]))
        };
        assert_eq!(order(Pass::Forward), [[1, 128], [1, 0], [0, 0]]);
        assert_eq!(order(Pass::KeyGradients), [[1, 0], [1, 128], [0, 0]]);
    }
}
