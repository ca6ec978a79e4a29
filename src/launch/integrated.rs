//! Whether `--device auto` takes a GPU that is not a card of its own: many are slower than the CPU.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::speed::product_flops;
use crate::accel::wgpu::adapters::Adapter;
use crate::accel::wgpu::budget::Sharers;
use crate::accel::{Accelerator, Cpu, Wgpu, cache};
use crate::{DType, Device, Result};

/// How long a rank waits for another's timing, before it takes that rank to be stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Of f32 matrix products, which take most of a step's time.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
struct Speeds {
    gpu_flops: f64,
    cpu_flops: f64,
}

/// `None` if `adapter` is the better choice. A process gets the same answer at every call.
pub(super) fn why_the_cpu_is_better(adapter: &Adapter) -> Option<String> {
    static SPEEDS: OnceLock<Result<Speeds>> = OnceLock::new();
    if adapter.has_own_memory() {
        return None;
    }
    match SPEEDS.get_or_init(|| speeds_of(adapter)) {
        Ok(Speeds { gpu_flops, cpu_flops }) => (gpu_flops < cpu_flops).then(|| {
            let (gpu, cpu) = (gpu_flops / 1e9, cpu_flops / 1e9);
            format!("{adapter} multiplies matrices more slowly ({gpu:.0} against {cpu:.0} GFLOP/s)")
        }),
        Err(error) => Some(format!("{adapter} could not be timed ({error})")),
    }
}

/// Makes the next choice time the devices again.
#[cfg(feature = "cli")]
pub(crate) fn forget_speeds() {
    if let Some(folder) = speeds_folder() {
        fs::remove_dir_all(folder).ok();
    }
}

fn speeds_folder() -> Option<PathBuf> {
    Some(cache::folder()?.join("speeds"))
}

fn speeds_of(adapter: &Adapter) -> Result<Speeds> {
    let cpu = Cpu::new()?;
    let version = env!("CARGO_PKG_VERSION");
    let machine = format!("{version} {adapter} {} {}", adapter.details(), cpu.name());
    let measure = || {
        let gpu = Wgpu::open_shared(adapter, Sharers::ALONE)?;
        Ok(Speeds {
            gpu_flops: product_flops(&Device::new(gpu), DType::F32)?,
            cpu_flops: product_flops(&Device::new(cpu), DType::F32)?,
        })
    };
    let name = format!("{:08x}.json", crc32fast::hash(machine.as_bytes()));
    match speeds_folder() {
        Some(folder) => cached(&folder.join(name), measure),
        None => measure(),
    }
}

/// Ranks that start together take turns, so that one times the devices and the rest agree with it.
fn cached(path: &Path, measure: impl FnOnce() -> Result<Speeds>) -> Result<Speeds> {
    let _turn = wait_for_turn(&path.with_extension("lock"));
    if let Some(kept) = fs::read(path).ok().and_then(|json| serde_json::from_slice(&json).ok()) {
        return Ok(kept);
    }
    let speeds = measure()?;
    cache::write(path, serde_json::json!(speeds).to_string());
    Ok(speeds)
}

/// The turn lasts while the file is open. Without one, timings may only disturb each other.
fn wait_for_turn(path: &Path) -> Option<File> {
    fs::create_dir_all(path.parent()?).ok()?;
    let file = File::options().append(true).read(true).create(true).open(path).ok()?;
    let start = Instant::now();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < LONGEST_WAIT
    {
        std::thread::sleep(Duration::from_millis(20));
    }
    Some(file)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[test]
    fn of_ranks_that_start_together_one_measures_and_all_agree() {
        let folder = tempfile::tempdir().unwrap();
        let (path, timings) = (folder.path().join("new/speeds.json"), AtomicU32::new(0));
        let measure = || {
            let count = timings.fetch_add(1, Ordering::Relaxed) + 1;
            std::thread::sleep(Duration::from_millis(100));
            Ok(Speeds { gpu_flops: count.into(), cpu_flops: 1.5 })
        };
        let seen = std::thread::scope(|scope| {
            let ranks = [(); 3].map(|()| scope.spawn(|| cached(&path, measure).unwrap()));
            ranks.map(|rank| rank.join().unwrap())
        });
        assert_eq!(seen, [Speeds { gpu_flops: 1.0, cpu_flops: 1.5 }; 3]);

        fs::write(&path, "{\"gpu_fl").unwrap();
        assert_eq!(cached(&path, measure).unwrap().gpu_flops, 2.0);
    }
}
