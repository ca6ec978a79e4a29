//! The order in which a run visits its samples.

const ROUNDS: u64 = 8;
/// Narrower halves give too few distinct round functions to shuffle evenly.
const MIN_HALF_BITS: u32 = 3;

/// Maps a position in the run to a sample, with no state, so any rank can resume anywhere.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SampleOrder {
    count: u64,
    shuffle_seed: Option<u64>,
}

impl SampleOrder {
    /// An order over `count` samples. A count of 0 is taken as 1.
    pub(crate) fn new(count: usize, shuffle_seed: Option<u64>) -> Self {
        Self { count: count.max(1) as u64, shuffle_seed }
    }

    /// The sample at `position`. Each epoch of `count` positions has every sample once.
    pub(crate) fn sample(&self, position: u64) -> usize {
        let (epoch, mut index) = (position / self.count, position % self.count);
        let Some(seed) = self.shuffle_seed else { return index as usize };
        let key = mix(mix(seed) ^ epoch);
        let bits = u64::BITS - (self.count - 1).leading_zeros();
        // Following the cycle until it comes back in range keeps the map a permutation.
        loop {
            index = feistel(index, bits.div_ceil(2).max(MIN_HALF_BITS), key);
            if index < self.count {
                return index as usize;
            }
        }
    }
}

/// A keyed permutation of the numbers of `2 * half_bits` bits.
fn feistel(value: u64, half_bits: u32, key: u64) -> u64 {
    let mask = (1 << half_bits) - 1;
    let (mut left, mut right) = (value >> half_bits, value & mask);
    for round in 0..ROUNDS {
        (left, right) = (right, left ^ (mix(key ^ (round << 32) ^ right) & mask));
    }
    (left << half_bits) | right
}

/// One step of SplitMix64: a bijection in which every input bit affects every output bit.
pub(super) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epoch(count: usize, seed: Option<u64>, number: usize) -> Vec<usize> {
        let order = SampleOrder::new(count, seed);
        (0..count).map(|index| order.sample((number * count + index) as u64)).collect()
    }

    #[test]
    fn unshuffled_positions_wrap() {
        assert_eq!(epoch(3, None, 5), [0, 1, 2]);
    }

    #[test]
    fn every_epoch_is_a_permutation() {
        for count in (1..70).chain([255, 256, 257, 4097]) {
            let mut samples = epoch(count, Some(7), 2);
            samples.sort_unstable();
            assert_eq!(samples, epoch(count, None, 0));
        }
        assert!(SampleOrder::new(usize::MAX, Some(1)).sample(u64::MAX) < usize::MAX);
    }

    #[test]
    fn the_order_depends_on_seed_and_epoch() {
        assert_ne!(epoch(24, Some(0), 0), epoch(24, Some(0), 1));
        assert_ne!(epoch(24, Some(0), 1), epoch(24, Some(1), 0));
        // Checkpoints rely on the order never changing.
        assert_eq!(epoch(8, Some(0), 0), [1, 5, 2, 3, 4, 7, 0, 6]);
    }

    #[test]
    fn each_sample_is_equally_likely_in_each_place() {
        let mut counts = [[0; 5]; 5];
        for number in 0..5000 {
            for (place, sample) in epoch(5, Some(3), number).into_iter().enumerate() {
                counts[place][sample] += 1;
            }
        }
        assert!(
            counts.as_flattened().iter().all(|count| (880..1120).contains(count)),
            "{counts:?}"
        );
    }
}
