//! `Trainer` on a user's own model, data set, objective and callbacks.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gradmesh::data::{Batch, BatchInfo, Dataset};
use gradmesh::nn::{Activation, Dropout, Init, Layer, Linear, Param, Sequential};
use gradmesh::optim::{AdamW, Schedule};
use gradmesh::parallel::{DeviceMesh, Style, clip_grad_norm};
use gradmesh::train::{
    Callback, Evaluation, Forecast, Loss, MetricsFile, Objective, Outcome, StepReport, TrainConfig,
    Trainer,
};
use gradmesh::{Device, Error, Result, Tensor};

use crate::support::{assert_close, assert_fails, on_mesh};

/// Points of four coordinates, in three classes.
#[derive(Default)]
pub struct Points {
    len: usize,
    unreadable: Option<usize>,
    reads: AtomicUsize,
}

static HELD_OUT: Points = Points { len: 7, unreadable: None, reads: AtomicUsize::new(0) };

pub fn points(len: usize) -> Points {
    Points { len, ..Points::default() }
}

impl Dataset for Points {
    type Sample = usize;

    fn len(&self) -> usize {
        self.len
    }

    fn sample(&self, index: usize) -> Result<usize> {
        self.reads.fetch_add(1, SeqCst);
        if self.unreadable == Some(index) {
            return Err(Error::Input(format!("sample {index} is torn")));
        }
        Ok(index)
    }

    fn collate(&self, device: &Device, samples: Vec<usize>, _: &BatchInfo) -> Result<Batch> {
        let point = |&index: &usize| (1..=4).map(move |axis| ((index * axis) as f32).sin());
        let inputs = Vec::from_iter(samples.iter().flat_map(point));
        let labels = Vec::from_iter(samples.iter().map(|&index| index as u32 % 3));
        let inputs = Tensor::from_slice(device, &inputs, &[samples.len(), 4])?;
        Ok(Batch::new(inputs, Tensor::from_ids(device, &labels, &[samples.len()])?))
    }
}

fn mlp(device: &Device) -> Layer<Sequential> {
    Sequential::new([
        Linear::new(device, 4, 16).erased(),
        Activation::new("tanh", Tensor::tanh).erased(),
        Linear::new(device, 16, 3).erased(),
        Dropout::new(0.2).erased(),
    ])
}

fn config(change: impl FnOnce(&mut TrainConfig)) -> TrainConfig {
    let mut config = TrainConfig::default();
    (config.steps, config.batch_size, config.learning_rate) = (6, 5, 0.05);
    change(&mut config);
    config
}

fn trainer<'a>(config: TrainConfig, mesh: &DeviceMesh) -> Trainer<'a, Sequential> {
    Trainer::new(config, mesh, mlp(mesh.device()))
        .blocks("0")
        .tp_plan([("0", Style::column_wise()), ("2", Style::row_wise())])
}

