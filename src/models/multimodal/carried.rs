//! The tensors of a folder that its text model has no place for.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;

use gradmesh_comms::notice;

use super::{Multimodal, MultimodalConfig};
use crate::Result;
use crate::models::Registry;
use crate::models::hf::Nesting;
use crate::models::hf::weights::{RawTensor, StoredTensor, WeightFiles};
use crate::nn::Layer;

/// The modules that read images and sound, and those that project their outputs.
const TOWERS: [&str; 7] = [
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "multi_modal_projector",
    "vision_embedder",
    "vision_tower",
    "visual",
];
/// Qwen3.5's layers for speculative decoding, which transformers does not load either.
const DRAFT_PREFIX: &str = "mtp.";
/// What a layer that shares another's keys and values does not use, though releases hold it.
const KEY_VALUE_LAYERS: [&str; 3] = ["k_proj", "v_proj", "k_norm"];
/// So much of each tensor goes into a digest.
const DIGEST_BYTES: usize = 4096;

/// Whether the tensor or layer `name` is in a tower.
pub(in crate::models) fn is_tower(name: &str) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    name.split_once('.').is_some_and(|(module, _)| TOWERS.contains(&module))
}

/// What an export takes from the files that its model was read from.
#[derive(Clone)]
pub(crate) struct CarriedWeights {
    /// Where those files have the text model's tensors.
    pub nesting: Nesting,
    tensors: BTreeMap<String, StoredTensor>,
    config_has_towers: bool,
}

impl CarriedWeights {
    pub(super) fn none(nesting: Nesting, config_has_towers: bool) -> Self {
        Self { nesting, tensors: BTreeMap::new(), config_has_towers }
    }

    /// Nothing, unless `model` is of a family whose folders hold more than it.
    pub fn of_model(model: &Layer) -> Self {
        match model.downcast::<Multimodal>() {
            Some(model) => model.carried.borrow().clone(),
            None => Self::none(Nesting::FLAT, false),
        }
    }

    /// Those of the model that the config in `json` would build from `files`.
    pub fn of_config(json: &str, files: Option<&WeightFiles>) -> Self {
        let config = Registry::new().parse(json).ok();
        match config.as_deref().and_then(|config| (config as &dyn Any).downcast_ref()) {
            Some(config) => MultimodalConfig::carried_weights(config, files),
            None => Self::none(Nesting::FLAT, false),
        }
    }

    pub(super) fn found_in(self, files: &WeightFiles, layers_without_keys: Range<u64>) -> Self {
        let nested = [Nesting::LLAVA, Nesting::NESTED];
        let holds_decoder = |nesting: &Nesting| files.names().any(|name| nesting.holds(name));
        let nesting = nested.into_iter().find(holds_decoder).unwrap_or(self.nesting);
        let layers = nesting.name_of("model.layers.");
        let is_unused = |name: &str| -> Option<bool> {
            let (index, rest) = name.strip_prefix(&layers)?.split_once(".self_attn.")?;
            let (layer, _) = rest.split_once('.')?;
            Some(
                layers_without_keys.contains(&index.parse().ok()?)
                    && KEY_VALUE_LAYERS.contains(&layer),
            )
        };
        let carried = files.tensors().filter(|(name, _)| {
            is_tower(name) || name.starts_with(DRAFT_PREFIX) || is_unused(name) == Some(true)
        });
        let tensors = carried.map(|(name, tensor)| (name.to_owned(), tensor.clone())).collect();
        Self { nesting, tensors, ..self }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    pub fn total_bytes(&self) -> usize {
        self.tensors.values().map(StoredTensor::byte_len).sum()
    }

    /// Tells these tensors from another model's, by their names, sizes and first bytes.
    pub fn digest(&self) -> Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        for (name, tensor) in &self.tensors {
            let mut start = vec![0; tensor.byte_len().min(DIGEST_BYTES)];
            tensor.read_bytes(0, &mut start)?;
            hasher.update(format!("{name} {}", tensor.byte_len()).as_bytes());
            hasher.update(&start);
        }
        Ok(hasher.finalize())
    }

    /// The tensors for an export's writer. It warns if the config has towers and they are not here.
    pub fn for_export(&self) -> Vec<RawTensor> {
        if self.config_has_towers && !self.tensors.keys().any(|name| is_tower(name)) {
            notice::warning(
                "the export has the text model alone, with no weights for the vision or audio \
                 towers in its config; transformers will give those random weights",
            );
        }
        self.tensors.iter().map(|(name, tensor)| RawTensor::copy_of(name, tensor)).collect()
    }
}
