//! Inputs that are the same in every run.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::shape::Shape;

/// The `index`th of a stream of values in (0, 1).
pub fn uniform(stream: &str, index: usize) -> f64 {
    let bits = BuildHasherDefault::<DefaultHasher>::new().hash_one((stream, index));
    ((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64
}

/// Ids that follow Zipf's law, as a text's do: a few of them repeat very often.
pub fn token_ids(vocabulary: usize) -> impl Iterator<Item = u32> {
    (0..).map(move |index| (vocabulary as f64).powf(uniform("ids", index)) as u32)
}

/// The inputs in each record of ragged data. As in instruction data they are log-normal, here
/// around a fifth of the longest.
pub fn record_lengths(shape: Shape) -> impl Iterator<Item = usize> {
    (0..).map(move |index| {
        let radius = (-2.0 * uniform("radius", index).ln()).sqrt();
        let normal = radius * (std::f64::consts::TAU * uniform("angle", index)).cos();
        let length = shape.length as f64 / 5.0 * (0.7 * normal).exp();
        (length as usize).clamp(2, shape.length)
    })
}
