use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::accel::Cpu;
use crate::models::hf::Nesting;
use crate::models::{Lora, Registry};
use crate::test_files::{assert_refused, folder, write};
use crate::{Device, Result};

const WEIGHTS: &str = "model.safetensors";

/// The dtype, shape and bytes of each tensor, by name.
type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn cpu() -> Device {
    Device::new(Cpu::with_threads(1).unwrap())
}

fn text_config() -> Value {
    json!({"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1,
        "num_attention_heads": 1, "num_key_value_heads": 1, "eos_token_id": 3})
}

fn config() -> Value {
    json!({"model_type": "mistral3", "text_config": text_config(), "vision_config": {"depth": 1}})
}

fn read_tensors(file: &Path) -> Tensors {
    let bytes = fs::read(file).unwrap();
    let entry = |(name, view): (String, TensorView)| {
        let start = view.data().as_ptr().addr() - bytes.as_ptr().addr();
        assert_eq!(start % (view.dtype().bitsize() / 8), 0, "`{name}` is not aligned");
        (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()))
    };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(entry).collect()
}

fn write_tensors(folder: &Path, file: &str, tensors: &Tensors) {
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    write(folder, file, safetensors::serialize(views, None).unwrap());
}

/// A folder with an untied text model at `nesting`, and a tower of mixed dtypes.
fn release(nesting: Nesting) -> Result<(TempDir, Tensors)> {
    let (folder, mut text) = (folder(), text_config());
    text["model_type"] = json!("mistral");
    Registry::new().parse(&text.to_string())?.build(&cpu())?.save(Some(folder.path()))?;
    let text_tensors = read_tensors(&folder.path().join(WEIGHTS)).into_iter();
    let mut tensors: Tensors =
        text_tensors.map(|(name, tensor)| (nesting.name_of(&name), tensor)).collect();
    tensors.insert("vision_tower.q_proj.weight".into(), (Dtype::F16, vec![3], vec![255; 6]));
    tensors.insert("vision_tower.position_ids".into(), (Dtype::I64, vec![1], vec![7; 8]));
    tensors.insert("mtp.scale".into(), (Dtype::U8, vec![], vec![9]));
    write_tensors(folder.path(), WEIGHTS, &tensors);
    write(&folder, "config.json", config().to_string());
    Ok((folder, tensors))
}

#[test]
fn an_export_has_the_names_and_bytes_of_its_folder() -> Result<()> {
    for nesting in [Nesting::LLAVA, Nesting::NESTED] {
        let ((base, tensors), out) = (release(nesting)?, folder());
        let model = Registry::new().load(&base, &cpu())?;
        assert_eq!(model.named_parameters()[0].0, "model.embed_tokens.weight");
        model.save(Some(out.path()))?;
        assert_eq!(read_tensors(&out.path().join(WEIGHTS)), tensors);
        let exported: Value = serde_json::from_str(&Registry::new().open(&out)?.to_json()).unwrap();
        assert_eq!(exported["architectures"], json!(["Mistral3ForConditionalGeneration"]));
        assert_eq!(exported["vision_config"], config()["vision_config"]);
        // The class's default is a tie, which an output layer with its own values undoes.
        assert_eq!(exported["tie_word_embeddings"], false);
    }
    Ok(())
}

#[test]
fn a_missing_or_stray_text_weight_is_refused_by_its_name_in_the_file() -> Result<()> {
    let (base, tensors) = release(Nesting::LLAVA)?;
    let norm = "language_model.model.norm.weight";
    for name in [norm, "language_model.model.layers.1.self_attn.k_proj.weight", "score.weight"] {
        let mut changed = tensors.clone();
        if changed.remove(name).is_none() {
            changed.insert(name.into(), tensors[norm].clone());
        }
        write_tensors(base.path(), WEIGHTS, &changed);
        assert_refused(Registry::new().load(&base, &cpu()), &[name]);
    }
    Ok(())
}

