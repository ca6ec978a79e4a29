//! `gradmesh checkpoint`.

mod export;
mod selection;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Subcommand;

use self::selection::{Selection, checkpoints_in};
use crate::checkpoint::fault::Fault;
use crate::checkpoint::folder::Folder;
use crate::cli::console::{note, say};
use crate::units::{bytes, counted};
use crate::{Error, Result};

#[derive(Subcommand)]
pub(super) enum Command {
    /// List a checkpoint's files, tensors and values
    Inspect(Selection),
    /// Read all of a checkpoint, and name whatever is damaged or missing
    Verify {
        /// A checkpoint, or a run's folder for all of its
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Write a checkpoint's model as a folder that transformers loads, or its adapter for PEFT
    Export(export::Options),
}

pub(super) fn run(command: &Command) -> Result<ExitCode> {
    match command {
        Command::Inspect(selection) => inspect(&selection.open()?),
        Command::Verify { folder } => return verify_all(&checkpoints_in(folder)?),
        Command::Export(options) => export::export(options)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn summary(folder: &Folder) -> String {
    let (files, tensors) = (&folder.manifest.files, &folder.manifest.tensors);
    let total = files.iter().fold(0u64, |total, file| total.saturating_add(file.bytes));
    let [tensors, files] =
        [(tensors.len(), "tensor"), (files.len(), "file")].map(|(n, thing)| counted(n, thing));
    format!("{}: {tensors} in {files}, {}", folder.path.display(), bytes(total))
}

fn inspect(folder: &Folder) {
    let form =
        if folder.has_checksums() { "format version 1" } else { "written by another program" };
    say(format!("{}, {form}\n", summary(folder)));
    for (index, file) in folder.manifest.files.iter().enumerate() {
        let line = format!("{} ({})", file.name.escape_debug(), bytes(file.bytes));
        say(folder.flaw_of(index).map_or(line, |fault| fault.to_string()));
    }
    say("");
    let describe = |name: &str| folder.manifest.tensors[name].to_string();
    for [name, value] in folder.manifest.state.leaves(None, &describe) {
        say(format!("{}: {value}", name.replace(char::is_control, "\u{fffd}")));
    }
}

fn verify_all(checkpoints: &[PathBuf]) -> Result<ExitCode> {
    let mut status = 0;
    for path in checkpoints {
        let found = Folder::open(path).map(|folder| {
            (folder.faults_among(&Vec::from_iter(0..folder.manifest.files.len())), folder)
        });
        let errors = match found {
            Ok((faults, folder)) if faults.is_empty() => {
                let caveat = ", but it has no checksums, so only its structure was checked";
                say(format!(
                    "{}, all whole{}",
                    summary(&folder),
                    if folder.has_checksums() { "" } else { caveat }
                ));
                continue;
            }
            Ok((faults, folder)) => {
                faults.into_iter().map(|fault| error_in(&folder, fault)).collect()
            }
            Err(error) => vec![error],
        };
        for error in errors {
            note(format!("error: {error}"));
            status = error.exit_status().max(status);
        }
    }
    Ok(status.into())
}

fn error_in(folder: &Folder, fault: Fault) -> Error {
    match (fault, folder.manifest.disks) {
        (Fault::Missing(problem), disks @ 2..) => Error::Damaged(format!(
            "the checkpoint {} was saved on {disks} disks, and on this one {problem}; copy the \
             hosts' folders into one",
            folder.path.display()
        )),
        (fault, _) => fault.into_error(&folder.path),
    }
}
