//! Generation with a program's own model, and with a sharded one.

use std::path::Path;

use gradmesh::data::Tokenizer;
use gradmesh::generate::{Generator, Sampling};
use gradmesh::models::{KvCache, LanguageModel, Llama, ModelConfig, Vocabulary};
use gradmesh::nn::{Embedding, Layer, Linear, Module, Param};
use gradmesh::parallel::Fsdp;
use gradmesh::{Device, Result, Tensor, parts};

use crate::support::{assert_fails, cpu, on_mesh};

/// Finds every ASCII character equally likely, and keeps nothing in the cache.
struct Uniform {
    embedding: Layer<Embedding>,
    lm_head: Layer<Linear>,
}

fn uniform(device: &Device) -> Result<Layer<Uniform>> {
    let lm_head =
        Linear::from_params(Param::from_tensor(&Tensor::zeros(device, &[128, 4])?)?, None);
    Ok(Layer::new(Uniform { embedding: Embedding::new(device, 128, 4), lm_head }))
}

impl Module for Uniform {
    parts!(embedding, lm_head);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.lm_head.forward(&self.hidden_states(ids)?)
    }
}

impl LanguageModel for Uniform {
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        assert!(!self.embedding.is_training() && !self.lm_head.is_training());
        self.embedding.forward(ids)
    }

    fn lm_head(&self) -> &Layer<Linear> {
        &self.lm_head
    }

    fn cached_hidden_states(&self, ids: &Tensor, _: &mut KvCache) -> Result<Tensor> {
        self.hidden_states(ids)
    }
}

fn sample(model: &Layer<Uniform>) -> Result<String> {
    Generator::new(model, &Tokenizer::bytes(), Vocabulary::new(128, 64))
        .sampling(Sampling::with_temperature(1.0))
        .generate("a", 12)
}

#[test]
fn every_layer_returns_to_its_own_mode() -> Result<()> {
    let model = uniform(&cpu())?;
    let modes =
        || [model.is_training(), model.embedding.is_training(), model.lm_head.is_training()];
    model.embedding.eval();
    sample(&model)?;
    assert_eq!(modes(), [true, false, true]);
    model.eval();
    model.embedding.train();
    sample(&model)?;
    assert_eq!(modes(), [false, true, false]);
    Ok(())
}

#[test]
fn draws_differ_by_position_even_if_the_cache_stays_empty() -> Result<()> {
    let text = sample(&uniform(&cpu())?)?.into_bytes();
    assert!(text.iter().any(|&byte| byte != text[0]), "{text:?}");
    Ok(())
}

#[test]
fn sharded_ranks_take_the_same_tokens_and_stop_and_fail_together() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/tied");
    let (bytes, whole) = (Tokenizer::bytes(), Llama::load(&folder, &cpu())?);
    let vocabulary = Vocabulary::new(whole.config().vocabulary().size, 64);
    let hot = |seed| Sampling::with_temperature(5.0).seed(seed);
    let alone = |seed, max_tokens| {
        Generator::new(&whole, &bytes, vocabulary.clone())
            .sampling(hot(seed))
            .generate("A", max_tokens)
    };
    let (long, short) = (alone(0, 8)?, alone(0, 3)?);
    assert_ne!(alone(1, 8)?, long);

    on_mesh(&[("dp", 2)], |mesh| {
        let (model, rank) = (Llama::load(&folder, mesh.device())?, mesh.rank());
        Fsdp::new(mesh.axis("dp")?).unit(Llama::BLOCKS).apply(&model)?;
        let together = |sampling| {
            Generator::new(&model, &bytes, vocabulary.clone()).sampling(sampling).across(mesh)
        };
        let generator = together(hot(rank as u64));
        assert_eq!(generator.generate("A", 8)?, long);
        assert_eq!(generator.generate("A", [8, 3][rank])?, short);

        let (mut text, mut calls) = (String::new(), 0);
        generator.stream(&bytes.encode("A")?, 8, |part| {
            text.push_str(part);
            calls += 1;
            rank == 0 || calls < 3
        })?;
        assert_eq!(text, short);

        assert_fails(generator.generate(["A", "B"][rank], 8), &["differ in their prompt"]);
        assert_fails(together(hot(0).top_k([1, 0][rank])).generate("A", 8), &["top_k is 0"]);
        Ok(())
    });
    Ok(())
}
