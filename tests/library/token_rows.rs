//! LoRA's trainable rows of the token embedding and of the output layer.

use std::path::Path;

use gradmesh::accel::Quantization;
use gradmesh::models::{LanguageModel, Llama, LlamaConfig, Lora, Registry};
use gradmesh::nn::{Layer, Linear, Param, Sequential};
use gradmesh::optim::Sgd;
use gradmesh::parallel::{Fsdp, MixedPrecision, parallelize};
use gradmesh::{DType, Device, IGNORED_TARGET, Result, Tensor};
use serde_json::{Value, json};

use crate::support::{assert_close, assert_fails, cpu, on_mesh, reference};

/// Untied, tied with 32 as its padding token, and with a table of positions.
const MODELS: [&str; 3] = ["biased", "tied", "gpt2"];
const TOKENS: [u32; 4] = [3, 32, 100, 101];

type Model = Layer<dyn LanguageModel>;

fn lora() -> Lora {
    Lora::new(2).trainable_tokens(TOKENS)
}

fn batch(device: &Device) -> Result<[Tensor; 2]> {
    let inputs = Tensor::from_ids(device, &[3, 9, 32, 101, 70, 3], &[1, 6])?;
    Ok([inputs, Tensor::from_ids(device, &[9, IGNORED_TARGET, 101, 32, 3, 100], &[1, 6])?])
}

fn logits(model: &Model, device: &Device) -> Result<Vec<f32>> {
    model.forward(&batch(device)?[0])?.to_vec()
}

fn rows_of(model: &Model) -> Vec<Param> {
    let mut params = model.named_parameters();
    params.retain(|(name, _)| name.ends_with("token_adapter.trainable_tokens_delta"));
    params.into_iter().map(|(_, param)| param).collect()
}

/// Takes two steps, and gives the loss after them.
fn train(model: &Model, device: &Device) -> Result<f32> {
    let [inputs, targets] = batch(device)?;
    let mut optimizer = Sgd::new(model.parameters(), 0.3);
    for _ in 0..2 {
        model.loss(&inputs, &targets)?.backward()?;
        optimizer.step()?;
        optimizer.zero_grad();
    }
    model.loss(&inputs, &targets)?.item()
}

#[test]
fn the_rows_get_the_gradients_that_the_whole_tables_would() -> Result<()> {
    let device = cpu();
    let [inputs, targets] = batch(&device)?;
    for name in MODELS {
        let whole = Registry::new().load(reference(name), &device)?;
        whole.loss_sum(&inputs, &targets)?.backward()?;
        let mut expected = Vec::new();
        let vocabulary = whole.lm_head().weight.shape()[0];
        for table in whole.parameters().iter().filter(|param| param.shape()[0] == vocabulary) {
            let ids = Tensor::from_ids(&device, &TOKENS, &[TOKENS.len()])?;
            expected.extend(table.full_grad()?.unwrap().embed(&ids)?.to_vec()?);
        }
        for is_fused in [true, false] {
            let model = Registry::new().load(reference(name), &device)?;
            lora().apply(&model)?;
            let loss = match is_fused {
                true => model.loss_sum(&inputs, &targets)?,
                false => model.forward(&inputs)?.cross_entropy_each(&targets)?.sum()?,
            };
            loss.backward()?;
            let mut found = Vec::new();
            for rows in rows_of(&model) {
                found.extend(rows.full_grad()?.unwrap().to_vec()?);
            }
            assert_close(name, &found, &expected, 1e-5);
            assert!(model.lm_head().weight.full_grad()?.is_none());
        }
    }
    Ok(())
}

