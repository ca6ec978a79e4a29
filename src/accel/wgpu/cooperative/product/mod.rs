//! Which products take cooperative matrices, and in which tile.

mod blocks;
pub(super) mod tile;
pub(super) mod trial;

use std::cell::OnceCell;

pub(in crate::accel::wgpu) use blocks::multiply_blocks;
use tile::CooperativeTile;

use super::offer::{Factor, Matrices};
use super::{Policy, verdict};
use crate::Result;
use crate::accel::DType;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::adapters::Adapter;
use crate::accel::wgpu::matmul::tuning::{THIN_SIDE, UNTUNED_WORK};

/// With fewer tiles a GPU has idle cores, so a smaller tile is taken.
const ENOUGH_TILES: usize = 64;

/// Among the tiles for one type of factor.
pub(super) struct Choice {
    /// Those that the adapter can run, the smallest first.
    tiles: Vec<CooperativeTile>,
    /// The tile for large products, or `None` if the plain kernel stays.
    winner: OnceCell<Option<CooperativeTile>>,
}

impl Choice {
    pub fn new(adapter: &Adapter, matrices: Option<Matrices>) -> Self {
        let most_bytes = adapter.raw.limits().max_compute_workgroup_storage_size as usize;
        let tiles = matrices.into_iter().flat_map(CooperativeTile::all_of);
        let tiles = tiles.filter(|tile| tile.workgroup_bytes() <= most_bytes).collect();
        Self { tiles, winner: OnceCell::new() }
    }

    pub fn has_tiles(&self) -> bool {
        !self.tiles.is_empty()
    }

    fn winner(&self, gpu: &Wgpu) -> Result<Option<CooperativeTile>> {
        if self.has_tiles() && self.winner.get().is_none() {
            let winner = verdict::choose(gpu, || self.try_tiles(gpu))?;
            self.winner.get_or_init(|| winner);
        }
        Ok(self.winner.get().copied().flatten())
    }

    fn try_tiles(&self, gpu: &Wgpu) -> Result<Option<CooperativeTile>> {
        let all_match = || {
            for &tile in &self.tiles {
                if !verdict::matched(gpu, tile, trial::first_difference(gpu, tile))? {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        if gpu.cooperative.policy == Policy::Always {
            return Ok(if all_match()? { self.tiles.last().copied() } else { None });
        }
        let shaders = Vec::from_iter(self.tiles.iter().map(|tile| tile.shader().text));
        let race = || trial::race(gpu, &self.tiles);
        verdict::kept_winner(gpu, &self.tiles, &shaders, all_match, race)
    }
}

/// Those that products with such factors take.
pub(super) fn matrices(gpu: &Wgpu, factor: Factor) -> Result<Option<Matrices>> {
    Ok(gpu.cooperative.products[factor as usize].winner(gpu)?.map(|tile| tile.matrices))
}

/// The tile for a product of `dtypes`, and of this batch, rows, columns and depth.
pub(in crate::accel::wgpu) fn tile_for(
    gpu: &Wgpu,
    dtypes: [DType; 2],
    shape @ [batch, rows, columns, _]: [usize; 4],
) -> Result<Option<CooperativeTile>> {
    // A thin product is bound by memory, and finding the scales would read it twice.
    let work = shape.into_iter().fold(1, usize::saturating_mul);
    let suits = work > UNTUNED_WORK && rows.min(columns) > THIN_SIDE;
    if gpu.tuner.forced.is_some() || !suits && gpu.cooperative.policy != Policy::Always {
        return Ok(None);
    }
    let choice = &gpu.cooperative.products[Factor::for_operands(dtypes) as usize];
    Ok(choice.winner(gpu)?.map(|tile| {
        let tiles = batch * rows.div_ceil(tile.side()) * columns.div_ceil(tile.side());
        if tiles < ENOUGH_TILES { choice.tiles[0] } else { tile }
    }))
}
