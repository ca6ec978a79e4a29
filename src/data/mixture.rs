//! Several data sets as one, mixed by weight.

use super::dataset::check_index;
use super::{Batch, BatchInfo, Dataset};
use crate::{Device, Error, Result};

/// An epoch's most samples. Counts up to this are exact in an `f64`.
const MAX_LEN: f64 = (1u64 << 48) as f64;

/// Samples of several data sets, each with its weight's share of them.
///
/// An epoch is just long enough to hold every sample of every source, so the sources that are
/// small for their weights repeat. They are interleaved evenly, by no seed and with no state.
/// The first source collates every batch, so all must have samples that it can collate.
#[derive(Debug)]
pub struct Mixture<D> {
    sources: Vec<D>,
    /// How many of an epoch's samples each source gives.
    counts: Vec<usize>,
}

impl<D: Dataset> Mixture<D> {
    /// Mixes `sources`, each given with its weight. Only the weights' ratios matter.
    ///
    /// It is an error if there is no source, one is empty, or a weight is not positive.
    pub fn new(sources: impl IntoIterator<Item = (D, f64)>) -> Result<Self> {
        let (sources, weights): (Vec<D>, Vec<f64>) = sources.into_iter().unzip();
        let refuse = |problem: &str| Err(Error::Input(format!("cannot mix the data: {problem}")));
        if sources.is_empty() || sources.iter().any(D::is_empty) {
            return refuse("a source is empty, or there is none; give sources that have samples");
        }
        if !weights.iter().all(|weight| weight.is_finite() && *weight > 0.0) {
            return refuse("a weight is not a positive number; make each more than 0");
        }
        let sizes = sources.iter().map(|source| source.len() as f64);
        let samples_per_weight =
            sizes.zip(&weights).map(|(size, weight)| size / weight).fold(0.0, f64::max);
        let counts = weights.iter().map(|weight| (weight * samples_per_weight).round());
        if counts.clone().sum::<f64>() > MAX_LEN {
            return refuse("the weights are too far apart; bring them closer together");
        }
        Ok(Self { sources, counts: counts.map(|count| count as usize).collect() })
    }

    /// Every sample of `sources` once.
    pub(crate) fn joined(sources: Vec<D>) -> Result<Self> {
        Self::new(sources.into_iter().map(|source| {
            let weight = source.len() as f64;
            (source, weight)
        }))
    }

    /// Each source, and how many of an epoch's samples it gives.
    pub fn sources(&self) -> impl ExactSizeIterator<Item = (&D, usize)> {
        self.sources.iter().zip(self.counts.iter().copied())
    }

    /// The source of sample `index`, and the sample's index there.
    fn locate(&self, index: usize) -> Result<(usize, usize)> {
        check_index(index, self.len())?;
        // Each source takes evenly spaced places among those that the earlier ones have left.
        let (mut place, mut places) = (index as u128, self.len() as u128);
        let mut source = 0;
        loop {
            let count = self.counts[source] as u128;
            let taken_before = (place * count).div_ceil(places);
            if ((place + 1) * count).div_ceil(places) > taken_before {
                return Ok((source, self.index_of_draw(source, taken_before as usize)));
            }
            (place, places, source) = (place - taken_before, places - count, source + 1);
        }
    }

    /// Whole passes over the source come first. A last, partial one is spread over all of it.
    fn index_of_draw(&self, source: usize, draw: usize) -> usize {
        let (len, count) = (self.sources[source].len(), self.counts[source]);
        let partial = count % len;
        match draw.checked_sub(count - partial) {
            None => draw % len,
            Some(extra) => (extra as u128 * len as u128 / partial as u128) as usize,
        }
    }
}

impl<D: Dataset> Dataset for Mixture<D> {
    type Sample = D::Sample;

    fn len(&self) -> usize {
        self.counts.iter().sum()
    }

    fn sample(&self, index: usize) -> Result<D::Sample> {
        let (source, index) = self.locate(index)?;
        self.sources[source].sample(index)
    }

    fn collate(
        &self,
        device: &Device,
        samples: Vec<D::Sample>,
        whole: &BatchInfo,
    ) -> Result<Batch> {
        self.sources[0].collate(device, samples, whole)
    }

