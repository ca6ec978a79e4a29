//! The arguments of Gated DeltaNet's kernels.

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

    /// The value heads for each key head.
    pub(crate) fn group(self) -> usize {
        self.value_heads / self.key_heads.max(1)
    }

    pub(crate) fn query_scale(self) -> f32 {
        (self.key_width as f64).powf(-0.5) as f32
    }
}
