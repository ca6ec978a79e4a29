//! How a cooperative kernel earns its place: it gives the plain kernel's results, and beats it. The
//! plain tiles race each other in the same way.

use std::time::{Duration, Instant};
use std::{fmt, fs};

use gradmesh_comms::notice;

use super::VARIABLE;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::memory::lock;
use crate::accel::wgpu::source::Shader;
use crate::accel::{Accelerator, cache};
use crate::{Error, Result};

/// Long beside a submit and a wait.
const LEAST_TIMING: Duration = Duration::from_millis(10);
const ROUNDS: usize = 3;
/// The plain kernel stays unless it takes this many times as long. The two round differently, so
/// noise should not decide between them.
pub(super) const LEAST_GAIN: f64 = 1.2;
/// In the cache, where the plain kernel won.
const PLAIN: &str = "plain";

/// Runs `trial` with no trace in the peak of memory.
pub(in crate::accel::wgpu) fn aside<T>(gpu: &Wgpu, trial: impl FnOnce() -> T) -> T {
    let peak_bytes = gpu.memory().peak_bytes;
    let outcome = trial();
    lock(&gpu.memory.pool).stats.peak_bytes = peak_bytes;
    outcome
}

/// The winner that `trials` find [`aside`]. With no room for them, the plain kernel stays.
pub(super) fn choose<T>(
    gpu: &Wgpu,
    trials: impl FnOnce() -> Result<Option<T>>,
) -> Result<Option<T>> {
    match aside(gpu, trials) {
        Err(Error::OutOfMemory { .. }) => Ok(None),
        other => other,
    }
}

/// Whether a comparison of `kernel` with the plain one found no `difference`. If it found one, or if
/// the kernel did not build, it warns.
pub(super) fn matched(
    gpu: &Wgpu,
    kernel: impl fmt::Display,
    difference: Result<Option<String>>,
) -> Result<bool> {
    let problem = match difference {
        Ok(None) => return Ok(true),
        Ok(Some(difference)) => difference,
        Err(Error::Device(refusal)) => refusal,
        Err(other) => return Err(other),
    };
    // After a failure of the device itself, there is nothing to fall back on.
    gpu.synchronize().map_err(|failure| {
        Error::Device(format!("{failure}, while trying {kernel}; {VARIABLE}=off avoids it"))
    })?;
    gpu.cooperative.refusals.borrow_mut().push(format!("{kernel}: {problem}"));
    notice::warning(&format!(
        "{kernel} is turned off on {}: {problem}. The plain kernel runs instead, which is \
         right but may be slower. Please report this.",
        gpu.adapter
    ));
    Ok(false)
}

/// The fastest of `rivals`, if it is `least_gain` times as fast as the default kernel, which `run` is
/// given as `None`.
pub(in crate::accel::wgpu) fn race<T: Copy>(
    gpu: &Wgpu,
    rivals: &[T],
    least_gain: f64,
    run: impl Fn(Option<T>) -> Result<()>,
) -> Result<Option<T>> {
    let seconds_of = |rival| -> Result<f64> {
        let (start, mut runs) = (Instant::now(), 0);
        // Each wait covers as many runs as all before it.
        while start.elapsed() < LEAST_TIMING {
            let more = usize::max(runs, 1);
            (0..more).try_for_each(|_| run(rival))?;
            gpu.synchronize()?;
            runs += more;
        }
        Ok(start.elapsed().as_secs_f64() / runs as f64)
    };
    // In turns, so that a rising clock favours none. The first round also compiles.
    let mut best = (f64::INFINITY, None);
    for _ in 0..ROUNDS {
        for rival in rivals.iter().copied().map(Some).chain([None]) {
            let seconds = seconds_of(rival)? * if rival.is_some() { least_gain } else { 1.0 };
            if seconds < best.0 {
                best = (seconds, rival);
            }
        }
    }
    Ok(best.1)
}

/// The winner among `rivals` that the cache has for these `shaders`, or else that of `race`. They must
/// pass `check` in every process, since Metal does not tell when its compiler changes.
pub(super) fn kept_winner<T: Copy + fmt::Display>(
    gpu: &Wgpu,
    rivals: &[T],
    shaders: &[Shader],
    check: impl FnOnce() -> Result<bool>,
    race: impl FnOnce() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let line = |choice: Option<T>| choice.map_or(PLAIN.into(), |rival| rival.to_string()) + "\n";
    let file = gpu.tuner.file(gpu, "matrices", shaders);
    let kept = file.as_ref().and_then(|file| fs::read_to_string(file).ok());
    let mut choices = rivals.iter().copied().map(Some).chain([None]);
    let known = choices.find(|&choice| Some(line(choice)) == kept);
    if matches!(known, Some(None)) || !check()? {
        return Ok(None);
    }
    if let Some(known) = known {
        return Ok(known);
    }
    let winner = race()?;
    tracing::info!(
        winner = line(winner).trim_end(),
        "timed cooperative kernels against the plain one"
    );
    if let Some(file) = file {
        cache::write(&file, line(winner));
    }
    Ok(winner)
}
