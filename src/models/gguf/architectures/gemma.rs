//! Gemma 3 and Gemma 4.

use super::gpt2::check_tanh_gelu;
use super::llama::{ATTENTION, HEAD_NORMS, MLP, SIZES, TOKEN_TABLES};
use super::rope::{FREQUENCY_DIVISORS, add_factor, add_rope, kind_of};
use super::{
    Architecture, Hyperparameters, Shapes, TensorRule, USE_HF, count, period_of, rule, same,
};
use crate::models::gguf::conversion::Transform::{Gemma3QueryNorm, PlusOne};
use crate::models::gguf::format::{Value, ValueType};
use crate::models::gguf::text_config::{FULL_ATTENTION, SLIDING_ATTENTION, TextConfig};
use crate::models::hf::config_keys::Checked;

/// The divisor of a frequency that stops a pair from rotating.
const UNROTATED: f32 = 1e30;

#[rustfmt::skip]
const GEMMA3_NORMS: &[TensorRule] = &[
    rule("model.norm.weight", "output_norm.weight", PlusOne),
    rule("model.layers.{}.input_layernorm.weight", "blk.{}.attn_norm.weight", PlusOne),
    rule("model.layers.{}.post_attention_layernorm.weight", "blk.{}.post_attention_norm.weight", PlusOne),
    rule("model.layers.{}.pre_feedforward_layernorm.weight", "blk.{}.ffn_norm.weight", PlusOne),
    rule("model.layers.{}.post_feedforward_layernorm.weight", "blk.{}.post_ffw_norm.weight", PlusOne),
    rule("model.layers.{}.self_attn.q_norm.weight", "blk.{}.attn_q_norm.weight", Gemma3QueryNorm),
    rule("model.layers.{}.self_attn.k_norm.weight", "blk.{}.attn_k_norm.weight", PlusOne),
];
const GEMMA4_NORMS: &[TensorRule] = &[
    same("model.norm.weight", "output_norm.weight"),
    same("model.layers.{}.input_layernorm.weight", "blk.{}.attn_norm.weight"),
    same("model.layers.{}.post_attention_layernorm.weight", "blk.{}.post_attention_norm.weight"),
    same("model.layers.{}.pre_feedforward_layernorm.weight", "blk.{}.ffn_norm.weight"),
    same("model.layers.{}.post_feedforward_layernorm.weight", "blk.{}.post_ffw_norm.weight"),
    same("model.layers.{}.layer_scalar", "blk.{}.layer_output_scale.weight"),
];
const PER_LAYER_INPUTS: &[TensorRule] = &[
    same("model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight"),
    same("model.per_layer_model_projection.weight", "per_layer_model_proj.weight"),
    same("model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight"),
    same("model.layers.{}.per_layer_input_gate.weight", "blk.{}.inp_gate.weight"),
    same("model.layers.{}.per_layer_projection.weight", "blk.{}.proj.weight"),
    same("model.layers.{}.post_per_layer_input_norm.weight", "blk.{}.post_norm.weight"),
];

pub(super) const GEMMA3: Architecture = Architecture {
    name: "gemma3",
    model_types: &["gemma3_text"],
    settings: &[SIZES],
    tensors: &[TOKEN_TABLES, GEMMA3_NORMS, ATTENTION, MLP],
    derive: derive_gemma3,
};