#[test]
fn the_outer_end_tokens_win_and_edits_reach_both_levels() -> Result<()> {
    let mut keys = config();
    keys["eos_token_id"] = json!([4, 5]);
    let mut parsed = Registry::new().parse(&keys.to_string())?;
    assert_eq!(parsed.vocabulary().ends, [4, 5]);
    let settings = parsed.built_in_mut().unwrap();
    settings.end_tokens_mut().push(6);
    settings.set_dropout(0.5);
    let edited: Value = serde_json::from_str(&parsed.to_json()).unwrap();
    assert_eq!(edited["eos_token_id"], json!([4, 5, 6]));
    assert_eq!(edited["text_config"]["eos_token_id"], json!([4, 5, 6]));
    assert_eq!(edited["text_config"]["attention_dropout"], 0.5);
    assert_eq!(Registry::new().parse(&parsed.to_json())?.to_json(), parsed.to_json());
    Ok(())
}

#[test]
fn unsupported_configs_are_refused_by_name() {
    for (key, value, words) in [
        ("model_type", json!("qwen3_5_moe"), "qwen3_5_moe"),
        ("architectures", json!(["Mistral3Model"]), "Mistral3ForConditionalGeneration"),
        ("quantization_config", json!({"bits": 4}), "`quantization_config`"),
        ("eos_token_id", json!("end"), "`eos_token_id`"),
        ("text_config", Value::Null, "no `text_config`"),
        ("text_config", json!({"model_type": "mistral4"}), "mistral4"),
        ("text_config", json!({"hidden_act": "gelu"}), "in `text_config`, `hidden_act`"),
    ] {
        let mut keys = config();
        keys[key] = value;
        assert_refused(Registry::new().parse(&keys.to_string()), &[words]);
    }
}

#[test]
fn custom_code_is_dropped_for_a_known_family_and_refused_for_another() -> Result<()> {
    let mut plain = text_config();
    plain["model_type"] = json!("mistral");
    for mut keys in [plain, config()] {
        keys["auto_map"] = json!({"AutoModel": "custom.Model"});
        assert!(!Registry::new().parse(&keys.to_string())?.to_json().contains("auto_map"));
        keys["model_type"] = json!("custom");
        assert_refused(Registry::new().parse(&keys.to_string()), &["runs no custom code"]);
    }
    Ok(())
}

#[test]
fn an_adapter_keeps_the_names_of_its_class_and_adapts_no_tower() -> Result<()> {
    let ((base, _), first, second) = (release(Nesting::LLAVA)?, folder(), folder());
    let save = |lora: Lora, out: &TempDir| {
        let model = Registry::new().load(&base, &cpu())?;
        lora.apply(&model)?;
        lora.save(&model, "base", Some(out.path()))?;
        Ok(read_tensors(&out.path().join(Lora::WEIGHTS_FILE)))
    };
    let mut tensors = save(Lora::new(2).targets(["q_proj"]).trainable_tokens([1]), &first)?;
    let down = "base_model.model.model.language_model.layers.0.self_attn.q_proj.lora_A.weight";
    assert!(tensors.contains_key(down));
    assert_eq!(save(Lora::load(&first)?, &second)?, tensors);

    let in_tower = "model.vision_tower.q_proj.lora_A.weight";
    tensors.insert(format!("{}{in_tower}", Lora::TENSOR_PREFIX), tensors[down].clone());
    write_tensors(first.path(), Lora::WEIGHTS_FILE, &tensors);
    assert_refused(save(Lora::load(&first)?, &second), &[in_tower, "vision or audio tower"]);
    Ok(())
}

#[test]
fn an_inner_mistral_slides_in_every_layer_whatever_its_layer_types() -> Result<()> {
    let logits = |layer_types: Value| {
        let (mut config, device) = (config(), cpu());
        config["text_config"]["sliding_window"] = json!(1);
        config["text_config"]["layer_types"] = layer_types;
        let model = Registry::new().parse(&config.to_string())?.build(&device)?;
        model.forward(&crate::Tensor::from_ids(&device, &[1, 2, 3], &[1, 3])?)?.to_vec()
    };
    assert_eq!(logits(json!(["full_attention"]))?, logits(Value::Null)?);
    Ok(())
}
