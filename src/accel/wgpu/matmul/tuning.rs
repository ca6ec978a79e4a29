//! Chooses tiles by timing them on the adapter, once, and keeps the choice on disk.

use std::cell::Cell;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::product::Product;
use super::tiles::{TILES, Tile};
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::memory::lock;
use crate::accel::wgpu::operand::Operand;
use crate::accel::{Accelerator, DType, cache};
use crate::{Error, Result};

/// Up to this many multiplications, a product takes the first tile and starts no timing.
pub(in crate::accel::wgpu) const UNTUNED_WORK: usize = 1 << 24;
/// Long beside a submit and a wait.
const LEAST_TIMING: Duration = Duration::from_millis(2);
/// A product is thin if its rows or its columns are at most so many.
pub(in crate::accel::wgpu) const THIN_SIDE: usize = 32;
const ROUNDS: usize = 3;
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
        let file = self.file(gpu, "tiles", TILES.map(|tile| tile.shader().text));
        if let Some(known) = file.as_ref().and_then(|file| parse(&fs::read_to_string(file).ok()?)) {
            return Ok(known);
        }
        let peak_bytes = gpu.memory().peak_bytes;
        let timed = time_classes(gpu);
        lock(&gpu.memory.pool).stats.peak_bytes = peak_bytes;
        match (timed, file) {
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
    pub fn file(&self, gpu: &Wgpu, kind: &str, shaders: impl Hash) -> Option<PathBuf> {
        let (info, mut hasher) = (&gpu.adapter.info, DefaultHasher::new());
        (&info.name, info.vendor, info.device, info.backend).hash(&mut hasher);
        (&info.driver, &info.driver_info, env!("CARGO_PKG_VERSION"), shaders).hash(&mut hasher);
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
        *tile = fastest(gpu, &Product { a, b, out, accumulate: false }.parts(gpu)?)?;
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

fn fastest(gpu: &Wgpu, parts: &[Product]) -> Result<Tile> {
    let run = |tile: Tile, times: u32| -> Result<Duration> {
        let start = Instant::now();
        (0..times).flat_map(|_| parts).try_for_each(|part| tile.multiply(gpu, part))?;
        gpu.synchronize()?;
        Ok(start.elapsed())
    };
    // The first run compiles. A driver that reorders one tile's sums loses that tile.
    let (mut rivals, mut expected) = (Vec::new(), None);
    for tile in TILES.into_iter().filter(|tile| tile.fits_registers() || gpu.adapter.is_software())
    {
        let mut results = vec![0; COMPARED_BYTES];
        gpu.fill(0.0, parts[0].out.view())?;
        if run(tile, 1).is_err() && expected.is_some() {
            // Unless the device has failed, its compiler has only refused this tile.
            gpu.synchronize()?;
            continue;
        }
        gpu.read(&parts[0].out.buffer, 0, &mut results)?;
        if *expected.get_or_insert_with(|| results.clone()) == results {
            rivals.push((Duration::MAX, tile));
        }
    }
    let mut times = 1;
    while times < 64 && run(TILES[0], times)? < LEAST_TIMING {
        times *= 2;
    }
    // In turns, so that a rising clock or another program favours none.
    for _ in 0..ROUNDS {
        for (least, tile) in &mut rivals {
            *least = run(*tile, times)?.min(*least);
        }
        rivals.sort_by_key(|&(least, _)| least);
        rivals.truncate(rivals.len().div_ceil(2));
    }
    Ok(rivals[0].1)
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
