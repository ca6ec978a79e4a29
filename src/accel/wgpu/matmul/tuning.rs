//! Chooses tiles by timing them on the adapter, once, and keeps the choice on disk.

use std::cell::Cell;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use super::product::Product;
use super::tiles::{TILES, Tile};
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::cooperative::verdict;
use crate::accel::wgpu::operand::Operand;
use crate::accel::wgpu::source::Shader;
use crate::accel::{Accelerator, DType, cache};
use crate::{Error, Result};

/// Up to this many multiplications, a product takes the first tile and starts no timing.
pub(in crate::accel::wgpu) const UNTUNED_WORK: usize = 1 << 24;
/// A product is thin if its rows or its columns are at most so many.
pub(in crate::accel::wgpu) const THIN_SIDE: usize = 32;
/// The results that a tile must share with the first one.
const COMPARED_BYTES: usize = 16 << 10;

/// Products that share a tile.
struct Class {
    name: &'static str,
    /// The rows, columns and depth to time on a GPU, and on a software driver.
    trials: [[usize; 3]; 2],
}

const CLASSES: [Class; 3] = [
    Class { name: "thin", trials: [[16, 4096, 512], [16, 2048, 128]] },
    Class { name: "medium", trials: [[512, 512, 512], [256, 256, 128]] },
    Class { name: "large", trials: [[2048, 2048, 256], [512, 512, 64]] },
];

fn class_of(product: &Product) -> usize {
    let [batch, rows, columns, _] = product.shape();
    match rows.min(columns) {
        ..=THIN_SIDE => 0,
        side if side < 128 || batch * rows * columns < 1 << 20 => 1,
        _ => 2,
    }
}

/// A tile for each class.
type Choice = [Tile; CLASSES.len()];

pub(in crate::accel::wgpu) struct Tuner {
    pub forced: Option<Tile>,
    folder: Option<PathBuf>,
    choice: Cell<Option<Choice>>,
}

impl Tuner {
    /// `forced` names a tile for every product.
    pub fn new(forced: Option<&str>) -> Result<Self> {
        let named = |name| {
            let unknown = || Error::invalid("wgpu", format!("there is no tile {name:?}"));
            Tile::named(name).ok_or_else(unknown)
        };
        let forced = forced.map(named).transpose()?;
        Ok(Self { forced, folder: cache::folder(), choice: Cell::new(None) })
    }

    /// The first call that needs a timing makes all of them, so that no later step does.
    pub fn tile_for(&self, gpu: &Wgpu, product: &Product) -> Result<Tile> {
        let [_, rows, columns, _] = product.shape();
        if product.work() <= UNTUNED_WORK || rows.min(columns) <= 4 {
            return Ok(TILES[0]);
        }
        let choice = self.choice.get().map_or_else(|| self.choose(gpu), Ok)?;
        self.choice.set(Some(choice));
        Ok(choice[class_of(product)])
    }

    fn choose(&self, gpu: &Wgpu) -> Result<Choice> {
        let file = self.file(gpu, "tiles", &TILES.map(Tile::shader));
        if let Some(known) = file.as_ref().and_then(|file| parse(&fs::read_to_string(file).ok()?)) {
            tracing::debug!(tiles = ?known.map(|tile| tile.name), "using the cached tiles");
            return Ok(known);
        }
        match (verdict::aside(gpu, || time_classes(gpu)), file) {
            // The product itself may still fit.
            (Err(Error::OutOfMemory { .. }), _) => Ok([TILES[1]; CLASSES.len()]),
            (Ok(choice), Some(file)) => {
                let line =
                    |(class, tile): (&Class, Tile)| format!("{}: {}\n", class.name, tile.name);
                cache::write(&file, CLASSES.iter().zip(choice).map(line).collect::<String>());
                Ok(choice)
            }
            (timed, _) => timed,
        }
    }

