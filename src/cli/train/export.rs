//! Writes a run's model, its adapter, or both.

use std::fs;
use std::path::Path;

use super::files::{ADAPTER, MODEL, REPLACED};
use super::finished::FinishedRun;
use super::folder_record::FolderRecord;
use super::inputs::Inputs;
use super::merge::BaseStorage;
use super::rank::Rank;
use super::retry::Retry;
use super::run_folder::RunFolder;
use super::source::ModelSource;
use crate::cli::console::say;
use crate::durable::{create_folders, write_file};
use crate::models::{AnyModel, CarriedWeights, Lora};
use crate::train::CHECKPOINTS;
use crate::{DType, Error, Result};

/// Writes `model`, with any adapters merged, and the files of its tokenizer. Every rank calls it,
/// and one has a `folder`.
pub(crate) fn write_model(
    source: &ModelSource,
    model: &AnyModel,
    folder: Option<&Path>,
    dtype: DType,
) -> Result<()> {
    model.save(folder, dtype)?;
    folder.map_or(Ok(()), |folder| source.tokenizer.save(folder))
}

pub(super) struct Exporter<'a> {
    pub rank: &'a Rank<'a>,
    pub inputs: &'a Inputs,
}

impl Exporter<'_> {
    /// The size of what [`export`](Self::export) writes.
    pub fn total_bytes(&self) -> u64 {
        let Inputs { source, settings, model, .. } = self.inputs;
        let in_adapter = if settings.lora.is_some() { self.inputs.trainable_count() } else { 0 };
        let in_model = model.layer.parameter_count() - in_adapter;
        let copied_bytes = source.tokenizer.files().total_bytes()
            + CarriedWeights::of_model(&model.layer).total_bytes();
        let model_bytes = |dtype: DType| in_model * dtype.size() + copied_bytes;
        (in_adapter * size_of::<f32>() + settings.export_dtype.map_or(0, model_bytes)) as u64
    }

    /// Every rank calls it, and rank 0 writes. `finished` goes into the last folder written.
    pub fn export(
        &self,
        folder: &RunFolder,
        finished: Option<&FinishedRun>,
        retry: Retry,
    ) -> Result<()> {
        let Inputs { source, settings, model, .. } = self.inputs;
        let mark_finished = |staged: &Path| finished.map_or(Ok(()), |run| run.write(staged));
        if let Some((lora, language)) = settings.lora.as_ref().zip(model.language()) {
            self.publish(folder, ADAPTER, retry, |staged| {
                lora.save(language, &self.base_name(), staged)?;
                let Some(staged) = staged else { return Ok(()) };
                for (file, content) in source.adapter_files() {
                    write_file(&staged.join(file), &content)?;
                }
                if settings.export_dtype.is_none() { mark_finished(staged) } else { Ok(()) }
            })?;
        }
        let Some(dtype) = settings.export_dtype else { return Ok(()) };
        self.publish(folder, MODEL, retry, |staged| {
            write_model(source, model, staged, dtype)?;
            staged.map_or(Ok(()), mark_finished)
        })
    }

    /// `write` gets a staging folder on rank 0, which takes the `name` once it is complete.
    fn publish(
        &self,
        folder: &RunFolder,
        name: &str,
        retry: Retry,
        write: impl Fn(Option<&Path>) -> Result<()>,
    ) -> Result<()> {
        let Err(error) = self.try_to_publish(folder, name, &write) else { return Ok(()) };
        let unsaved = retry.save_spare(name, retry.recover_from_disk(error)?, |path| {
            let (consensus, path) = (&self.rank.consensus, self.rank.is_rank_0().then_some(path));
            consensus.agree(path.map_or(Ok(()), create_folders))?;
            consensus.agree(write(path))
        })?;
        retry.until_saved(unsaved, || self.try_to_publish(folder, name, &write))
    }

    fn try_to_publish(
        &self,
        folder: &RunFolder,
        name: &str,
        write: impl FnOnce(Option<&Path>) -> Result<()>,
    ) -> Result<()> {
        let (consensus, is_rank_0) = (&self.rank.consensus, self.rank.is_rank_0());
        let stage = || folder.discard_staged().and_then(|()| folder.stage(name));
        let staged = consensus.agree(is_rank_0.then(stage).transpose())?;
        let mut saved = write(staged.as_deref());
        if is_rank_0 {
            saved = saved
                .and_then(|()| folder.publish(name))
                .map(|path| say(format!("saved the {name} in {}", path.display())))
                .inspect_err(|_| drop(folder.discard_staged()));
        }
        consensus.agree(saved)
    }

    /// The files by which a checkpoint can be exported alone.
    pub fn checkpoint_attachments(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let Inputs { source, settings, model, .. } = self.inputs;
        let mut files = vec![("config.json", source.config.to_json().into_bytes())];
        if let Some((lora, language)) = settings.lora.as_ref().zip(model.language()) {
            self.check_base_is_kept()?;
            files.push((Lora::CONFIG_FILE, lora.config_json(language, &self.base_name())?.into()));
            files.push(BaseStorage::attachment(self.rank.options));
            files.extend(source.adapter_files());
        } else {
            files.extend(source.tokenizer.files().attachments());
        }
        files.extend(FolderRecord::attachment(model, settings.lora.as_ref(), self.base_name())?);
        Ok(files)
    }

    fn check_base_is_kept(&self) -> Result<()> {
        let (Some(out), Ok(base)) = (&self.rank.options.out, fs::canonicalize(self.base_name()))
        else {
            return Ok(());
        };
        let holds_base =
            |name: &&str| out.join(name).canonicalize().is_ok_and(|part| base.starts_with(part));
        if [MODEL, ADAPTER, REPLACED, CHECKPOINTS].iter().any(holds_base) {
            let problem =
                "the run would replace the model that its adapter needs; choose another --out";
            return Err(Error::Input(problem.into()));
        }
        Ok(())
    }

    /// The base model's Hub id, or its path in a form that holds from anywhere.
    fn base_name(&self) -> String {
        let name = self.rank.options.model_name();
        let is_local = self.inputs.source.path() == Some(Path::new(name));
        let absolute = std::path::absolute(name).ok().filter(|_| is_local);
        absolute.map_or(name.into(), |path| path.display().to_string())
    }
}
