//! The command line. It is public only so that the binary can call it.

mod bench;
mod checkpoint;
mod config_file;
mod doctor;
mod generate;
mod run;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::launch::report;
use crate::{Result, train};

/// Trains neural networks with DDP, FSDP and tensor parallelism, on CPUs and GPUs.
#[derive(Parser)]
#[command(name = "gradmesh", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train or fine-tune a model. With no flags, a small one learns a built-in text
    Train(Box<train::Options>),
    /// Predict a run's memory, traffic and time on any count of ranks, and find layouts that fit
    Plan(Box<train::plan::PlanOptions>),
    /// Show the operations of one training step, without running it
    Graph(Box<train::plan::GraphOptions>),
    /// Continue a text with a model
    Generate(generate::Options),
    /// Inspect, verify or export a checkpoint
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
    /// Start any program as several ranks, with torchrun's variables
    Run(run::Options),
    /// Measure the links between ranks
    #[command(subcommand)]
    Bench(bench::Command),
    /// List the devices, drivers and networks found, and why any is missing
    Doctor,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    dispatch(std::env::args_os().collect()).unwrap_or_else(|error| report(&error))
}

fn dispatch(arguments: Vec<OsString>) -> Result<ExitCode> {
    let mut command = Cli::parse_from(&arguments).command;
    let training = match &command {
        Command::Train(options) => Some(&**options),
        Command::Plan(options) => Some(&options.train),
        Command::Graph(options) => Some(&options.train),
        _ => None,
    };
    if let Some(options) = training
        && let Some(path) = &options.config
    {
        // The file's flags go before the command line's, since the last of two wins.
        let (program_and_command, flags) = arguments.split_at(2);
        let mut from_file = config_file::flags(path)?;
        if options.resume || options.overwrite {
            from_file.retain(|flag| flag != "--resume" && flag != "--overwrite");
        }
        command = Cli::parse_from([program_and_command, &from_file, flags].concat()).command;
    }
    match command {
        Command::Train(options) => train::train(&options),
        Command::Plan(options) => train::plan::plan(&options),
        Command::Graph(options) => train::plan::graph(&options),
        Command::Generate(options) => generate::generate(&options),
        Command::Checkpoint(command) => checkpoint::run(&command),
        Command::Run(options) => run::run(&options),
        Command::Bench(command) => bench::run(&command),
        Command::Doctor => doctor::doctor(),
    }
}
