use super::*;
use crate::test_files::{assert_refused, folder, saved_forms, write};

/// A small model of odd sizes, with `changes` laid over it.
fn text(changes: Value) -> String {
    let mut keys = json!({"model_type": "llama", "vocab_size": 259, "hidden_size": 54,
        "intermediate_size": 101, "num_hidden_layers": 2, "num_attention_heads": 9,
        "num_key_value_heads": 3});
    keys.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    format!("{keys:#}\n")
}

fn with(changes: Value) -> Result<LlamaConfig> {
    LlamaConfig::from_json(&text(changes))
}

#[test]
fn missing_keys_take_the_defaults_of_transformers() {
    let explicit = json!({"model_type": "llama", "vocab_size": 32000, "hidden_size": 4096,
        "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6, "initializer_range": 0.02, "attention_dropout": 0,
        "tie_word_embeddings": false, "attention_bias": false, "mlp_bias": false,
        "pad_token_id": null, "bos_token_id": 1, "eos_token_id": 2, "rope_theta": 10000});
    let bare = LlamaConfig::from_json(r#"{"architectures": ["LLaMAForCausalLM"]}"#).unwrap();
    assert_eq!(bare, LlamaConfig::from_json(&explicit.to_string()).unwrap());
}

#[test]
fn head_sizes_follow_from_the_others_unless_given() {
    let config = with(json!({"head_dim": null, "num_key_value_heads": null})).unwrap();
    assert_eq!((config.head_dim, config.num_key_value_heads), (6, 9));
    assert_eq!(with(json!({"head_dim": 16.0, "hidden_size": 50})).unwrap().head_dim, 16);
}

#[test]
fn token_ids_take_every_form() {
    let ids = |pad: Value, bos: Value, eos: Value| {
        let keys = json!({"pad_token_id": pad, "bos_token_id": bos, "eos_token_id": eos});
        let config = with(keys).unwrap();
        assert_eq!(LlamaConfig::from_json(&config.to_json()).unwrap(), config);
        (config.pad_token_id, config.bos_token_id, config.eos_token_ids)
    };
    assert_eq!(ids(json!(0), json!(0), json!(7)), (Some(0), Some(0), vec![7]));
    assert_eq!(ids(json!(-1), json!(-1), json!([7, 8])), (Some(258), None, vec![7, 8]));
    assert_eq!(ids(Value::Null, Value::Null, Value::Null), (None, None, vec![]));
}

#[test]
fn keys_that_change_nothing_are_accepted() {
    for keys in [
        json!({"is_llama_config": true, "rope_interleaved": false, "pretraining_tp": 2}),
        json!({"torch_dtype": "bfloat16", "dtype": "float16", "hidden_act": "swish"}),
        json!({"quantization_config": null, "partial_rotary_factor": 1, "pruned_heads": {}}),
        json!({"layer_types": ["full_attention"], "architectures": null, "sliding_window": null}),
        json!({"sliding_window": 4, "use_sliding_window": false}),
        json!({"sliding_window": 64, "max_position_embeddings": 64}),
    ] {
        with(keys).unwrap();
    }
}

#[test]
fn unsupported_and_impossible_values_are_refused_by_name() {
    for (key, value) in [
        ("model_type", json!("gpt2")),
        ("model_type", Value::Null),
        ("architectures", json!(["LlamaForSequenceClassification"])),
        ("hidden_act", json!("gelu")),
        ("quantization_config", json!({"bits": 4})),
        ("partial_rotary_factor", json!(0.5)),
        ("rope_interleaved", json!(true)),
        ("is_causal", json!(false)),
        ("sliding_window", json!(128)),
        ("layer_types", json!(["full_attention", "sliding_attention"])),
        ("transformers_weights", json!("other.safetensors")),
        ("vocab_size", json!(0)),
        ("vocab_size", json!(-1)),
        ("vocab_size", json!("259")),
        ("vocab_size", json!(1e300)),
        ("hidden_size", json!(54.5)),
        ("hidden_size", json!(55)),
        ("num_hidden_layers", json!(1_000_000)),
        ("num_attention_heads", json!(0)),
        ("num_key_value_heads", json!(0)),
        ("num_key_value_heads", json!(2)),
        ("head_dim", json!(7)),
        ("rms_norm_eps", json!(-1e-5)),
        ("attention_dropout", json!(1)),
        ("mlp_bias", json!("false")),
        ("pad_token_id", json!(259)),
        ("pad_token_id", json!(-260)),
        ("eos_token_id", json!("</s>")),
    ] {
        assert_refused(with(json!({key: value})), &[key]);
    }
    let huge = json!({"hidden_size": 9_000_000, "intermediate_size": 9_000_000});
    assert_refused(with(huge), &["parameters", "limit"]);
}

#[test]
fn a_mistral_with_layer_types_has_its_window_only_in_those_layers() {
    for model_type in ["mistral", "ministral"] {
        let config = with(json!({"model_type": model_type, "sliding_window": 5,
            "layer_types": ["full_attention", "sliding_attention"]}));
        let exported = LlamaConfig::from_json(&config.unwrap().to_json()).unwrap();
        let window = exported.window.unwrap();
        assert_eq!([0, 1].map(|layer| window.size_in_layer(layer)), [None, Some(5)]);
    }
}

#[test]
fn changed_fields_are_checked_again() {
    let mut config = with(json!({})).unwrap();
    config.validate().unwrap();
    config.attention_dropout = f32::NAN;
    assert_refused(config.validate(), &["attention_dropout"]);
    config.attention_dropout = 0.1;
    config.head_dim = usize::MAX;
    assert_refused(config.validate(), &["head_dim"]);
}

#[test]
fn an_export_is_f32_with_the_current_fields_and_the_unknown_keys() {
    let keys = json!({"torch_dtype": "bfloat16", "pretraining_tp": 2, "is_llama_config": true,
        "rms_norm_eps": 1e-5, "rope_parameters": {"rope_type": "default", "rope_theta": 1e5}});
    let mut config = with(keys).unwrap();
    config.num_hidden_layers = 5;
    assert_eq!(LlamaConfig::from_json(&config.to_json()).unwrap(), config);
    let export: Value = serde_json::from_str(&config.to_json()).unwrap();
    assert_eq!([&export["dtype"], &export["torch_dtype"]], ["float32"; 2]);
    assert_eq!([&export["rms_norm_eps"], &export["rope_theta"]], [1e-5, 1e5]);
    assert_eq!(export["is_llama_config"], true);
    assert!(export.get("pretraining_tp").is_none() && export.get("rope_parameters").is_none());
}

#[test]
fn a_folder_adds_the_end_tokens_of_its_generation_config() {
    let folder = folder();
    for form in saved_forms(&text(json!({}))) {
        write(&folder, "config.json", form);
        assert_eq!(LlamaConfig::from_folder(folder.path()).unwrap(), with(json!({})).unwrap());
    }
    write(&folder, "generation_config.json", r#"{"eos_token_id": [9, 2]}"#);
    assert_eq!(LlamaConfig::from_folder(folder.path()).unwrap().eos_token_ids, [2, 9]);
    write(&folder, "generation_config.json", "{");
    assert_refused(LlamaConfig::from_folder(folder.path()), &["generation_config.json"]);
}

#[test]
fn a_bad_file_is_named() {
    let folder = folder();
    assert_refused(LlamaConfig::from_folder(folder.path()), &["no config.json"]);
    for (content, words) in [
        ("{\n\"a\": 1,\n}".to_string(), "line 3"),
        ("[]".into(), "malformed"),
        (format!("{{\"a\": {}", "[".repeat(100_000)), "recursion limit"),
        (" ".repeat(2 << 20), "limit"),
        (text(json!({"hidden_act": "relu"})), "relu"),
    ] {
        write(&folder, "config.json", content);
        assert_refused(LlamaConfig::from_folder(folder.path()), &["config.json", words]);
    }
}
