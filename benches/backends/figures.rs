//! What `scripts/gpu-check` measures, a line of JSON each, and the tables of it.
//!
//! Each measurement is a process of its own, so that one that fails or hangs loses no other.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::devices::card_of;
use crate::programs::json_lines;
use crate::table::{duration, per_second, print_table, spread};
use crate::timing::Samples;

#[derive(Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Figure {
    Kernel(KernelTime),
    PeerKernel(PeerTime),
    Steps(StepTimes),
}

/// The samples in a batch, and their greatest length.
type Batch = [usize; 2];

#[derive(Deserialize, Serialize)]
pub struct KernelTime {
    pub name: String,
    pub device: String,
    pub batch: Batch,
    pub flops: f64,
    pub bytes: f64,
    /// The seconds that its bytes need, and those that its FLOPs need.
    pub floors: [f64; 2],
    pub seconds: Samples,
}

/// PyTorch's time for a kernel.
#[derive(Deserialize, Serialize)]
pub struct PeerTime {
    pub name: String,
    pub on: String,
    pub card: String,
    /// Which of its kernels, where it has a choice.
    pub method: Option<String>,
    pub batch: Batch,
    pub seconds: Samples,
}

#[derive(Deserialize, Serialize)]
pub struct StepTimes {
    pub case: String,
    pub trainer: String,
    pub is_pytorch: bool,
    /// Whether attention took every record at the greatest length, which slows it.
    pub is_padded: bool,
    pub on: String,
    pub card: String,
    pub batch: Batch,
    pub first_seconds: f64,
    pub seconds: Samples,
    pub tokens_per_second: Samples,
    pub peak_bytes: Option<u64>,
    pub losses: Vec<f64>,
}

#[derive(Args)]
pub struct FiguresFile {
    /// The file to which the figures are added
    #[arg(long, value_name = "FILE")]
    figures: PathBuf,
}

impl FiguresFile {
    pub fn append(&self, figure: &Figure) -> Result<()> {
        let line = serde_json::to_string(figure)? + "\n";
        let mut file = File::options().create(true).append(true).open(&self.figures)?;
        Ok(file.write_all(line.as_bytes())?)
    }
}

pub fn print_tables(files: &[PathBuf]) -> Result<()> {
    let (mut kernels, mut peers, mut steps) = (Vec::new(), Vec::new(), Vec::new());
    for file in files {
        let unreadable = |cause| format!("cannot read {}: {cause}", file.display());
        for figure in json_lines(&fs::read_to_string(file).map_err(unreadable)?)? {
            match figure {
                Figure::Kernel(time) => kernels.push(time),
                Figure::PeerKernel(time) => peers.push(time),
                Figure::Steps(times) => steps.push(times),
            }
        }
    }
    // Each group of kernels measures the copy and the product again.
    let mut seen = HashSet::new();
    kernels.retain(|time| seen.insert((time.device.clone(), time.batch, time.name.clone())));
    kernels.sort_by(|a, b| (&a.device, a.batch).cmp(&(&b.device, b.batch)));
    for alike in kernels.chunk_by(|a, b| (&a.device, a.batch) == (&b.device, b.batch)) {
        print_kernels(alike, &peers);
    }
    steps.sort_by(|a, b| a.card.cmp(&b.card));
    steps.chunk_by(|a, b| a.card == b.card).for_each(print_steps);
    Ok(())
}

/// `kernels` are of one device and one batch.
fn print_kernels(kernels: &[KernelTime], peers: &[PeerTime]) {
    let KernelTime { device, batch, .. } = &kernels[0];
    let is_alike = |peer: &&PeerTime| peer.batch == *batch && peer.card == card_of(device);
    let peers = Vec::from_iter(peers.iter().filter(is_alike));
    let beside = peers.first().map(|peer| format!(", beside {}", peer.on)).unwrap_or_default();
    println!("\nKernels in bf16, for {} × {} tokens, on {device}{beside}:", batch[0], batch[1]);
    let rows = kernels.iter().map(|time| {
        let (seconds, [memory_floor, arithmetic_floor]) = (time.seconds.median(), time.floors);
        let speed = if memory_floor > arithmetic_floor {
            per_second(time.bytes / seconds, "B")
        } else {
            per_second(time.flops / seconds, "FLOP")
        };
        let peer = peers.iter().find(|peer| peer.name == time.name);
        let peer = peer.map(|PeerTime { seconds, method, .. }| match method {
            Some(method) => format!("{} ({method})", duration(seconds.median())),
            None => duration(seconds.median()),
        });
        [
            time.name.clone(),
            duration(seconds),
            spread(&time.seconds),
            speed,
            format!("{:.2}x", seconds / memory_floor.max(arithmetic_floor)),
            peer.unwrap_or_default(),
        ]
    });
    print_table(["Kernel", "Time", "Spread", "Speed", "Time over floor", "PyTorch"], 1, rows);
}

fn fastest_peer<'a>(of: &StepTimes, steps: &'a [StepTimes]) -> Option<&'a StepTimes> {
    let alike = steps.iter().filter(|other| (&other.case, other.batch) == (&of.case, of.batch));
    let peers = alike.filter(|other| other.is_pytorch);
    peers.max_by(|a, b| a.tokens_per_second.median().total_cmp(&b.tokens_per_second.median()))
}

/// `steps` are of one card.
fn print_steps(steps: &[StepTimes]) {
    let card = &steps[0].card;
    println!(
        "\nSteps in bf16, on {card}. Ratios are to PyTorch's fastest run of the case and batch:"
    );
    let rows = steps.iter().map(|times| {
        let StepTimes { case, trainer, batch, losses, .. } = times;
        let peer = fastest_peer(times, steps);
        let speed = times.tokens_per_second.median();
        let peer_speed = peer.map(|peer| peer.tokens_per_second.median());
        let peer_bytes = peer.and_then(|peer| peer.peak_bytes);
        let bytes = times.peak_bytes.map(|bytes| bytes as f64);
        let ratio = |ours: Option<f64>, peer: Option<f64>| {
            ours.zip(peer).map(|(ours, peer)| format!("{:.2}x", ours / peer)).unwrap_or_default()
        };
        [
            case.clone(),
            match (times.is_padded, peer.is_some_and(|peer| peer.is_padded)) {
                (true, _) => format!("{trainer}, padded"),
                (false, true) => format!("{trainer}, against padded"),
                (false, false) => trainer.clone(),
            },
            format!("{} × {}", batch[0], batch[1]),
            duration(times.seconds.median()),
            format!("{speed:.0}"),
            spread(&times.tokens_per_second),
            ratio(Some(speed), peer_speed),
            bytes.map(|bytes| format!("{:.2} GiB", bytes / f64::from(1 << 30))).unwrap_or_default(),
            ratio(bytes, peer_bytes.map(|bytes| bytes as f64)),
            duration(times.first_seconds),
            format!("{:.2} to {:.2}", losses[0], losses[losses.len() - 1]),
        ]
    });
    let header = [
        "Case",
        "Trainer",
        "Batch",
        "Step",
        "Tokens/s",
        "Spread",
        "Speed",
        "Peak",
        "Memory",
        "First step",
        "Loss",
    ];
    print_table(header, 3, rows);
    println!();
    let mut seen = HashSet::new();
    for StepTimes { trainer, on, .. } in steps.iter().filter(|times| seen.insert(&times.on)) {
        println!("- {trainer}: {on}");
    }
}
