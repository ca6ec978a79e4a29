//! A Llama as a Hugging Face folder.

use std::path::Path;

use super::{Llama, LlamaConfig};
use crate::models::pretrained::{FileNames, attach_weights, save_folder};
use crate::models::weights::WeightFiles;
use crate::nn::Layer;
use crate::text_file::bad_file;
use crate::{Device, Result};

const FILE_NAMES: FileNames =
    FileNames { base_prefix: "model.", buffers: &[".rotary_emb.inv_freq"] };

impl Llama {
    /// The model in a folder that transformers saved.
    ///
    /// Names and shapes are checked now. Values are read at their first use, so after a layout has
    /// been applied each rank reads only its own part.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Layer<Self>> {
        let folder = folder.as_ref();
        let model = Self::new(&LlamaConfig::from_folder(folder)?, device)?;
        let problem = "it has no weights; download its model.safetensors";
        let files = WeightFiles::open(folder)?;
        model.attach(folder, &files.ok_or_else(|| bad_file("model folder", folder, problem))?)?;
        Ok(model)
    }
}

impl Layer<Llama> {
    pub(crate) fn attach(&self, folder: &Path, files: &WeightFiles) -> Result<()> {
        attach_weights(&self.erased(), folder, files, FILE_NAMES)
    }

    /// Writes its config and f32 weights as transformers loads them, one whole tensor at a time.
    ///
    /// If it is sharded, every rank calls this: one with the folder, and the others with `None`.
    pub fn save(&self, folder: Option<&Path>) -> Result<()> {
        save_folder(&self.erased(), &self.config().to_json(), folder)
    }
}
