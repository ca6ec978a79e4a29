//! A `config.json` that has its text model's in `text_config`.

use std::cell::RefCell;
use std::ops::Range;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::releases::{Release, Wrapper};
use super::{CarriedWeights, Multimodal};
use crate::models::hf::Nesting;
use crate::models::hf::config_file::{
    NOT_CARRIED_OVER, TEXT_CONFIG, check_class, refuse_unsupported, with_dtype_name,
};
use crate::models::hf::config_keys::{Checked, ConfigKeys};
use crate::models::hf::import::first_rows_differ;
use crate::models::hf::weights::WeightFiles;
use crate::models::{LanguageModel, ModelConfig, Vocabulary};
use crate::nn::Layer;
use crate::{Device, Result};

const TIE_KEY: &str = "tie_word_embeddings";
const END_KEY: &str = "eos_token_id";
const TOWER_KEYS: [&str; 2] = ["vision_config", "audio_config"];

/// The config of a [`Multimodal`].
#[derive(Clone, Debug)]
pub(in crate::models) struct MultimodalConfig {
    pub text: Box<dyn ModelConfig>,
    /// Whether the file ties the embeddings, and its weights do not.
    pub is_untied_by_files: bool,
    release: &'static Release,
    /// `None` for a text-only folder.
    outer: Option<OuterConfig>,
}

#[derive(Clone, Debug)]
struct OuterConfig {
    wrapper: &'static Wrapper,
    /// The file's keys, `text_config` among them.
    keys: Map<String, Value>,
    /// The text model's keys as its family wrote them at first, by which later edits are found.
    unedited_text: Map<String, Value>,
}

impl MultimodalConfig {
    /// `parse_family` parses the config of a text model alone.
    pub fn parse(
        release: &'static Release,
        json: &str,
        parse_family: impl Fn(&str) -> Checked<Box<dyn ModelConfig>>,
    ) -> Checked<Self> {
        let Some(wrapper) = &release.wrapper else {
            let text = parse_family(json)?;
            return Ok(Self { text, is_untied_by_files: false, release, outer: None });
        };
        let mut keys = ConfigKeys::parse(json)?;
        check_class(&keys, wrapper.class, wrapper.class)?;
        refuse_unsupported(&keys, &[])?;
        keys.discard(NOT_CARRIED_OVER);
        let is_tied = keys.clone().flag(TIE_KEY)?.unwrap_or(wrapper.ties_embeddings);
        let mut text_keys = text_keys(release, wrapper, keys.clone())?;
        text_keys.insert(TIE_KEY.into(), is_tied.into());
        let text = parse_family(&Value::from(text_keys).to_string())
            .map_err(|problem| format!("in `{TEXT_CONFIG}`, {problem}"))?;

        let mut keys = keys.into_unread();
        keys.insert("model_type".into(), release.model_type.into());
        keys.insert("architectures".into(), json!([wrapper.class]));
        keys.insert(TIE_KEY.into(), is_tied.into());
        let outer = OuterConfig { wrapper, keys, unedited_text: keys_of(&*text) };
        Ok(Self { text, is_untied_by_files: false, release, outer: Some(outer) })
    }

    /// Undoes the tie of the embeddings if the files in `folder` have an output layer of their own,
    /// as transformers does. A config that leaves the tie to its default may rely on that.
    pub fn untie_for(
        &mut self,
        folder: &Path,
        parse_family: impl Fn(&str) -> Checked<Box<dyn ModelConfig>>,
    ) -> Checked<()> {
        let is_tied = self.outer.as_ref().is_some_and(|outer| outer.keys[TIE_KEY] == true);
        if is_tied && self.has_own_output_layer(folder) == Some(true) {
            let mut keys = keys_of(self);
            keys.insert(TIE_KEY.into(), false.into());
            let untied = Self::parse(self.release, &Value::from(keys).to_string(), parse_family)?;
            *self = Self { is_untied_by_files: true, ..untied };
        }
        Ok(())
    }

    /// `None` if the files do not tell. Loading them reports what is wrong with them.
    fn has_own_output_layer(&self, folder: &Path) -> Option<bool> {
        let files = WeightFiles::open(folder).ok()??;
        let nesting = self.carried_weights(Some(&files)).nesting;
        let [embedding, output] = ["model.embed_tokens.weight", "lm_head.weight"]
            .map(|name| files.get(&nesting.name_of(name)));
        first_rows_differ(&embedding?, &output?).ok()
    }

