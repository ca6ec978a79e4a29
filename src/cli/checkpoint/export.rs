//! `gradmesh checkpoint export`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::selection::Selection;
use crate::checkpoint::folder::Folder;
use crate::cli::console::{note, say};
use crate::cli::export::host;
use crate::cli::staged_output::create_whole;
use crate::cli::train::{ExportDtype, ExportedStep, FolderRecord, MergedCheckpoint, write_model};
use crate::data::TokenizerFiles;
use crate::durable::{parent_of, write_file};
use crate::models::hf::export::{ExportLayout, Sink};
use crate::models::hf::weights::file_names::SINGLE_FILE;
use crate::models::hf::weights::{RawTensor, WeightWriter};
use crate::models::hf::{Nesting, with_dtype};
use crate::models::{AnyConfig, CarriedWeights, Lora, is_adapter_parameter};
use crate::text_file::{bad_file, is_listed};
use crate::train::SavedRun;
use crate::units::quantity;
use crate::{DType, Error, Result};

/// What the names of a model's tensors start with.
const MODEL_PREFIX: &str = "model.";
const CONFIG_FILE: &str = "config.json";

#[derive(Args)]
pub(in crate::cli) struct Options {
    #[command(flatten)]
    checkpoint: Selection,
    /// The folder to create
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// For a LoRA run, write the base model with the adapter merged into it
    #[arg(long)]
    merge: bool,
    /// The base model to merge into, or to copy a multimodal model's towers from [default: the run's --model]
    #[arg(long)]
    model: Option<String>,
    /// The type of a model's weights [default: f32]
    #[arg(long = "type", value_name = "TYPE", value_enum)]
    dtype: Option<ExportDtype>,
}

/// What a checkpoint holds of its model.
struct Contents {
    folder: Folder,
    /// The names and shapes of the tensors of floats.
    tensors: Vec<(String, Vec<usize>)>,
    attachments: Vec<(String, Vec<u8>)>,
    /// Present if the run's model was multimodal.
    record: Option<FolderRecord>,
}

pub(super) fn export(options: &Options) -> Result<()> {
    let contents = Contents::of(options.checkpoint.open()?)?;
    let (out, path) = (&options.out, contents.folder.path.display());
    let dtype = options.dtype.map_or(DType::F32, DType::from);
    let is_adapter = contents.is_adapter();
    if is_adapter && options.merge {
        create_whole(out, |staged| contents.write_merged(options.model.as_deref(), dtype, staged))?;
        say(format!("saved the merged model of {path} in {}", out.display()));
        return Ok(());
    }
    if is_adapter && dtype != DType::F32 {
        let problem = "--type is for a model, and an adapter is written in f32; add --merge";
        return Err(Error::Input(problem.into()));
    }
    if is_adapter && options.model.is_some() {
        let problem = "--model is the base to merge the adapter into; add --merge, or drop it";
        return Err(Error::Input(problem.into()));
    }
    if options.model.is_some() && !contents.record.as_ref().is_some_and(FolderRecord::needs_base) {
        let problem = "it holds a whole model, which needs no base; drop --model";
        return Err(bad_file("checkpoint", &contents.folder.path, problem));
    }
    create_whole(out, |staged| {
        contents.write_weights(options.model.as_deref(), dtype, staged)?;
        TokenizerFiles::from_attachments(&contents.attachments).write(staged)?;
        contents.write_config(dtype, staged)?;
        // A checkpoint that another program wrote says nothing of its run.
        let run = SavedRun::from_manifest(&contents.folder.path);
        run.map_or(Ok(()), |run| ExportedStep::of(run).write(staged))
    })?;
    let sizes = contents.tensors.iter().map(|(_, shape)| shape.iter().product::<usize>());
    let count = quantity(sizes.sum::<usize>() as f64);
    say(format!("saved {count} parameters of {path} in {}", out.display()));
    if is_adapter {
        note(
            "note: the run used LoRA, so this is its adapter, which PEFT loads onto the base model; \
             --merge gives the merged model",
        );
    } else if !is_listed(&out.join(CONFIG_FILE)) {
        note("note: the checkpoint has no config.json; add the model's, and its tokenizer's files");
    }
    Ok(())
}

fn with_hint_for_hosts(error: Error) -> Error {
    match error {
        Error::Damaged(problem) if problem.contains("is missing") => Error::Damaged(format!(
            "{problem}; if the hosts had disks of their own, copy their files into one folder"
        )),
        other => other,
    }
}