#[test]
fn a_sharded_run_saves_an_adapter_and_a_merged_model_with_one_ranks_logits() -> Result<()> {
    for name in MODELS {
        let device = cpu();
        let alone = Registry::new().load(reference(name), &device)?;
        lora().apply(&alone)?;
        let loss = train(&alone, &device)?;
        let expected = logits(&alone, &device)?;

        let folder = tempfile::tempdir().unwrap();
        let [adapter, merged] = ["adapter", "merged"].map(|part| folder.path().join(part));
        on_mesh(&[("fsdp", 2), ("tp", 2)], |mesh| {
            let model = Registry::new().load(reference(name), mesh.device())?;
            lora().apply(&model)?;
            parallelize(&model, mesh.axis("tp")?, model.tp_plan(name != "biased"))?;
            Fsdp::new(mesh.axis("fsdp")?).unit(&model.blocks()[0]).apply(&model)?;
            assert_close(name, &[train(&model, mesh.device())?], &[loss], 1e-4);
            assert_close(name, &logits(&model, mesh.device())?, &expected, 1e-4);
            lora().save(&model, name, (mesh.rank() == 0).then_some(&adapter))?;
            model.save((mesh.rank() == 0).then_some(&merged))
        });
        let reloaded = Registry::new().load(reference(name), &device)?;
        // A token that is added to a loaded adapter changes nothing until it trains.
        Lora::load(&adapter)?.trainable_tokens([9, 32]).apply(&reloaded)?;
        assert_eq!(rows_of(&reloaded)[0].shape()[0], TOKENS.len() + 1);
        for model in [reloaded, Registry::new().load(&merged, &device)?] {
            assert_close(name, &logits(&model, &device)?, &expected, 1e-4);
        }
    }
    Ok(())
}

#[test]
fn on_bf16_and_quantised_weights_the_rows_train_with_no_copy_of_the_table() -> Result<()> {
    const TABLE_BYTES: usize = 20_000 * 64 * 2;
    let json = r#"{"model_type": "llama", "vocab_size": 20000, "hidden_size": 64,
        "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}"#;
    let run = |lora: Lora| -> Result<(f32, usize)> {
        let device = cpu();
        let model = Llama::new(&LlamaConfig::from_json(json)?, &device)?.into_dyn();
        lora.frozen_dtype(DType::BF16).quantize(Quantization::Q4_0).apply(&model)?;
        MixedPrecision::new(DType::BF16).apply(&model)?;
        Ok((train(&model, &device)?, device.memory().peak_bytes))
    };
    let ((plain_loss, plain_peak), (loss, peak)) = (run(Lora::new(2))?, run(lora())?);
    assert!(loss < plain_loss - 1.0, "{loss} and {plain_loss}");
    assert!(peak < plain_peak + TABLE_BYTES / 10, "{peak} and {plain_peak}");
    Ok(())
}

/// A copy of the adapter in `from`, whose `trainable_token_indices` are `indices`.
fn with_indices(from: &Path, indices: Value) -> tempfile::TempDir {
    const FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];
    let folder = tempfile::tempdir().unwrap();
    let text = std::fs::read(from.join(FILES[0])).unwrap();
    let mut config: Value = serde_json::from_slice(&text).unwrap();
    config["trainable_token_indices"] = indices;
    std::fs::write(folder.path().join(FILES[0]), config.to_string()).unwrap();
    std::fs::copy(from.join(FILES[1]), folder.path().join(FILES[1])).unwrap();
    folder
}

#[test]
fn ids_that_fit_neither_the_model_nor_the_saved_rows_are_refused() -> Result<()> {
    let (device, five) = (cpu(), [1, 2, 3, 4, 5]);
    let tied = || Llama::load(reference("tied"), &device);
    for (indices, problem) in [
        (json!([1, 1, 2, 3, 4]), "distinct token ids"),
        (json!([-1]), "distinct token ids"),
        (json!([1, 2]), "has shape [5, 18]"),
        (json!([1, 2, 3, 4, 127]), "token 127"),
        (json!(null), "trainable_tokens_delta"),
        (json!({"q_proj": five}), "q_proj"),
        (json!({"embed_tokens": five, "lm_head": [1]}), "tied"),
    ] {
        let folder = with_indices(&reference("dpo/adapter"), indices);
        assert_fails(Lora::load(folder.path()).and_then(|lora| lora.apply(&tied()?)), &[problem]);
    }
    assert_fails(
        lora().apply(&Sequential::new([Linear::new(&device, 2, 2)])),
        &["token embedding"],
    );
    Ok(())
}
