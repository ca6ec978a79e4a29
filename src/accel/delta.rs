//! The arguments of Gated DeltaNet's kernels, and the checks of their shapes.

use std::ops::Range;

use super::{SampleBounds, View};
use crate::error::ensure;
use crate::{Error, Result};

/// The heads of a gated delta rule. Each key head serves `value_heads / key_heads` consecutive
/// value heads, and has one query head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeltaHeads {
    /// The count of query heads, and of key heads.
    pub key_heads: usize,
    /// The count of value heads.
    pub value_heads: usize,
    /// The width of a query or a key.
    pub key_width: usize,
    /// The width of a value.
    pub value_width: usize,
}

impl DeltaHeads {
    /// What is added to a query's or a key's sum of squares, before it is normalised.
    pub const NORM_EPS: f32 = 1e-6;

    /// Heads of these counts and widths.
    pub fn new(key_heads: usize, value_heads: usize, key_width: usize, value_width: usize) -> Self {
        Self { key_heads, value_heads, key_width, value_width }
    }

    /// The channels of a token's queries, of its keys, and of its values.
    pub(crate) fn channels(self) -> [usize; 3] {
        let keys = self.key_heads * self.key_width;
        [keys, keys, self.value_heads * self.value_width]
    }

    /// The channels of a token's queries, keys and values together.
    pub(crate) fn packed_width(self) -> usize {
        self.channels().iter().sum()
    }

    /// The values in one value head's state.
    pub(crate) fn state_len(self) -> usize {
        self.key_width * self.value_width
    }

    /// The value heads for each key head.
    pub(crate) fn group(self) -> usize {
        self.value_heads / self.key_heads.max(1)
    }

    pub(crate) fn query_scale(self) -> f32 {
        (self.key_width as f64).powf(-0.5) as f32
    }
}

/// What the gated delta rule reads of each token, or the gradients of that.
#[derive(Debug)]
#[non_exhaustive]
pub struct DeltaInputs<'a, B> {
    /// `[batch, positions, channels]`: the queries of all heads, then the keys, then the values.
    pub packed: View<'a, B>,
    /// `[batch, positions, value_heads]`: the logarithm of the state's decay, which is at most 0.
    pub log_decay: View<'a, B>,
    /// `[batch, positions, value_heads]`: the strength of the update, from 0 to 1.
    pub beta: View<'a, B>,
}

impl<'a, B> DeltaInputs<'a, B> {
    /// The three views, in the order of the fields.
    pub fn new(packed: View<'a, B>, log_decay: View<'a, B>, beta: View<'a, B>) -> Self {
        Self { packed, log_decay, beta }
    }

    pub(crate) fn views(&self) -> [View<'a, B>; 3] {
        [self.packed, self.log_decay, self.beta]
    }

    /// The batch and the positions, if the shapes fit `heads` and `samples`.
    pub(crate) fn sizes(
        &self,
        heads: DeltaHeads,
        samples: Option<&SampleBounds>,
    ) -> Result<[usize; 2]> {
        const NAME: &str = "gated_delta_rule";
        let DeltaHeads { key_heads, value_heads, key_width, value_width } = heads;
        ensure!(key_width > 0 && value_width > 0, NAME, "{heads:?} have no width");
        let is_grouped = heads.group() * key_heads == value_heads && value_heads >= key_heads;
        ensure!(is_grouped, NAME, "{key_heads} key heads cannot share {value_heads} value heads");
        let shapes = self.views().map(|view| view.shape);
        let [batch, positions, channels] = token_sizes(NAME, self.packed, samples)?;
        let fits =
            channels == heads.packed_width() && shapes[1..] == [[batch, positions, value_heads]; 2];
        ensure!(fits, NAME, "the input, log decay and beta of {heads:?} cannot be {shapes:?}");
        Ok([batch, positions])
    }
}

/// The batch, the positions and the channels of `x`, if those can hold `samples`.
fn token_sizes<B>(
    name: &'static str,
    x: View<B>,
    samples: Option<&SampleBounds>,
) -> Result<[usize; 3]> {
    let &[batch, positions, channels] = x.shape else {
        let problem = format!("shape {:?} is not [batch, positions, channels]", x.shape);
        return Err(Error::invalid(name, problem));
    };
    if let Some(samples) = samples {
        let fits = [batch, positions] == [1, samples.tokens()];
        ensure!(fits, name, "{samples:?} need one row of as many, not {batch} of {positions}");
    }
    Ok([batch, positions, channels])
}

/// The shape of a causal convolution, with its batch taken as one run of tokens.
pub(crate) struct CausalConv {
    pub channels: usize,
    pub taps: usize,
    /// Each token's place in its sample, which is how many earlier tokens it may see.
    pub places: Vec<u32>,
}

impl CausalConv {
    pub fn new<B>(samples: Option<&SampleBounds>, x: View<B>, weight: View<B>) -> Result<Self> {
        let [batch, positions, channels, taps] = Self::sizes(samples, x, weight)?;
        Ok(Self { channels, taps, places: places_in_samples(samples, [batch, positions]) })
    }

    /// The batch, the positions, the channels and the taps, if the shapes fit.
    pub fn sizes<B>(
        samples: Option<&SampleBounds>,
        x: View<B>,
        weight: View<B>,
    ) -> Result<[usize; 4]> {
        const NAME: &str = "causal_conv_silu";
        let [batch, positions, channels] = token_sizes(NAME, x, samples)?;
        let taps = weight.shape.last().copied().unwrap_or_default();
        let fits = taps > 0 && weight.shape == [channels, 1, taps];
        ensure!(fits, NAME, "the weight is {:?}, and must be [{channels}, 1, taps]", weight.shape);
        Ok([batch, positions, channels, taps])
    }

    pub fn tokens(&self) -> usize {
        self.places.len()
    }
}

/// The tokens of each of `samples`, or else of each row, counted through the whole batch.
pub(crate) fn sample_ranges(
    samples: Option<&SampleBounds>,
    [batch, positions]: [usize; 2],
) -> Vec<Range<usize>> {
    match samples {
        Some(samples) => samples.ranges().collect(),
        None => (0..batch).map(|row| row * positions..(row + 1) * positions).collect(),
    }
}

/// Each token's place in its sample, or else in its row.
pub(crate) fn places_in_samples(samples: Option<&SampleBounds>, sizes: [usize; 2]) -> Vec<u32> {
    sample_ranges(samples, sizes).into_iter().flat_map(|sample| 0..sample.len() as u32).collect()
}