impl Contents {
    fn of(folder: Folder) -> Result<Self> {
        if !folder.has_checksums() && is_listed(&folder.path.join(SINGLE_FILE)) {
            let problem = "it is a model already; use it as it is";
            return Err(bad_file("checkpoint", &folder.path, problem));
        }
        let mut tensors = Vec::new();
        for (stored_name, tensor) in &folder.manifest.tensors {
            if let Some(name) = stored_name.strip_prefix(MODEL_PREFIX)
                && tensor.dtype != safetensors::Dtype::U32
            {
                tensors.push((name.to_owned(), tensor.shape.clone()));
            }
        }
        if tensors.is_empty() {
            return Err(bad_file("checkpoint", &folder.path, "it has no tensors under `model`"));
        }
        let attachments = folder.attachments().map_err(with_hint_for_hosts)?;
        let mut contents = Self { folder, tensors, attachments, record: None };
        let parse = |content| FolderRecord::parse(content, &contents.folder.path);
        if contents.is_adapter() {
            // A checkpoint also has the model's buffers, such as Gemma 4's `layer_scalar`.
            contents.tensors.retain(|(name, _)| is_adapter_parameter(name));
        }
        contents.record = contents.attached(FolderRecord::FILE).map(parse).transpose()?;
        Ok(contents)
    }

    fn attached(&self, file: &str) -> Option<&[u8]> {
        self.attachments.iter().find(|(name, _)| name == file).map(|(_, content)| &content[..])
    }

    fn is_adapter(&self) -> bool {
        self.attached(Lora::CONFIG_FILE).is_some()
    }

    /// Buffers such as BatchNorm's count of batches.
    fn integers(&self) -> Result<Vec<RawTensor>> {
        let mut integers = Vec::new();
        for (stored_name, tensor) in &self.folder.manifest.tensors {
            if let Some(name) = stored_name.strip_prefix(MODEL_PREFIX)
                && tensor.dtype == safetensors::Dtype::U32
            {
                let values = self.folder.read_integers(stored_name)?;
                integers.push(RawTensor::of_integers(name.into(), tensor.shape.clone(), &values));
            }
        }
        Ok(integers)
    }

    /// `base` has the weights outside a multimodal model's text model, if the run's no longer does.
    fn write_weights(&self, base: Option<&str>, dtype: DType, target: &Path) -> Result<()> {
        let config = String::from_utf8_lossy(self.attached(CONFIG_FILE).unwrap_or_default());
        let shapes = self.tensors.iter().map(|(name, shape)| (&name[..], &shape[..]));
        let carried = match &self.record {
            Some(record) => record.carried_weights(&config, base)?,
            None => CarriedWeights::of_config(&config, None),
        };
        let nesting = match &self.record {
            Some(record) => record.nesting(),
            None if self.is_adapter() => Nesting::FLAT,
            None => carried.nesting,
        };
        let export = ExportLayout::new(shapes, AnyConfig::naming_of(&config).nested(nesting));
        let mut writer = if self.is_adapter() {
            WeightWriter::single(target, Lora::WEIGHTS_FILE, export.listed(Lora::TENSOR_PREFIX))?
        } else {
            let raw = self.integers()?.into_iter().chain(carried.for_export()).collect();
            WeightWriter::create(target, raw, export.listed(""), dtype)?
        };
        let read = &mut |index: usize, sink: Sink| {
            self.folder.stream(&format!("{MODEL_PREFIX}{}", self.tensors[index].0), sink)
        };
        export.stream(read, &mut |values| writer.write(values)).map_err(with_hint_for_hosts)?;
        writer.finish()
    }

    fn write_config(&self, dtype: DType, target: &Path) -> Result<()> {
        if self.is_adapter() {
            return self.write_attachments(target, |name| name == Lora::CONFIG_FILE);
        }
        let Some(config) = self.attached(CONFIG_FILE) else { return Ok(()) };
        let config = with_dtype(&String::from_utf8_lossy(config), dtype);
        write_file(&target.join(CONFIG_FILE), config.as_bytes())
    }

    fn write_attachments(&self, target: &Path, belongs: impl Fn(&str) -> bool) -> Result<()> {
        let mut attachments = self.attachments.iter().filter(|(name, _)| belongs(name));
        attachments.try_for_each(|(name, content)| write_file(&target.join(name), content))
    }

    /// It goes by way of the adapter's own folder, so a merge reads it as `--adapter` does.
    fn write_merged(&self, base: Option<&str>, dtype: DType, target: &Path) -> Result<()> {
        let scratch = tempfile::tempdir_in(parent_of(target))
            .map_err(|cause| Error::io("write in", parent_of(target), cause))?;
        let adapter = scratch.path();
        self.write_weights(None, DType::F32, adapter)?;
        self.write_attachments(adapter, |name| Path::new(name).file_name() == Some(name.as_ref()))?;
        let step = ExportedStep::of(SavedRun::from_manifest(&self.folder.path)?);
        let fingerprint = &step.fingerprint;
        let (source, model) = MergedCheckpoint { adapter, fingerprint, base }.open(&host()?)?;
        write_model(&source, &model, Some(target), dtype)?;
        step.write(target)
    }
}
