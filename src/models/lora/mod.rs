//! Low-rank adapters, in the form that PEFT reads.

mod checks;
mod config;
mod frozen;
mod patterns;
mod saved;
mod targets;
mod tokens;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use checks::{warn_of_false_tie, warn_of_unsaved_state};
use frozen::FrozenStorage;
use saved::SavedAdapter;
use serde_json::json;
pub(super) use targets::adaptable_linears;
use targets::{Target, has_output_layer};
pub(crate) use tokens::token_rows;
pub(super) use tokens::token_rows_by_weight;

use super::hf::TensorNaming;
use super::hf::export::{ExportLayout, adapters};
use super::hf::weights::WeightWriter;
use crate::accel::Quantization;
use crate::durable::write_file;
use crate::error::ensure;
use crate::nn::{Adapter, Init, Layer, Module, Param, TokenRows};
use crate::{DType, Result};

const NAME: &str = "Lora";
/// PEFT's name for every linear layer but the output.
const ALL_LINEAR: &str = "all-linear";

/// LoRA: the model is frozen, and each chosen `Linear` gains a trainable product of two thin matrices.
///
/// The matrices are named `lora_A.weight` and `lora_B.weight` within their layer. New ones start as
/// PEFT's do, so at first the model's results are unchanged.
///
/// The model may be any [`Module`]. Two kinds of `Linear` are never adapted: a language model's
/// output layer, which is the one named `lm_head`, and a layer whose weight is tied to another's.
///
/// A frozen matrix that has yet to be read from a bf16 file is stored as bf16, which changes no
/// value. [`frozen_dtype`](Self::frozen_dtype) and [`quantize`](Self::quantize) round to save more.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    rank: usize,
    alpha: f64,
    dropout: f64,
    /// `None` until targets are given. An empty list means every adaptable layer.
    targets: Option<Vec<String>>,
    token_ids: BTreeSet<u32>,
    frozen: FrozenStorage,
    saved: Option<Arc<SavedAdapter>>,
}

impl Lora {
    pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
    pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
    pub(crate) const TENSOR_PREFIX: &str = "base_model.model.";

    /// Adapters for every `Linear` but `lm_head`, with an alpha of twice the `rank`.
    pub fn new(rank: usize) -> Self {
        let (alpha, frozen) = (2.0 * rank as f64, FrozenStorage::default());
        Self {
            rank,
            alpha,
            dropout: 0.0,
            targets: None,
            token_ids: BTreeSet::new(),
            frozen,
            saved: None,
        }
    }

