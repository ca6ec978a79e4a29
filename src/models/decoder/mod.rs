//! The transformer decoder that every built-in family configures.
//!
//! Random weights are keyed by the order in which parameters are created, and dropout masks by
//! the order in which they are drawn. Changing either order changes the results of every run.

mod attention;
mod block;
mod builder;
mod cache;
mod delta_net;
mod miniature;
mod mlp;
mod norm;
mod per_layer_inputs;
mod plan;
mod rope;
mod rotary_embedding;
mod sections;
mod shared_keys;
mod sizes;
mod spec;
mod stack;

pub use cache::KvCache;
pub(crate) use miniature::Miniature;
pub(super) use rope::{Rope, RopeRules};
pub(super) use spec::{
    Activation, AttentionSpec, DecoderSpec, DeltaNetSpec, Extras, LayerNames, LayerSpec, MixerSpec,
    MlpKind, MlpSpec, NormKind, PerLayerInputSpec, Projections, Rotation,
};
pub(super) use stack::{Decoder, decoder_of, naming_of};