fn weights(model: &Layer<Sequential>) -> Result<Vec<f32>> {
    let each = model.parameters().into_iter().map(|param| param.full_value()?.to_vec());
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

fn alone<T: Send>(body: impl Fn(&DeviceMesh) -> Result<T> + Sync) -> T {
    on_mesh(&[("dp", 1)], body).remove(0)
}

#[derive(Default)]
struct Recorder {
    reports: Vec<StepReport>,
    saved: Vec<String>,
    stops_at_evaluation: bool,
    is_evaluated: bool,
    fails_at: Option<u64>,
}

impl Callback for Recorder {
    fn on_evaluation(&mut self, _: u64, _: &Evaluation) -> Result<()> {
        self.is_evaluated = true;
        Ok(())
    }

    fn should_stop(&mut self) -> bool {
        self.stops_at_evaluation && self.is_evaluated
    }

    fn on_step(&mut self, report: &StepReport) -> Result<()> {
        self.reports.push(report.clone());
        if self.fails_at == Some(report.step) {
            return Err(Error::Io("the dashboard is down".into()));
        }
        Ok(())
    }

    fn on_save(&mut self, _: u64, checkpoint: &Path) -> Result<()> {
        self.saved.push(checkpoint.file_name().unwrap().to_string_lossy().into());
        Ok(())
    }
}

/// Each step's loss, the last evaluation's loss and accuracy, and the weights.
fn results(shape: &[(&str, usize)], config: &TrainConfig) -> Vec<f32> {
    let mut all = on_mesh(shape, |mesh| {
        let mut recorder = Recorder::default();
        let mut trainer =
            trainer(config.clone(), mesh).validation(&HELD_OUT).callback(&mut recorder);
        assert_eq!(trainer.fit(&points(13))?, Outcome::Finished);
        let weights = weights(trainer.model())?;
        drop(trainer);
        let evaluation = recorder.reports.last().unwrap().evaluation.clone().unwrap();
        let losses = recorder.reports.iter().map(|report| report.loss);
        let evaluation = [evaluation.loss, evaluation.metrics["accuracy"] as f32];
        Ok(losses.chain(evaluation).chain(weights).collect::<Vec<_>>())
    });
    assert!(all.iter().all(|of_rank| *of_rank == all[0]), "the ranks differ under {shape:?}");
    all.remove(0)
}

#[test]
fn a_trainer_does_what_a_loop_written_by_hand_does() {
    let expected = alone(|mesh| {
        let (device, data) = (mesh.device(), points(13));
        let model = mlp(device);
        let mut optimizer = AdamW::new(model.parameters(), 0.01);
        for step in 1..=6 {
            let indices = (5 * (step - 1)..5 * step).map(|place| place % 13);
            let batch = data.collate(device, indices.collect(), &BatchInfo::new(5))?;
            device.start_batch(step as u64, 0);
            model.forward(&batch.inputs)?.cross_entropy(&batch.targets)?.backward()?;
            clip_grad_norm(&model.parameters(), 0.3)?;
            optimizer.set_rate_factor(Schedule::cosine(2, 6).factor(step as u64));
            optimizer.step()?;
            optimizer.zero_grad();
        }
        weights(&model)
    });
    let config = config(|c| {
        (c.shuffle, c.warmup_steps, c.max_grad_norm, c.learning_rate) = (false, 2, 0.3, 0.01)
    });
    for steps_by_hand in [0, 4] {
        let found = alone(|mesh| {
            let mut trainer =
                trainer(config.clone(), mesh).optimizer(|params| AdamW::new(params, 0.01));
            for _ in 0..steps_by_hand {
                trainer.train_step(&points(13))?;
            }
            trainer.fit(&points(13))?;
            weights(trainer.model())
        });
        assert_close("the weights", &found, &expected, 1e-5);
    }
}

#[test]
fn every_layout_and_micro_batch_gives_one_ranks_numbers() {
    let expected = results(&[("dp", 1)], &config(|_| {}));
    let cases: [(&[(&str, usize)], TrainConfig); 9] = [
        (&[("dp", 2)], config(|c| c.micro_batch_size = Some(2))),
        (&[("fsdp", 3)], config(|c| c.shares = vec![3, 0, 2])),
        (&[("tp", 2)], config(|c| c.recompute = true)),
        (&[("dp", 2), ("fsdp", 2)], config(|c| c.micro_batch_size = Some(1))),
        (&[("fsdp", 2), ("tp", 2)], config(|c| c.recompute = true)),
        (&[("tp", 2), ("dp", 2)], config(|_| {})),
        (&[("pp", 3)], config(|c| (c.stages, c.extra_in_flight) = (vec![0, 1, 0], 1))),
        (&[("pp", 2), ("dp", 2)], config(|c| c.shares = vec![1, 0])),
        (&[("fsdp", 2), ("pp", 2)], config(|c| c.recompute = true)),
    ];
    for (shape, config) in cases {
        assert_close(&format!("{shape:?}"), &results(shape, &config), &expected, 1e-4);
    }
}

#[test]
fn a_stopped_run_resumes_on_another_layout_with_one_line_for_each_step() {
    let (out, expected) = (tempfile::tempdir().unwrap(), results(&[("dp", 1)], &config(|_| {})));
    let metrics = out.path().join("logs/metrics.jsonl");
    let run = |shape: &[(&str, usize)], len: usize, change: fn(&mut TrainConfig)| {
        let mut config = config(change);
        config.output_dir = Some(out.path().into());
        let outcomes = on_mesh(shape, |mesh| {
            let mut trainer = trainer(config.clone(), mesh)
                .validation(&HELD_OUT)
                .callback(MetricsFile::new(&metrics));
            let outcome = trainer.fit(&points(len));
            Ok(outcome.and_then(|outcome| Ok((outcome, weights(trainer.model())?))))
        });
        outcomes.into_iter().next_back().unwrap()
    };
    assert_eq!(run(&[("dp", 2)], 13, |c| c.stop_after = Some(4)).unwrap().0, Outcome::Stopped);
    assert_fails(run(&[("dp", 2)], 13, |_| {}), &["already holds a run", "`resume`", "step 4"]);
    assert_fails(run(&[("dp", 2)], 12, |c| c.resume = true), &["the data was 13 samples"]);
    assert_fails(
        run(&[("dp", 1)], 13, |c| (c.resume, c.steps) = (true, 3)),
        &["past", "3 `steps`"],
    );
    assert_eq!(
        run(&[("dp", 1)], 13, |c| (c.resume, c.stop_after) = (true, Some(4))).unwrap().0,
        Outcome::Stopped
    );
    // After the first time there is nothing left to do.
    for shape in [("pp", 2), ("fsdp", 3), ("tp", 2)] {
        let (outcome, weights) = run(&[shape], 13, |c| c.resume = true).unwrap();
        assert_eq!(outcome, Outcome::Finished);
        assert_close("the weights", &weights, &expected[8..], 1e-4);
    }
    let lines = std::fs::read_to_string(metrics).unwrap();
    let rows = lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let losses = Vec::from_iter(rows.map(|row| row["loss"].as_f64().unwrap() as f32));
    assert_close("the losses", &losses, &expected[..6], 1e-4);
}

#[test]
fn a_fault_in_the_validation_set_leaves_the_trained_model_saved() {
    let out = tempfile::tempdir().unwrap();
    let config = config(|c| (c.output_dir, c.resume) = (Some(out.path().into()), true));
    let trained = alone(|mesh| {
        let torn = Points { unreadable: Some(2), ..points(4) };
        let mut trainer = trainer(config.clone(), mesh).validation(&torn);
        assert_fails(trainer.fit(&points(9)), &["sample 2 is torn"]);
        weights(trainer.model())
    });
    alone(|mesh| {
        let mut trainer = trainer(config.clone(), mesh);
        assert_fails(trainer.evaluate(&points(4)), &["resume", "call one of them first"]);
        assert_eq!(trainer.fit(&points(9))?, Outcome::Finished);
        assert_eq!(weights(trainer.model())?, trained);
        assert_fails(trainer.fit(&points(8)), &["other data"]);
        Ok(())
    });
    assert_eq!(alone(|mesh| trainer(config.clone(), mesh).train_step(&points(9))).step, 7);
}

#[test]
fn a_sample_that_one_rank_cannot_read_in_an_evaluation_stops_all_with_a_checkpoint() {
    let out = tempfile::tempdir().unwrap();
    let config = config(|c| (c.output_dir, c.eval_every) = (Some(out.path().into()), Some(2)));
    on_mesh(&[("fsdp", 2)], |mesh| {
        let (torn, mut recorder) =
            (Points { unreadable: Some(4), ..points(7) }, Recorder::default());
        let outcome =
            trainer(config.clone(), mesh).validation(&torn).callback(&mut recorder).fit(&points(9));
        assert_fails(outcome, &["sample 4 is torn"]);
        assert_eq!((recorder.reports.len(), recorder.saved), (2, vec!["step-2".to_owned()]));
        Ok(())
    });
}

#[test]
fn only_on_request_does_it_evaluate_at_the_start_and_keep_the_best() {
    for is_asked in [false, true] {
        let out = tempfile::tempdir().unwrap();
        let config = config(|c| {
            (c.eval_at_start, c.keep_best_checkpoint) = (is_asked, is_asked);
            (c.output_dir, c.eval_every) = (Some(out.path().into()), Some(1));
        });
        alone(|mesh| {
            let mut recorder = Recorder::default();
            let mut trainer =
                trainer(config.clone(), mesh).validation(&HELD_OUT).callback(&mut recorder);
            let untrained = trainer.evaluate(&HELD_OUT)?;
            trainer.fit(&points(13))?;
            let best_step = trainer.best_checkpoint_step();
            drop(trainer);
            let loss = |report: &StepReport| report.evaluation.as_ref().unwrap().loss;
            let lowest = recorder.reports.iter().min_by(|a, b| loss(a).total_cmp(&loss(b)));
            assert_eq!(best_step, lowest.map(|report| report.step).filter(|_| is_asked));
            assert_eq!(recorder.reports[0].initial_evaluation, is_asked.then_some(untrained));
            Ok(())
        });
    }
}

#[test]
fn a_resume_on_other_frozen_weights_is_refused() {
    let out = tempfile::tempdir().unwrap();
    let config = config(|c| (c.output_dir, c.resume) = (Some(out.path().into()), true));
    let fit = |value: f32, is_used_first: bool| {
        alone(|mesh| {
            let weight = Param::new(mesh.device(), &[4, 4], Init::Constant(value));
            weight.set_trainable(false);
            if is_used_first {
                weight.value()?;
            }
            let layers = [Linear::from_params(weight, None), Linear::new(mesh.device(), 4, 3)];
            Ok(Trainer::new(config.clone(), mesh, Sequential::new(layers)).fit(&points(9)))
        })
    };
    assert_eq!([fit(0.5, true).unwrap(), fit(0.5, false).unwrap()], [Outcome::Finished; 2]);
    for is_used_first in [false, true] {
        assert_fails(fit(0.25, is_used_first), &["the frozen weights' source hash was"]);
    }
}

#[test]
fn a_resume_with_another_lora_scale_is_refused() {
    let out = tempfile::tempdir().unwrap();
    let config = config(|c| (c.output_dir, c.resume) = (Some(out.path().into()), true));
    let fit = |alpha: f64| {
        alone(|mesh| {
            let model = Sequential::new([Linear::new(mesh.device(), 4, 3)]);
            gradmesh::models::Lora::new(2).alpha(alpha).targets(["0"]).apply(&model)?;
            Ok(Trainer::new(config.clone(), mesh, model).fit(&points(9)))
        })
    };
    assert_eq!([fit(4.0).unwrap(), fit(4.0).unwrap()], [Outcome::Finished; 2]);
    assert_fails(fit(64.0), &["LoRA's scale was 2, and is now 32"]);
}

#[test]
fn a_step_that_failed_halfway_leaves_no_gradient_behind() {
    let config = config(|c| (c.shuffle, c.micro_batch_size) = (false, Some(2)));
    let [retried, direct] = [true, false].map(|fails_first| {
        alone(|mesh| {
            let mut trainer = trainer(config.clone(), mesh);
            if fails_first {
                assert_fails(
                    trainer.train_step(&Points { unreadable: Some(4), ..points(9) }),
                    &["torn"],
                );
            }
            Ok(trainer.train_step(&points(9))?.grad_norm)
        })
    });
    assert_eq!(retried, direct);
}

/// Sequences of two points, which leaves `batch_info` as it is, and panics at sample 5.
struct Pairs;

impl Dataset for Pairs {
    type Sample = ();

    fn len(&self) -> usize {
        9
    }

    fn sample(&self, index: usize) -> Result<()> {
        assert!(index != 5, "a planted panic");
        Ok(())
    }

    fn collate(&self, device: &Device, samples: Vec<()>, _: &BatchInfo) -> Result<Batch> {
        let labels = Tensor::from_ids(device, &vec![0; 2 * samples.len()], &[samples.len(), 2])?;
        Ok(Batch::new(Tensor::zeros(device, &[samples.len(), 2, 4])?, labels))
    }
}

#[test]
fn mistakes_that_would_train_wrongly_are_errors() {
    alone(|mesh| {
        let in_order =
            |batch_size| trainer(config(|c| (c.shuffle, c.batch_size) = (false, batch_size)), mesh);
        assert_fails(in_order(5).fit(&Pairs), &["several targets", "`batch_info`"]);
        assert_fails(in_order(6).fit(&Pairs), &["the data set panicked"]);

        let mut mistyped = in_order(5).blocks("layer.*");
        assert_fails(mistyped.fit(&points(9)), &["no layer is named \"layer.*\""]);
        let mut no_validation = trainer(config(|c| c.eval_every = Some(2)), mesh);
        assert_fails(no_validation.fit(&points(9)), &["`eval_every`", "`validation`"]);
        let mut frozen_late = in_order(5);
        frozen_late.model().parameters()[0].set_trainable(false);
        assert_fails(frozen_late.fit(&points(9)), &["frozen or thawed"]);
        let outsider = Param::new(mesh.device(), &[], Init::Constant(1.0));
        let mut with_outsider = in_order(5).optimizer(|_| AdamW::new([outsider], 0.05));
        assert_fails(with_outsider.fit(&points(9)), &["is not in the model"]);
        Ok(())
    });
}

#[test]
fn one_ranks_callback_stops_all_ranks_with_a_checkpoint() {
    for fails in [false, true] {
        let out = tempfile::tempdir().unwrap();
        on_mesh(&[("fsdp", 2)], |mesh| {
            let mut recorder = Recorder::default();
            if mesh.rank() == 1 {
                (recorder.stops_at_evaluation, recorder.fails_at) = (!fails, fails.then_some(2));
            }
            let config =
                config(|c| (c.output_dir, c.eval_every) = (Some(out.path().into()), Some(3)));
            let outcome =
                trainer(config, mesh).validation(&HELD_OUT).callback(&mut recorder).fit(&points(9));
            if fails {
                assert_fails(outcome, &["on rank 1: the dashboard is down"]);
            } else {
                assert_eq!(outcome?, Outcome::Stopped);
            }
            assert_eq!((recorder.reports.len(), &recorder.saved[..]), (3, &["step-3".into()][..]));
            Ok(())
        });
    }
}

/// The mean square of the outputs, times a factor.
struct Squares {
    factor: f32,
    is_summed: bool,
}

impl Objective<Sequential> for Squares {
    fn loss(&self, model: &Layer<Sequential>, batch: &Batch) -> Result<Loss> {
        let each = model.forward(&batch.inputs)?.square()?.scale(self.factor)?;
        let labels = batch.targets.to_dtype(gradmesh::DType::F32)?.sum()?;
        Ok(Loss::from_sum(if self.is_summed { each.sum()? } else { each })
            .with_metric("label", &labels))
    }
}

#[test]
fn an_objectives_metrics_are_means_over_all_ranks_and_micro_batches() {
    on_mesh(&[("dp", 2), ("tp", 2)], |mesh| {
        let config = config(|c| (c.shuffle, c.micro_batch_size) = (false, Some(2)));
        let mut trainer = trainer(config, mesh).objective(Squares { factor: 1.0, is_summed: true });
        let report = trainer.train_step(&points(9))?;
        assert_eq!(serde_json::json!(report)["train_label"], 0.8);
        assert_eq!(serde_json::json!(trainer.evaluate(&points(8))?)["eval_label"], 0.875);
        Ok(())
    });
}

#[test]
fn a_run_with_no_finite_gradient_is_an_error_and_keeps_its_weights() {
    alone(|mesh| {
        let mut trainer =
            trainer(config(|_| {}), mesh).objective(Squares { factor: f32::NAN, is_summed: true });
        let before = weights(trainer.model())?;
        let outcome = trainer.fit(&points(9));
        assert!(matches!(outcome, Err(Error::Diverged { first_step: 1, last_step: 6, .. })));
        assert_eq!(weights(trainer.model())?, before);
        Ok(())
    });
}

#[test]
fn inner_layers_keep_their_modes_and_a_step_is_in_training_mode() {
    alone(|mesh| {
        let (frozen, dropout) = (Linear::new(mesh.device(), 4, 3), Dropout::new(0.5));
        let model = Sequential::new([frozen.erased(), dropout.erased()]);
        frozen.eval();
        let mut trainer = Trainer::new(config(|_| {}), mesh, model);
        assert_eq!(trainer.evaluate(&points(9))?, trainer.evaluate(&points(9))?);
        assert_eq!([frozen.is_training(), dropout.is_training()], [false, true]);
        trainer.train_step(&points(9))?;
        assert!(!frozen.is_training());
        trainer.model().eval();
        trainer.train_step(&points(9))?;
        assert!(dropout.is_training());
        Ok(())
    });
}

#[test]
fn the_next_batch_is_read_while_a_step_runs() {
    struct AwaitsNextBatch<'a>(&'a Points);

    impl Objective<Sequential> for AwaitsNextBatch<'_> {
        fn loss(&self, model: &Layer<Sequential>, batch: &Batch) -> Result<Loss> {
            let started = Instant::now();
            while self.0.reads.load(SeqCst) < 10 {
                assert!(started.elapsed() < Duration::from_secs(60), "nothing reads ahead");
                std::thread::yield_now();
            }
            model.forward(&batch.inputs)?.sum().map(Loss::from_sum)
        }
    }

    alone(|mesh| {
        // A sample that is read ahead, and never used, fails nothing.
        let data = Points { unreadable: Some(9), ..points(20) };
        let config = config(|c| (c.steps, c.shuffle) = (1, false));
        trainer(config, mesh).objective(AwaitsNextBatch(&data)).fit(&data)?;
        assert_eq!(data.reads.load(SeqCst), 10);
        Ok(())
    });
}

