//! The whole model: embeddings of tokens and positions, blocks and output layer.

use std::path::Path;

use super::Gpt2Config;
use super::block::Block;
use super::files::NAMING;
use crate::error::ensure;
use crate::models::config_file::bad_config;
use crate::models::export::Naming;
use crate::models::heads::check_ids;
use crate::models::language::{Architecture, SEQUENCE, stream_styles};
use crate::models::{KvCache, LanguageModel};
use crate::nn::{Context, Dropout, Embedding, Init, Layer, LayerNorm, Linear, Module, Param};
use crate::parallel::{Layout, Style};
use crate::{Device, Result, Tensor, parts};

struct Decoder {
    wte: Layer<Embedding>,
    wpe: Layer<Embedding>,
    drop: Layer<Dropout>,
    h: Vec<Layer<Block>>,
    ln_f: Layer<LayerNorm>,
}

impl Decoder {
    fn embed(&self, ids: &Tensor, cache: Option<&KvCache>) -> Result<Tensor> {
        check_ids("Gpt2", ids, cache.is_some())?;
        let (first, len) = (cache.map_or(0, KvCache::positions), ids.shape()[1]);
        let positions = Context::current().positions();
        let positions = positions.unwrap_or_else(|| (first as u32..(first + len) as u32).collect());
        let end = positions.iter().max().map_or(0, |&last| last as usize + 1);
        let most = self.wpe.weight.shape()[0];
        ensure!(end <= most, "Gpt2", "{end} tokens are past its `n_positions` of {most}");
        let positions = Tensor::from_ids(ids.device(), &positions, &[1, len])?;
        self.wte.forward(ids)?.add(&self.wpe.forward(&positions)?)
    }

    fn continue_from(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let embedded = self.embed(ids, Some(cache))?;
        self.ln_f.forward(&cache.pass_through(&self.h, embedded, Block::decode)?)
    }
}

impl Module for Decoder {
    parts!(wte, wpe, drop, h, ln_f);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let embedded = self.drop.forward(&self.embed(ids, None)?)?;
        self.ln_f.forward(&self.h.iter().try_fold(embedded, |x, block| block.forward(&x))?)
    }
}

/// A GPT-2 [`LanguageModel`], with the arithmetic of transformers.
///
/// Its parameters have the names of transformers, except that `c_attn` is three layers: `q_proj`,
/// `k_proj` and `v_proj`. Matrices are `[outputs, inputs]`. Loading and saving convert both.
pub struct Gpt2 {
    transformer: Layer<Decoder>,
    lm_head: Layer<Linear>,
    config: Gpt2Config,
}

impl Gpt2 {
    /// The pattern that names its blocks, which make good FSDP units.
    pub const BLOCKS: &str = "transformer.h.*";

    /// A model with random weights. See [`Device::set_seed`].
    pub fn new(config: &Gpt2Config, device: &Device) -> Result<Layer<Self>> {
        config.check().map_err(bad_config)?;
        let init = Init::Normal(config.initializer_range);
        let matrix = |rows: usize| Param::new(device, &[rows, config.n_embd], init);
        let table = matrix(config.vocab_size);
        let transformer = Layer::new(Decoder {
            wte: Embedding::from_param(table.clone(), None),
            wpe: Embedding::from_param(matrix(config.n_positions), None),
            drop: Dropout::new(config.embd_pdrop),
            h: (0..config.n_layer).map(|_| Block::new(config, device)).collect(),
            ln_f: LayerNorm::new(device, config.n_embd, config.layer_norm_epsilon),
        });
        let head = if config.tie_word_embeddings { table } else { matrix(config.vocab_size) };
        let lm_head = Linear::from_params(head, None);
        Ok(Layer::new(Self { transformer, lm_head, config: config.clone() }))
    }

    /// As [`Llama::load`](crate::models::Llama::load).
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Layer<Self>> {
        let folder = folder.as_ref();
        Self::new(&Gpt2Config::from_folder(folder)?, device)?.with_weights_of(folder)
    }

    /// Its shape and settings.
    pub fn config(&self) -> &Gpt2Config {
        &self.config
    }

    /// As [`Llama::tp_plan`](crate::models::Llama::tp_plan).
    pub fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        let [columns, rows] = stream_styles(sequence_parallel);
        let head = self.config.n_embd / self.config.n_head;
        let mut plan = vec![
            ("transformer.wte", rows),
            ("transformer.h.*.attn.q_proj", columns.in_blocks_of(head)),
            ("transformer.h.*.attn.k_proj", columns.in_blocks_of(head)),
            ("transformer.h.*.attn.v_proj", columns.in_blocks_of(head)),
            ("transformer.h.*.attn.c_proj", rows.in_blocks_of(head)),
            ("transformer.h.*.mlp.c_fc", columns),
            ("transformer.h.*.mlp.c_proj", rows),
            ("lm_head", columns.output(Layout::Replicate)),
        ];
        if sequence_parallel {
            let norms = ["transformer.h.*.ln_*", "transformer.ln_f"];
            plan.extend(norms.map(|name| (name, Style::sequence_parallel(SEQUENCE))));
            plan.push(("transformer.wpe", rows));
        }
        plan.into_iter().map(|(name, style)| (name.into(), style)).collect()
    }
}

impl Module for Gpt2 {
    parts!(transformer, lm_head);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.lm_head.forward(&self.transformer.forward(ids)?)
    }
}

impl LanguageModel for Gpt2 {}

impl Architecture for Gpt2 {
    fn hidden(&self, ids: &Tensor, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let Some(cache) = cache else { return self.transformer.forward(ids) };
        self.transformer.call(ids, |own, ids| own.continue_from(ids, cache))
    }

    fn head(&self) -> &Layer<Linear> {
        &self.lm_head
    }

    fn plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        self.tp_plan(sequence_parallel)
    }

    fn config_json(&self) -> String {
        self.config.to_json()
    }

    fn naming(&self) -> Naming {
        NAMING
    }
}
