//! Frozen weights that are stored as bf16 or as blocks, and the adapters beside them.

use gradmesh::accel::Quantization;
use gradmesh::checkpoint::{load_model_state, model_state};
use gradmesh::graph::Graph;
use gradmesh::models::{KvCache, Llama, LlamaConfig, Lora};
use gradmesh::nn::{Layer, Param};
use gradmesh::parallel::{Ddp, DeviceMesh, Fsdp, Recompute, parallelize};
use gradmesh::{DType, Device, Result, Tensor};
use serde_json::json;

use crate::older_backend::OlderCpu;
use crate::support::{assert_close, assert_fails, cpu, gradients, on_mesh};

const FORMATS: [Quantization; 2] = [Quantization::Q8_0, Quantization::Q4_0];
/// Three blocks, so a row of blocks ends in padding, and two ranks cut inside one.
const NARROW: usize = 96;
/// The MLP's matrices are then more than one slab, and are drawn on several threads.
const WIDE: usize = 16_480;

fn llama(device: &Device, mlp_width: usize) -> Result<Layer<Llama>> {
    let keys = json!({
        "model_type": "llama", "vocab_size": 50, "hidden_size": 64, "intermediate_size": mlp_width,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2,
        "attention_bias": true, "initializer_range": 0.1,
    });
    Llama::new(&LlamaConfig::from_json(&keys.to_string())?, device)
}

/// With adapters and biases that are not zero.
fn adapted(device: &Device, mlp_width: usize, lora: Lora) -> Result<Layer<Llama>> {
    let model = llama(device, mlp_width)?;
    lora.apply(&model)?;
    for (seed, (name, param)) in (0..).zip(model.named_parameters()) {
        if name.contains("lora_B") || name.ends_with("bias") {
            param.assign(&Tensor::randn(device, seed, param.shape())?.scale(0.1)?)?;
        }
    }
    Ok(model)
}

fn ids(device: &Device) -> Result<Tensor> {
    Tensor::from_ids(device, &[3, 1, 4, 1, 5, 9, 2, 6, 5, 35], &[2, 5])
}

fn logits(model: &Layer<Llama>) -> Result<Vec<f32>> {
    model.forward(&ids(model.parameters()[0].device())?)?.to_vec()
}

fn loss_and_gradients(model: &Layer<Llama>) -> Result<Vec<f32>> {
    let ids = ids(model.parameters()[0].device())?;
    let loss = model.loss(&ids, &ids)?;
    loss.backward()?;
    Ok([loss.to_vec()?, gradients(model)?].concat())
}