#[test]
fn a_forecast_is_of_the_real_step() {
    let config = config(|c| (c.batch_size, c.micro_batch_size) = (3000, Some(500)));
    on_mesh(&[("fsdp", 2)], |mesh| {
        let forecast =
            Forecast::of_step(mesh, &points(9), |mesh| Ok(trainer(config.clone(), mesh)))?;
        forecast.check_memory(mesh)?;
        assert_eq!((forecast.parameters, forecast.micro_batches), (131, 3));
        let mut real = trainer(config.clone(), mesh);
        real.train_step(&points(9))?;
        let (planned, peak) = (forecast.peak_bytes, real.train_step(&points(9))?.peak_bytes);
        assert!(planned.abs_diff(peak) < peak / 10, "{planned} were planned, and {peak} taken");

        let huge = |mesh: &DeviceMesh| {
            Ok(Trainer::new(config.clone(), mesh, Linear::new(mesh.device(), 4, 1 << 30)))
        };
        assert_fails(
            Forecast::of_step(mesh, &points(9), huge)?.check_memory(mesh),
            &["a step needs", "TiB"],
        );
        let on_the_real_mesh =
            Forecast::of_step(mesh, &points(9), |_| Ok(trainer(config.clone(), mesh)));
        assert_fails(on_the_real_mesh, &["the mesh that the closure is given"]);
        Ok(())
    });
}

