//! The language model of any [`Family`](super::Family).

use crate::models::decoder::{Decoder, DecoderSpec};
use crate::models::{KvCache, LanguageModel};
use crate::nn::{Layer, Linear, Module};
use crate::parallel::Style;
use crate::{Device, Result, Tensor, parts};

pub(super) struct CausalLm {
    model: Layer<Decoder>,
    lm_head: Layer<Linear>,
    config_json: String,
}

impl CausalLm {
    pub fn new(spec: DecoderSpec, config_json: String, device: &Device) -> Result<Layer<Self>> {
        let model = Decoder::new(spec, device)?;
        Ok(Layer::new(Self { lm_head: model.new_lm_head(), model, config_json }))
    }
}

impl Module for CausalLm {
    parts!(model, lm_head);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let logits = self.lm_head.forward(&self.model.forward(ids)?)?;
        match self.logit_soft_cap() {
            Some(cap) => logits.soft_cap(cap),
            None => Ok(logits),
        }
    }
}

impl LanguageModel for CausalLm {
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        self.model.forward(ids)
    }

    fn lm_head(&self) -> &Layer<Linear> {
        &self.lm_head
    }

    fn logit_soft_cap(&self) -> Option<f32> {
        self.model.spec.extras.logit_soft_cap
    }

    fn cached_hidden_states(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.model.call(ids, |decoder, ids| decoder.decode(ids, cache))
    }

    fn blocks(&self) -> Vec<String> {
        self.model.units()
    }

    fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        self.model.spec.tp_plan(sequence_parallel)
    }

    fn config_json(&self) -> Option<String> {
        Some(self.config_json.clone())
    }
}
