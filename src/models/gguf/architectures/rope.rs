//! Rotary settings, in llama.cpp's terms.

use std::f64::consts::TAU;

use super::{Hyperparameters, USE_HF};
use crate::models::gguf::format::Value;
use crate::models::gguf::text_config::TextConfig;
use crate::models::hf::config_keys::Checked;

pub(in crate::models::gguf) const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";
/// A tensor of divisors, one for the frequency of each pair.
pub(in crate::models::gguf) const FREQUENCY_DIVISORS: &str = "rope_freqs.weight";
/// LongRoPE's tensors of divisors.
pub(in crate::models::gguf) const LONG_FACTORS: &str = "rope_factors_long.weight";
pub(in crate::models::gguf) const SHORT_FACTORS: &str = "rope_factors_short.weight";

/// The kinds of scaling that llama.cpp applies in every architecture.
pub(super) const USUAL_SCALING: &[&str] = &["dynamic", "linear", "yarn"];

pub(super) fn kind_of(rope: &TextConfig) -> &str {
    rope.text("rope_type").unwrap_or("default")
}

/// Adds the settings `rope` for heads that rotate `width` values. The architecture applies the
/// `supported` kinds of scaling.
pub(super) fn add_rope(
    rope: &TextConfig,
    width: usize,
    supported: &[&str],
    parameters: &mut Hyperparameters,
) -> Checked<()> {
    let kind = kind_of(rope);
    if kind != "default" && !supported.contains(&kind) {
        return Err(format!(
            "its `rope_type` is {kind:?}, which llama.cpp does not apply in this family; {USE_HF}"
        ));
    }
    parameters.set("rope.freq_base", Value::F32(rope.number("rope_theta")? as f32));
    parameters.set("rope.dimension_count", Value::count(width));
    match kind {
        "linear" => add_factor(kind, rope.number("factor")?, parameters),
        "yarn" => add_yarn(rope, parameters)?,
        "llama3" => parameters.vectors.push((FREQUENCY_DIVISORS, llama3_divisors(rope, width)?)),
        "longrope" => add_long_rope(rope, parameters)?,
        // Dynamic scaling starts only past the context's length.
        _ => {}
    }
    Ok(())
}

/// How many values of each head rotate.
pub(super) fn rotated_width(config: &TextConfig, rope: &TextConfig) -> Checked<usize> {
    let share = rope.number("partial_rotary_factor").unwrap_or(1.0);
    Ok((config.number("head_dim")? * share) as usize)
}

pub(super) fn add_factor(kind: &str, factor: f64, parameters: &mut Hyperparameters) {
    parameters.set("rope.scaling.type", Value::text(kind));
    parameters.set("rope.scaling.factor", Value::F32(factor as f32));
}

fn add_yarn(rope: &TextConfig, parameters: &mut Hyperparameters) -> Checked<()> {
    // llama.cpp reads none of these from a file.
    let fixed = [("beta_fast", 32.0.into()), ("beta_slow", 1.0.into()), ("truncate", true.into())];
    for (key, assumed) in fixed {
        let assumed: serde_json::Value = assumed;
        if let Some(value) = rope.get(key).filter(|&value| *value != assumed) {
            return Err(format!(
                "its YaRN `{key}` is {value}, and llama.cpp always takes {assumed}; {USE_HF}"
            ));
        }
    }
    let factor = rope.number("factor")?;
    add_factor("yarn", factor, parameters);
    let original = Value::count(rope.count(ORIGINAL_LENGTH)?);
    parameters.set("rope.scaling.original_context_length", original);
    // llama.cpp multiplies this key by YaRN's usual factor.
    let extra_gain = (rope.number("attention_factor")? / yarn_gain(factor)) as f32;
    if extra_gain != 1.0 {
        parameters.set("rope.scaling.attn_factor", Value::F32(extra_gain));
    }
    Ok(())
}

/// What YaRN usually multiplies the cosines and the sines by.
pub(in crate::models::gguf) fn yarn_gain(factor: f64) -> f64 {
    0.1 * factor.max(1.0).ln() + 1.0
}

pub(in crate::models::gguf) fn llama3_divisors(
    rope: &TextConfig,
    width: usize,
) -> Checked<Vec<f32>> {
    let (theta, factor) = (rope.number("rope_theta")?, rope.number("factor")?);
    let (low, high) = (rope.number("low_freq_factor")?, rope.number("high_freq_factor")?);
    let original = rope.number(ORIGINAL_LENGTH)?;
    let divisor = |pair: usize| {
        let turns = original / (TAU * theta.powf(2.0 * pair as f64 / width as f64));
        let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
        ((1.0 - kept) / factor + kept).recip() as f32
    };
    Ok((0..width / 2).map(divisor).collect())
}

fn add_long_rope(rope: &TextConfig, parameters: &mut Hyperparameters) -> Checked<()> {
    let original = rope.count(ORIGINAL_LENGTH)?;
    parameters.set("rope.scaling.type", Value::text("longrope"));
    parameters.set("rope.scaling.original_context_length", Value::count(original));
    parameters.set("rope.scaling.attn_factor", Value::F32(rope.number("attention_factor")? as f32));
    for (key, tensor) in [("long_factor", LONG_FACTORS), ("short_factor", SHORT_FACTORS)] {
        let factors = rope.numbers(key).ok_or_else(|| format!("its config has no `{key}`"))?;
        parameters.vectors.push((tensor, factors.iter().map(|&factor| factor as f32).collect()));
    }
    parameters.notes.push(format!(
        "llama.cpp picks LongRoPE's factors by the size of its context, and transformers by the \
         length of the text; for texts of up to {original} tokens, run it with --ctx-size \
         {original}"
    ));
    Ok(())
}
