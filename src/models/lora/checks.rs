//! Checks that a saved adapter's folder gives back the model that it was saved from.

use std::path::Path;

use gradmesh_comms::notice;

use super::{Lora, NAME, is_adapter_parameter, token_rows};
use crate::models::hf::export::adapters;
use crate::models::multimodal::Multimodal;
use crate::models::{Gpt2, Llama, quoted_names};
use crate::nn::Layer;
use crate::{Error, Result};

impl Lora {
    /// Fails unless the adapters of `model` are those that the saved config would list.
    pub(super) fn check_describes(&self, model: &Layer, is_writer: bool) -> Result<()> {
        let Some(difference) = self.first_difference(model)? else { return Ok(()) };
        let problem = format!("{difference}; call `save` with the `Lora` and the model of `apply`");
        // Programs may rely on saving the built-in models with any `Lora`.
        if model.downcast::<Llama>().is_none() && model.downcast::<Gpt2>().is_none() {
            return Err(Error::invalid(NAME, problem));
        }
        if is_writer {
            notice::warning(&problem);
        }
        Ok(())
    }

    fn first_difference(&self, model: &Layer) -> Result<Option<String>> {
        let mut unlisted = adapters(model);
        for target in self.chosen(model, &self.adaptable(model))? {
            let name = &target.name;
            let Some(adapter) = unlisted.remove(&target.layer.weight.id()) else {
                return Ok(Some(format!("the LoRA config lists `{name}`, which has no adapter")));
            };
            let (rank, scale) = self.rank_and_scale_of(&target.name_in_file)?;
            if (adapter.down.shape()[0], adapter.scale) != (rank, scale) {
                return Ok(Some(format!(
                    "the adapter of `{name}` has another rank or alpha than the LoRA config"
                )));
            }
        }
        let mut params = model.named_parameters().into_iter();
        let weight = params.find(|(_, param)| unlisted.contains_key(&param.id()));
        Ok(weight
            .map(|(name, _)| format!("`{name}` has an adapter that the LoRA config leaves out")))
    }
}

/// PEFT ties the token rows of both tables if the config says so, even where the weights differ.
pub(super) fn warn_of_false_tie(model: &Layer) {
    let multimodal = model.downcast::<Multimodal>();
    if multimodal.is_some_and(|model| model.config.is_untied_by_files)
        && !token_rows(model).is_empty()
    {
        notice::warning(
            "the base model's config ties its embeddings, but its weights do not; for PEFT to read \
             this adapter's token rows, load that model with `tie_word_embeddings=False`",
        );
    }
}

/// Names what training changes in `model` besides the adapters, which are all that `folder` holds.
pub(super) fn warn_of_unsaved_state(model: &Layer, folder: &Path) -> Result<()> {
    let mut params = model.named_parameters();
    params.retain(|(name, param)| param.is_trainable() && !is_adapter_parameter(name));
    let params = Vec::from_iter(params.into_iter().map(|(name, _)| name));
    let mut buffers = Vec::new();
    for (name, buffer) in model.named_buffers() {
        if buffer.has_left_baseline()? {
            buffers.push(name);
        }
    }
    for (kind, names) in [("trainable parameters", params), ("changed buffers", buffers)] {
        if !names.is_empty() {
            notice::warning(&format!(
                "the adapter in {} leaves out these {kind}: {}; to keep them, also save the \
                 model's state with `checkpoint::save`",
                folder.display(),
                quoted_names(&names)
            ));
        }
    }
    Ok(())
}
