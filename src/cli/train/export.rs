//! Writes a run's model, its adapter, or both.

use std::path::Path;

use super::inputs::Inputs;
use super::record::Record;
use super::run::Run;
use super::run_folder::{ADAPTER, MODEL, RunFolder};
use super::source::{Origin, model_name};
use crate::console::say;
use crate::durable::write_file;
use crate::models::Lora;
use crate::{DType, Error, Result};

impl Inputs {
    /// The size of what [`Run::export`] writes.
    pub fn export_bytes(&self) -> u64 {
        let Self { source, settings, model, .. } = self;
        let trained: usize = model.trained().iter().map(|(_, param)| param.numel()).sum();
        let in_adapter = if settings.lora.is_some() { trained } else { 0 };
        let in_model = model.layer.parameter_count() - in_adapter;
        let model_bytes = |dtype: DType| in_model * dtype.size() + source.tokenizer_files.bytes();
        (in_adapter * size_of::<f32>() + settings.export_dtype.map_or(0, model_bytes)) as u64
    }
}

impl Run<'_> {
    /// With a `record`, the model is marked as that of a finished run. One rank has the `folder`.
    pub fn export(
        &self,
        inputs: &Inputs,
        record: Option<&Record>,
        folder: Option<&RunFolder>,
    ) -> Result<()> {
        let Inputs { source, settings, model, .. } = inputs;
        let mark_finished = |staged: &Path| {
            record.iter().try_for_each(|record| record.write_as_finished(staged, settings.steps))
        };
        // First, since it is the last folder that shows a run to be finished.
        if let Some((lora, language)) = settings.lora.as_ref().zip(model.language()) {
            self.publish(folder, ADAPTER, |staged| {
                lora.save(language, &self.base_name(inputs), staged)?;
                let Some(staged) = staged else { return Ok(()) };
                if let Some((file, template)) = source.chat_template_file() {
                    write_file(&staged.join(file), template)?;
                }
                if settings.export_dtype.is_none() { mark_finished(staged) } else { Ok(()) }
            })?;
        }
        let Some(dtype) = settings.export_dtype else { return Ok(()) };
        self.publish(folder, MODEL, |staged| {
            model.save(staged, dtype)?;
            let Some(staged) = staged else { return Ok(()) };
            source.tokenizer_files.write(staged)?;
            mark_finished(staged)
        })
    }

    fn publish(
        &self,
        folder: Option<&RunFolder>,
        name: &str,
        write: impl FnOnce(Option<&Path>) -> Result<()>,
    ) -> Result<()> {
        let staged = self.consensus.agree(folder.map(|own| own.stage(name)).transpose())?;
        let saved =
            write(staged.as_deref()).and_then(|()| folder.map(|own| own.publish(name)).transpose());
        match (&saved, folder) {
            (Ok(Some(path)), _) => say(format!("saved the {name} in {}", path.display())),
            (_, Some(folder)) => drop(folder.discard_staged()),
            _ => {}
        }
        self.consensus.agree(saved).map(drop)
    }

    /// The files by which a checkpoint can be exported alone.
    pub fn attachments(&self, inputs: &Inputs) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let Inputs { source, settings, model, .. } = inputs;
        let exported =
            self.options.out.as_ref().and_then(|own| own.join(MODEL).canonicalize().ok());
        if settings.lora.is_some()
            && exported.is_some()
            && exported == Path::new(&self.base_name(inputs)).canonicalize().ok()
        {
            return Err(Error::Input(
                "the run would replace the model that its adapter needs; choose another --out"
                    .into(),
            ));
        }
        let mut files = vec![("config.json", source.config.to_json().into_bytes())];
        match settings.lora.as_ref().zip(model.language()) {
            Some((lora, language)) => {
                let config = lora.config_json(language, &self.base_name(inputs))?;
                files.push((Lora::CONFIG_FILE, config.into()));
                files.extend(source.chat_template_file().map(|(name, own)| (name, own.into())));
            }
            None => {
                files.extend(source.tokenizer_files.files().map(|(name, own)| (name, own.into())))
            }
        }
        Ok(files)
    }

    /// A Hub id, or a folder in a form that holds from anywhere.
    fn base_name(&self, inputs: &Inputs) -> String {
        let name = model_name(self.options.model.as_deref()).to_owned();
        let is_local =
            matches!(&inputs.source.origin, Origin::Folder(own) if own == Path::new(&name));
        let whole = std::path::absolute(&name).ok().filter(|_| is_local);
        whole.map_or(name, |own| own.display().to_string())
    }
}