    /// Where a choice among `shaders` is kept. Another adapter or driver has another file.
    pub fn file(&self, gpu: &Wgpu, kind: &str, shaders: &[Shader]) -> Option<PathBuf> {
        let (info, mut hasher) = (&gpu.adapter.info, DefaultHasher::new());
        (&info.name, info.vendor, info.device, info.backend).hash(&mut hasher);
        let texts = Vec::from_iter(shaders.iter().flat_map(|shader| shader.with_includes()));
        (&info.driver, &info.driver_info, env!("CARGO_PKG_VERSION"), texts).hash(&mut hasher);
        Some(self.folder.as_ref()?.join(format!("wgpu-{kind}-{:016x}.txt", hasher.finish())))
    }
}

fn parse(text: &str) -> Option<Choice> {
    let tiles = CLASSES
        .iter()
        .zip(text.lines())
        .map(|(class, line)| Tile::named(line.strip_prefix(class.name)?.strip_prefix(": ")?));
    tiles.collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn time_classes(gpu: &Wgpu) -> Result<Choice> {
    let mut choice = [TILES[0]; CLASSES.len()];
    for (tile, class) in choice.iter_mut().zip(&CLASSES) {
        let [rows, columns, depth] = class.trials[usize::from(gpu.adapter.is_software())];
        let (a, b) = (noise(gpu, [1, rows, depth])?, noise(gpu, [1, columns, depth])?);
        let out = gpu.scratch(DType::F32, &[1, rows, columns])?;
        let parts = Product { a, b, out, accumulate: false }.parts(gpu)?;
        let run = |rival: Option<Tile>| multiply(gpu, rival.unwrap_or(TILES[0]), &parts);
        // Plain tiles give the same bits, so any gain counts.
        let winner = verdict::race(gpu, &rivals_of_first_tile(gpu, &parts)?, 1.0, run)?;
        *tile = winner.unwrap_or(TILES[0]);
        tracing::info!(class = class.name, tile = tile.name, "tuned the matrix product");
    }
    Ok(choice)
}

/// Values whose sums show the order of adding.
fn noise(gpu: &Wgpu, shape: [usize; 3]) -> Result<Operand> {
    let operand = gpu.scratch(DType::F32, &shape)?;
    let value = |index: usize| (index as u32).wrapping_mul(0x9e37_79b9) as i32 as f32 / 2e9;
    let values: Vec<_> = (0..operand.numel()).map(value).collect();
    gpu.write(&operand.buffer, 0, bytemuck::cast_slice(&values))?;
    Ok(operand)
}

fn multiply(gpu: &Wgpu, tile: Tile, parts: &[Product]) -> Result<()> {
    parts.iter().try_for_each(|part| tile.multiply(gpu, part))
}

/// The other tiles that compile and give the first one's bits. A driver may reorder a tile's sums.
fn rivals_of_first_tile(gpu: &Wgpu, parts: &[Product]) -> Result<Vec<Tile>> {
    let results_of = |tile: Tile| -> Result<Vec<u8>> {
        let mut results = vec![0; COMPARED_BYTES];
        gpu.fill(0.0, parts[0].out.view())?;
        multiply(gpu, tile, parts)?;
        gpu.read(&parts[0].out.buffer, 0, &mut results)?;
        Ok(results)
    };
    let (expected, mut rivals) = (results_of(TILES[0])?, Vec::new());
    let suits_adapter = |tile: &Tile| tile.fits_registers() || gpu.adapter.is_software();
    for tile in TILES.into_iter().skip(1).filter(suits_adapter) {
        match results_of(tile) {
            Ok(results) => rivals.extend((results == expected).then_some(tile)),
            // Unless the device has failed, its compiler has only refused this tile.
            Err(_) => gpu.synchronize()?,
        }
    }
    Ok(rivals)
}

impl Wgpu {
    /// The names that [`WgpuRestrictions::tile`](crate::accel::WgpuRestrictions::tile) takes.
    #[doc(hidden)]
    pub fn tile_names() -> Vec<&'static str> {
        TILES.map(|tile| tile.name).into()
    }

    /// Keeps the choice of tiles in `folder`, and not in the user's cache.
    #[doc(hidden)]
    pub fn with_cache_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.tuner.folder = Some(folder.into());
        self
    }
}