#[test]
fn a_config_is_read_with_defaults_and_survives_json() {
    let read = serde_json::from_str::<TrainConfig>;
    let text = r#"{"steps": 6, "batch_size": 5, "learning_rate": 0.05, "max_grad_norm": null}"#;
    let unclipped = config(|c| c.max_grad_norm = f32::INFINITY);
    assert_eq!(read(text).unwrap(), unclipped);
    assert_eq!(
        serde_json::from_value::<TrainConfig>(serde_json::json!(unclipped)).unwrap(),
        unclipped
    );
    assert!(read(r#"{"stpes": 6}"#).unwrap_err().to_string().contains("unknown field `stpes`"));
}

#[test]
fn misuse_is_named_on_every_rank() {
    on_mesh(&[("dp", 2)], |mesh| {
        let fit = |config| trainer(config, mesh).fit(&points(9));
        assert_fails(fit(config(|c| c.batch_size = 0)), &["`batch_size` is 0"]);
        assert_fails(fit(config(|c| c.micro_batch_size = Some(0))), &["`micro_batch_size` is 0"]);
        assert_fails(fit(config(|c| c.shares = vec![0, 0])), &["`shares`", "not all 0"]);
        assert_fails(fit(config(|c| c.stages = vec![1, 0])), &["`stages`", "\"pp\" axis"]);
        assert_fails(fit(config(|c| c.learning_rate = f64::NAN)), &["`learning_rate` is NaN"]);
        assert_fails(fit(config(|c| c.max_grad_norm = 0.0)), &["`max_grad_norm`"]);
        assert_fails(fit(config(|c| c.resume = true)), &["`resume`", "`output_dir`"]);
        assert_fails(fit(config(|c| c.seed = mesh.rank() as u64)), &["rank 1 has seed 1"]);

        let plain = || trainer(config(|_| {}), mesh);
        assert_fails(plain().fit(&points(9 + mesh.rank())), &["rank 1 has 10 samples"]);
        assert_fails(plain().validation(&points(0)).fit(&points(9)), &["no samples"]);
        let torn = Points { unreadable: Some(0), ..points(1) };
        assert_fails(plain().fit(&torn), &["sample 0 is torn"]);
        let not_summed = Squares { factor: 1.0, is_summed: false };
        assert_fails(plain().objective(not_summed).evaluate(&points(9)), &["sum it to a scalar"]);
        let mut started = plain();
        started.train_step(&points(9))?;
        let mut second = Trainer::new(config(|_| {}), mesh, started.model().clone());
        assert_fails(second.fit(&points(9)), &["an earlier trainer", "`load_model_state`"]);
        assert_fails(started.blocks("2").train_step(&points(9)), &["before the first step"]);
        Ok(())
    });
    for (axis, words) in [
        ("data", "name its axes"),
        ("tp", "`tp_plan`"),
        ("dp", "`blocks`"),
        ("pp", "to cut between"),
    ] {
        on_mesh(&[(axis, 2)], |mesh| {
            let mut trainer =
                Trainer::new(config(|c| c.recompute = true), mesh, mlp(mesh.device()));
            assert_fails(trainer.fit(&points(9)), &[words]);
            Ok(())
        });
    }
}
