//! Writes a run's model, and its adapter if it has one.

use std::path::Path;

use super::inputs::Inputs;
use super::record::Record;
use super::run::Run;
use super::run_folder::{ADAPTER, MODEL, RunFolder};
use super::source::{Origin, model_name};
use crate::console::say;
use crate::models::Lora;
use crate::{Error, Result};

impl Run<'_> {
    /// With a `record`, the model is marked as that of a finished run. One rank has the `folder`.
    pub fn export(
        &self,
        inputs: &Inputs,
        record: Option<&Record>,
        folder: Option<&RunFolder>,
    ) -> Result<()> {
        let Inputs { source, settings, model, .. } = inputs;
        // First, since it is the model that shows a run to be finished.
        if let Some((lora, language)) = settings.lora.as_ref().zip(model.language()) {
            self.publish(folder, ADAPTER, |staged| {
                lora.save(language, &self.base_name(inputs), staged)
            })?;
        }
        self.publish(folder, MODEL, |staged| {
            model.save(staged)?;
            let Some(staged) = staged else { return Ok(()) };
            source.companions.write(staged)?;
            record.iter().try_for_each(|own| own.write_as_finished(staged, settings.steps))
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
            Some((lora, language)) => files.push((
                Lora::CONFIG_FILE,
                lora.config_json(language, &self.base_name(inputs))?.into(),
            )),
            None => files.extend(source.companions.files().map(|(name, own)| (name, own.into()))),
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
