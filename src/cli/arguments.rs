//! Parses a command line, with the flags that a config file or a resumed run adds to it.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, FromArgMatches};

use super::train::{Options, RunFlags, flag_name, is_given};
use super::{Cli, Command, DataCommand, config_file, help};
use crate::{Error, Result};

/// Exits, as clap does, on `--help` or a wrong flag.
pub(super) fn parse(arguments: &[OsString]) -> Result<Cli> {
    let (mut cli, mut matches) = parse_with(arguments, &[]);
    let Some(options) = run_options(&cli.command) else { return Ok(cli) };
    let mut added = from_config_file(options)?;
    if matches!(cli.command, Command::Eval(_)) {
        leave_out_training_flags(&matches, &mut added)?;
        leave_out_replaced_inputs(options, &mut added);
    }
    if !added.is_empty() {
        (cli, matches) = parse_with(arguments, &added);
    }
    let Command::Train(options) = &cli.command else { return Ok(cli) };
    let restored = RunFlags::to_restore(options, &matches)?;
    let are_restored = !restored.is_empty();
    if are_restored {
        (cli, matches) = parse_with(arguments, &[restored, added].concat());
    }
    if let Command::Train(options) = &mut cli.command {
        options.run_flags = RunFlags::of(&matches, are_restored);
    }
    Ok(cli)
}

/// Also gives the subcommand's own matches. The `added` flags go before the command line's, since
/// the last of two wins.
fn parse_with(arguments: &[OsString], added: &[OsString]) -> (Cli, ArgMatches) {
    // Only `-v` can stand between the program and its command.
    let is_word = |&at: &usize| !arguments[at].as_encoded_bytes().starts_with(b"-");
    let mut words = (1..arguments.len()).filter(is_word);
    let last_word = match words.next() {
        Some(first) if arguments[first] == "data" => words.next(),
        first => first,
    };
    let (command, flags) = arguments.split_at(last_word.map_or(arguments.len(), |at| at + 1));
    let matches = help::command().get_matches_from([command, added, flags].concat());
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let of_subcommand = matches.subcommand().map(|(_, inner)| inner.clone());
    (cli, of_subcommand.unwrap_or_default())
}

fn run_options(command: &Command) -> Option<&Options> {
    match command {
        Command::Train(options) => Some(options),
        Command::Eval(options) => Some(&options.train),
        Command::Plan(options) => Some(&options.train),
        Command::Graph(options) => Some(&options.train),
        Command::Data(DataCommand::Preview(options)) => Some(&options.train),
        _ => None,
    }
}

fn from_config_file(options: &Options) -> Result<Vec<OsString>> {
    let Some(path) = &options.config else { return Ok(Vec::new()) };
    let mut flags = config_file::flags(path)?;
    let has_eval_data = !options.eval_data.is_empty() || options.eval_fraction.is_some();
    // These would clash with the command line's, or add to them.
    flags.retain(|flag| match &*flag_name(flag) {
        "resume" | "overwrite" => !options.resume && !options.overwrite,
        "data" => options.data.is_empty(),
        "eval-data" | "eval-fraction" => !has_eval_data,
        _ => true,
    });
    Ok(flags)
}

/// `eval` takes a run's config file, but a training flag on its command line is a mistake.
fn leave_out_training_flags(matches: &ArgMatches, from_file: &mut Vec<OsString>) -> Result<()> {
    let command = help::command();
    let flags = command.find_subcommand("eval").into_iter().flat_map(|eval| eval.get_arguments());
    let unused: Vec<&Arg> = flags.filter(|arg| arg.is_hide_set()).collect();
    if let Some(arg) = unused.iter().find(|arg| is_given(arg, matches)) {
        let flag = arg.get_long().unwrap_or_default();
        return Err(Error::Input(format!("--{flag} is for `gradmesh train`; drop it")));
    }
    from_file.retain(|flag| !unused.iter().any(|arg| arg.get_long() == Some(&flag_name(flag))));
    Ok(())
}

/// `eval` measures the model and the data on its command line, and not what a run's file adds to its own.
fn leave_out_replaced_inputs(given: &Options, from_file: &mut Vec<OsString>) {
    let has_adapter =
        given.adapter.is_some() || from_file.iter().any(|flag| flag_name(flag) == "adapter");
    from_file.retain(|flag| match &*flag_name(flag) {
        "eval-data" | "eval-fraction" | "data-weights" => given.data.is_empty(),
        "adapter" => given.model.is_none(),
        "quantize" => given.model.is_none() && has_adapter,
        _ => true,
    });
}
