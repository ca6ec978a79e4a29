//! `gradmesh export`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, ValueEnum};

use super::console::say;
use super::export_gguf;
use super::staged_output::create_whole;
use super::train::{ModelFlags, write_model};
use crate::accel::{Cpu, Quantization};
use crate::models::gguf::TensorType;
use crate::models::has_gguf_extension;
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
    if has_gguf_extension(out) {
        let out = out.display();
        return Err(Error::Input(format!("--out {out} would be a folder; add --format gguf")));
    }
    create_whole(out, |staged| {
        let (source, model) = flags.open(&host()?)?;
        write_model(&source, &model, Some(staged), dtype)
    })
}

/// The CPU, with all its cores.
pub(super) fn host() -> Result<Device> {
    Ok(Device::new(Cpu::shared_by(1)?))
}