pub(super) const GEMMA4: Architecture = Architecture {
    name: "gemma4",
    model_types: &["gemma4_text", "gemma4_unified_text"],
    settings: &[
        SIZES,
        &[
            count("sliding_window", "attention.sliding_window"),
            count("num_kv_shared_layers", "attention.shared_kv_layers"),
            count("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
            count("head_dim", "attention.key_length_swa"),
            count("head_dim", "attention.value_length_swa"),
            count("head_dim", "rope.dimension_count_swa"),
        ],
    ],
    tensors: &[TOKEN_TABLES, GEMMA4_NORMS, HEAD_NORMS, ATTENTION, MLP, PER_LAYER_INPUTS],
    derive: derive_gemma4,
};

fn derive_gemma3(config: &TextConfig, _: &Shapes, parameters: &mut Hyperparameters) -> Checked<()> {
    add_shared_settings(config, parameters)?;
    add_rope(&config.rope(FULL_ATTENTION), config.count("head_dim")?, &["linear"], parameters)?;
    let period = period_of(&config.layers_of_type(FULL_ATTENTION)).ok_or_else(|| {
        format!(
            "its `layer_types` do not have full attention at a fixed interval, which llama.cpp \
             needs; {USE_HF}"
        )
    })?;
    if period > 1 {
        parameters.set("attention.sliding_window", Value::count(config.count("sliding_window")?));
        parameters.set("attention.sliding_window_pattern", Value::count(period));
    }
    Ok(())
}

fn derive_gemma4(
    config: &TextConfig,
    shapes: &Shapes,
    parameters: &mut Hyperparameters,
) -> Checked<()> {
    add_shared_settings(config, parameters)?;
    let is_full = config.layers_of_type(FULL_ATTENTION);
    let slides = is_full.iter().map(|is_full| Value::Bool(!is_full)).collect();
    parameters.set("attention.sliding_window_pattern", Value::Array(ValueType::Bool, slides));
    let rows_of = |name: &str| {
        shapes.get(name).map(|shape| shape[0]).ok_or_else(|| format!("it has no `{name}`"))
    };
    let vocab_size = config.count("vocab_size")?;
    if rows_of("per_layer_token_embd.weight").is_ok_and(|rows| rows != vocab_size) {
        return Err(format!(
            "its `vocab_size_per_layer_input` is not its `vocab_size`, which llama.cpp assumes; \
             {USE_HF}"
        ));
    }

    // A config can give these sizes in several ways, so they are read from the tensors.
    let rows = |layer: usize, tensor: &str| rows_of(&format!("blk.{layer}.{tensor}.weight"));
    let full_width = rows(is_full.len() - 1, "attn_q_norm")?;
    let (mut key_heads, mut mlp_widths) = (Vec::new(), Vec::new());
    for (layer, owner) in key_owners(config, &is_full)?.into_iter().enumerate() {
        let width = if is_full[layer] { full_width } else { config.count("head_dim")? };
        if rows(layer, "attn_q_norm")? != width {
            return Err(format!(
                "its `per_layer_config` gives layers of one type different heads, which llama.cpp \
                 cannot; {USE_HF}"
            ));
        }
        key_heads.push(rows(owner, "attn_k")? / width);
        mlp_widths.push(rows(layer, "ffn_up")?);
    }
    parameters.set("attention.key_length", Value::count(full_width));
    parameters.set("attention.value_length", Value::count(full_width));
    parameters.set("attention.head_count_kv", one_or_each(&key_heads));
    parameters.set("feed_forward_length", one_or_each(&mlp_widths));
    add_proportional_rope(&config.rope(FULL_ATTENTION), full_width, parameters)
}

fn add_shared_settings(config: &TextConfig, parameters: &mut Hyperparameters) -> Checked<()> {
    check_tanh_gelu(config, "hidden_activation")?;
    // Without the key, llama.cpp would cap Gemma 4's logits at 30.
    let cap = config.number("final_logit_softcapping").unwrap_or(0.0);
    parameters.set("final_logit_softcapping", Value::F32(cap as f32));
    let rope = config.rope(SLIDING_ATTENTION);
    if kind_of(&rope) != "default" {
        return Err(format!(
            "its sliding layers have the `rope_type` {:?}, and llama.cpp never scales those; \
             {USE_HF}",
            kind_of(&rope)
        ));
    }
    if let Ok(theta) = rope.number("rope_theta") {
        parameters.set("rope.freq_base_swa", Value::F32(theta as f32));
    }
    Ok(())
}

/// For each layer, the layer whose keys and values it uses.
fn key_owners(config: &TextConfig, is_full: &[bool]) -> Checked<Vec<usize>> {
    let owners = is_full.len().saturating_sub(config.count("num_kv_shared_layers")?);
    let owner_of = |layer: usize| {
        if layer < owners {
            return Some(layer);
        }
        let last_of_its_type = is_full[..owners].iter().rposition(|&full| full == is_full[layer]);
        let in_llama_cpp = owners.checked_sub(if is_full[layer] { 1 } else { 2 });
        last_of_its_type.filter(|&owner| Some(owner) == in_llama_cpp)
    };
    (0..is_full.len()).map(owner_of).collect::<Option<_>>().ok_or_else(|| {
        format!(
            "its `num_kv_shared_layers` do not come right after a sliding and a full layer, whose \
             keys llama.cpp always shares; {USE_HF}"
        )
    })
}

fn one_or_each(sizes: &[usize]) -> Value {
    match sizes {
        [first, rest @ ..] if rest.iter().all(|size| size == first) => Value::count(*first),
        _ => Value::integers(sizes.iter().map(|&size| size as i32)),
    }
}

/// llama.cpp rotates whole heads in the full layers, and needs a divisor for each pair.
fn add_proportional_rope(
    rope: &TextConfig,
    width: usize,
    parameters: &mut Hyperparameters,
) -> Checked<()> {
    add_rope(rope, width, &["linear", "proportional"], parameters)?;
    let mut divisors = vec![1.0; width / 2];
    if kind_of(rope) == "proportional" {
        let share = rope.number("partial_rotary_factor").unwrap_or(1.0);
        let rotated_pairs = (share * width as f64 / 2.0) as usize;
        divisors.iter_mut().skip(rotated_pairs).for_each(|divisor| *divisor = UNROTATED);
        if let Some(factor) = rope.number("factor").ok().filter(|&factor| factor != 1.0) {
            add_factor("linear", factor, parameters);
        }
    }
    parameters.vectors.push((FREQUENCY_DIVISORS, divisors));
    Ok(())
}
