//! A small part of a model, with stand-in weights, whose time says what the real part will take.

use std::collections::HashMap;

use super::{Decoder, DecoderSpec, LayerSpec, MixerSpec, decoder_of};
use crate::models::LanguageModel;
use crate::nn::{Adapter, Init, Layer, Linear, Module, Param, Recipe, Storage};
use crate::random::Stream;
use crate::{Result, Tensor, parts};

/// More blocks would tell no more.
const MOST_BLOCKS: usize = 8;
/// The vocabulary beside the blocks, which is too small to take any time.
const FEW_CLASSES: usize = 8;
/// A narrowed dimension is whole blocks of every quantised format, and whole tiles of a product.
const WIDTH_STEP: usize = 256;
/// The count of distinct stand-in values. It is prime, so that rows differ.
const PATTERN_LEN: u64 = 4099;

/// Some blocks of a built-in family, or some rows of its output layer. Its weights are stored,
/// frozen and adapted as the real model's are.
pub(crate) struct Miniature {
    pub model: Layer<dyn LanguageModel>,
    pub classes: usize,
    pub work: Work,
    /// Of the mean real block, or of the whole output layer.
    pub real_work: Work,
}

/// The multiplications of a forward pass.
pub(crate) struct Work {
    pub weights: f64,
    /// The width of each attention's queries, and its window.
    attentions: Vec<(f64, usize)>,
}

impl Work {
    /// Of `layers`, divided by `count`.
    fn of_layers(layers: &[LayerSpec], hidden_size: usize, count: usize) -> Self {
        let rows: u128 = layers.iter().map(LayerSpec::rows).sum();
        let attentions = layers.iter().filter_map(LayerSpec::attention).map(|attention| {
            let width = attention.query_heads * attention.head_dim;
            (width as f64 / count as f64, attention.window.unwrap_or(usize::MAX))
        });
        let weights = rows as f64 * hidden_size as f64 / count as f64;
        Self { weights, attentions: attentions.collect() }
    }

    fn of_output_layer(spec: &DecoderSpec) -> Self {
        Self { weights: spec.vocab_size as f64 * spec.hidden_size as f64, attentions: Vec::new() }
    }

    /// For one token of a sample of `len`. A query makes two products with half of the keys.
    pub fn per_token(&self, len: usize) -> f64 {
        let of_attention =
            |&(width, window): &(f64, usize)| width * len.min(window.saturating_mul(2)) as f64;
        self.weights + self.attentions.iter().map(of_attention).sum::<f64>()
    }
}

impl Miniature {
    /// As many of the first blocks of `real` as have about `most_weights`, or else a slice of the
    /// first one's heads and MLP. `None` unless `real` is of a built-in family.
    pub fn of_blocks(real: &Layer, most_weights: usize) -> Result<Option<Self>> {
        let Some(decoder) = decoder_of(real) else { return Ok(None) };
        let (layers, hidden_size) = (&decoder.spec.layers, decoder.spec.hidden_size);
        let real_work = Work::of_layers(layers, hidden_size, layers.len().max(1));
        let fitting = most_weights as f64 / real_work.weights;
        let mut spec = DecoderSpec { vocab_size: FEW_CLASSES, ..decoder.spec.clone() };
        spec.layers.truncate((fitting as usize).clamp(1, MOST_BLOCKS));
        spec.layers.iter_mut().for_each(|layer| narrow(layer, fitting.min(1.0)));
        if let Some(inputs) = &mut spec.extras.per_layer_inputs {
            inputs.vocab_size = FEW_CLASSES;
        }
        let work = Work::of_layers(&spec.layers, hidden_size, 1);
        let model = SmallModel::like(real, spec)?;
        // Like any block but the first, these then pass a gradient back.
        model.lm_head.weight.set_trainable(true);
        Ok(Some(Self { model: model.into_dyn(), classes: FEW_CLASSES, work, real_work }))
    }

    /// The final norm and about `most_weights` of the output layer of `real`.
    pub fn of_output_layer(real: &Layer, most_weights: usize) -> Result<Option<Self>> {
        let Some(decoder) = decoder_of(real) else { return Ok(None) };
        let mut spec = DecoderSpec { layers: Vec::new(), ..decoder.spec.clone() };
        let rows = (most_weights / spec.hidden_size.max(1)).max(1);
        spec.vocab_size = spec.vocab_size.min(rows.next_multiple_of(WIDTH_STEP));
        spec.extras.per_layer_inputs = None;
        let (classes, work) = (spec.vocab_size, Work::of_output_layer(&spec));
        let model = SmallModel::like(real, spec)?;
        // With the norm's weight trainable, the output layer passes a gradient back.
        let norms = model.parameters().into_iter().filter(|param| param.shape().len() == 1);
        norms.for_each(|param| param.set_trainable(true));
        let real_work = Work::of_output_layer(&decoder.spec);
        Ok(Some(Self { model: model.into_dyn(), classes, work, real_work }))
    }
}