    pub fn is_text_only(&self) -> bool {
        self.outer.is_none()
    }

    /// What an export keeps of `files`, which a model of random weights does not have.
    pub fn carried_weights(&self, files: Option<&WeightFiles>) -> CarriedWeights {
        let outer = self.outer.as_ref();
        let nesting = outer.map_or(Nesting::FLAT, |outer| outer.wrapper.nesting);
        let has_tower = |key: &&str| {
            outer.is_some_and(|outer| outer.keys.get(*key).is_some_and(Value::is_object))
        };
        let none = CarriedWeights::none(nesting, TOWER_KEYS.iter().any(has_tower));
        match files {
            Some(files) => none.found_in(files, self.layers_without_keys()),
            None => none,
        }
    }

    /// The last layers of Gemma 4, which use the keys and values of earlier ones.
    fn layers_without_keys(&self) -> Range<u64> {
        let keys = keys_of(&*self.text);
        let count = |key: &str| keys.get(key).and_then(Value::as_f64).unwrap_or(0.0) as u64;
        let layers = count("num_hidden_layers");
        layers.saturating_sub(count("num_kv_shared_layers"))..layers
    }
}

/// The config that the text model's family is to read, from the `outer` one.
fn text_keys(
    release: &Release,
    wrapper: &Wrapper,
    mut outer: ConfigKeys,
) -> Checked<Map<String, Value>> {
    let missing = || format!("it has no `{TEXT_CONFIG}`; use the config.json of the release");
    let mut keys = outer.object(TEXT_CONFIG)?.ok_or_else(missing)?.into_unread();
    keys.shift_remove("architectures");
    if !wrapper.takes_any_family || keys.get("model_type").is_none_or(Value::is_null) {
        keys.insert("model_type".into(), release.text_type.into());
    }
    if keys["model_type"] == release.model_type {
        return Err(format!(
            "its `{TEXT_CONFIG}` has the outer `model_type`; make it {:?}",
            release.text_type
        ));
    }
    // Only a whole config that has this key is a Ministral to transformers. An inner one ignores it.
    if keys["model_type"] == "mistral" {
        keys.shift_remove("layer_types");
    }
    let value_of = |json: &str| serde_json::from_str(json).unwrap_or(Value::Null);
    keys.extend(wrapper.fixed.iter().map(|&(key, json)| (key.into(), value_of(json))));
    // Generation takes these from the outer config first. The padding row is the inner one's.
    for key in ["bos_token_id", END_KEY] {
        if let Some(ids) = outer.peek(key).cloned() {
            outer.token_ids(key, &[])?;
            keys.insert(key.into(), ids);
        }
    }
    Ok(keys)
}

fn keys_of(config: &dyn ModelConfig) -> Map<String, Value> {
    serde_json::from_str(&config.to_json()).unwrap_or_default()
}

impl ModelConfig for MultimodalConfig {
    fn build(&self, device: &Device) -> Result<Layer<dyn LanguageModel>> {
        let (text, carried) = (self.text.build(device)?, RefCell::new(self.carried_weights(None)));
        Ok(Layer::new(Multimodal { text, config: self.clone(), carried }).into_dyn())
    }

    /// The file's own keys, with what has changed in the text model's since, such as its end tokens.
    fn to_json(&self) -> String {
        let Some(outer) = &self.outer else { return self.text.to_json() };
        let mut keys = Value::from(outer.keys.clone());
        for (key, value) in keys_of(&*self.text) {
            let is_edited = outer.unedited_text.get(&key) != Some(&value);
            if is_edited && key == END_KEY {
                keys[END_KEY] = value.clone();
            }
            // A text-only class, which transformers may pick for the folder, reads the inner tie.
            if is_edited || key == TIE_KEY {
                keys[TEXT_CONFIG][key] = value;
            }
        }
        if let Some(text_keys) = keys[TEXT_CONFIG].as_object_mut() {
            text_keys.shift_remove("auto_map");
        }
        let mut keys = with_dtype_name(keys, "float32");
        keys.sort_all_objects();
        format!("{keys:#}\n")
    }

    fn vocabulary(&self) -> Vocabulary {
        self.text.vocabulary()
    }
}
