//! Which products take cooperative matrices, and in which tile.

mod blocks;
pub(super) mod tile;
pub(super) mod trial;
pub(super) mod variant;

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;

pub(in crate::accel::wgpu) use blocks::multiply_blocks;
use tile::CooperativeTile;
use variant::Variant;

use super::offer::{Factor, Matrices};
use super::{Policy, verdict};
use crate::Result;
use crate::accel::DType;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::adapters::Adapter;
use crate::accel::wgpu::matmul::product::Product;
use crate::accel::wgpu::matmul::tuning::{THIN_SIDE, UNTUNED_WORK};

/// With fewer tiles a GPU has idle cores, so a smaller tile is taken.
const ENOUGH_TILES: usize = 64;

/// Among the tiles for one type of factor.
pub(super) struct Choice {
    /// Those that the adapter can run, the smallest first.
    tiles: Vec<CooperativeTile>,
    /// The tile for large products, or `None` if the plain kernel stays.
    winner: OnceCell<Option<CooperativeTile>>,
    /// Whether each variant gave the plain kernel's results.
    matches: RefCell<HashMap<Variant, bool>>,
}

impl Choice {
    pub fn new(adapter: &Adapter, matrices: Option<Matrices>) -> Self {
        let most_bytes = adapter.raw.limits().max_compute_workgroup_storage_size as usize;
        let tiles = matrices.into_iter().flat_map(CooperativeTile::all_of);
        let tiles = tiles.filter(|tile| tile.workgroup_bytes() <= most_bytes).collect();
        Self { tiles, winner: OnceCell::new(), matches: RefCell::default() }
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
        let all_match =
            || are_right(gpu, self.tiles.iter().flat_map(|&tile| Variant::common(tile)));
        if gpu.cooperative.policy == Policy::Always {
            return Ok(if all_match()? { self.tiles.last().copied() } else { None });
        }
        let shaders = Vec::from_iter(self.tiles.iter().map(|tile| tile.shader()));
        let race = || trial::race(gpu, &self.tiles);
        verdict::kept_winner(gpu, &self.tiles, &shaders, all_match, race)
    }
}

/// Those that products with such factors take.
pub(super) fn matrices(gpu: &Wgpu, factor: Factor) -> Result<Option<Matrices>> {
    Ok(gpu.cooperative.products[factor as usize].winner(gpu)?.map(|tile| tile.matrices))
}

/// Whether all `variants` give the plain kernel's results. Each is tried once in a process.
fn are_right(gpu: &Wgpu, variants: impl IntoIterator<Item = Variant>) -> Result<bool> {
    for variant in variants {
        let matches = &gpu.cooperative.products[variant.tile.matrices.factor as usize].matches;
        let known = matches.borrow().get(&variant).copied();
        let check = || verdict::matched(gpu, variant, trial::first_difference(gpu, variant));
        // Running out of memory is an error here: other ranks may count on this one's choice.
        let is_right = known.map_or_else(|| verdict::aside(gpu, check), Ok)?;
        matches.borrow_mut().insert(variant, is_right);
        if !is_right {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The tile for one dispatch of dense operands. `None` if the plain kernel must take it.
pub(in crate::accel::wgpu) fn tile_for(
    gpu: &Wgpu,
    product: &Product,
) -> Result<Option<CooperativeTile>> {
    let dtypes = [product.a.dtype, product.b.dtype];
    // A trial's values are fractions, which integers do not hold.
    if dtypes.contains(&DType::U32) || product.out.dtype == DType::U32 {
        return Ok(None);
    }
    let Some(tile) = fastest_tile(gpu, dtypes, product.shape())? else { return Ok(None) };
    Ok(are_right(gpu, [Variant::of(tile, product, None)])?.then_some(tile))
}

/// For a product of `dtypes`, and of this batch, rows, columns and depth. The variant that the
/// product needs may not have been checked yet.
fn fastest_tile(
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
