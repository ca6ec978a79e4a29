//! Direct preference optimisation, against the figures of TRL's `DPOTrainer`.

use std::path::Path;

use gradmesh::data::{Batch, BatchInfo, Dataset};
use gradmesh::models::{Gpt2, Gpt2Config, LanguageModel, Llama, Lora};
use gradmesh::nn::{Context, Layer, SampleBounds};
use gradmesh::parallel::DeviceMesh;
use gradmesh::train::{Dpo, Forecast, Objective, Precision, StepReport, TrainConfig, Trainer};
use gradmesh::{Device, IGNORED_TARGET, Result, Tensor};
use serde_json::Value;

use crate::support::{assert_close, assert_fails, cpu, on_mesh, reference};

/// The runs in `expected.json`: two models whose weights all train, and an adapter on `tied`.
const RUNS: [&str; 3] = ["biased", "tied", "lora"];

fn expected() -> Value {
    serde_json::from_slice(&std::fs::read(reference("dpo/expected.json")).unwrap()).unwrap()
}

/// Each pair's prompt, chosen answer and rejected answer. Their bytes are their tokens.
struct Pairs(Vec<[String; 3]>);

impl Pairs {
    fn new() -> Self {
        let texts = |pair: &Value| {
            ["prompt", "chosen", "rejected"].map(|key| pair[key].as_str().unwrap().to_owned())
        };
        Self(expected()["pairs"].as_array().unwrap().iter().map(texts).collect())
    }
}

impl Dataset for Pairs {
    type Sample = [String; 3];

    fn len(&self) -> usize {
        self.0.len()
    }

    fn sample(&self, index: usize) -> Result<Self::Sample> {
        Ok(self.0[index].clone())
    }

    fn batch_info(&self, indices: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
        Ok(BatchInfo::new(indices.len()))
    }

    fn collate(&self, device: &Device, pairs: Vec<Self::Sample>, _: &BatchInfo) -> Result<Batch> {
        let (mut inputs, mut targets, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        for [prompt, chosen, rejected] in &pairs {
            for answer in [chosen, rejected] {
                let len = prompt.len() + answer.len() - 1;
                inputs.extend(prompt.bytes().chain(answer.bytes()).take(len).map(u32::from));
                targets.extend(vec![IGNORED_TARGET; prompt.len() - 1]);
                targets.extend(answer.bytes().map(u32::from));
                lengths.push(len);
            }
        }
        let [inputs, targets] =
            [inputs, targets].map(|ids| Tensor::from_ids(device, &ids, &[1, ids.len()]));
        let context = Context::new().with_samples(SampleBounds::from_lengths(lengths)?);
        Ok(Batch::new(inputs?, targets?).with_context(context))
    }
}

/// The settings of `tests/reference/preferences.py`.
fn config() -> TrainConfig {
    let mut config = TrainConfig::default();
    (config.steps, config.warmup_steps, config.batch_size) = (5, 2, 3);
    (config.learning_rate, config.shuffle) = (2e-3, false);
    config
}

fn trainer(
    run: &str,
    config: TrainConfig,
    mesh: &DeviceMesh,
    sequence_parallel: bool,
) -> Result<Trainer<'static, Llama>> {
    let load = |name| Llama::load(reference(name), mesh.device());
    let (model, mut dpo) = (load(if run == "lora" { "tied" } else { run })?, Dpo::new().beta(0.3));
    if run == "lora" {
        Lora::load(reference("dpo/adapter"))?.dropout(0.5).apply(&model)?;
    } else {
        dpo = dpo.reference(load(run)?.into_dyn());
    }
    let plan = model.tp_plan(sequence_parallel);
    Ok(Trainer::new(config, mesh, model).objective(dpo).blocks(Llama::BLOCKS).tp_plan(plan))
}

fn assert_is_trls(run: &str, report: &StepReport, tolerance: f32) {
    let step = &expected()[run][report.step as usize - 1];
    for (key, value) in step.as_object().unwrap() {
        let found = match key.as_str() {
            "loss" => report.loss,
            "grad_norm" => report.grad_norm,
            metric => report.metrics[metric] as f32,
        };
        let what = format!("{run}'s {key} at step {}", report.step);
        assert_close(&what, &[found], &[value.as_f64().unwrap() as f32], tolerance);
    }
}

