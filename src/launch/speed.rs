//! Short timings of a device, for `--device auto` and `gradmesh doctor --report`.

use std::time::{Duration, Instant};

use crate::{DType, Device, Result, Tensor};

/// Work that takes this long fills a device, so a larger size would only take more time.
const LONG_ENOUGH: Duration = Duration::from_millis(50);
/// Repeats stop after this time, which bounds the wait on a slow device.
const TIME_FOR_REPEATS: Duration = Duration::from_millis(500);
const MOST_REPEATS: usize = 5;

/// The floating-point operations a second of square matrix products.
pub(crate) fn product_flops(device: &Device, dtype: DType) -> Result<f64> {
    best_rate(&[256, 512, 1024, 2048, 4096], |side| {
        let matrix = Tensor::randn(device, 0, &[side, side])?.to_dtype(dtype)?;
        let time = best_time(device, || matrix.linear(&matrix, None).map(drop))?;
        Ok((2 * side.pow(3), time))
    })
}

/// The most work a second among growing `sizes`. `measure` gives a size's work and its time.
pub(crate) fn best_rate(
    sizes: &[usize],
    mut measure: impl FnMut(usize) -> Result<(usize, Duration)>,
) -> Result<f64> {
    let mut best: f64 = 0.0;
    for &size in sizes {
        let (work, time) = measure(size)?;
        best = best.max(work as f64 / time.as_secs_f64());
        if time >= LONG_ENOUGH {
            break;
        }
    }
    Ok(best)
}

/// The shortest of a few runs of `work`, after one that compiles and tunes its kernels.
pub(crate) fn best_time(device: &Device, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut timed = || -> Result<Duration> {
        let start = Instant::now();
        work()?;
        device.synchronize()?;
        Ok(start.elapsed())
    };
    timed()?;
    let (start, mut best) = (Instant::now(), Duration::MAX);
    for _ in 0..MOST_REPEATS {
        best = best.min(timed()?);
        if start.elapsed() > TIME_FOR_REPEATS {
            break;
        }
    }
    Ok(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_grow_until_one_fills_the_device_and_the_best_rate_counts() {
        let mut tried = Vec::new();
        let rate = best_rate(&[1, 2, 3, 4], |size| {
            tried.push(size);
            Ok((size, Duration::from_millis([20, 20, 60, 1][size - 1])))
        });
        assert_eq!((rate.unwrap(), tried), (100.0, vec![1, 2, 3]));
    }
}
