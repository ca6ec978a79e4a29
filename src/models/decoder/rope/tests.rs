//! The expected values are `rope.inv_freq` and `rope.attention_scaling` in transformers 5, after
//!
//! ```python
//! rope = LlamaRotaryEmbedding(LlamaConfig(
//!     head_dim=8, max_position_embeddings=512, rope_theta=50000.0, rope_scaling=scaling))
//! rope(torch.zeros(1), torch.arange(positions)[None])
//! ```

use serde_json::{Value, json};

use super::RopeFrequencies;
use crate::Result;
use crate::models::LlamaConfig;
use crate::test_files::assert_refused;

const PLAIN: [f32; 4] = [1.0, 0.066874035, 0.004472136, 0.00029906977];

fn config(mut keys: Value) -> Result<LlamaConfig> {
    keys["model_type"] = json!("llama");
    keys["head_dim"] = json!(8);
    keys["max_position_embeddings"] = json!(512);
    LlamaConfig::from_json(&keys.to_string())
}

fn frequencies(config: &LlamaConfig, positions: usize) -> RopeFrequencies {
    config.rope.frequencies(config.head_dim, config.max_position_embeddings, positions)
}

/// Checks the forms of transformers 4 and 5, and the export of each, bit for bit.
#[track_caller]
fn check(scaling: Value, positions: usize, inverse: [f32; 4], attention_factor: f32) {
    let old = config(json!({"rope_theta": 50000.0, "rope_scaling": scaling})).unwrap();
    let mut parameters = scaling;
    parameters["rope_theta"] = json!(50000);
    assert_eq!(config(json!({"rope_parameters": parameters})).unwrap(), old);
    let expected = RopeFrequencies { inverse: inverse.into(), attention_factor };
    assert_eq!(frequencies(&old, positions), expected);
    let exported = LlamaConfig::from_json(&old.to_json()).unwrap();
    assert_eq!(frequencies(&exported, positions), expected);
}

#[test]
fn default_and_linear() {
    check(Value::Null, 8, PLAIN, 1.0);
    check(json!({}), 8, PLAIN, 1.0);
    check(json!({"rope_type": "default", "factor": 1.0}), 9999, PLAIN, 1.0);
    let linear = json!({"type": "linear", "factor": 3.0});
    check(linear, 8, [0.33333334, 0.022291346, 0.001490712, 9.9689925e-5], 1.0);
}

#[test]
fn dynamic_stretches_only_past_the_longest_sequence() {
    let dynamic = json!({"rope_type": "dynamic", "type": "dynamic", "factor": 3.0});
    check(dynamic.clone(), 512, PLAIN, 1.0);
    check(dynamic, 700, [1.0, 0.052208763, 0.0027257549, 0.00014230829], 1.0);
}

#[test]
fn llama3() {
    let scaling = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 128});
    check(scaling, 8, [1.0, 0.0154268, 0.000559017, 3.738372e-5], 1.0);
}

#[test]
fn yarn() {
    let usual = json!({"rope_type": "yarn", "factor": 4.0, "finetuned": true,
        "original_max_position_embeddings": 128});
    check(usual, 8, [1.0, 0.04179627, 0.001118034, 7.476744e-5], 1.1386294);
    let tuned = json!({"rope_type": "yarn", "factor": 3.0, "beta_fast": 16, "beta_slow": 0.5,
        "mscale": 1.0, "mscale_all_dim": 0.7, "truncate": false});
    check(tuned, 8, [1.0, 0.05301857, 0.001490712, 9.968992e-5], 1.0306047);
}

#[test]
fn longrope_changes_lists_past_the_original_length() {
    let scaling = json!({"rope_type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3],
        "long_factor": [2, 3, 5, 7], "original_max_position_embeddings": 128});
    check(scaling.clone(), 128, [1.0, 0.06079457, 0.00372678, 0.00023005369], 1.1338934);
    check(scaling, 129, [0.5, 0.022291344, 0.00089442724, 4.2724252e-5], 1.1338934);
}

#[test]
fn proportional_leaves_the_slow_pairs_still() {
    let scaling = json!({"rope_type": "proportional", "partial_rotary_factor": 0.5});
    check(scaling, 8, [PLAIN[0], PLAIN[1], 0.0, 0.0], 1.0);
}

#[test]
fn conflicting_keys_resolve_as_in_transformers() {
    let yarn = |length: u32| json!({"type": "yarn", "original_max_position_embeddings": length});
    for (conflicting, plain) in [
        (json!({"rope_theta": 5, "rope_parameters": {"rope_theta": 7}}), json!({"rope_theta": 7})),
        (
            json!({"rope_scaling": yarn(64), "rope_parameters": yarn(32)}),
            json!({"rope_scaling": yarn(64)}),
        ),
        (
            json!({"rope_scaling": yarn(64), "original_max_position_embeddings": 32}),
            json!({"rope_scaling": yarn(32)}),
        ),
        (
            json!({"rope_parameters": {"full_attention": {"rope_theta": 5}, "rope_theta": 7}}),
            json!({"rope_theta": 7}),
        ),
        (
            json!({"rope_parameters": {"full_attention": yarn(64)}}),
            json!({"rope_scaling": yarn(64)}),
        ),
    ] {
        assert_eq!(config(conflicting).unwrap(), config(plain).unwrap());
    }
}

#[test]
fn bad_settings_are_refused_by_name() {
    for (parameters, words) in [
        (json!({"rope_type": "axial"}), "axial"),
        (json!({"factor": 2}), "`rope_parameters.rope_type` is missing"),
        (json!({"type": "linear"}), "`rope_parameters.factor` is missing"),
        (json!({"type": "linear", "factor": 0}), "`rope_parameters.factor` is 0"),
        (json!({"type": "llama3", "factor": 8}), "low_freq_factor"),
        (json!({"type": "yarn", "original_max_position_embeddings": 0}), "at least 2"),
        (json!({"type": "longrope", "short_factor": [1], "long_factor": [1]}), "give it 4"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"alpha": 2}), "alpha"),
        (
            json!({"full_attention": {"rope_theta": 9}, "sliding_attention": {"rope_theta": 8}}),
            "differ between layer types",
        ),
        (json!({"rope_theta": 1}), "rope_theta"),
        (json!("linear"), "an object"),
    ] {
        assert_refused(config(json!({"rope_parameters": parameters})), &[words]);
    }
}
