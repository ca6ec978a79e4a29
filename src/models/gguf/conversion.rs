//! How a tensor's values differ between transformers and llama.cpp.

use super::text_config::TextConfig;
use crate::models::hf::config_keys::Checked;

/// The difference for one kind of tensor. [`Transform::resolve`] gives it a model's sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transform {
    Same,
    /// transformers holds `[inputs, outputs]`. gradmesh's parameters are as llama.cpp's.
    Transposed,
    /// llama.cpp rotates neighbouring rows of a head, and transformers its two halves.
    RotaryPairs,
    /// transformers holds `w` for a norm that multiplies by `1 + w`.
    PlusOne,
    /// As `PlusOne`, and times the ratio of Gemma 3's attention scale to the fixed one of
    /// llama.cpp.
    Gemma3QueryNorm,
    /// Gated DeltaNet's value heads are grouped by key head in transformers, and take the key heads
    /// in turn in llama.cpp. Each has a row for each of its values.
    ValueRows,
    /// The same, after the rows of the queries and keys.
    QueryKeyValueRows,
    /// The same, with one row for each head.
    ValueHeads,
    /// The same, with a column for each value.
    ValueColumns,
    /// As `ValueHeads`. transformers holds the logarithm of a decay rate, and llama.cpp the
    /// negated rate.
    LogDecay,
}

/// A [`Transform`] from transformers' form to llama.cpp's. The elements of a vector count as
/// rows, and llama.cpp drops the middle dimension of a convolution's `[channels, 1, taps]`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Conversion {
    pub rows: Option<Permutation>,
    pub columns: Option<Permutation>,
    pub values: ValueMap,
}

/// From `start` on, views the indices as `[.., major, minor, run]`, and swaps `major` with `minor`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Permutation {
    start: usize,
    major: usize,
    minor: usize,
    run: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum ValueMap {
    #[default]
    Same,
    /// `(1 + w) · scale`.
    PlusOne { scale: f32 },
    /// `−exp(w)`.
    NegatedExp,
}

impl Transform {
    pub fn resolve(self, config: &TextConfig) -> Checked<Conversion> {
        let mut conversion = Conversion::default();
        let value_width = || config.count("linear_value_head_dim");
        match self {
            Self::Same | Self::Transposed => {}
            Self::RotaryPairs => {
                let minor = config.count("head_dim")? / 2;
                conversion.rows = Some(Permutation { start: 0, major: 2, minor, run: 1 });
            }
            Self::PlusOne => conversion.values = ValueMap::PlusOne { scale: 1.0 },
            Self::Gemma3QueryNorm => {
                let scalar = config.number("query_pre_attn_scalar").or(config.number("head_dim"))?;
                let ratio = gemma3_query_scalar(config)? as f64 / scalar;
                conversion.values = ValueMap::PlusOne { scale: ratio.sqrt() as f32 };
            }
            Self::ValueRows => conversion.rows = value_heads(config, 0, value_width()?)?,
            Self::QueryKeyValueRows => {
                let key_rows =
                    config.count("linear_num_key_heads")? * config.count("linear_key_head_dim")?;
                conversion.rows = value_heads(config, 2 * key_rows, value_width()?)?;
            }
            Self::ValueHeads => conversion.rows = value_heads(config, 0, 1)?,
            Self::ValueColumns => conversion.columns = value_heads(config, 0, value_width()?)?,
            Self::LogDecay => {
                conversion.rows = value_heads(config, 0, 1)?;
                conversion.values = ValueMap::NegatedExp;
            }
        }
        Ok(conversion)
    }
}

/// The `query_pre_attn_scalar` that llama.cpp assumes. It takes any model of 62 layers for the 27B.
pub(super) fn gemma3_query_scalar(config: &TextConfig) -> Checked<usize> {
    if config.count("num_hidden_layers")? == 62 {
        Ok(config.count("hidden_size")? / config.count("num_attention_heads")?.max(1))
    } else {
        config.count("head_dim")
    }
}

fn value_heads(config: &TextConfig, start: usize, run: usize) -> Checked<Option<Permutation>> {
    let major = config.count("linear_num_key_heads")?;
    let minor = config.count("linear_num_value_heads")? / major.max(1);
    Ok((major > 1 && minor > 1).then_some(Permutation { start, major, minor, run }))
}

impl Conversion {
    /// Fills `converted` with llama.cpp's form of a `row` of transformers'.
    pub fn row_to_gguf(&self, row: &[f32], converted: &mut [f32]) {
        if self.columns.is_none() && self.values == ValueMap::Same {
            return converted.copy_from_slice(row);
        }
        for (column, &value) in row.iter().enumerate() {
            let place = self.columns.map_or(column, |order| order.destination(column));
            converted[place] = self.values.to_gguf(value);
        }
    }
}

impl Permutation {
    /// The place in llama.cpp's tensor of the row or column `index` of transformers'.
    pub fn destination(self, index: usize) -> usize {
        let Self { start, major, minor, run } = self;
        let Some(offset) = index.checked_sub(start) else { return index };
        let in_group = offset % (major * minor * run);
        let (which_major, which_minor) = (in_group / (minor * run), in_group / run % minor);
        index - in_group + (which_minor * major + which_major) * run + in_group % run
    }
}

impl ValueMap {
    pub fn to_gguf(self, value: f32) -> f32 {
        match self {
            Self::Same => value,
            Self::PlusOne { scale } => (1.0 + value) * scale,
            Self::NegatedExp => -value.exp(),
        }
    }

    pub fn to_transformers(self, value: f32) -> f32 {
        match self {
            Self::Same => value,
            Self::PlusOne { scale } => value / scale - 1.0,
            Self::NegatedExp => (-value).ln(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permutation_swaps_two_axes_of_each_group() {
        let order = |permutation: Permutation, len| {
            Vec::from_iter((0..len).map(|index| permutation.destination(index)))
        };
        let two_heads = Permutation { start: 0, major: 2, minor: 3, run: 1 };
        assert_eq!(order(two_heads, 12), [0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]);
        let value_rows = Permutation { start: 3, major: 2, minor: 2, run: 2 };
        assert_eq!(order(value_rows, 11), [0, 1, 2, 3, 4, 7, 8, 5, 6, 9, 10]);
    }
}
