//! Reads the keys of a config that describe sliding-window attention.

use serde_json::Value;

use crate::models::decoder::SlidingWindow;
use crate::models::hf::config_file::{KeyCheck, all_are, is_off, refusal, refuse_unsupported};
use crate::models::hf::config_keys::{Checked, ConfigKeys};

pub(super) const USE_FULL_ATTENTION: &str = "use a model with full causal attention in every layer";

const NO_WINDOW_CHECKS: &[KeyCheck] = &[
    KeyCheck::new("layer_types", |value| all_are(value, "full_attention"), USE_FULL_ATTENTION),
    KeyCheck::new("use_sliding_window", is_off, USE_FULL_ATTENTION),
];
/// With this key, transformers takes a Mistral for another family.
const EVERY_LAYER_CHECKS: &[KeyCheck] =
    &[KeyCheck::new("layer_types", |_| false, "use a MistralForCausalLM model")];

/// The keys by which a family asks for a sliding window.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::models) enum WindowKeys {
    /// The family has no window, and a config that asks for one is refused.
    Refused,
    /// `sliding_window` applies to every layer.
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
            Self::EveryLayer => window_in_every_layer(keys)?,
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

fn window_in_every_layer(keys: &mut ConfigKeys) -> Checked<Option<SlidingWindow>> {
    let size = window_size(keys)?;
    refuse_unsupported(keys, EVERY_LAYER_CHECKS)?;
    Ok(size.map(|size| SlidingWindow { size, first_layer: 0, by_layer: Vec::new() }))
}

fn window_by_layer(keys: &mut ConfigKeys, layers: usize) -> Checked<Option<SlidingWindow>> {
    let size = window_size(keys)?;
    let is_used = keys.flag("use_sliding_window")? == Some(true);
    let first_layer = keys.count("max_window_layers")?.unwrap_or(28);
    let by_layer = match keys.peek("layer_types") {
        Some(layer_types) => sliding_layers(layer_types, layers)?,
        None => Vec::new(),
    };
    match size {
        Some(size) if is_used => Ok(Some(SlidingWindow { size, first_layer, by_layer })),
        _ if by_layer.contains(&true) => {
            Err("`layer_types` has a sliding layer, and there is no `sliding_window` in use".into())
        }
        _ => Ok(None),
    }
}

fn sliding_layers(layer_types: &Value, layers: usize) -> Checked<Vec<bool>> {
    let fix = "list \"full_attention\" or \"sliding_attention\" for each layer";
    let refuse = || refusal("layer_types", layer_types, fix);
    let slides = |layer_type: &Value| match layer_type.as_str() {
        Some("full_attention") => Ok(false),
        Some("sliding_attention") => Ok(true),
        _ => Err(refuse()),
    };
    match layer_types.as_array() {
        Some(list) if list.len() == layers => list.iter().map(slides).collect(),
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
