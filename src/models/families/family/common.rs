//! The keys that every [`Family`](super::Family) reads as Llama does.

use crate::accel::Unary;
use crate::models::decoder::{
    AttentionSpec, DecoderSpec, Extras, LayerSpec, MixerSpec, MlpKind, MlpSpec, NormKind, Rope,
    Rotation,
};
use crate::models::families::llama::{
    LAYER_NAMES, MAX_POSITIONS, NAMING, check_head_groups, even_split, layers_of_type, padding_row,
};
use crate::models::hf::config_file::{
    BoundedSize, MAX_LAYERS, MAX_WIDTH, check_fractions, check_sizes,
};
use crate::models::hf::config_keys::{Checked, ConfigKeys};

/// The parts of a Llama, which a family changes and assembles.
pub(in crate::models::families) struct Common {
    /// It has no layers yet.
    pub decoder: DecoderSpec,
    /// It has no biases, rotation or window.
    pub attention: AttentionSpec,
    pub mlp: MlpSpec,
    pub layer_count: usize,
    pub max_positions: usize,
}

impl Common {
    pub(super) fn take_from(keys: &mut ConfigKeys, model_name: &'static str) -> Checked<Self> {
        let (vocab_size, hidden_size) = (size(keys, "vocab_size")?, size(keys, "hidden_size")?);
        let query_heads = size(keys, "num_attention_heads")?;
        let key_value_heads = optional_size(keys, "num_key_value_heads")?.unwrap_or(query_heads);
        check_head_groups(query_heads, key_value_heads)?;
        let head_dim = match optional_size(keys, "head_dim")? {
            Some(head_dim) => head_dim,
            None => even_split(hidden_size, query_heads)?,
        };
        let attention = AttentionSpec {
            query_heads,
            key_value_heads,
            head_dim,
            dropout: fraction(keys, "attention_dropout", 0.0)?,
            ..AttentionSpec::default()
        };
        let mlp = MlpSpec {
            kind: MlpKind::Gated(Unary::Silu),
            intermediate_size: size(keys, "intermediate_size")?,
            bias: false,
        };
        let init_std = fraction(keys, "initializer_range", 0.02)?;
        let padding_id = keys.integer("pad_token_id")?;
        let decoder = DecoderSpec {
            model_name,
            names: &LAYER_NAMES,
            naming: NAMING,
            vocab_size,
            hidden_size,
            padding_id: padding_id.map(|id| padding_row(id, vocab_size)).transpose()?,
            tie_embeddings: keys.flag("tie_word_embeddings")?.unwrap_or(false),
            learned_positions: None,
            norm: NormKind::Rms,
            norm_eps: fraction(keys, "rms_norm_eps", 1e-6)?,
            layers: Vec::new(),
            init_std,
            residual_init_std: init_std,
            embedding_dropout: None,
            residual_dropout: None,
            extras: Extras::default(),
        };
        let layer_count = size_up_to(keys, "num_hidden_layers", MAX_LAYERS)?;
        let max_positions = size_up_to(keys, "max_position_embeddings", MAX_POSITIONS)?;
        Ok(Self { decoder, attention, mlp, layer_count, max_positions })
    }

    /// Gives all four projections of attention the biases that `attention_bias` asks for.
    pub fn take_attention_bias(&mut self, keys: &mut ConfigKeys) -> Checked<()> {
        let has_bias = keys.flag("attention_bias")?.unwrap_or(false);
        (self.attention.qkv_bias, self.attention.output_bias) = (has_bias, has_bias);
        Ok(())
    }

    /// A layer with `attention`, which `rope` rotates.
    pub fn layer(&self, attention: AttentionSpec, rope: Option<&Rope>) -> Checked<LayerSpec> {
        rope.map(|rope| rope.check(attention.head_dim)).transpose()?;
        let rotation =
            rope.map(|rope| Rotation { rope: rope.clone(), max_positions: self.max_positions });
        let mixer = MixerSpec::Attention(AttentionSpec { rotation, ..attention });
        Ok(LayerSpec { mixer, mlp: self.mlp })
    }

    /// Whether each layer is of `special` type, by `layer_types`, in which all others have full
    /// attention. Without that key, `default` tells by a layer's index.
    pub fn layer_types(
        &self,
        keys: &ConfigKeys,
        special: &str,
        default: impl Fn(usize) -> bool,
    ) -> Checked<Vec<bool>> {
        match keys.peek("layer_types") {
            Some(listed) => layers_of_type(listed, special, self.layer_count),
            None => Ok((0..self.layer_count).map(default).collect()),
        }
    }
}

/// Each layer's window: `sliding_window` in those that slide.
pub(in crate::models::families) fn windows(
    keys: &mut ConfigKeys,
    slides: &[bool],
) -> Checked<Vec<Option<usize>>> {
    if !slides.contains(&true) {
        return Ok(vec![None; slides.len()]);
    }
    let window = size_up_to(keys, "sliding_window", MAX_POSITIONS)?;
    Ok(slides.iter().map(|slides| slides.then_some(window)).collect())
}

/// A width or a count, which must be there.
pub(in crate::models::families) fn size(
    keys: &mut ConfigKeys,
    key: &'static str,
) -> Checked<usize> {
    size_up_to(keys, key, MAX_WIDTH)
}

pub(in crate::models::families) fn optional_size(
    keys: &mut ConfigKeys,
    key: &'static str,
) -> Checked<Option<usize>> {
    keys.peek(key).is_some().then(|| size(keys, key)).transpose()
}

pub(in crate::models::families) fn size_up_to(
    keys: &mut ConfigKeys,
    key: &'static str,
    limit: usize,
) -> Checked<usize> {
    let value = keys.count(key)?.ok_or_else(|| {
        format!("{} is null or missing; make it a number from 1 to {limit}", keys.name(key))
    })?;
    check_sizes(&[BoundedSize::new(key, value, limit)]).map(|()| value)
}

/// A number from 0 to 1.
pub(in crate::models::families) fn fraction(
    keys: &mut ConfigKeys,
    key: &str,
    default: f32,
) -> Checked<f32> {
    let value = keys.number(key)?.map_or(default, |value| value as f32);
    check_fractions(&[(key, value)]).map(|()| value)
}
