//! Reads the keys of a config that describe sliding-window attention.

use serde_json::Value;

use crate::models::hf::config_file::{KeyCheck, all_are, is_off, refusal, refuse_unsupported};
use crate::models::hf::config_keys::{Checked, ConfigKeys};

pub(super) const USE_FULL_ATTENTION: &str = "use a model with full causal attention in every layer";

const NO_WINDOW_CHECKS: &[KeyCheck] = &[
    KeyCheck::new("layer_types", |value| all_are(value, "full_attention"), USE_FULL_ATTENTION),
    KeyCheck::new("use_sliding_window", is_off, USE_FULL_ATTENTION),
];

/// Which layers attend only to recent keys.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct SlidingWindow {
    /// The number of keys that a query sees, its own included.
    size: usize,
    /// Layers from this one on have the window, unless `by_layer` covers them.
    first_layer: usize,
    /// Whether each layer has the window, if the config lists that.
    by_layer: Vec<bool>,
}

impl SlidingWindow {
    pub fn size_in_layer(&self, layer: usize) -> Option<usize> {
        let slides = self.by_layer.get(layer).copied().unwrap_or(layer >= self.first_layer);
        slides.then_some(self.size)
    }
}

/// The keys by which a family asks for a sliding window.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::models) enum WindowKeys {
    /// The family has no window, and a config that asks for one is refused.
    Refused,
    /// `sliding_window` applies to every layer, or to those that `layer_types` lists.
    EveryLayer,
    /// `use_sliding_window` turns the window on, for the layers that `layer_types` lists, or else
    /// from `max_window_layers` on.
    ByLayer,
}

impl WindowKeys {
    /// Reads a copy of `keys`, so that they stay in the config for the export.
    pub(super) fn read(self, keys: &ConfigKeys, layers: usize) -> Checked<Option<SlidingWindow>> {
        let keys = &mut keys.clone();
        let window = match self {
            Self::Refused => {
                refuse_any_window(keys)?;
                None
            }
            Self::EveryLayer => window_in_every_layer(keys, layers)?,
            Self::ByLayer => window_by_layer(keys, layers)?,
        };
        if let Some(SlidingWindow { size: 0, .. }) = window {
            return Err("`sliding_window` is 0; make it null, or 1 or more".into());
        }
        Ok(window)
    }
}

/// A missing key is transformers' default, and a null is no window.
fn window_size(keys: &mut ConfigKeys) -> Checked<Option<usize>> {
    if keys.contains("sliding_window") { keys.count("sliding_window") } else { Ok(Some(4096)) }
}

fn window_in_every_layer(keys: &mut ConfigKeys, layers: usize) -> Checked<Option<SlidingWindow>> {
    let size = window_size(keys)?;
    window_in_listed_layers(keys, layers, size, 0)
}

fn window_by_layer(keys: &mut ConfigKeys, layers: usize) -> Checked<Option<SlidingWindow>> {
    let size = window_size(keys)?;
    let is_used = keys.flag("use_sliding_window")? == Some(true);
    let first_layer = keys.count("max_window_layers")?.unwrap_or(28);
    window_in_listed_layers(keys, layers, size.filter(|_| is_used), first_layer)
}

/// A window of `size` in the layers that `layer_types` lists, or else from `first_layer` on.
fn window_in_listed_layers(
    keys: &ConfigKeys,
    layers: usize,
    size: Option<usize>,
    first_layer: usize,
) -> Checked<Option<SlidingWindow>> {
    let by_layer = match keys.peek("layer_types") {
        Some(layer_types) => layers_of_type(layer_types, "sliding_attention", layers)?,
        None => Vec::new(),
    };
    match size {
        Some(size) => Ok(Some(SlidingWindow { size, first_layer, by_layer })),
        None if by_layer.contains(&true) => {
            Err("`layer_types` has a sliding layer, and there is no `sliding_window` in use".into())
        }
        None => Ok(None),
    }
}

/// Whether each layer is of `special` type. All others must have full attention.
pub(in crate::models::families) fn layers_of_type(
    layer_types: &Value,
    special: &str,
    layers: usize,
) -> Checked<Vec<bool>> {
    let fix = format!("list \"full_attention\" or {special:?} for each of the {layers} layers");
    let refuse = || refusal("layer_types", layer_types, &fix);
    let is_special = |layer_type: &Value| match layer_type.as_str() {
        Some("full_attention") => Ok(false),
        Some(name) if name == special => Ok(true),
        _ => Err(refuse()),
    };
    match layer_types.as_array() {
        Some(list) if list.len() == layers => list.iter().map(is_special).collect(),
        _ => Err(refuse()),
    }
}

/// Models converted from Mistral or Qwen keep a window that is off, or that spans everything.
fn refuse_any_window(keys: &ConfigKeys) -> Checked<()> {
    refuse_unsupported(keys, NO_WINDOW_CHECKS)?;
    let Some(window) = keys.peek("sliding_window") else { return Ok(()) };
    let longest = keys.peek("max_position_embeddings").and_then(Value::as_f64);
    let spans_all = longest.is_some() && window.as_f64() >= longest;
    if spans_all || keys.peek("use_sliding_window").is_some() {
        return Ok(());
    }
    Err(refusal("sliding_window", window, USE_FULL_ATTENTION))
}
