//! Low-rank adapters, in the form that PEFT reads.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::Path;

use serde_json::json;

use super::LanguageModel;
use super::export::Export;
use super::weights::WeightWriter;
use crate::durable::write_file;
use crate::error::ensure;
use crate::nn::{Adapter, Entry, Init, Layer, Linear, Param};
use crate::{Error, Result};

const NAME: &str = "Lora";

/// LoRA: the model is frozen, and each chosen `Linear` gains a trainable product of two thin matrices.
///
/// They are named `lora_A.weight` and `lora_B.weight` within their layer, and start as PEFT's do,
/// so at first the model's results are unchanged.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    rank: usize,
    alpha: f64,
    targets: Vec<String>,
}

/// A `Linear`, with the name of the layer that a file has it in.
type Target = (String, Layer<Linear>);

impl Lora {
    pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
    pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
    pub(crate) const TENSOR_PREFIX: &str = "base_model.model.";

    /// For every `Linear` but the output layer, with an alpha of twice the `rank`.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, targets: Vec::new() }
    }

    /// The product is scaled by `alpha / rank`.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Only for the layers whose names in transformers end in one of these, such as `q_proj`.
    #[must_use]
    pub fn targets(self, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: targets.into_iter().map(Into::into).collect(), ..self }
    }

    /// Applies it to `model`, before any layout or mixed precision.
    pub fn apply<M: LanguageModel + ?Sized>(&self, model: &Layer<M>) -> Result<()> {
        let is_sane = self.rank > 0 && self.alpha.is_finite() && self.alpha > 0.0;
        ensure!(is_sane, NAME, "its rank and its alpha must be above 0");
        ensure!(adapters(&model.erased()).is_empty(), NAME, "the model has adapters already");
        let is_plain = model.parameters().iter().all(Param::is_read_plainly);
        ensure!(is_plain, NAME, "apply it before any layout or mixed precision");
        let chosen = self.chosen(model)?;
        model.set_trainable(false);
        // Layers that a file has as one share their first matrix, as they do in PEFT.
        let mut downs: HashMap<String, Param> = HashMap::new();
        for (name, layer) in chosen {
            let (device, shape) = (layer.weight.device(), layer.weight.shape());
            let init = Init::Uniform((shape[1] as f32).sqrt().recip());
            let new_down = || Param::new(device, &[self.rank, shape[1]], init);
            layer.adapt(Adapter {
                down: downs.entry(name).or_insert_with(new_down).clone(),
                up: Param::new(device, &[shape[0], self.rank], Init::Constant(0.0)),
                scale: (self.alpha / self.rank as f64) as f32,
            });
        }
        Ok(())
    }

    /// Writes the adapters that it gave `model` as PEFT loads them. `base` is that model's folder
    /// or Hub id. If it is sharded, every rank calls this: one with the folder, the others with `None`.
    pub fn save<M: LanguageModel + ?Sized>(
        &self,
        model: &Layer<M>,
        base: &str,
        folder: Option<&Path>,
    ) -> Result<()> {
        let (config, mut params) = (self.config_json(model, base)?, model.named_parameters());
        params.retain(|(name, _)| Adapter::NAMES.iter().any(|own| name.ends_with(own)));
        ensure!(!params.is_empty(), NAME, "the model has no adapters; apply it first");
        let shapes = params.iter().map(|(name, own)| (&name[..], own.shape()));
        let export = Export::new(shapes, model.naming());
        let create = |folder| {
            WeightWriter::single(folder, Self::WEIGHTS_FILE, export.listed(Self::TENSOR_PREFIX))
        };
        export.gather_into(folder.map(create).transpose(), |index| params[index].1.full_value())?;
        folder.map_or(Ok(()), |own| write_file(&own.join(Self::CONFIG_FILE), config.as_bytes()))
    }

    pub(crate) fn config_json<M: LanguageModel + ?Sized>(
        &self,
        model: &Layer<M>,
        base: &str,
    ) -> Result<String> {
        let chosen = self.chosen(model)?;
        let transposed =
            |(name, _): &Target| (model.naming().place)(&format!("{name}.weight")).transposed;
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": chosen.iter().any(transposed),
            "target_modules": match self.targets.is_empty() {
                true => last_words(&chosen),
                false => self.targets.iter().map(String::as_str).collect(),
            },
            "inference_mode": true,
        });
        Ok(format!("{config:#}\n"))
    }

    fn chosen<M: LanguageModel + ?Sized>(&self, model: &Layer<M>) -> Result<Vec<Target>> {
        let mut all = linears(&model.erased());
        all.retain(|(_, layer)| layer.id() != model.head().id());
        for (name, _) in &mut all {
            let in_file = (model.naming().place)(&format!("{name}.weight")).name;
            *name = in_file.trim_end_matches(".weight").into();
        }
        let is = |name: &str, target: &str| format!(".{name}").ends_with(&format!(".{target}"));
        let is_unknown = |target: &&String| !all.iter().any(|(name, _)| is(name, target));
        if let Some(target) = self.targets.iter().find(is_unknown) {
            let known = Vec::from_iter(last_words(&all)).join(", ");
            return Err(Error::Input(format!(
                "the model has no layer {target:?} that LoRA can adapt; it has {known}"
            )));
        }
        let targets = &self.targets;
        all.retain(|(name, _)| targets.is_empty() || targets.iter().any(|own| is(name, own)));
        Ok(all)
    }
}

impl fmt::Display for Lora {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let targets = Vec::from_iter(BTreeSet::from_iter(self.targets.iter().map(String::as_str)));
        let layers =
            if targets.is_empty() { "all linear layers".into() } else { targets.join(",") };
        write!(f, "{} with alpha {} on {layers}", self.rank, self.alpha)
    }
}

fn last_words(layers: &[Target]) -> BTreeSet<&str> {
    layers.iter().filter_map(|(name, _)| name.rsplit('.').next()).collect()
}

fn linears(model: &Layer) -> Vec<Target> {
    let mut found = Vec::new();
    model.walk("", &mut |name, entry| {
        if let Entry::Layer(layer) = entry {
            found.extend(layer.downcast().map(|own| (name.to_owned(), own)));
        }
    });
    found
}

/// By the id of the weight that each adds to.
pub(super) fn adapters(model: &Layer) -> HashMap<*const (), Adapter> {
    let adapter = |(_, layer): Target| Some((layer.weight.id(), layer.adapter()?.clone()));
    linears(model).into_iter().filter_map(adapter).collect()
}
