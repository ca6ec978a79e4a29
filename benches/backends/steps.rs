//! Times whole bf16 steps of `gradmesh train`, or the same steps in PyTorch.

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::{Map, json};

use crate::Result;
use crate::devices::Backend;
use crate::figures::{Figure, FiguresFile, StepTimes};
use crate::programs::{Peer, StepMetrics, gradmesh, json_lines, train};
use crate::random::{record_lengths, token_ids};
use crate::shape::Shape;
use crate::table::duration;
use crate::timing::Samples;

const LORA_RANK: usize = 16;
const LEARNING_RATE: f64 = 1e-4;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Model {
    Smollm2,
    #[value(name = "llama-1b")]
    Llama1b,
    Tiny,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Tuning {
    Full,
    Lora,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Data {
    /// Samples of one length
    Dense,
    /// Twice as many records, of many lengths
    Ragged,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Trainer {
    Cuda,
    Wgpu,
    /// PyTorch
    Eager,
    /// PyTorch, with `torch.compile`
    Compiled,
}

#[derive(Args)]
pub struct Options {
    model: Model,
    tuning: Tuning,
    data: Data,
    trainer: Trainer,
    /// Samples in a dense batch
    #[arg(long, value_parser = crate::batch_size())]
    batch_size: usize,
    /// Keep a timeline of CUDA's steps in this file
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    #[command(flatten)]
    figures: FiguresFile,
    #[command(flatten)]
    peer: Peer,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|own| own.get_name().into()).unwrap_or_default()
}

/// The line that PyTorch prints before its steps.
#[derive(Deserialize)]
struct PeerSetup {
    on: String,
}

impl Options {
    fn shape(&self) -> Shape {
        let shape = match self.model {
            Model::Smollm2 => Shape::SMOLLM2,
            Model::Llama1b => Shape::LLAMA_1B,
            Model::Tiny => Shape::TINY,
        };
        Shape { batch: self.batch_size * if self.data == Data::Ragged { 2 } else { 1 }, ..shape }
    }

    /// The steps that warm up, and those that are timed. The first compiles, and the next three
    /// are slowed by the profile.
    fn step_counts(&self) -> (usize, usize) {
        match (self.trainer, self.model, self.data) {
            (Trainer::Wgpu, ..) => (1, 3),
            (_, Model::Tiny, _) => (4, 2),
            (.., Data::Dense) => (5, 15),
            (.., Data::Ragged) => (10, 30),
        }
    }

    /// The inputs in each sample of the run.
    fn sample_lengths(&self, steps: usize) -> Vec<usize> {
        let shape = self.shape();
        match self.data {
            Data::Dense => vec![shape.length; steps * shape.batch],
            Data::Ragged => record_lengths(shape).take(steps * shape.batch).collect(),
        }
    }

    /// Its tokens are their ids in decimal, which both trainers read alike.
    fn write_data(&self, folder: &Path, lengths: &[usize]) -> Result<PathBuf> {
        let mut ids = token_ids(self.shape().vocabulary).map(|id| id.to_string());
        let mut text = |tokens| Vec::from_iter(ids.by_ref().take(tokens)).join(" ");
        let (file, contents) = match self.data {
            Data::Dense => ("data.txt", text(lengths.iter().sum::<usize>() + 1)),
            Data::Ragged => {
                let record = |length| format!("{}\n", json!({ "text": text(length + 1) }));
                ("data.jsonl", lengths.iter().map(record).collect())
            }
        };
        fs::write(folder.join(file), contents)?;
        Ok(folder.join(file))
    }

    /// A folder with no weights, so that they start random.
    fn write_model(&self, folder: &Path) -> Result<()> {
        let shape = self.shape();
        let vocab = Map::from_iter((0..shape.vocabulary).map(|id| (id.to_string(), id.into())));
        let tokenizer = json!({
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": { "type": "WhitespaceSplit" },
            "model": { "type": "WordLevel", "unk_token": "0", "vocab": vocab },
        });
        fs::create_dir(folder)?;
        fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;
        Ok(fs::write(folder.join("config.json"), shape.config_json())?)
    }

    fn train_in_gradmesh(
        &self,
        backend: Backend,
        steps: usize,
        data: &Path,
    ) -> Result<(String, Vec<StepMetrics>)> {
        let (Shape { batch, length, .. }, device) = (self.shape(), backend.name());
        let (model, out) = (data.with_file_name("model"), data.with_file_name("run"));
        self.write_model(&model)?;
        let tuning = match self.tuning {
            Tuning::Full => "--export-dtype bf16".into(),
            Tuning::Lora => format!("--lora-rank {LORA_RANK} --no-merge"),
        };
        let mut command = gradmesh(&format!(
            "train --device {device} --nproc 1 --precision bf16 --steps {steps} --samples 0 \
             --batch-size {batch} --seq-len {length} --no-shuffle --lr {LEARNING_RATE} \
             --schedule constant --warmup 0 {tuning}"
        ))?;
        command.arg("--model").arg(model).arg("--data").arg(data);
        let profile = self.profile.as_ref().filter(|_| backend == Backend::Cuda);
        command.args(profile.map(|_| "--profile"));
        let metrics = train(command, &out)?;
        if let Some(path) = profile {
            fs::copy(out.join("profile.json"), path)?;
        }
        Ok((backend.open()?.name(), metrics))
    }

    fn train_in_pytorch(&self, steps: usize, data: &Path) -> Result<(String, Vec<StepMetrics>)> {
        let request = json!({
            "shape": self.shape(),
            "data": data,
            "steps": steps,
            "learning_rate": LEARNING_RATE,
            "lora_rank": (self.tuning == Tuning::Lora).then_some(LORA_RANK),
            "compile": self.trainer == Trainer::Compiled,
        });
        let printed = self.peer.ask("steps", &request)?;
        let (setup, steps) = printed.split_once('\n').ok_or("PyTorch printed nothing")?;
        Ok((serde_json::from_str::<PeerSetup>(setup)?.on, json_lines(steps)?))
    }
}

pub fn run(options: &Options) -> Result<()> {
    let ((warm_up, timed), shape) = (options.step_counts(), options.shape());
    let (steps, folder) = (warm_up + timed, tempfile::tempdir()?);
    let lengths = options.sample_lengths(steps);
    let data = options.write_data(folder.path(), &lengths)?;
    let (on, metrics) = match options.trainer {
        Trainer::Cuda => options.train_in_gradmesh(Backend::Cuda, steps, &data)?,
        Trainer::Wgpu => options.train_in_gradmesh(Backend::Wgpu, steps, &data)?,
        Trainer::Eager | Trainer::Compiled => options.train_in_pytorch(steps, &data)?,
    };

    let expected = lengths.chunks(shape.batch).map(|batch| batch.iter().sum::<usize>());
    if !metrics.iter().map(|step| step.tokens).eq(expected) {
        return Err("the steps did not have the tokens that the data gives them".into());
    }
    let losses: Option<Vec<f64>> = metrics.iter().map(|step| step.loss).collect();
    let losses = losses.ok_or("a loss was not finite")?;
    let timed = &metrics[warm_up..];
    let speed = |step: &StepMetrics| step.tokens as f64 / step.step_seconds;
    let times = StepTimes {
        case: [name(options.model), name(options.tuning), name(options.data)].join(", "),
        trainer: name(options.trainer),
        on,
        batch: [shape.batch, shape.length],
        first_seconds: metrics[0].step_seconds,
        seconds: Samples(timed.iter().map(|step| step.step_seconds).collect()),
        tokens_per_second: Samples(timed.iter().map(speed).collect()),
        peak_bytes: metrics.iter().filter_map(|step| step.peak_bytes).max(),
        losses,
    };
    println!("{} a step, in {}", duration(times.seconds.median()), times.on);
    options.figures.append(&Figure::Steps(times))
}