    /// The adapter in a folder that PEFT or [`save`](Self::save) wrote, with its ranks, scales,
    /// targets, dropout and token rows. A setting or a tensor that gradmesh does not implement is an error.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let saved = SavedAdapter::open(folder.as_ref())?;
        let lora =
            Self::new(saved.config.rank).alpha(saved.config.alpha).dropout(saved.config.dropout);
        Ok(Self { saved: Some(Arc::new(saved)), ..lora })
    }

    /// The product is scaled by `alpha / rank`.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adapts only the layers whose names in transformers end in one of these, such as `q_proj`.
    /// `all-linear` alone stands for the default. A loaded adapter must have the same layers.
    #[must_use]
    pub fn targets(self, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let targets: Vec<String> = targets.into_iter().map(Into::into).collect();
        Self { targets: Some(if targets == [ALL_LINEAR] { Vec::new() } else { targets }), ..self }
    }

    /// Also trains the rows of these tokens in the token embedding and in `lm_head`, as PEFT's
    /// `trainable_token_indices` does. A loaded adapter keeps its own rows too.
    ///
    /// The rows are the parameter `token_adapter.trainable_tokens_delta` of their layer. A
    /// trainer's default optimizer multiplies their learning rate by their initial root mean square
    /// over 0.02, rounded and at least 1.
    #[must_use]
    pub fn trainable_tokens(self, ids: impl IntoIterator<Item = u32>) -> Self {
        Self { token_ids: ids.into_iter().collect(), ..self }
    }

    /// Drops each element of an adapter's input with `probability`, in training mode and while
    /// gradients are recorded.
    #[must_use]
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }

    /// Stores the frozen matrices in `dtype`, whatever their file has. bf16 rounds them.
    #[must_use]
    pub fn frozen_dtype(mut self, dtype: DType) -> Self {
        self.frozen.dtype = Some(dtype);
        self
    }

    /// Rounds the weights of all adaptable linear layers to blocks of `format` as they are read,
    /// where their input width is whole blocks. Activations, embeddings and `lm_head` are not
    /// quantised. A merge adds to the rounded values. [`apply`](Self::apply) refuses any format but
    /// `Q8_0` and `Q4_0`.
    #[must_use]
    pub fn quantize(mut self, format: Quantization) -> Self {
        self.frozen.quantization = Some(format);
        self
    }

    /// Freezes `model` and adds the adapters. Call it before any layout or mixed precision.
    pub fn apply<M: Module + ?Sized>(&self, model: &Layer<M>) -> Result<()> {
        let model = &model.erased();
        let is_positive = self.rank > 0 && self.alpha.is_finite() && self.alpha > 0.0;
        ensure!(is_positive, NAME, "the rank and alpha must be above 0");
        ensure!((0.0..1.0).contains(&self.dropout), NAME, "the dropout must be from 0 to below 1");
        ensure!(adapters(model).is_empty(), NAME, "the model has adapters already");
        let is_plain = model.parameters().iter().all(Param::is_read_plainly);
        ensure!(is_plain, NAME, "apply LoRA before any layout or mixed precision");

        let adaptable = self.adaptable(model);
        let chosen = self.chosen(model, &adaptable)?;
        let adapters = self.new_adapters(&chosen, self.naming(model))?;
        let token_rows = self.new_token_rows(model)?;
        if let Some(saved) = &self.saved {
            let names = Vec::from_iter(token_rows.iter().map(|(table, _)| table.rows_name()));
            saved.check_all_used(&chosen, &names)?;
        }
        self.frozen.apply(model, &adaptable)?;
        model.named_buffers().iter().for_each(|(_, buffer)| buffer.set_baseline());
        for (target, adapter) in chosen.iter().zip(adapters) {
            target.layer.adapt(adapter);
        }
        token_rows.into_iter().for_each(|(table, rows)| table.set_rows(rows));
        Ok(())
    }

    fn new_adapters(&self, chosen: &[Target], naming: TensorNaming) -> Result<Vec<Adapter>> {
        // Layers that a file fuses into one share their first matrix, as they do in PEFT.
        let mut downs: HashMap<&str, Param> = HashMap::new();
        let mut adapters = Vec::new();
        for Target { name, name_in_file, layer } in chosen {
            let (rank, scale) = self.rank_and_scale_of(name_in_file)?;
            let device = layer.weight.device();
            let (outputs, inputs) = (layer.weight.shape()[0], layer.weight.shape()[1]);
            let init = Init::Uniform((inputs.max(1) as f32).sqrt().recip());
            let new_down = || Param::new(device, &[rank, inputs], init);
            let down = downs.entry(name_in_file).or_insert_with(new_down).clone();
            let up = Param::new(device, &[outputs, rank], Init::Constant(0.0));
            if let Some(saved) = &self.saved {
                for (matrix, param) in Adapter::NAMES.iter().zip([&down, &up]) {
                    let recipe =
                        saved.recipe(naming, &format!("{name}.{matrix}"), param.shape())?;
                    param.set_recipe(recipe);
                }
            }
            adapters.push(Adapter { down, up, scale, dropout: self.dropout as f32 });
        }
        Ok(adapters)
    }

    fn rank_and_scale_of(&self, layer: &str) -> Result<(usize, f32)> {
        let Some(saved) = &self.saved else {
            return Ok((self.rank, (self.alpha / self.rank as f64) as f32));
        };
        let refuse = |problem| saved.refusal(problem);
        let rank = saved.config.ranks.of(layer).map_err(refuse)?.unwrap_or(self.rank);
        let alpha = saved.config.alphas.of(layer).map_err(refuse)?.unwrap_or(self.alpha);
        let divisor = if saved.config.rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        Ok((rank, (alpha / divisor) as f32))
    }

    /// Writes the adapters of `model` as PEFT loads them. `base` is that model's folder or Hub id.
    ///
    /// Call it on the `Lora` and the model of [`apply`](Self::apply). Adapters on other layers than
    /// the config would list, or of another rank or scale, are an error; for a
    /// [`Llama`](super::Llama) or a [`Gpt2`](super::Gpt2) they are a warning. A warning also names
    /// what the folder leaves out: other trainable parameters, and buffers that have changed since
    /// `apply`.
    ///
    /// If the model is sharded, every rank calls this: one with the folder, the others with `None`.
    pub fn save<M: Module + ?Sized>(
        &self,
        model: &Layer<M>,
        base: &str,
        folder: Option<&Path>,
    ) -> Result<()> {
        let model = &model.erased();
        let config = self.config_json(model, base)?;
        let mut params = model.named_parameters();
        params.retain(|(name, _)| is_adapter_parameter(name));
        ensure!(!params.is_empty(), NAME, "the model has no adapters; call `apply` first");
        self.check_describes(model, folder.is_some())?;

        let shapes = params.iter().map(|(name, param)| (name.as_str(), param.shape()));
        let export = ExportLayout::new(shapes, self.naming(model));
        let create = |folder| {
            WeightWriter::single(folder, Self::WEIGHTS_FILE, export.listed(Self::TENSOR_PREFIX))
        };
        export.gather_into(folder.map(create).transpose(), |index, sink| {
            let (_, param) = &params[index];
            let whole = param.full_value()?;
            sink.map_or(Ok(()), |sink| whole.read_in_pieces(sink))
        })?;
        if let Some(folder) = folder {
            write_file(&folder.join(Self::CONFIG_FILE), config.as_bytes())?;
            warn_of_unsaved_state(model, folder)?;
            warn_of_false_tie(model);
        }
        Ok(())
    }

    /// The text of `adapter_config.json`.
    pub(crate) fn config_json<M: Module + ?Sized>(
        &self,
        model: &Layer<M>,
        base: &str,
    ) -> Result<String> {
        let model = &model.erased();
        let adaptable = self.adaptable(model);
        let chosen = self.chosen(model, &adaptable)?;
        let locate = self.naming(model).locate;
        let is_transposed = |target: &Target| locate(&format!("{}.weight", target.name)).transposed;
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": has_output_layer(model).then_some("CAUSAL_LM"),
            "base_model_name_or_path": base,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": self.dropout,
            "bias": "none",
            "fan_in_fan_out": chosen.iter().any(is_transposed),
            "target_modules": self.target_modules(model, &adaptable, &chosen),
            "inference_mode": true,
        });
        if let Some(saved) = &self.saved {
            for (key, value) in &saved.config.shaping_keys {
                config[key] = value.clone();
            }
        }
        if let Some(ids) = tokens::config_value(model, self.nesting(model)) {
            config[tokens::CONFIG_KEY] = ids;
        }
        Ok(format!("{config:#}\n"))
    }
}

