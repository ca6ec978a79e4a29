//! With no command, as under `cargo bench`, it compares every back end and transport present.
//! Its commands are the timings and the full-size check of `scripts/gpu-check`.

mod array;
mod case;
mod devices;
mod figures;
mod kernels;
mod operations;
mod parity;
mod peaks;
mod programs;
mod random;
mod ranking;
mod shape;
mod steps;
mod table;
mod timing;
mod transports;
mod work;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, Subcommand};
use devices::Backend;
use ranking::Ranking;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// What to compare [default: all]
    #[arg(value_parser = ["matmul", "convolution", "attention", "step", "transports"])]
    works: Vec<String>,
    /// Time at full size, as `cargo bench` asks. Without it the sizes only show that all runs
    #[arg(long, global = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Print a back end's device, then its memory in GiB, and for CUDA whether there is a second
    Describe { backend: Backend },
    /// Time a group of a step's kernels against their floors
    Kernels(kernels::Options),
    /// Time PyTorch's attention
    PeerKernels(kernels::PeerOptions),
    /// Time whole steps
    Steps(steps::Options),
    /// Compare CUDA's bf16 steps with those of unfused attention, and of f32
    Parity(case::Case),
    /// Print the tables of what those commands measured
    Tables { figures: Vec<PathBuf> },
}

fn batch_size() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1024)
}

fn describe(backend: Backend) -> Result<()> {
    let device = backend.open()?;
    println!("{}\n{}", device.name(), device.kernels().capacity().unwrap_or(0) >> 30);
    if backend == Backend::Cuda {
        println!("{}", devices::has_two_cards());
    }
    Ok(())
}

fn compare(works: &[String], small: bool) -> Result<()> {
    let is_chosen = |name: &str| works.is_empty() || works.iter().any(|work| work == name);
    let mut ranking = Ranking::default();
    let mut outcome = devices::compare(&mut ranking, is_chosen, small);
    if is_chosen("transports") {
        outcome = outcome.and_then(|()| transports::compare(&mut ranking, small));
    }
    ranking.print();
    outcome
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match &arguments.command {
        None => compare(&arguments.works, !arguments.bench),
        Some(Command::Describe { backend }) => describe(*backend),
        Some(Command::Kernels(options)) => kernels::run(options),
        Some(Command::PeerKernels(options)) => kernels::run_peer(options),
        Some(Command::Steps(options)) => steps::run(options),
        Some(Command::Parity(case)) => parity::run(case),
        Some(Command::Tables { figures }) => figures::print_tables(figures),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
