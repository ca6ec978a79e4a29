//! The transformer decoder that every built-in family configures.
//!
//! Random weights are keyed by the order in which parameters are created, and dropout masks by
//! the order in which they are drawn. Changing either order changes the results of every run.

mod attention;
mod block;
mod builder;
mod cache;
mod mlp;
mod norm;
mod plan;
mod rope;
mod rotary_embedding;
mod spec;
mod stack;

pub use cache::KvCache;
pub(super) use rope::Rope;
pub(super) use spec::{
    Activation, AttentionSpec, DecoderSpec, LayerNames, MlpKind, MlpSpec, NormKind, Positions,
    SlidingWindow,
};
pub(super) use stack::{Decoder, naming_of};