/// Keeps about `share` of the heads and of the MLP's width.
fn narrow(layer: &mut LayerSpec, share: f64) {
    let part = |count: usize| (count as f64 * share).ceil() as usize;
    let width = &mut layer.mlp.intermediate_size;
    *width = part(*width).next_multiple_of(WIDTH_STEP).min(*width);
    let (groups, heads) = match &mut layer.mixer {
        MixerSpec::Attention(spec) => (&mut spec.key_value_heads, &mut spec.query_heads),
        MixerSpec::DeltaNet(spec) => (&mut spec.key_heads, &mut spec.value_heads),
    };
    *groups = part(*groups);
    *heads = part(*heads).next_multiple_of(*groups);
}

struct SmallModel {
    decoder: Layer<Decoder>,
    lm_head: Layer<Linear>,
}

impl SmallModel {
    /// The model of `spec`, whose parts take the form of those with their names in `real`.
    fn like(real: &Layer, spec: DecoderSpec) -> Result<Layer<Self>> {
        let device = real.parameters()[0].device().clone();
        let prefix = format!("{}.", spec.names.decoder);
        // One table serves both ends, which halves the memory.
        let spec = DecoderSpec { tie_embeddings: true, padding_id: None, ..spec };
        let decoder = Decoder::new(spec, &device)?;
        let lm_head = decoder.new_lm_head();

        let real_params: HashMap<_, _> = real.named_parameters().into_iter().collect();
        for (name, param) in decoder.named_parameters() {
            let untied = real_params.get("lm_head.weight").filter(|_| param == lm_head.weight);
            if let Some(original) = untied.or_else(|| real_params.get(&format!("{prefix}{name}"))) {
                imitate(&param, original)?;
            }
        }
        let real_layers: HashMap<_, _> = real.layers_with_prefixes().into_iter().collect();
        for (name, layer) in decoder.layers_with_prefixes() {
            let original = real_layers.get(&format!("{prefix}{name}"));
            if let Some(original) = original.and_then(Layer::downcast::<Linear>)
                && let Some((linear, adapter)) = layer.downcast::<Linear>().zip(original.adapter())
            {
                let (rank, shape) = (adapter.down.shape()[0], linear.weight.shape());
                let [down, up] = [[rank, shape[1]], [shape[0], rank]]
                    .map(|shape| Param::new(&device, &shape, Init::Uniform(0.01)));
                linear.adapt(Adapter { down, up, ..*adapter });
            }
        }
        Ok(Layer::new(Self { decoder, lm_head }))
    }
}

/// Gives `param` values that cost next to nothing to make, stored and frozen as `original` is.
fn imitate(param: &Param, original: &Param) -> Result<()> {
    let mut storage = original.storage();
    if let [_, width] = *param.shape() {
        let mut recipe = repeating_values(0.1 / (width as f32).sqrt());
        match storage {
            // Blocks of zeros are as slow to multiply as any, and need no encoder.
            Storage::Blocks(format) if width.is_multiple_of(format.block_len()) => {
                recipe = recipe.with_blocks(format, move |rows, columns| {
                    Ok(vec![0; rows.len() * format.bytes_of(columns.len())])
                });
            }
            Storage::Blocks(_) => storage = Storage::BF16,
            Storage::F32 | Storage::BF16 => {}
        }
        param.set_recipe(recipe);
    }
    if original.is_trainable() { Ok(()) } else { param.freeze_as(storage) }
}

fn repeating_values(bound: f32) -> Recipe {
    let stream = Stream::new(0, 0);
    let pattern =
        Vec::from_iter((0..PATTERN_LEN).map(|at| (2.0 * stream.uniform(at) - 1.0) * bound));
    Recipe::new("stand-in values".into(), move |region, sink| {
        let total: usize = region.size.iter().product();
        let mut starts = (0..total).step_by(pattern.len());
        starts.try_for_each(|start| sink(&pattern[..pattern.len().min(total - start)]))
    })
}

impl Module for SmallModel {
    parts!(decoder, lm_head);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.lm_head.forward(&self.hidden_states(ids)?)
    }
}

impl LanguageModel for SmallModel {
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        self.decoder.forward(ids)
    }

    fn lm_head(&self) -> &Layer<Linear> {
        &self.lm_head
    }

    fn logit_soft_cap(&self) -> Option<f32> {
        self.decoder.spec.extras.logit_soft_cap
    }
}