fn values(model: &Layer<Llama>) -> Result<Vec<f32>> {
    let each = model.parameters().into_iter().map(|param| param.full_value()?.to_vec());
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

/// A model that holds in f32 the values of one that is quantised to `format`.
fn dequantized(mlp_width: usize, format: Quantization) -> Result<Layer<Llama>> {
    let device = cpu();
    let quantized = adapted(&device, mlp_width, Lora::new(2).quantize(format))?;
    let dense = adapted(&device, mlp_width, Lora::new(2))?;
    load_model_state(&dense, &model_state(&quantized)?)?;
    Ok(dense)
}

fn spread(model: &Layer<Llama>, mesh: &DeviceMesh) -> Result<()> {
    parallelize(model, mesh.axis("tp")?, model.tp_plan(false))?;
    Recompute::new().layer(Llama::BLOCKS).apply(model)?;
    Fsdp::new(mesh.axis("fsdp")?).unit(Llama::BLOCKS).apply(model).map(drop)
}

#[test]
fn quantising_rounds_only_the_decoders_matrices_and_by_a_step_at_most() -> Result<()> {
    let exact = adapted(&cpu(), 80, Lora::new(2))?;
    for (format, steps) in FORMATS.into_iter().zip([127.0, 8.0]) {
        let rounded = adapted(&cpu(), 80, Lora::new(2).quantize(format))?;
        for ((name, exact), rounded) in exact.named_parameters().iter().zip(rounded.parameters()) {
            let (exact, rounded) = (exact.value()?.to_vec()?, rounded.value()?.to_vec()?);
            // The input width of `down_proj` is no whole count of blocks.
            let is_quantized = name.ends_with("_proj.weight") && !name.contains("down_proj");
            assert_eq!(exact != rounded, is_quantized, "{name}");
            for (exact, rounded) in exact.chunks(32).zip(rounded.chunks(32)) {
                let largest = exact.iter().fold(0.0, |largest: f32, x| largest.max(x.abs()));
                assert_close(name, rounded, exact, 1.01 * largest / steps);
            }
        }
    }
    Ok(())
}

#[test]
fn blocks_train_as_their_values_do_on_every_layout() -> Result<()> {
    for format in FORMATS {
        let dense = dequantized(NARROW, format)?;
        let expected = (values(&dense)?, loss_and_gradients(&dense)?);
        for (fsdp, tp, is_made_first) in [(1, 1, false), (3, 1, false), (2, 2, false), (1, 5, true)]
        {
            for found in on_mesh(&[("fsdp", fsdp), ("tp", tp)], |mesh| {
                let model = adapted(mesh.device(), NARROW, Lora::new(2).quantize(format))?;
                if is_made_first {
                    logits(&model)?;
                }
                spread(&model, mesh)?;
                Ok((values(&model)?, loss_and_gradients(&model)?))
            }) {
                let what = format!("{format} on {fsdp} x {tp}");
                assert!(found.0 == expected.0, "{what} has other values");
                assert_close(&what, &found.1, &expected.1, 1e-5);
            }
        }
    }
    Ok(())
}

#[test]
fn weights_that_exist_already_are_quantised_to_the_same_values() -> Result<()> {
    let [late, early] = [true, false].map(|is_made_first| {
        let model = llama(&cpu(), NARROW)?;
        if is_made_first {
            logits(&model)?;
        }
        Lora::new(2).quantize(Quantization::Q4_0).apply(&model)?;
        values(&model)
    });
    assert!(late? == early?);
    Ok(())
}

#[test]
fn a_format_that_only_files_hold_is_refused() -> Result<()> {
    let applied = Lora::new(2).quantize(Quantization::Q4K).apply(&llama(&cpu(), NARROW)?);
    assert_fails(applied, &["q4_k", "q8_0 or q4_0"]);
    Ok(())
}

#[test]
fn a_back_end_without_the_kernels_gives_the_same_results() -> Result<()> {
    for (format, dequantizes) in FORMATS.into_iter().zip([true, false]) {
        let expected = loss_and_gradients(&dequantized(WIDE, format)?)?;
        let device = Device::new(OlderCpu { dequantizes, ..OlderCpu::new()? });
        let found = loss_and_gradients(&adapted(&device, WIDE, Lora::new(2).quantize(format))?)?;
        assert_close("loss and gradients", &found, &expected, 1e-4);
    }
    Ok(())
}

#[test]
fn a_merge_in_slabs_adds_to_the_stored_values_on_every_layout() -> Result<()> {
    let dense = dequantized(WIDE, Quantization::Q4_0)?;
    let matrix = |name: String| {
        let found = dense.named_parameters().into_iter().find(|(other, _)| *other == name);
        found.map(|(_, param)| param.full_value()).transpose()
    };
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[("fsdp", 3), ("tp", 2)], |mesh| {
        let model = adapted(mesh.device(), WIDE, Lora::new(2).quantize(Quantization::Q4_0))?;
        spread(&model, mesh)?;
        model.save((mesh.rank() == 0).then_some(folder.path()))
    });
    for (name, merged) in Llama::load(folder.path(), &cpu())?.named_parameters() {
        let factor = |part: &str| matrix(name.replace("weight", part));
        let mut expected = matrix(name.clone())?.unwrap();
        if name.ends_with("_proj.weight") {
            let [down, up] = [factor("lora_A.weight")?.unwrap(), factor("lora_B.weight")?.unwrap()];
            expected = expected.add(&up.matmul(&down)?.scale(2.0)?)?;
        }
        assert_close(&name, &merged.full_value()?.to_vec()?, &expected.to_vec()?, 1e-6);
    }
    Ok(())
}

#[test]
fn a_bf16_file_is_held_in_half_the_memory_and_nothing_else_changes() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    llama(&cpu(), NARROW)?.save_as(Some(folder.path()), DType::BF16)?;
    let load = |lora: Lora| -> Result<_> {
        let device = cpu();
        let model = Llama::load(folder.path(), &device)?;
        lora.apply(&model)?;
        let values = values(&model)?;
        Ok((model, values, device.memory().current_bytes))
    };
    let (small, small_values, small_bytes) = load(Lora::new(1))?;
    let (wide, wide_values, wide_bytes) = load(Lora::new(1).frozen_dtype(DType::F32))?;
    assert!(small_values == wide_values);
    assert!(small_bytes < wide_bytes * 6 / 10, "{small_bytes} against {wide_bytes}");
    assert_eq!(small.forward(&ids(small.parameters()[0].device())?)?.dtype(), DType::F32);
    assert_eq!(small.parameters()[0].value()?.dtype(), DType::F32);
    for thawed in [false, true] {
        if thawed {
            [&small, &wide].iter().for_each(|model| model.set_trainable(true));
        }
        assert_close("results", &loss_and_gradients(&small)?, &loss_and_gradients(&wide)?, 1e-5);
    }

    let (captured, ..) = load(Lora::new(1))?;
    let (table, ids) = (&captured.parameters()[0], ids(captured.parameters()[0].device())?);
    let graph = Graph::of_forward(&captured, &[&ids], |inputs| captured.forward(&inputs[0]))?;
    table.assign(&Tensor::randn(table.device(), 0, table.shape())?)?;
    assert_eq!(graph.run(&[&ids])?.to_vec()?, logits(&captured)?);

    // Rank 1 has no file, and takes rank 0's values.
    for found in on_mesh(&[("dp", 2)], |mesh| {
        let model = match mesh.rank() {
            0 => Llama::load(folder.path(), mesh.device())?,
            _ => llama(mesh.device(), NARROW)?,
        };
        Lora::new(1).apply(&model)?;
        Ddp::new(mesh.axis("dp")?).apply(&model)?;
        values(&model)
    }) {
        assert!(found == wide_values);
    }
    Ok(())
}