/// Whether `name` is that of an adapter's parameter.
pub(crate) fn is_adapter_parameter(name: &str) -> bool {
    Adapter::NAMES.iter().chain([&TokenRows::NAME]).any(|ending| name.ends_with(ending))
}

/// The settings that a run reports and records.
impl Lora {
    /// The rank and alpha of every layer for which a loaded adapter has no pattern.
    pub(crate) fn rank_and_alpha(&self) -> (usize, f64) {
        (self.rank, self.alpha)
    }

    pub(crate) fn dropout_probability(&self) -> f64 {
        self.dropout
    }

    pub(crate) fn quantization(&self) -> Option<Quantization> {
        self.frozen.quantization
    }

    /// The model that a loaded adapter names.
    pub(crate) fn base_model(&self) -> Option<&str> {
        self.saved.as_ref()?.config.base_model.as_deref()
    }

    /// Tells a loaded adapter from another, wherever its folder is.
    pub(crate) fn saved_hash(&self) -> Option<u32> {
        self.saved.as_ref().map(|saved| saved.hash)
    }
}

// Checkpoints store this text, so its wording must not change.
impl fmt::Display for Lora {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let targets = BTreeSet::from_iter(self.given_targets().iter().map(String::as_str));
        let layers = match &self.saved {
            Some(_) => "the layers of a saved adapter".into(),
            None if targets.is_empty() => "all linear layers".into(),
            None => Vec::from_iter(targets).join(","),
        };
        write!(f, "{} with alpha {} on {layers}", self.rank, self.alpha)?;
        if !self.token_ids.is_empty() {
            write!(f, ", and the rows of tokens {:?}", Vec::from_iter(&self.token_ids))?;
        }
        Ok(())
    }
}
