//! The instructions that a tile can be made of.

use bytemuck::Pod;
use pulp::Simd;

use crate::accel::cpu::floats::from_bf16;

/// Vectors of 32-bit words, and the multiplication that adds to f32 sums.
pub(super) trait Vectors: Copy {
    type Vector: Pod;
    const LANES: usize = size_of::<Self::Vector>() / size_of::<f32>();

    fn splat(self, word: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_add(self, left: Self::Vector, right: Self::Vector, sums: Self::Vector) -> Self::Vector;
}

/// Each word is an f32.
#[derive(Clone, Copy)]
pub(super) struct Fma<S>(pub S);

impl<S: Simd> Vectors for Fma<S> {
    type Vector = S::f32s;

    #[inline(always)]
    fn splat(self, word: f32) -> S::f32s {
        self.0.splat_f32s(word)
    }

    #[inline(always)]
    fn add(self, a: S::f32s, b: S::f32s) -> S::f32s {
        self.0.add_f32s(a, b)
    }

    #[inline(always)]
    fn mul_add(self, left: S::f32s, right: S::f32s, sums: S::f32s) -> S::f32s {
        self.0.mul_add_e_f32s(left, right, sums)
    }
}

/// [`Bf16Dot`] in plain arithmetic, so that every machine tests the code around the instruction.
#[derive(Clone, Copy)]
pub(in crate::accel::cpu) struct EmulatedBf16Dot;

impl Vectors for EmulatedBf16Dot {
    type Vector = [f32; 16];

    fn splat(self, word: f32) -> [f32; 16] {
        [word; 16]
    }

    fn add(self, a: [f32; 16], b: [f32; 16]) -> [f32; 16] {
        std::array::from_fn(|lane| a[lane] + b[lane])
    }

    /// The high pair is added first. Each product is exact, and subnormals count as 0.
    #[inline(never)]
    fn mul_add(self, left: [f32; 16], right: [f32; 16], mut sums: [f32; 16]) -> [f32; 16] {
        let flushed = |value: f32| if value.abs() < f32::MIN_POSITIVE { 0.0 } else { value };
        for shift in [16, 0] {
            let half = |word: f32| flushed(from_bf16((word.to_bits() >> shift) as u16));
            for lane in 0..16 {
                sums[lane] = flushed(flushed(sums[lane]) + half(left[lane]) * half(right[lane]));
            }
        }
        sums
    }
}

#[cfg(target_arch = "x86_64")]
pub(in crate::accel::cpu) use avx512::Bf16Dot;

#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::{
        __cpuid, __m512, __m512bh, _mm512_add_ps, _mm512_dpbf16_ps, _mm512_set1_ps,
    };
    use std::mem::transmute;

    use super::Vectors;

    /// Each word is two bf16 values, which `vdpbf16ps` multiplies. A value of this type proves that
    /// the processor has the instruction.
    #[derive(Clone, Copy)]
    pub(in crate::accel::cpu) struct Bf16Dot(());

    impl Bf16Dot {
        pub fn detect() -> Option<Self> {
            let has_it =
                is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bf16");
            has_it.then_some(Self(()))
        }

        /// It doubles the rate of f32 on AMD's processors, and halves it on Intel's. Timing could
        /// tell too, but a close call would then give one machine two results.
        pub fn is_fast(self) -> bool {
            let maker = __cpuid(0);
            let name = [maker.ebx, maker.edx, maker.ecx].map(u32::to_le_bytes);
            name.as_flattened() == b"AuthenticAMD"
        }

        /// Runs `work`, which must be inlined, with the instruction enabled.
        #[inline(always)]
        pub fn enabled<R>(self, work: impl FnOnce() -> R) -> R {
            #[target_feature(enable = "avx512f,avx512bf16")]
            fn with_features<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: `self` proves that the processor has both features.
            unsafe { with_features(work) }
        }
    }

    impl Vectors for Bf16Dot {
        type Vector = __m512;

        #[inline(always)]
        fn splat(self, word: f32) -> __m512 {
            // SAFETY: `self` proves that the processor has AVX-512.
            unsafe { _mm512_set1_ps(word) }
        }

        #[inline(always)]
        fn add(self, a: __m512, b: __m512) -> __m512 {
            // SAFETY: as above.
            unsafe { _mm512_add_ps(a, b) }
        }

        #[inline(always)]
        fn mul_add(self, left: __m512, right: __m512, sums: __m512) -> __m512 {
            // SAFETY: `self` proves that it has the instruction, and any 512 bits are 32 bf16 values.
            unsafe {
                let left = transmute::<__m512, __m512bh>(left);
                _mm512_dpbf16_ps(sums, left, transmute::<__m512, __m512bh>(right))
            }
        }
    }

    #[cfg(test)]
    mod tests {
        use std::io::Write;

        use super::super::EmulatedBf16Dot;
        use super::*;
        use crate::random::Stream;

        #[test]
        fn the_emulation_gives_the_instructions_results() {
            let Some(dot) = Bf16Dot::detect() else {
                let notice = "SKIPPED vdpbf16ps against its emulation: this processor lacks it\n";
                return std::io::stderr().write_all(notice.as_bytes()).unwrap();
            };
            for case in 0..100 {
                let normal = |stream, lane| Stream::new(case, stream).normal(lane as u64);
                let pair = |stream, lane| {
                    let [low, high] =
                        [stream, stream + 1].map(|stream| normal(stream, lane).to_bits() >> 16);
                    f32::from_bits(low | high << 16)
                };
                let [left, right]: [[f32; 16]; 2] =
                    [0, 2].map(|stream| std::array::from_fn(|lane| pair(stream, lane)));
                let sums: [f32; 16] = std::array::from_fn(|lane| normal(4, lane));
                let [a, b, c] = [left, right, sums].map(bytemuck::cast);
                let found: [f32; 16] = bytemuck::cast(dot.mul_add(a, b, c));
                // Makers may round the two additions differently.
                for (found, expected) in
                    found.iter().zip(EmulatedBf16Dot.mul_add(left, right, sums))
                {
                    assert!((found - expected).abs() < 1e-5, "{found}, not {expected}");
                }
            }
        }
    }
}
