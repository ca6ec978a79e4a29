//! Products on cooperative matrices: which take them, and whether an adapter's have earned trust.

mod blocks;
mod offer;
mod testing;
mod tile;
mod trial;

use std::cell::OnceCell;
use std::io::Write;
use std::{env, fs};

pub(in crate::accel::wgpu) use blocks::multiply_blocks;
pub(in crate::accel::wgpu) use offer::describe_matrices;
use offer::{Factor, Matrices};
use tile::CooperativeTile;
use wgpu::Features;

use super::tuning::{THIN_SIDE, UNTUNED_WORK};
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::adapters::Adapter;
use crate::accel::wgpu::memory::lock;
use crate::accel::{Accelerator, DType, cache};
use crate::{Error, Result};

const VARIABLE: &str = "GRADMESH_COOPERATIVE_MATRICES";
/// With fewer tiles a GPU has idle cores, so a smaller tile is taken.
const ENOUGH_TILES: usize = 64;
/// In the cache, for an adapter whose plain kernel won.
const PLAIN: &str = "plain";

#[derive(Clone, Copy, PartialEq)]
enum Policy {
    Off,
    IfFaster,
    Always,
}

impl Policy {
    fn from_environment() -> Result<Self> {
        match env::var_os(VARIABLE).unwrap_or_default() {
            value if value.is_empty() || value == "auto" => Ok(Self::IfFaster),
            value if value == "off" => Ok(Self::Off),
            value if value == "always" => Ok(Self::Always),
            value => Err(Error::Input(format!("{VARIABLE} is {value:?}; use auto, always or off"))),
        }
    }
}

/// What a device keeps for cooperative matrices.
pub(in crate::accel::wgpu) struct Cooperative {
    policy: Policy,
    /// For each [`Factor`], the tiles that the adapter can run, the smallest first.
    offered: [Vec<CooperativeTile>; 2],
    /// For each [`Factor`], the tile for large products, or `None` if the plain kernel stays.
    chosen: [OnceCell<Option<CooperativeTile>>; 2],
}

impl Cooperative {
    /// For a device that may have the `allowed` features.
    pub fn new(adapter: &Adapter, allowed: Features) -> Result<Self> {
        let policy = Policy::from_environment()?;
        let is_allowed = policy != Policy::Off && allowed.contains(Matrices::FEATURES);
        let most_bytes = adapter.raw.limits().max_compute_workgroup_storage_size as usize;
        let offered = Factor::ALL.map(|factor| {
            let matrices = Matrices::offered(adapter, factor).filter(|_| is_allowed);
            let tiles = matrices.into_iter().flat_map(CooperativeTile::all_of);
            Vec::from_iter(tiles.filter(|tile| tile.workgroup_bytes() <= most_bytes))
        });
        Ok(Self { policy, offered, chosen: Default::default() })
    }

    /// Those that the device must be opened with.
    pub fn features(&self) -> Features {
        if self.offered.iter().all(Vec::is_empty) { Features::empty() } else { Matrices::FEATURES }
    }

    /// The matrices that products take, in words. Ranks that differ in this round differently, so
    /// the choice is made now if it is still open.
    pub fn in_use(&self, gpu: &Wgpu) -> String {
        // A device's failure comes back from its next call.
        let tiles = Factor::ALL.into_iter().filter_map(|factor| self.choice(gpu, factor).ok()?);
        format!("products on {}", offer::listed(tiles.map(|tile| tile.matrices)))
    }

    /// The tile for a product of `dtypes` and of this batch, rows, columns and depth.
    pub(super) fn tile_for(
        &self,
        gpu: &Wgpu,
        dtypes: [DType; 2],
        shape @ [batch, rows, columns, _]: [usize; 4],
    ) -> Result<Option<CooperativeTile>> {
        // A thin product is bound by memory, and finding the scales would read it twice.
        let work = shape.into_iter().fold(1, usize::saturating_mul);
        let suits = work > UNTUNED_WORK && rows.min(columns) > THIN_SIDE;
        if gpu.tuner.forced.is_some() || !suits && self.policy != Policy::Always {
            return Ok(None);
        }
        let factor = Factor::for_operands(dtypes);
        Ok(self.choice(gpu, factor)?.map(|tile| {
            let tiles = batch * rows.div_ceil(tile.side()) * columns.div_ceil(tile.side());
            if tiles < ENOUGH_TILES { self.offered[factor as usize][0] } else { tile }
        }))
    }

    fn choice(&self, gpu: &Wgpu, factor: Factor) -> Result<Option<CooperativeTile>> {
        let (tiles, chosen) = (&self.offered[factor as usize], &self.chosen[factor as usize]);
        if tiles.is_empty() {
            return Ok(None);
        }
        if let Some(&known) = chosen.get() {
            return Ok(known);
        }
        let peak_bytes = gpu.memory().peak_bytes;
        let outcome = self.choose(gpu, tiles);
        lock(&gpu.memory.pool).stats.peak_bytes = peak_bytes;
        let tile = match outcome {
            // The product itself may still fit.
            Err(Error::OutOfMemory { .. }) => None,
            other => other?,
        };
        Ok(*chosen.get_or_init(|| tile))
    }

    /// A fault is never cached, so that each run warns of it.
    fn choose(&self, gpu: &Wgpu, tiles: &[CooperativeTile]) -> Result<Option<CooperativeTile>> {
        if self.policy == Policy::Always {
            return Ok(if all_match(gpu, tiles)? { tiles.last().copied() } else { None });
        }
        let texts = Vec::from_iter(tiles.iter().map(|tile| tile.shader.text));
        let file = gpu.tuner.file(gpu, "matrices", texts);
        let line = |choice: Option<CooperativeTile>| {
            choice.map_or(PLAIN.into(), |tile| tile.to_string()) + "\n"
        };
        let kept = file.as_ref().and_then(|file| fs::read_to_string(file).ok());
        let mut choices = tiles.iter().copied().map(Some).chain([None]);
        if let Some(known) = choices.find(|&choice| Some(line(choice)) == kept) {
            return Ok(known);
        }
        if !all_match(gpu, tiles)? {
            return Ok(None);
        }
        let winner = trial::winner(gpu, tiles)?;
        if let Some(file) = file {
            cache::write(&file, line(winner));
        }
        Ok(winner)
    }
}

/// Warns if one of `tiles` does not build, or does not give the plain kernel's results.
fn all_match(gpu: &Wgpu, tiles: &[CooperativeTile]) -> Result<bool> {
    for &tile in tiles {
        let problem = match trial::first_difference(gpu, tile) {
            Ok(None) => continue,
            Ok(Some(difference)) => difference,
            Err(Error::Device(refusal)) => refusal,
            Err(other) => return Err(other),
        };
        // After a failure of the device itself, there is nothing to fall back on.
        gpu.synchronize().map_err(|failure| {
            Error::Device(format!("{failure}, while trying {tile}; {VARIABLE}=off avoids them"))
        })?;
        let warning = format!(
            "warning: cooperative matrices of {} are turned off on {}: {problem}. Products run on \
             the plain kernel, which is right but may be slower. Please report this.\n",
            tile.matrices, gpu.adapter
        );
        std::io::stderr().write_all(warning.as_bytes()).ok();
        return Ok(false);
    }
    Ok(true)
}
