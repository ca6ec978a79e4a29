//! The command line. It is public only so that the binary can call it.

mod bench;
mod checkpoint;
mod cluster_options;
mod config_file;
mod console;
mod doctor;
mod flag_values;
mod generate;
mod logging;
mod run;
mod train;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{ArgAction, CommandFactory, Parser, Subcommand};

use crate::Result;
use crate::cli::console::say;
use crate::launch::report;

/// Trains neural networks with DDP, FSDP and tensor parallelism, on CPUs and GPUs.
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
    /// Predict a run's memory, traffic and time on any count of ranks, and find layouts that fit
    Plan(Box<train::plan::PlanOptions>),
    /// Show the operations of one training step, without running it
    Graph(Box<train::plan::GraphOptions>),
    /// Look at training data
    #[command(subcommand)]
    Data(DataCommand),
    /// Continue a text, or chat, with a model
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
    dispatch(std::env::args_os().collect()).unwrap_or_else(|error| report(&error))
}

fn dispatch(arguments: Vec<OsString>) -> Result<ExitCode> {
    let Cli { mut command, verbose } = Cli::parse_from(&arguments);
    logging::init(verbose)?;
    let training = match &command {
        Command::Train(options) => Some(&**options),
        Command::Plan(options) => Some(&options.train),
        Command::Graph(options) => Some(&options.train),
        Command::Data(DataCommand::Preview(options)) => Some(&options.train),
        _ => None,
    };
    if let Some(options) = training
        && let Some(path) = &options.config
    {
        // The file's flags go before the command line's, since the last of two wins.
        let words = if matches!(command, Command::Data(_)) { 3 } else { 2 };
        // Only `-v` can stand between the program and its command.
        let is_word = |&at: &usize| !arguments[at].to_string_lossy().starts_with('-');
        let last_word = (0..arguments.len()).filter(is_word).nth(words - 1).unwrap_or_default();
        let (program_and_command, flags) = arguments.split_at(last_word + 1);
        let mut from_file = config_file::flags(path)?;
        // These would clash with the command line's, or add to them.
        for (is_given, names) in [
            (options.resume || options.overwrite, &["--resume", "--overwrite"][..]),
            (!options.data.is_empty(), &["--data="]),
            (
                !options.eval_data.is_empty() || options.eval_fraction.is_some(),
                &["--eval-data=", "--eval-fraction="],
            ),
        ] {
            from_file.retain(|flag| {
                !(is_given && names.iter().any(|name| flag.to_string_lossy().starts_with(name)))
            });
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
        Command::Doctor(options) => doctor::doctor(&options),
        Command::Data(DataCommand::Preview(options)) => train::preview::preview(&options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "gradmesh", &mut script);
            say(String::from_utf8_lossy(&script).trim_end());
            Ok(ExitCode::SUCCESS)
        }
    }
}
