//! An adapter's folder, as PEFT or gradmesh saved it.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};

use super::config::{AdapterConfig, MERGE_FIRST};
use super::{Lora, Target, is_adapter_parameter};
use crate::models::has_gguf_extension;
use crate::models::hf::config_keys::Checked;
use crate::models::hf::import::recipe_of;
use crate::models::hf::weights::{StoredTensor, WeightFiles};
use crate::models::hf::{Nesting, TensorNaming};
use crate::models::multimodal::is_tower;
use crate::nn::{Adapter, Recipe};
use crate::text_file::{bad_file, is_listed, read_text};
use crate::{Error, Result};

const WHAT: &str = "adapter";
const CONFIG_LIMIT_BYTES: u64 = 1 << 20;
const USE_ITS_BASE: &str = "use the model that it was trained on";

#[derive(Debug)]
pub(super) struct SavedAdapter {
    pub folder: PathBuf,
    /// The config's regular expressions change only their caches.
    pub config: AssertUnwindSafe<AdapterConfig>,
    weights: WeightFiles,
    /// The hash of the values, and of the keys that give each layer its scale.
    pub hash: u32,
}

impl PartialEq for SavedAdapter {
    fn eq(&self, other: &Self) -> bool {
        (&self.folder, self.hash) == (&other.folder, other.hash)
    }
}

impl SavedAdapter {
    pub fn open(folder: &Path) -> Result<Self> {
        check_has_its_files(folder).map_err(|problem| bad_file(WHAT, folder, problem))?;
        let path = folder.join(Lora::CONFIG_FILE);
        let config = AdapterConfig::parse(&read_text(&path, "adapter config", CONFIG_LIMIT_BYTES)?)
            .map_err(|problem| bad_file("adapter config", &path, problem))?;
        let weights = WeightFiles::open_file(&folder.join(Lora::WEIGHTS_FILE))?;

        let mut hasher = crc32fast::Hasher::new();
        hasher.update(serde_json::Value::from(config.shaping_keys.clone()).to_string().as_bytes());
        for saved in &config.token_ids {
            hasher.update(bytemuck::cast_slice(&saved.ids));
        }
        for (name, tensor) in weights.tensors() {
            let name = name.escape_debug().to_string();
            if !is_adapter_parameter(&name) {
                let problem = format!(
                    "it holds `{name}`, which is not supported: only `lora_A` and `lora_B` of linear \
                     layers and trainable tokens are; merge it with PEFT's `merge_and_unload`, and \
                     use that model"
                );
                return Err(bad_file(WHAT, folder, problem));
            }
            tensor.read_box(&vec![0; tensor.shape().len()], tensor.shape(), &mut |values| {
                hasher.update(bytemuck::cast_slice(values));
                if values.iter().all(|value| value.is_finite()) {
                    return Ok(());
                }
                let problem = format!("`{name}` is not finite; use one from before it diverged");
                Err(bad_file(WHAT, folder, problem))
            })?;
        }
        let (folder, config) = (folder.into(), AssertUnwindSafe(config));
        Ok(Self { folder, config, weights, hash: hasher.finalize() })
    }

    pub fn refusal(&self, problem: String) -> Error {
        bad_file(WHAT, &self.folder, problem)
    }

    /// The names of its tensors within the model.
    fn names(&self) -> impl Iterator<Item = &str> {
        self.weights.names().filter_map(|name| name.strip_prefix(Lora::TENSOR_PREFIX))
    }

    /// Where the class that it was made for has the text model, if its tensors tell.
    pub fn nesting(&self) -> Option<Nesting> {
        Nesting::ALL.into_iter().find(|nesting| self.names().any(|name| nesting.holds(name)))
    }

    pub fn check_adapts_no_tower(&self) -> Result<()> {
        let Some(name) = self.names().find(|name| is_tower(name)) else { return Ok(()) };
        Err(self.refusal(format!(
            "it holds `{}`, which is in a vision or audio tower, and only the text model's layers \
             are supported; {MERGE_FIRST}",
            name.escape_debug()
        )))
    }

