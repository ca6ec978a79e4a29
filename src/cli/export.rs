//! `gradmesh export`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, ValueEnum};

use super::console::say;
use super::train::{ExportDtype, ModelFlags, write_model};
use crate::accel::Cpu;
use crate::checkpoint::staging::PARTIAL;
use crate::durable::{create_folders, parent_of, publish_folder};
use crate::text_file::is_listed;
use crate::{Device, Error, Result};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A folder that transformers loads
    Hf,
}

#[derive(Args)]
#[command(mut_arg("adapter", |arg| arg.help("A PEFT LoRA adapter to merge into the model, such as a run's `adapter`")))]
#[command(mut_arg("quantize", |arg| arg.help("Merge into the quantised weights, as the run that trained --adapter did")))]
pub(super) struct Options {
    #[command(flatten)]
    model: ModelFlags,
    /// The format to write
    #[arg(long, value_enum, default_value_t = Format::Hf)]
    format: Format,
    /// The type of the weights
    #[arg(long = "type", value_name = "TYPE", value_enum, default_value_t = ExportDtype::F32)]
    dtype: ExportDtype,
    /// The folder to create
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
}

pub(super) fn export(options: &Options) -> Result<ExitCode> {
    let Options { model: flags, format: Format::Hf, dtype, out } = options;
    create_whole(out, |staged| {
        let (source, model) = flags.open(&host()?)?;
        write_model(&source, &model, Some(staged), (*dtype).into())
    })?;
    let merged = if flags.adapter.is_some() { "merged " } else { "" };
    say(format!("saved the {merged}model in {}", out.display()));
    Ok(ExitCode::SUCCESS)
}

/// The CPU, with all its cores.
pub(super) fn host() -> Result<Device> {
    Ok(Device::new(Cpu::shared_by(1)?))
}

/// `write` fills a staging folder, which becomes `out` once it is complete.
pub(super) fn create_whole(out: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let is_empty = || out.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    let name = out.file_name().filter(|_| !is_listed(out) || is_empty()).ok_or_else(|| {
        Error::Input(format!("{} already exists; choose another --out", out.display()))
    })?;
    let staged = out.with_file_name(format!("{}{PARTIAL}{}", name.display(), std::process::id()));
    create_folders(parent_of(&staged))?;
    let written = write(&staged).and_then(|()| {
        fs::remove_dir(out).ok();
        publish_folder(&staged, out)
    });
    written.inspect_err(|_| drop(fs::remove_dir_all(&staged)))
}
