//! Whether `--device auto` takes a GPU that is not a card of its own: many are slower than the CPU.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use gradmesh_comms::notice;
use serde::{Deserialize, Serialize};

use super::speed::product_flops;
use crate::accel::wgpu::adapters::Adapter;
use crate::accel::wgpu::budget::Sharers;
use crate::accel::{Accelerator, Cpu, Wgpu, cache, machine_id};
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
    let speeds = SPEEDS.get_or_init(|| match speeds_file(adapter) {
        Some(path) => cached(&path, || measure(adapter)),
        None => measure(adapter),
    });
    objection(speeds).map(|objection| format!("the GPU ({adapter}) {objection}"))
}

/// What speaks against the GPU, as the end of a sentence about it.
fn objection(speeds: &Result<Speeds>) -> Option<String> {
    match speeds {
        Ok(Speeds { gpu_flops, cpu_flops }) => (gpu_flops < cpu_flops).then(|| {
            let (gpu, cpu) = (gpu_flops / 1e9, cpu_flops / 1e9);
            format!(
                "multiplies matrices more slowly ({gpu:.1} against {cpu:.1} GFLOP/s); --device wgpu \
                 takes it anyway"
            )
        }),
        Err(error) => Some(format!("could not be timed: {error}")),
    }
}

/// Makes the next choice time `adapter` again.
pub(crate) fn forget_speeds(adapter: &Adapter) {
    if let Some(path) = speeds_file(adapter) {
        fs::remove_file(path).ok();
    }
}

/// Machines may share a cache, and a rank may be bound to some of the cores.
fn speeds_file(adapter: &Adapter) -> Option<PathBuf> {
    let (version, cpu) = (env!("CARGO_PKG_VERSION"), Cpu::new().ok()?.name());
    let key = format!("{version} {} {adapter} {} {cpu}", machine_id(), adapter.details());
    Some(cache::folder()?.join(format!("speeds/{:08x}.json", crc32fast::hash(key.as_bytes()))))
}

fn measure(adapter: &Adapter) -> Result<Speeds> {
    // A slow GPU's first products also tune its tiles, which takes a while.
    notice::note(&format!("note: timing {adapter} against the CPU, to choose the faster"));
    let gpu = Wgpu::open_shared(adapter, Sharers::ALONE)?;
    Ok(Speeds {
        gpu_flops: product_flops(&Device::new(gpu), DType::F32)?,
        cpu_flops: product_flops(&Device::new(Cpu::new()?), DType::F32)?,
    })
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
    use crate::Error;

    #[test]
    fn only_a_gpu_that_is_slower_or_fails_is_passed_over() {
        let against = |gpu_flops| objection(&Ok(Speeds { gpu_flops, cpu_flops: 2e11 }));
        assert_eq!(against(3e11), None);
        assert!(against(1e11).unwrap().contains("(100.0 against 200.0 GFLOP/s); --device wgpu"));
        let failed = objection(&Err(Error::Device("it is lost".into())));
        assert_eq!(failed.unwrap(), "could not be timed: it is lost");
    }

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
