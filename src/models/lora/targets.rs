//! Finds the layers that get adapters.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Value, json};

use super::patterns::ends_in;
use super::{ALL_LINEAR, Lora};
use crate::models::decoder::naming_of;
use crate::models::hf::{Nesting, TensorNaming};
use crate::models::multimodal::Multimodal;
use crate::nn::{Entry, Layer, Linear};
use crate::{Error, Result};

/// The name of a language model's output layer, in transformers and here.
pub(super) const OUTPUT_LAYER: &str = "lm_head";

/// A linear layer that can take an adapter.
#[derive(Clone)]
pub(in crate::models) struct Target {
    /// The layer's dotted name in the model.
    pub name: String,
    /// The layer's name in a weight file, which may fuse several layers into one.
    pub name_in_file: String,
    pub layer: Layer<Linear>,
}

impl Lora {
    pub(super) fn given_targets(&self) -> &[String] {
        self.targets.as_deref().unwrap_or_default()
    }

    /// Where the adapter has the text model's layers. A loaded one stays with the class that it
    /// was made for, whose names its config uses.
    pub(crate) fn nesting(&self, model: &Layer) -> Nesting {
        let saved = self.saved.as_ref().filter(|_| may_be_nested(model));
        let of_class = || Some(model.downcast::<Multimodal>()?.nesting_in_class());
        saved.and_then(|saved| saved.nesting()).or_else(of_class).unwrap_or(Nesting::FLAT)
    }

    /// How the adapter's file names the parameters of `model`.
    pub(super) fn naming(&self, model: &Layer) -> TensorNaming {
        naming_of(model).nested(self.nesting(model))
    }

    /// The [`adaptable_linears`] of `model`, under the names in the adapter's file.
    pub(super) fn adaptable(&self, model: &Layer) -> Vec<Target> {
        let (mut targets, nesting) = (adaptable_linears(model), self.nesting(model));
        for target in &mut targets {
            target.name_in_file = nesting.name_of(&target.name_in_file);
        }
        targets
    }

    /// The layers that get adapters, among the `adaptable` ones of `model`.
    pub(super) fn chosen(&self, model: &Layer, adaptable: &[Target]) -> Result<Vec<Target>> {
        let targeted = self.targeted(adaptable)?;
        let Some(saved) = &self.saved else { return Ok(targeted) };
        if may_be_nested(model) {
            saved.check_adapts_no_tower()?;
        }
        let unadaptable = self.unadaptable_layer_names(model, adaptable);
        let selected =
            saved.selected(adaptable, &unadaptable).map_err(|problem| saved.refusal(problem))?;
        let (given_names, saved_names) = (names_in_file(&targeted), names_in_file(&selected));
        if self.targets.is_some()
            && let Some(name) = given_names.symmetric_difference(&saved_names).next()
        {
            let verb = if saved_names.contains(name) { "adapts" } else { "does not adapt" };
            return Err(saved.refusal(format!(
                "it {verb} `{name}`, which contradicts the LoRA targets that were given; leave \
                 those out"
            )));
        }
        Ok(selected)
    }

    /// The `adaptable` layers that [`targets`](Self::targets) names.
    fn targeted(&self, adaptable: &[Target]) -> Result<Vec<Target>> {
        if adaptable.is_empty() {
            let problem = "the model has no linear layer that LoRA can adapt";
            return Err(Error::Input(problem.into()));
        }
        let endings = self.given_targets();
        if endings.iter().any(|ending| ending == ALL_LINEAR) {
            let problem = "the LoRA target `all-linear` is every layer already; give it alone";
            return Err(Error::Input(problem.into()));
        }
        for ending in endings {
            if !adaptable.iter().any(|target| ends_in(&target.name_in_file, ending)) {
                let known = Vec::from_iter(last_words(adaptable)).join(", ");
                return Err(Error::Input(format!(
                    "the model has no layer {ending:?} that LoRA can adapt; it has {known}"
                )));
            }
        }
        let is_named = |target: &&Target| {
            endings.is_empty() || endings.iter().any(|ending| ends_in(&target.name_in_file, ending))
        };
        Ok(adaptable.iter().filter(is_named).cloned().collect())
    }

