//! Adds an optimizer, an objective and a callback from outside the crate: Muon, cross-entropy with a
//! z-loss, and a line of progress. They train a small Llama under FSDP.
//!
//! ```sh
//! cargo run --release --example muon -- --data README.md --nproc 3
//! ```

mod common;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use gradmesh::data::{Batch, TextDataset, Tokenizer};
use gradmesh::models::{Llama, LlamaConfig};
use gradmesh::nn::{Layer, Param};
use gradmesh::optim::{Optimizer, ParamUpdate, UpdateRule};
use gradmesh::train::{Callback, Loss, Objective, StepReport, TrainConfig, Trainer};
use gradmesh::{Result, Tensor, accel::Accelerator, comms::Collective};
use gradmesh::{launch::RankProgram, parallel::DeviceMesh};

const MODEL: &str = r#"{"model_type": "llama", "vocab_size": 256, "hidden_size": 64,
    "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}"#;

/// Orthogonalised momentum for the hidden matrices, and Adam for the other parameters.
struct Muon {
    hidden: Vec<Param>,
}

impl UpdateRule for Muon {
    fn state_names(&self, param: &Param) -> Vec<String> {
        if self.hidden.contains(param) {
            vec!["momentum".into()]
        } else {
            vec!["exp_avg".into(), "exp_avg_sq".into()]
        }
    }

    fn update(&self, update: &mut ParamUpdate) -> Result<Tensor> {
        let is_hidden = self.hidden.contains(update.param);
        let direction = if is_hidden { muon_direction(update)? } else { adam_direction(update)? };
        update.value.sub(&direction.scale(update.learning_rate)?)
    }
}

fn muon_direction(update: &mut ParamUpdate) -> Result<Tensor> {
    update.state[0] = update.state[0].scale(0.95)?.add(&update.gradient)?;
    let nesterov = update.state[0].scale(0.95)?.add(&update.gradient)?;
    // A rank holds only some rows of the matrix, and Newton-Schulz needs them all.
    let whole = orthogonalize(&update.gather(&nesterov)?)?;
    // This size is about that of Adam's updates, so one learning rate serves both.
    let longer_side = whole.shape()[0].max(whole.shape()[1]);
    update.shard(&whole)?.scale(0.2 * (longer_side as f32).sqrt())
}

/// Five Newton-Schulz iterations, which move every singular value towards 1.
fn orthogonalize(matrix: &Tensor) -> Result<Tensor> {
    if matrix.shape()[0] > matrix.shape()[1] {
        return orthogonalize(&matrix.transpose(0, 1)?)?.transpose(0, 1);
    }
    let mut x = matrix.div(&matrix.square()?.sum()?.sqrt()?.affine(1.0, 1e-7)?)?;
    for _ in 0..5 {
        let gram = x.matmul(&x.transpose(0, 1)?)?;
        let polynomial = gram.scale(-4.775)?.add(&gram.matmul(&gram)?.scale(2.0315)?)?;
        x = x.scale(3.4445)?.add(&polynomial.matmul(&x)?)?;
    }
    Ok(x)
}

fn adam_direction(update: &mut ParamUpdate) -> Result<Tensor> {
    let (gradient, step) = (&update.gradient, update.step as f32);
    update.state[0] = update.state[0].scale(0.9)?.add(&gradient.scale(0.1)?)?;
    update.state[1] = update.state[1].scale(0.95)?.add(&gradient.square()?.scale(0.05)?)?;
    let mean = update.state[0].scale((1.0 - 0.9f32.powf(step)).recip())?;
    let mean_square = update.state[1].scale((1.0 - 0.95f32.powf(step)).recip())?;
    mean.div(&mean_square.sqrt()?.affine(1.0, 1e-8)?)
}

/// Cross-entropy, and a penalty on the softmax's normaliser that keeps the logits small.
struct WithZLoss(f32);

impl Objective<Llama> for WithZLoss {
    fn loss(&self, model: &Layer<Llama>, batch: &Batch) -> Result<Loss> {
        let logits = model.forward(&batch.inputs)?;
        let cross_entropy = logits.cross_entropy_each(&batch.targets)?.sum()?;
        let log_z = logits.sub(&logits.log_softmax(-1)?)?.mean_dim(-1)?;
        let sum = cross_entropy.add(&log_z.square()?.sum()?.scale(self.0)?)?;
        Ok(Loss::from_sum(sum).with_metric("cross_entropy", &cross_entropy))
    }
}

struct PrintLoss;

impl Callback for PrintLoss {
    fn on_step(&mut self, report: &StepReport) -> Result<()> {
        let (step, loss, cross_entropy) =
            (report.step, report.loss, report.metrics["cross_entropy"]);
        println!("step {step}  loss {loss:.4}  cross-entropy {cross_entropy:.4}");
        Ok(())
    }
}

/// Trains a small Llama on the bytes of a text, with Muon.
#[derive(Parser)]
struct Options {
    /// A text file
    #[arg(long, default_value = "README.md")]
    data: PathBuf,
    #[arg(long, default_value_t = 100)]
    steps: u64,
    #[command(flatten)]
    hardware: common::Hardware,
}

impl RankProgram for &Options {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        let ranks = world.size();
        let mesh = DeviceMesh::new(accelerator, world, [("fsdp", ranks)])?;
        let text = TextDataset::open([&self.data], &Tokenizer::bytes(), 64)?;
        let model = Llama::new(&LlamaConfig::from_json(MODEL)?, mesh.device())?;
        let mut hidden = model.named_parameters();
        hidden.retain(|(name, _)| name.ends_with("_proj.weight"));
        let muon = Muon { hidden: hidden.into_iter().map(|(_, param)| param).collect() };

        let mut config = TrainConfig::default();
        config.steps = self.steps;
        config.micro_batch_size = Some(4);
        let mut trainer = Trainer::new(config, &mesh, model)
            .blocks(Llama::BLOCKS)
            .objective(WithZLoss(1e-3))
            .optimizer(|params| Optimizer::with_rule(muon, params, 1e-2));
        if mesh.rank() == 0 {
            trainer = trainer.callback(PrintLoss);
        }
        trainer.fit(&text).map(drop)
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    options.hardware.launch(2).run(&options)
}
