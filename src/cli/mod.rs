//! The command line. It is public only so that the binary can call it.

mod arguments;
mod bench;
mod checkpoint;
mod cluster_options;
mod config_file;
mod console;
mod doctor;
mod export;
mod export_gguf;
mod flag_values;
mod generate;
mod help;
mod logging;
mod run;
mod staged_output;
mod train;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};

use crate::Result;
use crate::cli::console::say;
use crate::launch::report;

/// Trains neural networks with DDP, FSDP, tensor and pipeline parallelism, on CPUs and GPUs.
#[derive(Parser)]
#[command(name = "gradmesh", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log what happens on standard error; twice for more. RUST_LOG selects by module
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Logging")]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Train or fine-tune a model. With no flags, a small one learns a built-in text
    Train(Box<train::Options>),
    /// Measure a model's loss on data, with no training and nothing written
    Eval(Box<train::eval::EvalOptions>),
    /// Predict a run's memory, traffic and time on any count of ranks, and find layouts that fit
    Plan(Box<train::plan::PlanOptions>),
    /// Show the operations of one training step, without running it
    Graph(Box<train::plan::GraphOptions>),
    /// Look at training data
    #[command(subcommand)]
    Data(DataCommand),
    /// Continue a text, or chat, with a model
    Generate(generate::Options),
    /// Write a model as GGUF or in another type, or merge an adapter into it
    Export(export::Options),
    /// Inspect, verify or export a checkpoint
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
    /// Start any program as several ranks, with torchrun's variables
    Run(run::Options),
    /// Measure the links between ranks
    #[command(subcommand)]
    Bench(bench::Command),
    /// List the devices, drivers and networks found, and why any is missing
    Doctor(doctor::Options),
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum DataCommand {
    /// Show the first samples as the model will see them, and count what is cut or dropped
    Preview(Box<train::preview::PreviewOptions>),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    crate::address_space::limit_malloc_arenas();
    dispatch(std::env::args_os().collect()).unwrap_or_else(|error| report(&error))
}

fn dispatch(arguments: Vec<OsString>) -> Result<ExitCode> {
    let Cli { command, verbose } = arguments::parse(&arguments)?;
    logging::init(verbose)?;
    match command {
        Command::Train(options) => train::train(&options),
        Command::Eval(options) => train::eval::eval(&options),
        Command::Plan(options) => train::plan::plan(&options),
        Command::Graph(options) => train::plan::graph(&options),
        Command::Generate(options) => generate::generate(&options),
        Command::Export(options) => export::export(&options),
        Command::Checkpoint(command) => checkpoint::run(&command),
        Command::Run(options) => run::run(&options),
        Command::Bench(command) => bench::run(&command),
        Command::Doctor(options) => doctor::doctor(&options),
        Command::Data(DataCommand::Preview(options)) => train::preview::preview(&options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut help::command(), "gradmesh", &mut script);
            say(String::from_utf8_lossy(&script).trim_end());
            Ok(ExitCode::SUCCESS)
        }
    }
}
