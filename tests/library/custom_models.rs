//! Models that a program defines itself: LoRA on them, and their families in a registry.

use std::fs;
use std::path::Path;

use gradmesh::models::{KvCache, LanguageModel, Lora, ModelConfig, Registry, Vocabulary};
use gradmesh::nn::{
    Activation, AttentionConfig, Embedding, Layer, Linear, Module, Param, Sequential,
};
use gradmesh::optim::Sgd;
use gradmesh::{DType, Device, Error, Result, Tensor, parts};
use serde_json::{Value, json};

use crate::support::{assert_close, assert_fails, cpu};

const VOCABULARY: usize = 11;
const TEXT: [u32; 6] = [3, 1, 4, 1, 5, 9];

struct Mlp {
    up: Layer<Linear>,
    down: Layer<Linear>,
}

impl Module for Mlp {
    parts!(up, down);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down.forward(&self.up.forward(x)?.gelu()?)
    }
}

fn mlp(device: &Device) -> Layer<Mlp> {
    Layer::new(Mlp { up: Linear::new(device, 4, 8), down: Linear::new(device, 8, 3) })
}

fn outputs<M: Module>(model: &Layer<M>) -> Result<Tensor> {
    model.forward(&Tensor::randn(model.parameters()[0].device(), 7, &[5, 4])?)
}

fn trainable_names<M: Module + ?Sized>(model: &Layer<M>) -> Vec<String> {
    let params = model.named_parameters().into_iter();
    params.filter(|(_, param)| param.is_trainable()).map(|(name, _)| name).collect()
}

fn train<M: Module + ?Sized>(model: &Layer<M>, loss: impl Fn() -> Result<Tensor>) -> Result<()> {
    let mut optimizer = Sgd::new(model.parameters(), 0.1);
    for _ in 0..3 {
        optimizer.zero_grad();
        loss()?.backward()?;
        optimizer.step()?;
    }
    Ok(())
}

fn adapter_config(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join("adapter_config.json")).unwrap()).unwrap()
}

#[test]
fn lora_trains_only_the_adapters_of_an_mlp_and_they_load_again() -> Result<()> {
    let (model, lora) = (mlp(&cpu()), Lora::new(2));
    lora.apply(&model)?;
    assert_eq!(
        trainable_names(&model),
        ["up.lora_A.weight", "up.lora_B.weight", "down.lora_A.weight", "down.lora_B.weight"]
    );
    let untrained = outputs(&mlp(&cpu()))?.to_vec()?;
    assert_close("outputs", &outputs(&model)?.to_vec()?, &untrained, 1e-6);

    let values = |param: &Param| param.full_value()?.to_vec();
    let before = model.parameters().iter().map(values).collect::<Result<Vec<_>>>()?;
    train(&model, || outputs(&model)?.square()?.mean())?;
    for ((name, param), before) in model.named_parameters().iter().zip(before) {
        assert_eq!(values(param)? != before, name.contains("lora"), "{name}");
    }

    let folder = tempfile::tempdir().unwrap();
    lora.save(&model, "mlp", Some(folder.path()))?;
    let config = adapter_config(folder.path());
    assert_eq!(config["target_modules"], json!(["down", "up"]));
    assert_eq!(config["task_type"], Value::Null);
    let loaded = mlp(&cpu());
    Lora::load(folder.path())?.apply(&loaded)?;
    assert_eq!(outputs(&loaded)?.to_vec()?, outputs(&model)?.to_vec()?);
    assert_ne!(outputs(&loaded)?.to_vec()?, untrained);
    Ok(())
}

#[test]
fn an_adapter_loads_again_where_layers_are_numbered_reused_or_tied() -> Result<()> {
    let build = |device: &Device| {
        let (reused, tied) = (Linear::new(device, 4, 4), Linear::new(device, 4, 4));
        let twin = Linear::from_params(tied.weight.clone(), None);
        // `1.0` is an activation, and its name ends as that of the linear layer `0` does.
        let inner = Sequential::new([Activation::new("gelu", Tensor::gelu)]);
        let layers = [&reused.erased(), &inner.erased(), &reused.erased(), &tied.erased()];
        Sequential::new(layers.into_iter().cloned().chain([twin.erased()]))
    };
    let (model, lora) = (build(&cpu()), Lora::new(2));
    lora.apply(&model)?;
    assert_eq!(trainable_names(&model), ["0.lora_A.weight", "0.lora_B.weight"]);
    train(&model, || outputs(&model)?.square()?.mean())?;

    let folder = tempfile::tempdir().unwrap();
    lora.save(&model, "stack", Some(folder.path()))?;
    let loaded = build(&cpu());
    Lora::load(folder.path())?.apply(&loaded)?;
    assert_eq!(outputs(&loaded)?.to_vec()?, outputs(&model)?.to_vec()?);
    Ok(())
}

#[test]
fn lora_refuses_a_model_without_the_layers_and_leaves_it_trainable() {
    let device = cpu();
    let (table, model) = (Embedding::new(&device, 3, 4), mlp(&device));
    assert_fails(Lora::new(2).apply(&table), &["no linear layer"]);
    assert_fails(Lora::new(2).targets(["q_proj"]).apply(&model), &["q_proj", "down, up"]);
    assert!(table.weight.is_trainable() && model.parameters().iter().all(Param::is_trainable));
}

#[derive(Clone, Debug)]
struct ToyConfig {
    width: usize,
}

impl ToyConfig {
    fn parse(text: &str) -> Result<Self> {
        let keys: Value = serde_json::from_str(text).unwrap();
        match keys["width"].as_u64() {
            Some(width) => Ok(Self { width: width as usize }),
            None => Err(Error::Input("`width` is missing".into())),
        }
    }
}

