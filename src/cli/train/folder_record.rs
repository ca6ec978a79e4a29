//! What a checkpoint records of a multimodal folder, so that its export matches the run's own.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::source::find_folder;
use crate::cli::console::note;
use crate::models::hf::Nesting;
use crate::models::hf::weights::WeightFiles;
use crate::models::{AnyModel, CarriedWeights, Lora};
use crate::text_file::bad_file;
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
pub(crate) struct FolderRecord {
    /// What the names of the decoder's tensors start with, in the model or the adapter.
    decoder_prefix: String,
    /// `None` if the export copies nothing.
    carried: Option<CarriedSource>,
}

/// Where the weights are that a checkpoint leaves out, because they never change.
#[derive(Serialize, Deserialize)]
struct CarriedSource {
    /// A folder or a Hub id.
    model: String,
    digest: u32,
}

impl FolderRecord {
    pub const FILE: &str = "multimodal.json";

    /// Its file for a checkpoint, unless there is nothing to record. `base` is the run's model.
    pub(super) fn attachment(
        model: &AnyModel,
        lora: Option<&Lora>,
        base: String,
    ) -> Result<Option<(&'static str, Vec<u8>)>> {
        let weights = CarriedWeights::of_model(&model.layer);
        let nesting = lora.map_or(weights.nesting, |lora| lora.nesting(&model.layer));
        let carried = match lora.is_none() && !weights.is_empty() {
            true => Some(CarriedSource { model: base, digest: weights.digest()? }),
            false if nesting == Nesting::FLAT => return Ok(None),
            false => None,
        };
        let record = Self { decoder_prefix: nesting.decoder.into(), carried };
        Ok(Some((Self::FILE, serde_json::json!(record).to_string().into_bytes())))
    }

    pub fn parse(content: &[u8], checkpoint: &Path) -> Result<Self> {
        serde_json::from_slice(content).map_err(|cause| {
            let problem = format!("it is malformed ({cause}); export another checkpoint");
            bad_file("file", &checkpoint.join(Self::FILE), problem)
        })
    }

    pub fn nesting(&self) -> Nesting {
        let mut all = Nesting::ALL.into_iter();
        all.find(|nesting| nesting.decoder == self.decoder_prefix).unwrap_or(Nesting::FLAT)
    }

    pub fn needs_base(&self) -> bool {
        self.carried.is_some()
    }

    /// The weights to copy for `config`, from the model `given`, or else from the run's. If the
    /// run's is gone, the trained weights are still worth having, so that is a warning.
    pub fn carried_weights(&self, config: &str, given: Option<&str>) -> Result<CarriedWeights> {
        let none = || CarriedWeights::of_config(config, None);
        let Some(CarriedSource { model, digest }) = &self.carried else { return Ok(none()) };
        let name = given.unwrap_or(model);
        let found = find_folder(name, true).and_then(|folder| {
            let weights = CarriedWeights::of_config(config, WeightFiles::open(&folder)?.as_ref());
            if weights.digest()? == *digest {
                return Ok(weights);
            }
            Err(Error::Input(format!(
                "cannot use the model {name}: its weights outside the text model are not those \
                 that the run started from"
            )))
        });
        match found {
            Err(error) if given.is_none() => {
                note(format!(
                    "warning: the export lacks the weights outside the text model, which only the \
                     run's base model has; to keep them, name that model with --model ({error})"
                ));
                Ok(none())
            }
            found => found,
        }
    }
}
