//! `gradmesh export`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, ValueEnum};

use super::console::say;
use super::export_gguf;
use super::train::{ModelFlags, write_model};
use crate::accel::{Cpu, Quantization};
use crate::checkpoint::staging::PARTIAL;
use crate::durable::{create_folders, parent_of, publish_folder, rename, sync_folder};
use crate::models::gguf::TensorType;
use crate::text_file::is_listed;
use crate::{DType, Device, Error, Result};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A folder that transformers loads
    Hf,
    /// A file that llama.cpp and Ollama run, with the tokenizer and the chat template
    Gguf,
    /// --adapter alone, as a file for llama.cpp's --lora
    GgufLora,
}

#[derive(Clone, Copy, ValueEnum)]
enum WeightType {
    F32,
    Bf16,
    /// 8.5 bits a weight, for GGUF
    #[value(name = "q8_0")]
    Q8_0,
    /// 4.5 bits a weight, for GGUF
    #[value(name = "q4_0")]
    Q4_0,
}

impl From<WeightType> for TensorType {
    fn from(weight_type: WeightType) -> Self {
        match weight_type {
            WeightType::F32 => Self::F32,
            WeightType::Bf16 => Self::BF16,
            WeightType::Q8_0 => Self::Blocks(Quantization::Q8_0),
            WeightType::Q4_0 => Self::Blocks(Quantization::Q4_0),
        }
    }
}

#[derive(Args)]
#[command(mut_arg("adapter", |arg| {
    arg.help("A PEFT LoRA adapter to merge into the model, such as a run's `adapter`")
        .required_if_eq("format", "gguf-lora")
}))]
#[command(mut_arg("quantize", |arg| arg.help("Merge into the quantised weights, as the run that trained --adapter did")))]
pub(super) struct Options {
    #[command(flatten)]
    model: ModelFlags,
    /// The format to write
    #[arg(long, value_enum, default_value_t = Format::Hf)]
    format: Format,
    /// The type of the weights [default: bf16 for gguf, otherwise f32]
    #[arg(long = "type", value_name = "TYPE", value_enum)]
    weight_type: Option<WeightType>,
    /// The folder or file to create
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
}

pub(super) fn export(options: &Options) -> Result<ExitCode> {
    let Options { model: flags, format, weight_type, out } = options;
    let type_or = |default| TensorType::from(weight_type.unwrap_or(default));
    match format {
        Format::Hf => export_folder(flags, type_or(WeightType::F32), out)?,
        Format::Gguf => export_gguf::export_model(flags, type_or(WeightType::Bf16), out)?,
        Format::GgufLora => export_gguf::export_adapter(flags, type_or(WeightType::F32), out)?,
    }
    let what = match format {
        Format::GgufLora => "adapter",
        _ if flags.adapter.is_some() => "merged model",
        _ => "model",
    };
    say(format!("saved the {what} in {}", out.display()));
    Ok(ExitCode::SUCCESS)
}

fn export_folder(flags: &ModelFlags, tensor_type: TensorType, out: &Path) -> Result<()> {
    let dtype = match tensor_type {
        TensorType::F32 => DType::F32,
        TensorType::BF16 => DType::BF16,
        TensorType::F16 | TensorType::Blocks(_) => {
            return Err(Error::Input(format!(
                "a folder for transformers cannot hold --type {tensor_type}; add --format gguf, or \
                 use f32 or bf16"
            )));
        }
    };
    create_whole(out, |staged| {
        let (source, model) = flags.open(&host()?)?;
        write_model(&source, &model, Some(staged), dtype)
    })
}

/// The CPU, with all its cores.
pub(super) fn host() -> Result<Device> {
    Ok(Device::new(Cpu::shared_by(1)?))
}

/// `write` fills a staging folder, which becomes `out` once it is complete.
pub(super) fn create_whole(out: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let is_empty = || out.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    let staged = staging_path(out, !is_listed(out) || is_empty())?;
    let written = write(&staged).and_then(|()| {
        fs::remove_dir(out).ok();
        publish_folder(&staged, out)
    });
    written.inspect_err(|_| drop(fs::remove_dir_all(&staged)))
}

/// `write` writes and syncs a staging file, which then becomes `out`.
pub(super) fn create_whole_file(out: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if out.as_os_str().to_string_lossy().ends_with(std::path::is_separator) || out.is_dir() {
        let example = out.join("model.gguf");
        let (out, example) = (out.display(), example.display());
        return Err(Error::Input(format!(
            "--out {out} is a folder; name a file, such as {example}"
        )));
    }
    let staged = staging_path(out, !is_listed(out))?;
    let written = write(&staged).and_then(|()| {
        rename(&staged, out).map_err(|cause| Error::io("rename", &staged, cause))?;
        sync_folder(parent_of(out))
    });
    written.inspect_err(|_| drop(fs::remove_file(&staged)))
}

/// A name beside `out`, in a folder that exists.
fn staging_path(out: &Path, is_free: bool) -> Result<PathBuf> {
    let name = out.file_name().filter(|_| is_free).ok_or_else(|| {
        Error::Input(format!("{} already exists; choose another --out", out.display()))
    })?;
    let staged = out.with_file_name(format!("{}{PARTIAL}{}", name.display(), std::process::id()));
    create_folders(parent_of(&staged))?;
    Ok(staged)
}
