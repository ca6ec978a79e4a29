//! Whole models, as a program uses them.

use gradmesh::models::{Gpt2, KvCache, Llama, Lora, Registry};
use gradmesh::nn::{Layer, Linear, Sequential};
use gradmesh::parallel::{Ddp, Fsdp};
use gradmesh::{Device, Result, Tensor};
use safetensors::SafeTensors;

use crate::support::{assert_close, assert_fails, cpu, on_mesh, reference};

fn ids(device: &Device, text: &str) -> Result<Tensor> {
    Tensor::from_ids(device, &text.bytes().map(u32::from).collect::<Vec<_>>(), &[1, text.len()])
}

fn pytorchs_logits(name: &str) -> Vec<f32> {
    let bytes = std::fs::read(reference(name).join("expected.safetensors")).unwrap();
    let logits = SafeTensors::deserialize(&bytes).unwrap().tensor("logits").unwrap();
    logits.data().chunks(4).map(bytemuck::pod_read_unaligned).collect()
}

const FAMILIES: [&str; 11] = [
    "biased", "tied", "mistral", "qwen2", "qwen3", "gpt2", "smollm3", "phi3", "gemma3", "gemma4",
    "qwen3.5",
];

#[test]
fn logits_are_pytorchs_with_and_without_a_cache() -> Result<()> {
    for name in FAMILIES {
        let (device, expected) = (cpu(), pytorchs_logits(name));
        let model = Registry::new().load(reference(name), &device)?;
        let whole = model.forward(&ids(&device, "A ring has no")?)?;
        assert_close(name, &whole.to_vec()?, &expected, 1e-5);

        let (mut cache, vocabulary) = (KvCache::default(), whole.shape()[2]);
        for piece in ["A r", "i", "n", "g has", " no"] {
            let logits = model.next_logits(&ids(&device, piece)?, &mut cache)?.to_vec()?;
            let row = &expected[(cache.positions() - 1) * vocabulary..][..vocabulary];
            assert_close(piece, &logits, row, 1e-5);
        }
        let two_texts = Tensor::from_ids(&device, &[1, 2], &[2, 1])?;
        assert_fails(model.next_logits(&two_texts, &mut cache), &["KvCache"]);
    }
    Ok(())
}

#[test]
fn the_registry_opens_every_built_in_family() -> Result<()> {
    for name in FAMILIES {
        let (registry, device) = (Registry::new(), cpu());
        let model = registry.load(reference(name), &device)?;
        let logits = model.forward(&ids(&device, "A ring has no")?)?;
        assert_close(name, &logits.to_vec()?, &pytorchs_logits(name), 1e-5);

        let config = registry.open(reference(name))?;
        assert_eq!(config.vocabulary().size, logits.shape()[2]);
        assert_eq!(config.vocabulary().positions_are_fixed, name == "gpt2");
        let mut keys: serde_json::Value = serde_json::from_str(&config.to_json()).unwrap();
        let layers = &mut keys[if name == "gpt2" { "n_layer" } else { "num_hidden_layers" }];
        *layers = (layers.as_u64().unwrap() + 1).into();
        for by_layer in
            ["layer_types", "no_rope_layers", "per_layer_config", "num_kv_shared_layers"]
        {
            keys.as_object_mut().unwrap().remove(by_layer);
        }
        let deeper = registry.parse(&keys.to_string())?;
        assert_fails(deeper.load(&reference(name), &device), &["config.json that was saved"]);
        assert_eq!(config.clone().build(&device)?.parameter_count(), model.parameter_count());
    }
    Ok(())
}

#[test]
fn windows_and_states_give_the_same_logits_in_blocks_as_token_by_token() -> Result<()> {
    let (device, text) = (cpu(), "A ring has no end. ".repeat(14));
    for name in ["mistral", "gemma4", "qwen3.5"] {
        let model = Registry::new().load(reference(name), &device)?;
        let (whole, mut cache) = (model.forward(&ids(&device, &text)?)?, KvCache::default());
        for (at, row) in whole.to_vec()?.chunks(whole.shape()[2]).enumerate() {
            let logits = model.next_logits(&ids(&device, &text[at..=at])?, &mut cache)?;
            assert_close(name, &logits.to_vec()?, row, 1e-4);
        }
    }
    Ok(())
}

#[test]
fn gpt2_gives_pytorchs_logits_with_new_adapters_too() -> Result<()> {
    let device = cpu();
    let model = Gpt2::load(reference("gpt2"), &device)?;
    Lora::new(2).apply(&model)?;
    assert_close(
        "logits",
        &model.forward(&ids(&device, "A ring has no")?)?.to_vec()?,
        &pytorchs_logits("gpt2"),
        1e-5,
    );
    assert!(
        model
            .named_parameters()
            .iter()
            .all(|(name, param)| param.is_trainable() == name.contains("lora"))
    );
    assert_fails(Lora::new(2).apply(&model), &["already"]);
    assert_fails(model.forward(&ids(&device, &"a".repeat(41))?), &["n_positions"]);
    Ok(())
}

#[test]
fn a_sharded_tied_model_is_still_tied_after_a_save_and_a_load() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[("dp", 3)], |mesh| {
        let model = Llama::load(reference("tied"), mesh.device())?;
        Fsdp::new(mesh.axis("dp")?).unit(Llama::BLOCKS).apply(&model)?;
        model.save((mesh.rank() == 0).then_some(folder.path()))
    });
    let device = cpu();
    let model = Llama::load(folder.path(), &device)?;
    assert!(model.named_parameters().iter().all(|(name, _)| name != "lm_head.weight"));
    let logits = model.forward(&ids(&device, "A ring has no")?)?;
    assert_close("logits", &logits.to_vec()?, &pytorchs_logits("tied"), 1e-5);
    Ok(())
}

#[test]
fn a_linear_stack_accumulates_one_ranks_gradients_under_ddp_and_fsdp() -> Result<()> {
    let stack = |device: &Device| Sequential::new((0..4).map(|_| Linear::new(device, 9, 9)));
    let row = |device: &Device, rank: usize| Tensor::randn(device, rank as u64, &[1, 9]);
    let accumulated = |model: &Layer<Sequential>, input: &Tensor| -> Result<Vec<f32>> {
        (0..3).try_for_each(|_| model.forward(input)?.square()?.mean()?.backward())?;
        let params = model.parameters().into_iter();
        let gradients = params.map(|param| param.full_grad()?.expect("a gradient").to_vec());
        Ok(gradients.collect::<Result<Vec<_>>>()?.concat())
    };
    let device = cpu();
    let both_rows = Tensor::cat(&[row(&device, 0)?, row(&device, 1)?], 0)?;
    let expected = accumulated(&stack(&device), &both_rows)?;
    for sharded in [false, true] {
        for found in on_mesh(&[("dp", 2)], |mesh| {
            let (model, axis) = (stack(mesh.device()), mesh.axis("dp")?);
            match sharded {
                true => Fsdp::new(axis).unit("*").apply(&model)?,
                false => Ddp::new(axis).apply(&model)?,
            };
            accumulated(&model, &row(mesh.device(), mesh.rank())?)
        }) {
            assert_close("gradients", &found, &expected, 1e-6);
        }
    }
    Ok(())
}