    /// PEFT's `target_modules` for the `chosen` layers: a list of name endings, or a regular
    /// expression of whole names if the list would also select a layer that is not `adaptable`.
    /// Towers have layers with the same endings, so beside them it is always an expression.
    pub(super) fn target_modules(
        &self,
        model: &Layer,
        adaptable: &[Target],
        chosen: &[Target],
    ) -> Value {
        let endings = match self.given_targets() {
            [] => last_words(chosen),
            given => given.iter().map(String::as_str).collect(),
        };
        let is_selected = |name: &String| endings.iter().any(|ending| ends_in(name, ending));
        if self.unadaptable_layer_names(model, adaptable).iter().any(is_selected) {
            return json!(any_of(names_in_file(chosen)));
        }
        match self.nesting(model) {
            Nesting::FLAT => json!(endings),
            Nesting { decoder, .. } => {
                json!(format!(r"(?={})(.*\.)?({})", fancy_regex::escape(decoder), any_of(endings)))
            }
        }
    }

    /// The names in the adapter's file of the layers of `model` that are not `adaptable`.
    fn unadaptable_layer_names(&self, model: &Layer, adaptable: &[Target]) -> Vec<String> {
        let naming = self.naming(model);
        let adaptable: HashSet<_> = adaptable.iter().map(|target| target.layer.id()).collect();
        let mut layers = named_layers(model);
        layers.retain(|(_, layer)| !adaptable.contains(&layer.id()));
        layers.iter().map(|(name, _)| name_in_file(naming, name)).collect()
    }
}

/// Every `Linear` in `model`, each once, but the output layer and those with a tied weight.
/// Merging an adapter into a tied weight would change the other layer too.
pub(in crate::models) fn adaptable_linears(model: &Layer) -> Vec<Target> {
    let (naming, layers) = (naming_of(model), named_layers(model));
    let mut owner_counts = HashMap::new();
    for layer in layers.iter().map(|(_, layer)| layer).chain([model]) {
        for (_, entry) in layer.entries() {
            *owner_counts.entry(entry.id()).or_insert(0) += 1;
        }
    }
    let mut targets = Vec::new();
    for (name, layer) in layers {
        if let Some(layer) = layer.downcast::<Linear>()
            && !ends_in(&name, OUTPUT_LAYER)
            && layer.weight.shape().len() == 2
            && owner_counts.get(&layer.weight.id()) == Some(&1)
        {
            targets.push(Target { name_in_file: name_in_file(naming, &name), name, layer });
        }
    }
    targets
}

/// Whether `model` is a text model that a multimodal class can hold. An adapter for that class then
/// fits it, even if it was read from a text-only folder or a GGUF file.
fn may_be_nested(model: &Layer) -> bool {
    model.downcast::<Multimodal>().is_some()
        || naming_of(model).base_prefix == Nesting::FLAT.decoder
}

/// Whether `model` itself ends in a language model's output layer.
pub(super) fn has_output_layer(model: &Layer) -> bool {
    model.entries().iter().any(|(name, _)| name == OUTPUT_LAYER)
}

/// Every layer inside `model`. A layer that is used twice comes once, by its first name.
pub(super) fn named_layers(model: &Layer) -> Vec<(String, Layer)> {
    let (mut layers, mut seen) = (Vec::new(), HashSet::new());
    model.walk("", &mut |name, entry| {
        if let Entry::Layer(layer) = entry
            && seen.insert(layer.id())
        {
            layers.push((name.to_owned(), layer.clone()));
        }
    });
    layers
}

fn name_in_file(naming: TensorNaming, layer: &str) -> String {
    let weight = naming.location_of(&format!("{layer}.weight")).name;
    weight.strip_suffix(".weight").unwrap_or(&weight).into()
}

/// A regular expression for any of `names`.
fn any_of(names: BTreeSet<&str>) -> String {
    Vec::from_iter(names.into_iter().map(fancy_regex::escape)).join("|")
}

fn names_in_file(targets: &[Target]) -> BTreeSet<&str> {
    targets.iter().map(|target| target.name_in_file.as_str()).collect()
}

/// The distinct last words of the targets' names, sorted.
fn last_words(targets: &[Target]) -> BTreeSet<&str> {
    targets.iter().filter_map(|target| target.name_in_file.rsplit('.').next()).collect()
}