impl ModelConfig for ToyConfig {
    fn build(&self, device: &Device) -> Result<Layer<dyn LanguageModel>> {
        Ok(Layer::new(Toy::new(self, device)).into_dyn())
    }

    fn to_json(&self) -> String {
        json!({"model_type": "toy", "width": self.width}).to_string()
    }

    fn vocabulary(&self) -> Vocabulary {
        Vocabulary::new(VOCABULARY, 64)
    }
}

/// One head of attention, whose queries, keys and values are the same, and a biased output layer.
struct Toy {
    embedding: Layer<Embedding>,
    qkv: Layer<Linear>,
    lm_head: Layer<Linear>,
    config: ToyConfig,
}

impl Toy {
    fn new(config: &ToyConfig, device: &Device) -> Self {
        Self {
            embedding: Embedding::new(device, VOCABULARY, config.width),
            qkv: Linear::new(device, config.width, config.width),
            lm_head: Linear::new(device, config.width, VOCABULARY),
            config: config.clone(),
        }
    }

    fn attend(&self, ids: &Tensor, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let heads = self.qkv.forward(&self.embedding.forward(ids)?)?.unsqueeze(2)?;
        let [keys, values] = match cache {
            Some(cache) => cache.append(0, &heads, &heads)?,
            None => [heads.clone(), heads.clone()],
        };
        heads.attention_with(&keys, &values, &AttentionConfig::new(true))?.flatten(2)
    }
}

impl Module for Toy {
    parts!(embedding, qkv, lm_head);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.lm_head.forward(&self.hidden_states(ids)?)
    }
}

impl LanguageModel for Toy {
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        self.attend(ids, None)
    }

    fn lm_head(&self) -> &Layer<Linear> {
        &self.lm_head
    }

    fn config_json(&self) -> Option<String> {
        Some(self.config.to_json())
    }
}

/// The same model, which keeps its keys and values while it generates.
struct CachingToy(Toy);

impl Module for CachingToy {
    fn parts(&self, parts: &mut gradmesh::nn::Parts) {
        self.0.parts(parts);
    }

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.0.forward(ids)
    }
}

impl LanguageModel for CachingToy {
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        self.0.attend(ids, None)
    }

    fn lm_head(&self) -> &Layer<Linear> {
        &self.0.lm_head
    }

    fn cached_hidden_states(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.0.attend(ids, Some(cache))
    }
}

fn row(device: &Device, ids: &[u32]) -> Result<Tensor> {
    Tensor::from_ids(device, ids, &[1, ids.len()])
}

#[test]
fn a_custom_language_model_has_the_loss_and_next_logits_of_its_forward() -> Result<()> {
    let (device, config) = (cpu(), ToyConfig { width: 8 });
    let caching = Layer::new(CachingToy(Toy::new(&config, &device))).into_dyn();
    let mut caches = Vec::new();
    for model in [&config.build(&device)?, &caching] {
        let (ids, targets) = (row(&device, &TEXT)?, row(&device, &[1, 4, 1, 5, 9, 2])?);
        let logits = model.forward(&ids)?;
        let expected = logits.cross_entropy(&targets)?.to_vec()?;
        assert_close("loss", &model.loss(&ids, &targets)?.to_vec()?, &expected, 1e-6);

        let (logits, mut cache) = (logits.to_vec()?, KvCache::default());
        for piece in [&TEXT[..3], &TEXT[3..4], &TEXT[4..]] {
            let found = model.next_logits(&row(&device, piece)?, &mut cache)?.to_vec()?;
            let expected = &logits[(cache.positions() - 1) * VOCABULARY..][..VOCABULARY];
            assert_close("logits", &found, expected, 1e-5);
        }
        assert_eq!(cache.positions(), TEXT.len());
        let two_texts = Tensor::from_ids(&device, &[1, 2], &[2, 1])?;
        assert_fails(model.next_logits(&two_texts, &mut cache), &["does not continue"]);
        caches.push(cache);
    }
    assert_fails(caching.next_logits(&row(&device, &[1])?, &mut caches[0]), &["another model"]);
    let heads = Tensor::randn(&device, 0, &[1, 1, 1, 8])?;
    assert_fails(caches[1].append(2, &heads, &heads), &["layer 2"]);
    assert_fails(caches[1].append(0, &heads, &heads.flatten(2)?), &["heads"]);
    Ok(())
}

#[test]
fn a_registered_family_is_fine_tuned_saved_and_loaded() -> Result<()> {
    let (device, folder) = (cpu(), tempfile::tempdir().unwrap());
    let mut registry = Registry::new();
    registry.register("toy", ToyConfig::parse);
    let config = registry.parse(r#"{"model_type": "toy", "width": 8}"#)?;
    let (model, ids) = (config.build(&device)?, row(&device, &TEXT)?);
    Lora::new(2).apply(&model)?;
    assert_eq!(trainable_names(&model), ["qkv.lora_A.weight", "qkv.lora_B.weight"]);
    train(&model, || model.loss(&ids, &ids))?;
    let expected = model.forward(&ids)?.to_vec()?;

    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::BF16, 2e-2)] {
        model.save_as(Some(folder.path()), dtype)?;
        let loaded = registry.load(folder.path(), &device)?;
        assert_close("logits", &loaded.forward(&ids)?.to_vec()?, &expected, tolerance);
    }
    assert_eq!(registry.open(folder.path())?.to_json(), config.to_json());

    assert_fails(Registry::new().open(folder.path()), &["toy", "llama, mistral", "gpt2"]);
    fs::write(folder.path().join("config.json"), r#"{"model_type": "toy"}"#).unwrap();
    assert_fails(registry.open(folder.path()), &["config.json", "`width` is missing"]);
    Ok(())
}
