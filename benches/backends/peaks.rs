//! What the host can do at best.

use std::hint::black_box;
use std::time::Instant;

use pulp::{Arch, Simd, WithSimd};

/// Enough independent sums to fill two units whose results take up to six cycles.
const SUMS: usize = 12;
const ROUNDS: usize = 20_000_000;

/// The best of several rounds of `work`, which gives an amount, on `threads` threads at once.
fn per_second(threads: usize, work: impl Fn() -> usize + Sync) -> f64 {
    let round = |_| {
        let started = Instant::now();
        let amount: usize = std::thread::scope(|scope| {
            let running = Vec::from_iter((0..threads).map(|_| scope.spawn(&work)));
            running.into_iter().map(|thread| thread.join().expect("the work does not panic")).sum()
        });
        amount as f64 / started.elapsed().as_secs_f64()
    };
    (0..10).map(round).fold(0.0, f64::max)
}

struct MultiplyAdds;

impl WithSimd for MultiplyAdds {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> usize {
        let half = black_box(simd.splat_f32s(0.5));
        let mut sums = black_box([half; SUMS]);
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(*sum, half, half);
            }
        }
        black_box(sums);
        2 * ROUNDS * SUMS * S::F32_LANES
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Of all cores together.
pub fn cpu_flops() -> f64 {
    per_second(cores(), || Arch::new().dispatch(MultiplyAdds))
}

/// The same for `vdpbf16ps`, if the processor has it.
pub fn cpu_bf16_flops() -> Option<f64> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bf16") {
        // SAFETY: the processor has both features.
        return Some(per_second(cores(), || unsafe { bf16_dots() }));
    }
    None
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
fn bf16_dots() -> usize {
    use std::arch::x86_64::{_mm512_cvtne2ps_pbh, _mm512_dpbf16_ps, _mm512_set1_ps};

    let half = black_box(_mm512_set1_ps(0.5));
    let (pairs, mut sums) = (_mm512_cvtne2ps_pbh(half, half), black_box([half; 2 * SUMS]));
    for _ in 0..ROUNDS / 2 {
        for sum in &mut sums {
            *sum = _mm512_dpbf16_ps(*sum, pairs, pairs);
        }
    }
    black_box(sums);
    // Each instruction makes 32 products.
    2 * ROUNDS * SUMS * 32
}

/// The bytes a second that each of two threads copies, between buffers of `bytes`.
pub fn copy_speed(bytes: usize) -> f64 {
    let (rounds, source) = ((256 << 20) / bytes, vec![1u8; bytes]);
    let targets = [(); 2].map(|()| std::sync::Mutex::new(vec![2u8; bytes]));
    let copy = || {
        let Some(mut target) = targets.iter().find_map(|slot| slot.try_lock().ok()) else {
            return 0;
        };
        (0..rounds).for_each(|_| black_box(&mut target).copy_from_slice(&source));
        rounds * bytes
    };
    per_second(2, copy) / 2.0
}
