//! Counter-based random numbers: any element can be made without those before it, so a rank fills
//! only its own part of a tensor and gets the bits that one rank would.

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
const UNIT: f32 = 1.0 / (1 << 24) as f32;

/// An endless sequence of random values, addressed by index.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    key: u64,
}

/// The finaliser of SplitMix64.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

impl Stream {
    pub fn new(seed: u64, number: u64) -> Self {
        Self { key: mix(mix(seed.wrapping_add(GOLDEN_RATIO)) ^ number.wrapping_mul(GOLDEN_RATIO)) }
    }

    pub fn bits(self, index: u64) -> u64 {
        mix(self.key.wrapping_add(index.wrapping_mul(GOLDEN_RATIO)))
    }

    /// Uniform on `[0, 1)`.
    pub fn uniform(self, index: u64) -> f32 {
        (self.bits(index) >> 40) as f32 * UNIT
    }

    /// Standard normal, by the Box-Muller transform.
    pub fn normal(self, index: u64) -> f32 {
        let bits = self.bits(index);
        let radius = (-2.0 * (((bits >> 40) + 1) as f32 * UNIT).ln()).sqrt();
        let angle = (bits & 0xff_ffff) as f32 * (UNIT * std::f32::consts::TAU);
        radius * angle.cos()
    }
}

#[cfg(test)]
mod tests {
    use super::Stream;

    const COUNT: u64 = 100_000;

    fn mean(value: impl Fn(u64) -> f32) -> f64 {
        (0..COUNT).map(|index| f64::from(value(index))).sum::<f64>() / COUNT as f64
    }

    #[test]
    fn values_have_their_distributions_moments() {
        let stream = Stream::new(0, 1);
        assert!((mean(|i| stream.uniform(i)) - 0.5).abs() < 0.005);
        assert!((mean(|i| stream.uniform(i).powi(2)) - 1.0 / 3.0).abs() < 0.005);
        assert!(mean(|i| stream.normal(i)).abs() < 0.01);
        assert!((mean(|i| stream.normal(i).powi(2)) - 1.0).abs() < 0.02);
        assert!((mean(|i| stream.normal(i).powi(4)) - 3.0).abs() < 0.15);
    }

    #[test]
    fn neighbouring_seeds_streams_and_indices_are_uncorrelated() {
        let stream = Stream::new(0, 1);
        for other in [Stream::new(1, 1), Stream::new(0, 2), Stream::new(1, 0)] {
            assert!(mean(|i| stream.normal(i) * other.normal(i)).abs() < 0.015);
        }
        assert!(mean(|i| stream.normal(i) * stream.normal(i + 1)).abs() < 0.015);
    }
}