    /// The `adaptable` layers that the config selects. It must select none that is `unadaptable`.
    pub fn selected(&self, adaptable: &[Target], unadaptable: &[String]) -> Checked<Vec<Target>> {
        let selection = &self.config.selection;
        for name in unadaptable {
            if selection.includes(name, false)? {
                return Err(format!(
                    "its `target_modules` select `{name}`, which is not supported: only linear \
                     layers are, other than the output layer; merge it with PEFT's \
                     `merge_and_unload`, and use that model"
                ));
            }
        }
        let mut selected = Vec::new();
        for target in adaptable {
            if selection.includes(&target.name_in_file, true)? {
                selected.push(target.clone());
            }
        }
        if selected.is_empty() {
            return Err(format!(
                "its `target_modules` select no layer of the model; {USE_ITS_BASE}"
            ));
        }
        Ok(selected)
    }

    /// The recipe of the parameter `name`, which has `shape`.
    pub fn recipe(&self, naming: TensorNaming, name: &str, shape: &[usize]) -> Result<Recipe> {
        let location = naming.location_of(name);
        let name = format!("{}{}", Lora::TENSOR_PREFIX, location.name);
        let stored = self.tensor(&name, &location.shape_in_file(shape))?;
        recipe_of(&name, stored, location)
    }

    /// The values of the parameter `name`, a matrix that files hold as it is.
    pub fn values(&self, name: &str, shape: &[usize; 2]) -> Result<Vec<f32>> {
        self.tensor(&format!("{}{name}", Lora::TENSOR_PREFIX), shape)?
            .read_box_whole(&[0, 0], shape)
    }

    fn tensor(&self, name: &str, needed: &[usize]) -> Result<StoredTensor> {
        let Some(stored) = self.weights.get(name) else {
            let problem = format!("it lacks `{name}`, which its config needs here; {USE_ITS_BASE}");
            return Err(self.refusal(problem));
        };
        let found = stored.shape();
        if found != needed {
            return Err(self.refusal(format!(
                "`{name}` has shape {found:?}, but its config and the model need {needed:?}; \
                 {USE_ITS_BASE}"
            )));
        }
        Ok(stored)
    }

    /// Fails if the adapter holds a tensor for a layer that is not `chosen`, other than the
    /// parameters `token_rows`.
    pub fn check_all_used(&self, chosen: &[Target], token_rows: &[String]) -> Result<()> {
        let names_of = |target: &Target| {
            let layer = &target.name_in_file;
            Adapter::NAMES.map(|matrix| format!("{}{layer}.{matrix}", Lora::TENSOR_PREFIX))
        };
        let mut used: HashSet<String> = chosen.iter().flat_map(names_of).collect();
        used.extend(token_rows.iter().map(|name| format!("{}{name}", Lora::TENSOR_PREFIX)));
        match self.weights.names().find(|name| !used.contains(*name)) {
            Some(name) => Err(self.refusal(format!(
                "it holds `{}`, for which its config selects no layer of the model; {USE_ITS_BASE}",
                name.escape_debug()
            ))),
            None => Ok(()),
        }
    }
}

fn check_has_its_files(folder: &Path) -> Checked<()> {
    let has = |file: &str| is_listed(&folder.join(file));
    let in_run_folder = folder.join("adapter");
    if has_gguf_extension(folder) && folder.is_file() {
        Err("gradmesh reads no GGUF adapters; name the PEFT folder that it was made from".into())
    } else if !folder.is_dir() {
        Err(format!("it is no folder; name the one that holds {}", Lora::CONFIG_FILE))
    } else if !has(Lora::CONFIG_FILE) && is_listed(&in_run_folder.join(Lora::CONFIG_FILE)) {
        Err(format!("it has no {}; did you mean {}?", Lora::CONFIG_FILE, in_run_folder.display()))
    } else if !has(Lora::CONFIG_FILE) {
        Err(format!("it has no {}; name a folder in the form that PEFT saves", Lora::CONFIG_FILE))
    } else if !has(Lora::WEIGHTS_FILE) && has("manifest.json") {
        Err("it is a checkpoint; make an adapter of it with `gradmesh checkpoint export`".into())
    } else if !has(Lora::WEIGHTS_FILE) && has("adapter_model.bin") {
        Err("its weights are in adapter_model.bin; load it in PEFT, and write it as safetensors \
             with `save_pretrained`"
            .into())
    } else {
        Ok(())
    }
}
