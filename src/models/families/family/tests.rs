use super::*;
use crate::accel::Cpu;
use crate::models::families::FAMILIES;
use crate::models::hf::config_file::bad_config;
use crate::test_files::assert_refused;

fn parse(model_type: &str, keys: &Value) -> Result<FamilyConfig> {
    let family = FAMILIES.into_iter().find(|family| family.model_type == model_type).unwrap();
    FamilyConfig::parse(family, &keys.to_string()).map_err(bad_config)
}

fn mixers(model_type: &str, keys: &Value) -> Vec<MixerSpec> {
    let layers = parse(model_type, keys).unwrap().spec.layers;
    layers.into_iter().map(|layer| layer.mixer).collect()
}

/// The counts are those of `AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type))`.
#[test]
fn an_empty_config_has_the_parameters_that_it_has_in_transformers() -> Result<()> {
    let device = Device::new(Cpu::with_threads(1)?);
    for (model_type, parameters) in [
        ("smollm3", 3_075_098_624),
        ("phi3", 3_821_079_552),
        ("gemma3_text", 2_628_658_432),
        ("gemma4_text", 5_077_177_856),
        ("qwen3_5_text", 8_953_803_264),
    ] {
        let config = parse(model_type, &json!({}))?;
        assert_eq!(config.build(&device)?.parameter_count(), parameters, "{model_type}");
        let exported = serde_json::from_str(&config.to_json()).unwrap();
        assert!(mixers(model_type, &exported) == mixers(model_type, &json!({})), "{model_type}");
    }
    Ok(())
}

#[test]
fn the_keys_of_the_releases_mean_what_transformers_saves_for_them() {
    let long_rope =
        |kind: &str| json!({"type": kind, "short_factor": vec![1; 48], "long_factor": vec![2; 48]});
    let [sliding, full, linear] = ["sliding_attention", "full_attention", "linear_attention"];
    for (model_type, released, saved) in [
        (
            "smollm3",
            json!({"num_hidden_layers": 3, "no_rope_layer_interval": 2}),
            json!({"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "rope_theta": 2e6}),
        ),
        (
            "phi3",
            json!({"rope_scaling": long_rope("su")}),
            json!({"rope_parameters": long_rope("longrope")}),
        ),
        (
            "gemma3_text",
            json!({"num_hidden_layers": 3, "sliding_window_pattern": 2, "rope_theta": 500,
                "rope_local_base_freq": 70, "rope_scaling": {"rope_type": "linear", "factor": 8}}),
            json!({"num_hidden_layers": 3, "layer_types": [sliding, full, sliding],
                "rope_parameters": {
                    full: {"rope_type": "linear", "factor": 8, "rope_theta": 500},
                    sliding: {"rope_type": "default", "rope_theta": 70}}}),
        ),
        (
            "gemma4_text",
            json!({"num_hidden_layers": 2, "global_head_dim": 64, "attention_k_eq_v": true,
                "num_global_key_value_heads": 2}),
            json!({"num_hidden_layers": 2, "layer_types": [sliding, full], "attention_k_eq_v": true,
                "per_layer_config": {"01": {"head_dim": 64, "num_key_value_heads": 2}}}),
        ),
        (
            "qwen3_5_text",
            json!({"num_hidden_layers": 2, "full_attention_interval": 2}),
            json!({"num_hidden_layers": 2, "layer_types": [linear, full], "rope_parameters": {
                "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": true}}),
        ),
    ] {
        assert!(mixers(model_type, &released) == mixers(model_type, &saved), "{model_type}");
    }
}

#[test]
fn unsupported_and_impossible_values_are_refused_by_name() {
    for (model_type, key, value) in [
        ("smollm3", "architectures", json!(["SmolLM3ForTokenClassification"])),
        ("smollm3", "no_rope_layers", json!([1, 0])),
        ("smollm3", "no_rope_layer_interval", json!(0)),
        ("smollm3", "num_key_value_heads", json!(3)),
        ("smollm3", "partial_rotary_factor", json!(0.5)),
        ("smollm3", "hidden_size", Value::Null),
        ("phi3", "hidden_act", json!("gelu")),
        ("phi3", "partial_rotary_factor", json!(1.5)),
        ("phi3", "partial_rotary_factor", json!(0.001)),
        ("phi3", "resid_pdrop", json!(1)),
        ("phi3", "sliding_window", json!(0)),
        ("phi3", "quantization_config", json!({"bits": 4})),
        ("gemma3_text", "use_bidirectional_attention", json!(true)),
        ("gemma3_text", "hidden_activation", json!("silu")),
        ("gemma3_text", "sliding_window", Value::Null),
        ("gemma3_text", "layer_types", json!(["full_attention"])),
        ("gemma3_text", "final_logit_softcapping", json!(0)),
        ("gemma3_text", "query_pre_attn_scalar", Value::Null),
        ("gemma3_text", "rope_parameters", json!({"rope_type": "linear", "factor": 2})),
        ("gemma3_text", "rope_scaling", json!({"type": "linear", "factor": 2})),
        ("gemma4_text", "enable_moe_block", json!(true)),
        ("gemma4_text", "use_bidirectional_attention", json!("all")),
        ("gemma4_text", "num_kv_shared_layers", json!(27)),
        ("gemma4_text", "num_kv_shared_layers", json!(99)),
        ("gemma4_text", "per_layer_config", json!({"30": {"head_dim": 8}})),
        ("gemma4_text", "per_layer_config", json!({"3": {"intermediate_size": 8}})),
        ("gemma4_text", "vocab_size_per_layer_input", json!(100)),
        ("qwen3_5_text", "linear_num_key_heads", json!(5)),
        ("qwen3_5_text", "linear_conv_kernel_dim", json!(0)),
        ("qwen3_5_text", "num_hidden_layers", json!(1_000_000)),
    ] {
        assert_refused(parse(model_type, &json!({key: value})), &[key]);
    }
    let huge = json!({"linear_num_value_heads": 1 << 24, "linear_value_head_dim": 1 << 24});
    assert_refused(parse("qwen3_5_text", &huge), &["parameters", "limit"]);
}