    fn batch_info(&self, indices: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
        if indices.len() == 0 {
            return self.sources[0].batch_info(indices);
        }
        let mut by_source = vec![Vec::new(); self.sources.len()];
        for index in indices {
            let (source, index) = self.locate(index)?;
            by_source[source].push(index);
        }
        let mut whole = BatchInfo::new(0);
        for (source, indices) in self.sources.iter().zip(by_source) {
            if !indices.is_empty() {
                let part = source.batch_info(&mut indices.into_iter())?;
                whole.targets += part.targets;
                whole.max_len = whole.max_len.max(part.max_len);
                whole.is_assumed |= part.is_assumed;
            }
        }
        Ok(whole)
    }

    /// Checkpoints may store this text, so its wording must not change.
    fn fingerprint(&self) -> String {
        let part = |(source, count): (&D, usize)| format!("{count} of ({})", source.fingerprint());
        format!("a mixture of {}", Vec::from_iter(self.sources().map(part)).join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::test_files::assert_refused;

    /// Each sample is a number, and has that many targets.
    struct Numbers(Range<usize>);

    impl Dataset for Numbers {
        type Sample = usize;

        fn len(&self) -> usize {
            self.0.len()
        }

        fn sample(&self, index: usize) -> Result<usize> {
            check_index(index, self.len()).map(|()| self.0.start + index)
        }

        fn collate(&self, _: &Device, _: Vec<usize>, _: &BatchInfo) -> Result<Batch> {
            unreachable!("no test makes a batch")
        }

        fn batch_info(&self, at: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
            let samples = at.map(|index| self.sample(index)).collect::<Result<Vec<_>>>()?;
            let longest = samples.iter().copied().max().unwrap_or(999);
            Ok(BatchInfo::new(samples.iter().sum()).with_max_len(longest))
        }
    }

    fn mix<const N: usize>(sources: [(Range<usize>, f64); N]) -> Result<Mixture<Numbers>> {
        Mixture::new(sources.map(|(numbers, weight)| (Numbers(numbers), weight)))
    }

    fn epoch(mixture: &Mixture<Numbers>) -> Vec<usize> {
        (0..mixture.len()).map(|index| mixture.sample(index).unwrap()).collect()
    }

    #[test]
    fn sources_are_interleaved_by_weight_and_the_small_ones_repeat() -> Result<()> {
        let mixture = mix([(0..4, 3.0), (10..12, 1.0)])?;
        // Checkpoints rely on the order and the fingerprint never changing.
        assert_eq!(epoch(&mixture), [0, 1, 2, 10, 3, 0, 2, 11]);
        assert_eq!(mixture.fingerprint(), "a mixture of 6 of (4 samples) and 2 of (2 samples)");
        assert_eq!(mixture.batch_info(&mut (1..4))?, BatchInfo::new(13).with_max_len(10));
        assert_eq!(mixture.batch_info(&mut (1..3))?, BatchInfo::new(3).with_max_len(2));
        assert!(mixture.sample(8).is_err());
        Ok(())
    }

    #[test]
    fn every_sample_is_in_an_epoch_and_any_start_of_it_has_the_shares() -> Result<()> {
        let samples = epoch(&mix([(0..7, 0.5), (100..190, 0.3), (200..231, 0.2)])?);
        assert_eq!(samples.len(), 300);
        assert!((0..7).chain(100..190).chain(200..231).all(|number| samples.contains(&number)));
        for end in 1..300 {
            let of_second = samples[..end].iter().filter(|&&number| number / 100 == 1).count();
            assert!((of_second as f64 - 0.3 * end as f64).abs() < 2.0, "{of_second} of {end}");
        }
        let joined = Mixture::joined(vec![Numbers(0..3), Numbers(3..10)])?;
        let mut samples = epoch(&joined);
        samples.sort_unstable();
        assert_eq!(samples, Vec::from_iter(0..10));
        Ok(())
    }

    #[test]
    fn huge_sources_need_no_table_and_bad_weights_are_refused() -> Result<()> {
        let mixture = mix([(0..1 << 40, 1.0), (0..3, 1.0)])?;
        assert_eq!(mixture.sample((1 << 41) - 2)?, (1 << 40) - 1);
        assert_refused(mix([(0..1, 1.0), (0..0, 1.0)]), &["empty"]);
        assert_refused(mix([(0..1, f64::NAN)]), &["positive"]);
        assert_refused(mix([(0..1, 1e300), (0..1, 1e-300)]), &["too far apart"]);
        Ok(())
    }
}
