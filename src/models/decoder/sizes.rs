//! Counts a decoder's parameters without building it, and with no overflow.

use super::{DecoderSpec, LayerSpec, MixerSpec, MlpKind, Projections};

impl DecoderSpec {
    /// The number of parameters in its embeddings and projections.
    pub fn matrix_parameters(&self) -> u128 {
        let mut rows =
            self.vocab_size as u128 + self.layers.iter().map(LayerSpec::rows).sum::<u128>();
        let mut per_layer_table = 0;
        if let Some(inputs) = self.extras.per_layer_inputs {
            let width = self.layers.len() as u128 * inputs.width as u128;
            rows += 3 * width;
            per_layer_table = inputs.vocab_size as u128 * width;
        }
        rows * self.hidden_size as u128 + per_layer_table
    }
}

impl LayerSpec {
    /// The number of vectors as wide as the residual stream in its projections.
    pub fn rows(&self) -> u128 {
        let mixer = match &self.mixer {
            MixerSpec::Attention(spec) => {
                let key_value_projections = match spec.projections {
                    Projections::Separate | Projections::Fused => 2,
                    Projections::KeysAsValues => 1,
                    Projections::SharedFrom(_) => 0,
                };
                let heads = (spec.query_outputs() + 1) * spec.query_heads
                    + key_value_projections * spec.key_value_heads;
                heads as u128 * spec.head_dim as u128
            }
            MixerSpec::DeltaNet(spec) => {
                2 * spec.key_heads as u128 * spec.key_head_dim as u128
                    + spec.value_heads as u128 * (3 * spec.value_head_dim as u128 + 2)
            }
        };
        let mlp_projections = match self.mlp.kind {
            MlpKind::Gated(_) | MlpKind::FusedGated(_) => 3,
            MlpKind::Plain(_) => 2,
        };
        mixer + mlp_projections * self.mlp.intermediate_size as u128
    }
}