fn check_runs(mesh: &DeviceMesh, config: &TrainConfig, sequence_parallel: bool) -> Result<()> {
    for run in RUNS {
        let mut trainer = trainer(run, config.clone(), mesh, sequence_parallel)?;
        for _ in 0..config.steps {
            assert_is_trls(run, &trainer.train_step(&Pairs::new())?, 1e-4);
        }
    }
    Ok(())
}

#[test]
fn five_steps_are_trls_on_one_rank_and_under_ddp_fsdp_tp_and_a_pipeline() {
    // The fourth rank of FSDP has no pair.
    for shape in [("dp", 1), ("dp", 2), ("fsdp", 4), ("tp", 2), ("pp", 3)] {
        on_mesh(&[shape], |mesh| check_runs(mesh, &config(), false));
    }
}

#[test]
fn five_steps_are_trls_in_recomputed_micro_batches_with_sequence_parallelism() {
    let mut config = config();
    (config.recompute, config.micro_batch_size) = (true, Some(1));
    for outer in ["fsdp", "pp"] {
        on_mesh(&[(outer, 2), ("tp", 2)], |mesh| check_runs(mesh, &config, true));
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn five_steps_are_trls_on_wgpu() -> Result<()> {
    let run = |world| match crate::wgpu::open(Default::default()) {
        Some(wgpu) => check_runs(&DeviceMesh::new(wgpu, world, [("dp", 1)])?, &config(), false),
        None => Ok(()),
    };
    gradmesh::comms::run_local(1, run)?.remove(0)
}

#[cfg(feature = "cuda")]
#[test]
fn five_steps_are_trls_on_cuda() -> Result<()> {
    let run = |world| match crate::card::open() {
        Some(cuda) => check_runs(&DeviceMesh::new(cuda, world, [("dp", 1)])?, &config(), false),
        None => Ok(()),
    };
    gradmesh::comms::run_local(1, run)?.remove(0)
}

#[test]
fn in_bf16_the_model_starts_as_its_reference_and_stays_near_trls_losses() {
    let mut config = config();
    config.precision = Precision::Bf16;
    on_mesh(&[("fsdp", 2), ("tp", 2)], |mesh| {
        for run in RUNS {
            let mut trainer = trainer(run, config.clone(), mesh, false)?;
            assert_eq!(trainer.train_step(&Pairs::new())?.metrics["chosen_reward"], 0.0, "{run}");
            for step in &expected()[run].as_array().unwrap()[1..] {
                let loss = trainer.train_step(&Pairs::new())?.loss;
                assert_close(run, &[loss], &[step["loss"].as_f64().unwrap() as f32], 0.03);
            }
        }
        Ok(())
    });
}

#[test]
fn a_resume_on_another_layout_has_the_initial_reference() {
    let saving_in = |folder: &Path| {
        let mut config = config();
        (config.output_dir, config.stop_after, config.resume) =
            (Some(folder.into()), Some(3), true);
        config
    };
    for run in ["biased", "lora"] {
        let folder = tempfile::tempdir().unwrap();
        let config = saving_in(folder.path());
        on_mesh(&[("fsdp", 2)], |mesh| {
            trainer(run, config.clone(), mesh, false)?.fit(&Pairs::new())
        });
        on_mesh(&[("tp", 2)], |mesh| {
            let report = trainer(run, config.clone(), mesh, false)?.train_step(&Pairs::new())?;
            assert_eq!(report.step, 4);
            assert_is_trls(run, &report, 1e-4);
            Ok(())
        });
    }
}

#[test]
fn a_forecast_counts_this_ranks_share_of_the_reference() {
    for shape in [("dp", 1), ("fsdp", 2), ("tp", 2)] {
        on_mesh(&[shape], |mesh| {
            let forecast = |has_copy: bool| {
                Forecast::of_step(mesh, &Pairs::new(), |mesh| {
                    let trainer = trainer("lora", config(), mesh, false)?;
                    let copy = Llama::load(reference("tied"), mesh.device())?.into_dyn();
                    Ok(if has_copy {
                        trainer.objective(Dpo::new().reference(copy))
                    } else {
                        trainer
                    })
                })
            };
            let added = forecast(true)?.peak_bytes - forecast(false)?.peak_bytes;
            let share = 4 * Llama::load(reference("tied"), &cpu())?.parameter_count() / mesh.size();
            assert!(
                (0.7..1.6).contains(&(added as f64 / share as f64)),
                "{shape:?}: {added}, {share}"
            );
            Ok(())
        });
    }
}

#[test]
fn dropout_is_off_in_forward_and_in_its_recomputation() {
    let json =
        r#"{"model_type": "gpt2", "vocab_size": 128, "n_embd": 12, "n_head": 3, "n_layer": 2}"#;
    on_mesh(&[("dp", 1)], |mesh| {
        let build = || {
            mesh.device().set_seed(1);
            Gpt2::new(&Gpt2Config::from_json(json)?, mesh.device())
        };
        let mut config = config();
        config.recompute = true;
        let dpo = Dpo::new().reference(build()?.into_dyn());
        let mut trainer = Trainer::new(config, mesh, build()?).objective(dpo).blocks(Gpt2::BLOCKS);
        assert_eq!(trainer.train_step(&Pairs::new())?.metrics["chosen_reward"], 0.0);
        assert!(trainer.model().is_training());
        Ok(())
    });
}

#[test]
fn log_probs_of_packed_samples_and_of_rows_are_the_unfused_ones() -> Result<()> {
    let device = cpu();
    let model: Layer<dyn LanguageModel> = Llama::load(reference("tied"), &device)?.into_dyn();
    let ids = |ids: &[u32], shape: &[usize]| Tensor::from_ids(&device, ids, shape);
    let (inputs, targets) = ([5, 6, 7, 8, 9, 10], [IGNORED_TARGET, 7, 8, 9, 10, 11]);
    let rows = [ids(&inputs, &[2, 3])?, ids(&targets, &[2, 3])?];
    let expected = model.forward(&rows[0])?.cross_entropy_each(&rows[1])?.sum_dim(1)?.neg()?;
    assert_close(
        "rows",
        &model.log_probs(&rows[0], &rows[1])?.to_vec()?,
        &expected.to_vec()?,
        1e-6,
    );
    let context = Context::new().with_samples(SampleBounds::from_lengths([3, 3])?);
    let packed =
        context.scope(|| model.log_probs(&ids(&inputs, &[1, 6])?, &ids(&targets, &[1, 6])?))?;
    assert_close("packed", &packed.to_vec()?, &expected.to_vec()?, 1e-6);
    Ok(())
}

#[test]
fn a_batch_that_is_not_pairs_and_a_reference_that_would_move_are_refused() {
    on_mesh(&[("dp", 1)], |mesh| {
        let (device, pairs) = (mesh.device(), Pairs::new());
        let model = Llama::load(reference("tied"), device)?;
        let batch = pairs.collate(device, vec![pairs.sample(0)?], &BatchInfo::new(1))?;
        assert_fails(Dpo::new().loss(&model, &batch), &["embed_tokens", "Dpo::reference"]);
        let own_reference = Dpo::new().reference(model.clone().into_dyn());
        let mut trainer = Trainer::new(config(), mesh, model.clone()).objective(own_reference);
        assert_fails(trainer.train_step(&pairs), &["shares parameters"]);

        Lora::new(2).apply(&model)?;
        assert_fails(Dpo::new().beta(0.0).loss(&model, &batch), &["beta"]);
        let tokens = batch.inputs.numel();
        for (lengths, problem) in [(vec![tokens], "whole pairs"), (vec![1, tokens], "one row")] {
            let context = Context::new().with_samples(SampleBounds::from_lengths(lengths)?);
            assert_fails(Dpo::new().loss(&model, &batch.clone().with_context(context)), &[problem]);
        }
        let unbounded = batch.with_context(Context::new());
        assert_fails(Dpo::new().loss(&model, &unbounded), &["no sample bounds"]);
        for shape in [[0, 7], [1, 0]] {
            let empty = Tensor::from_ids(device, &[], &shape)?;
            Dpo::new().loss(&model, &Batch::new(empty.clone(), empty))?;
        }
        Ok(())
    });
}
