//! Times whole bf16 steps of `gradmesh train`, or the same steps in PyTorch.

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::json;

use crate::Result;
use crate::case::{Case, Data, Model, name};
use crate::devices::{Backend, card_of};
use crate::figures::{Figure, FiguresFile, StepTimes};
use crate::programs::{Peer, StepMetrics, json_lines, train};
use crate::table::duration;
use crate::timing::Samples;

const LEARNING_RATE: f64 = 1e-4;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Trainer {
    Cuda,
    Wgpu,
    /// PyTorch
    Eager,
    /// PyTorch, with `torch.compile`
    Compiled,
    /// PyTorch, with `torch.compile` and CUDA graphs
    Graphs,
}

impl Trainer {
    /// `None` for PyTorch.
    fn backend(self) -> Option<Backend> {
        match self {
            Self::Cuda => Some(Backend::Cuda),
            Self::Wgpu => Some(Backend::Wgpu),
            Self::Eager | Self::Compiled | Self::Graphs => None,
        }
    }

    fn compile_mode(self) -> Option<&'static str> {
        match self {
            Self::Compiled => Some("default"),
            Self::Graphs => Some("reduce-overhead"),
            Self::Cuda | Self::Wgpu | Self::Eager => None,
        }
    }
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    case: Case,
    trainer: Trainer,
    /// Keep a timeline of CUDA's steps in this file
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    #[command(flatten)]
    figures: FiguresFile,
    #[command(flatten)]
    peer: Peer,
}

/// What a run was on. PyTorch prints it before its steps.
#[derive(Deserialize)]
struct Setup {
    on: String,
    card: String,
    is_padded: bool,
}

impl Options {
    /// The steps that warm up, and those that are timed. The first compiles, and the next three
    /// are slowed by the profile, or by the recording of CUDA graphs.
    fn step_counts(&self) -> (usize, usize) {
        match (self.trainer, self.case.model, self.case.data) {
            (Trainer::Wgpu, ..) => (1, 3),
            (_, Model::Tiny, _) => (4, 2),
            (.., Data::Dense) => (5, 15),
            (.., Data::Ragged) => (10, 30),
        }
    }

    fn train_in_gradmesh(
        &self,
        backend: Backend,
        steps: usize,
        folder: &Path,
    ) -> Result<(Setup, Vec<StepMetrics>)> {
        let flags = format!("--device {} --precision bf16 --lr {LEARNING_RATE}", backend.name());
        let (mut command, out) = (self.case.prepare(folder, steps, &flags)?, folder.join("run"));
        let profile = self.profile.as_ref().filter(|_| backend == Backend::Cuda);
        command.args(profile.map(|_| "--profile"));
        let metrics = train(command, &out)?;
        if let Some(path) = profile {
            fs::copy(out.join("profile.json"), path)?;
        }
        let on = backend.open()?.name();
        Ok((Setup { card: card_of(&on).into(), on, is_padded: false }, metrics))
    }

    fn train_in_pytorch(&self, steps: usize, folder: &Path) -> Result<(Setup, Vec<StepMetrics>)> {
        let request = json!({
            "shape": self.case.shape(),
            "data": self.case.write_data(folder, steps)?,
            "steps": steps,
            "learning_rate": LEARNING_RATE,
            "lora_rank": self.case.lora_rank(),
            "compile_mode": self.trainer.compile_mode(),
        });
        let printed = self.peer.ask("steps", &request)?;
        let (setup, steps) = printed.split_once('\n').ok_or("PyTorch printed nothing")?;
        Ok((serde_json::from_str(setup)?, json_lines(steps)?))
    }
}

pub fn run(options: &Options) -> Result<()> {
    let ((warm_up, timed), shape) = (options.step_counts(), options.case.shape());
    let (steps, folder) = (warm_up + timed, tempfile::tempdir()?);
    let (Setup { on, card, is_padded }, metrics) = match options.trainer.backend() {
        Some(backend) => options.train_in_gradmesh(backend, steps, folder.path())?,
        None => options.train_in_pytorch(steps, folder.path())?,
    };

    options.case.check_tokens(&metrics, steps)?;
    let losses: Option<Vec<f64>> = metrics.iter().map(|step| step.loss).collect();
    let losses = losses.ok_or("a loss was not finite")?;
    let timed = &metrics[warm_up..];
    let speed = |step: &StepMetrics| step.tokens as f64 / step.step_seconds;
    let times = StepTimes {
        case: options.case.title(),
        trainer: name(options.trainer),
        is_pytorch: options.trainer.backend().is_none(),
        is_padded,
        on,
        card,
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
