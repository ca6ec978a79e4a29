//! `gradmesh checkpoint`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Subcommand;

use crate::checkpoint::folder::Folder;
use crate::checkpoint::manifest::{MANIFEST_FILE, damaged};
use crate::checkpoint::staging::PARTIAL;
use crate::cli::console::{note, say};
use crate::cli::train::METRICS_FILE;
use crate::data::TOKENIZER_FILES;
use crate::durable::{create_folders, parent_of, publish_folder, write_file};
use crate::models::AnyConfig;
use crate::models::Lora;
use crate::models::hf::export::{ExportLayout, Sink};
use crate::models::hf::weights::file_names::SINGLE_FILE;
use crate::models::hf::weights::{RawTensor, WeightWriter};
use crate::text_file::{bad_file, is_listed};
use crate::train::CheckpointDir;
use crate::units::{bytes, counted, quantity};
use crate::{DType, Error, Result};

/// What the names of a model's tensors start with.
const MODEL_PREFIX: &str = "model.";
const CONFIG_FILE: &str = "config.json";

#[derive(Subcommand)]
pub(super) enum Command {
    /// List a checkpoint's files, tensors and values
    Inspect {
        /// A checkpoint, or a run's folder for its newest
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Read all of a checkpoint, and name whatever is damaged or missing
    Verify {
        /// A checkpoint, or a run's folder for all of its
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Write a checkpoint's model as a folder that transformers loads, or its adapter for PEFT
    Export {
        /// A checkpoint, or a run's folder for its newest
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// The folder to create
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
}

pub(super) fn run(command: &Command) -> Result<ExitCode> {
    let newest = |folder| Folder::open(&checkpoints_in(folder)?.pop().unwrap_or_default());
    match command {
        Command::Inspect { folder } => inspect(&newest(folder)?),
        Command::Verify { folder } => return verify_all(&checkpoints_in(folder)?),
        Command::Export { folder, out } => export(&newest(folder)?, out)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// `folder`, or the checkpoints of the run that it is, oldest first.
fn checkpoints_in(folder: &Path) -> Result<Vec<PathBuf>> {
    for dir in [CheckpointDir::of_run(folder), CheckpointDir::at(folder)] {
        let steps = dir.steps().unwrap_or_default();
        if !steps.is_empty() && !is_listed(&folder.join(MANIFEST_FILE)) {
            return Ok(steps.into_iter().map(|step| dir.path(step)).collect());
        }
    }
    if is_listed(&folder.join(METRICS_FILE)) {
        let problem = "this run has no checkpoint; `--checkpoint-every` makes a run save them";
        return Err(bad_file("the folder", folder, problem));
    }
    Ok(vec![folder.into()])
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
        say(folder.flaw_of(index).unwrap_or(line));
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
        let found = Folder::open(path).map(|folder| (folder.problems(), folder));
        let errors = match found {
            Ok((problems, folder)) if problems.is_empty() => {
                let caveat = ", but it has no checksums, so only its structure was checked";
                say(format!(
                    "{}, all whole{}",
                    summary(&folder),
                    if folder.has_checksums() { "" } else { caveat }
                ));
                continue;
            }
            Ok((problems, _)) => problems.iter().map(|problem| damaged(path, problem)).collect(),
            Err(error) => vec![error],
        };
        for error in errors {
            note(format!("error: {error}"));
            status = error.exit_status();
        }
    }
    Ok(status.into())
}

fn export(folder: &Folder, out: &Path) -> Result<()> {
    let is_empty = || out.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    let name = out.file_name().filter(|_| !is_listed(out) || is_empty()).ok_or_else(|| {
        Error::Input(format!("{} already exists; choose another --out", out.display()))
    })?;
    let (mut tensors, mut integers) = (Vec::new(), Vec::new());
    for (stored_name, tensor) in &folder.manifest.tensors {
        let Some(name) = stored_name.strip_prefix(MODEL_PREFIX) else { continue };
        let (name, shape) = (name.to_owned(), tensor.shape.clone());
        if tensor.dtype == safetensors::Dtype::U32 {
            integers.push(RawTensor::of_integers(name, shape, &folder.read_integers(stored_name)?));
        } else {
            tensors.push((name, shape));
        }
    }
    if !folder.has_checksums() && is_listed(&folder.path.join(SINGLE_FILE)) {
        return Err(bad_file("checkpoint", &folder.path, "it is a model already; use it as it is"));
    }
    if tensors.is_empty() {
        return Err(bad_file("checkpoint", &folder.path, "it has no tensors under `model`"));
    }
    let staged = out.with_file_name(format!("{}{PARTIAL}{}", name.display(), std::process::id()));
    let written = write_model(folder, &tensors, integers, &staged).and_then(|()| {
        fs::remove_dir(out).ok();
        publish_folder(&staged, out)
    });
    written.inspect_err(|_| drop(fs::remove_dir_all(&staged)))?;
    let count: usize = tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
    say(format!(
        "saved {} parameters of {} in {}",
        quantity(count as f64),
        folder.path.display(),
        out.display()
    ));
    if is_listed(&out.join(Lora::CONFIG_FILE)) {
        note(
            "note: the run used LoRA, so this is its adapter, which PEFT loads onto the base model",
        );
    } else if !is_listed(&out.join(CONFIG_FILE)) {
        note("note: the checkpoint has no config.json; add the model's, and its tokenizer's files");
    }
    Ok(())
}

/// `integers` are buffers, such as BatchNorm's count of batches.
fn write_model(
    folder: &Folder,
    tensors: &[(String, Vec<usize>)],
    integers: Vec<RawTensor>,
    staged: &Path,
) -> Result<()> {
    let hint = |error| match error {
        Error::Damaged(problem) if problem.contains("is missing") => Error::Damaged(format!(
            "{problem}; if the hosts had disks of their own, copy their files into one folder"
        )),
        other => other,
    };
    let attachments = folder.attachments().map_err(hint)?;
    create_folders(parent_of(staged))?;
    let attached = |file: &str| {
        attachments.iter().find(|(name, _)| name == file).map(|(_, content)| &content[..])
    };
    let naming =
        AnyConfig::naming_of(&String::from_utf8_lossy(attached(CONFIG_FILE).unwrap_or_default()));
    let export =
        ExportLayout::new(tensors.iter().map(|(name, shape)| (&name[..], &shape[..])), naming);
    let is_adapter = attached(Lora::CONFIG_FILE).is_some();
    let mut writer = match is_adapter {
        true => {
            WeightWriter::single(staged, Lora::WEIGHTS_FILE, export.listed(Lora::TENSOR_PREFIX))?
        }
        false => WeightWriter::create(staged, integers, export.listed(""), DType::F32)?,
    };
    let read = &mut |index: usize, sink: Sink| {
        folder.stream(&format!("{MODEL_PREFIX}{}", tensors[index].0), sink)
    };
    export.stream(read, &mut |values| writer.write(values)).map_err(hint)?;
    writer.finish()?;
    let config = if is_adapter { Lora::CONFIG_FILE } else { CONFIG_FILE };
    let belongs = |name: &str| name == config || TOKENIZER_FILES.contains(&name);
    let mut attachments = attachments.iter().filter(|(name, _)| belongs(name));
    attachments.try_for_each(|(name, content)| write_file(&staged.join(name), content))
}