#[test]
fn thawed_blocks_keep_their_values_and_get_gradients() -> Result<()> {
    let model = adapted(&cpu(), NARROW, Lora::new(2).quantize(Quantization::Q4_0))?;
    let dense = dequantized(NARROW, Quantization::Q4_0)?;
    [&model, &dense].iter().for_each(|model| model.set_trainable(true));
    assert_eq!(loss_and_gradients(&model)?, loss_and_gradients(&dense)?);
    assert!(model.parameters().iter().map(Param::local_grad).all(|grad| grad.unwrap().is_some()));
    Ok(())
}

#[test]
fn a_graph_replays_on_the_stored_form() -> Result<()> {
    let device = cpu();
    let lora = Lora::new(2).quantize(Quantization::Q8_0).frozen_dtype(DType::BF16);
    let (model, ids) = (adapted(&device, NARROW, lora)?, ids(&device)?);
    let graph = Graph::of_forward(&model, &[&ids], |inputs| model.forward(&inputs[0]))?;
    assert!(graph.to_code().contains("quantized_matmul"));
    assert_eq!(graph.run(&[&ids])?.to_vec()?, logits(&model)?);
    model.set_trainable(true);
    assert_fails(graph.run(&[&ids]), &["capture again"]);
    Ok(())
}

#[test]
fn an_adapters_dropout_acts_only_on_the_adapter_and_only_in_training() -> Result<()> {
    let (plain, device) = (adapted(&cpu(), NARROW, Lora::new(2))?, cpu());
    let dropping = adapted(&device, NARROW, Lora::new(2).dropout(0.5))?;
    assert_ne!(logits(&dropping)?, logits(&plain)?);
    let [generated, expected] = [&dropping, &plain].map(|model| {
        model.next_logits(&ids(model.parameters()[0].device())?, &mut KvCache::default())?.to_vec()
    });
    assert_eq!(generated?, expected?);
    dropping.eval();
    assert_eq!(logits(&dropping)?, logits(&plain)?);

    // New adapters add zero, whatever they drop.
    let fresh = llama(&cpu(), NARROW)?;
    Lora::new(2).dropout(0.5).apply(&fresh)?;
    assert_eq!(logits(&fresh)?, logits(&llama(&cpu(), NARROW)?)?);
    assert_fails(Lora::new(2).dropout(1.0).apply(&llama(&device, NARROW)?), &["dropout"]);
    Ok(())
}

#[test]
fn a_saved_adapter_loads_with_its_scale_and_targets() -> Result<()> {
    fn is_plain_data<T: Send + Sync + std::panic::UnwindSafe + std::panic::RefUnwindSafe>(_: &T) {}
    let (folder, lora) =
        (tempfile::tempdir().unwrap(), Lora::new(3).alpha(5.0).targets(["v_proj"]));
    is_plain_data(&lora);
    let trained = llama(&cpu(), NARROW)?;
    lora.apply(&trained)?;
    let (_, up) =
        trained.named_parameters().into_iter().find(|(name, _)| name.contains("lora_B")).unwrap();
    up.assign(&Tensor::randn(up.device(), 0, up.shape())?)?;
    lora.save(&trained, "base", Some(folder.path()))?;

    let model = llama(&cpu(), NARROW)?;
    assert_fails(Lora::load(folder.path())?.targets(["q_proj"]).apply(&model), &["contradicts"]);
    assert!(model.parameters().iter().all(Param::is_trainable));
    Lora::load(folder.path())?.apply(&model)?;
    assert_eq!(logits(&model)?, logits(&trained)?);
    Ok(())
}
