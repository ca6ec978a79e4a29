//! Finds the layers that get adapters.

use std::collections::BTreeSet;

use super::patterns::ends_in;
use super::{ALL_LINEAR, Lora};
use crate::models::LanguageModel;
use crate::models::export::Naming;
use crate::nn::{Entry, Layer, Linear};
use crate::{Error, Result};

/// A `Linear`, with the name of the layer that a file has it in.
pub(super) type Target = (String, Layer<Linear>);

impl Lora {
    pub(super) fn given_targets(&self) -> &[String] {
        self.targets.as_deref().unwrap_or_default()
    }

    pub(super) fn chosen<M: LanguageModel + ?Sized>(
        &self,
        model: &Layer<M>,
    ) -> Result<Vec<Target>> {
        let all = decoder_linears(model);
        let targeted = self.targeted(&all)?;
        let Some(saved) = &self.saved else { return Ok(targeted) };
        let selected = saved.selected(model, &all).map_err(|problem| saved.refusal(problem))?;
        let [given, own] = [&targeted, &selected]
            .map(|layers| BTreeSet::from_iter(layers.iter().map(|(name, _)| name.as_str())));
        match given.symmetric_difference(&own).next().filter(|_| self.targets.is_some()) {
            Some(name) => Err(saved.refusal(format!(
                "it {} `{name}`, which contradicts the LoRA targets that were given; leave those out",
                if own.contains(name) { "adapts" } else { "does not adapt" }
            ))),
            None => Ok(selected),
        }
    }

    /// Those of `all` that [`targets`](Self::targets) names.
    fn targeted(&self, all: &[Target]) -> Result<Vec<Target>> {
        let targets = self.given_targets();
        if targets.iter().any(|target| target == ALL_LINEAR) {
            let problem = "the LoRA target `all-linear` is every layer already; give it alone";
            return Err(Error::Input(problem.into()));
        }
        let is_unknown = |target: &&String| !all.iter().any(|(name, _)| ends_in(name, target));
        if let Some(target) = targets.iter().find(is_unknown) {
            let known = Vec::from_iter(last_words(all)).join(", ");
            return Err(Error::Input(format!(
                "the model has no layer {target:?} that LoRA can adapt; it has {known}"
            )));
        }
        let is_named = |(name, _): &&Target| {
            targets.is_empty() || targets.iter().any(|target| ends_in(name, target))
        };
        Ok(all.iter().filter(is_named).cloned().collect())
    }
}

pub(super) fn name_in_file(naming: Naming, layer: &str) -> String {
    (naming.place)(&format!("{layer}.weight")).name.trim_end_matches(".weight").into()
}

/// Every `Linear` but the output layer.
pub(in crate::models) fn decoder_linears<M: LanguageModel + ?Sized>(
    model: &Layer<M>,
) -> Vec<Target> {
    let all = linears(&model.erased()).into_iter();
    let inner = all.filter(|(_, layer)| layer.id() != model.head().id());
    inner.map(|(name, layer)| (name_in_file(model.naming(), &name), layer)).collect()
}

pub(super) fn last_words(layers: &[Target]) -> BTreeSet<&str> {
    layers.iter().filter_map(|(name, _)| name.rsplit('.').next()).collect()
}

pub(super) fn linears(model: &Layer) -> Vec<Target> {
    let mut found = Vec::new();
    model.walk("", &mut |name, entry| {
        if let Entry::Layer(layer) = entry {
            found.extend(layer.downcast().map(|own| (name.to_owned(), own)));
        }
    });
    found
}
