//! One rank of a run that the flags describe, on a mesh that holds only shapes.

use std::sync::Arc;

use super::hardware::Hardware;
use crate::accel::Footprint;
use crate::cli::train::data::AnyDataset;
use crate::cli::train::inputs::Inputs;
use crate::cli::train::layout::Layout;
use crate::cli::train::rank::Rank;
use crate::cli::train::settings::{MAX_TOKENS, Settings};
use crate::graph::Graph;
use crate::models::gguf::GgufModel;
use crate::models::{AnyConfig, AnyModel};
use crate::parallel::DeviceMesh;
use crate::train::{Forecast, PartCosts, Shares, TracedRank, Trainer};
use crate::{Device, Error, Result};

/// A graph has every micro-batch, and more for each stage would be unreadable.
const MOST_DRAWN_MICRO_BATCHES: usize = 16;

/// All that decides a rank's memory, traffic and arithmetic.
#[derive(Clone)]
pub(in crate::cli::train) struct DryRun {
    pub model: AnyConfig,
    /// Whether the model's matrices are bf16 in their files.
    pub is_bf16: bool,
    /// The file that decides how each weight is stored, if the model is such a file.
    pub gguf: Option<Arc<GgufModel>>,
    pub settings: Settings,
    pub layout: Layout,
    /// The mean length of a sample, if they are known to differ. Memory is counted for the longest.
    pub mean_tokens: Option<f64>,
    /// `None` for the first of those with the most samples.
    pub rank: Option<usize>,
    pub footprint: Footprint,
    pub unlike_devices: bool,
}

impl DryRun {
    /// Of a rank that is about to train.
    pub fn of_rank(Rank { layout, mesh, .. }: &Rank, inputs: &Inputs) -> Self {
        let mut layout = layout.clone();
        if mesh.transport() == "nccl" {
            layout.extra_in_flight = 0;
        }
        let mut settings = inputs.settings.clone();
        settings.seq_len = inputs.data.training.dataset().max_len();
        Self {
            model: inputs.source.config.clone(),
            is_bf16: inputs.source.is_bf16,
            gguf: inputs.source.gguf().cloned(),
            settings,
            layout,
            mean_tokens: None,
            rank: Some(mesh.rank()),
            footprint: mesh.device().footprint(),
            unlike_devices: mesh.world().has_unlike_devices(),
        }
    }

    /// The same run on another of its ranks.
    pub fn on_rank(&self, rank: usize, hardware: &Hardware) -> Self {
        Self { rank: Some(rank), footprint: hardware.ranks[rank].footprint, ..self.clone() }
    }

    /// A step of one sample on the first rank of `layout`.
    pub fn of_one_sample(&self, layout: Layout) -> Self {
        let mut single = Self { layout, rank: None, unlike_devices: false, ..self.clone() };
        let config = &mut single.settings.config;
        (config.batch_size, config.micro_batch_size, config.shares) = (1, None, Vec::new());
        single
    }

    pub fn shares(&self) -> Shares {
        self.settings.shares(&self.layout)
    }

    pub fn micro_batches(&self) -> usize {
        self.settings.micro_batches(&self.layout)
    }

    /// The largest micro-batch that is allowed.
    pub fn most_samples_at_once(&self) -> usize {
        (MAX_TOKENS / self.settings.seq_len.unwrap_or(1).max(1)).max(1)
    }

    pub fn rank(&self) -> usize {
        self.rank.unwrap_or_else(|| self.layout.largest_rank(0, &self.shares()))
    }

    pub fn forecast(&self) -> Result<Forecast> {
        let traced = self.traced_rank()?;
        traced.forecast(self.trainer(&traced)?, &self.blank_data())
    }

    /// Its layout has no pipeline.
    pub fn part_costs(&self) -> Result<PartCosts> {
        let traced = self.traced_rank()?;
        traced.part_costs(self.trainer(&traced)?, &self.blank_data())
    }

    pub fn graph(&self) -> Result<Graph> {
        let (traced, data) = (self.traced_rank()?, self.blank_data());
        let mut trainer = self.trainer(&traced)?;
        let count = self.micro_batches();
        let limit = MOST_DRAWN_MICRO_BATCHES * self.layout.pp;
        if count > limit {
            return Err(Error::Input(format!(
                "a step of {count} micro-batches is past a graph's limit of \
                 {limit}; lower --batch-size, or raise --micro-batch-size"
            )));
        }
        // The first step also makes the optimizer's state.
        trainer.train_step(&data)?;
        Graph::of_step(&trainer.model().clone(), || trainer.train_step(&data).map(drop))
    }

    /// The count of the blocks that a pipeline is cut between.
    pub fn layers(&self) -> Result<usize> {
        let mesh = DeviceMesh::traced(0, [("dp", 1)])?;
        Ok(self.model.build(mesh.device())?.block_names().len())
    }

    fn traced_rank(&self) -> Result<TracedRank> {
        TracedRank::new(self.rank(), &self.layout.axes(), self.footprint, self.unlike_devices)
    }

    fn build_model(&self, device: &Device) -> Result<AnyModel> {
        let model = self.model.build(device)?;
        if self.is_bf16 {
            model.assume_bf16_file();
        }
        if let Some(gguf) = &self.gguf {
            gguf.attach(&model.layer)?;
        }
        model.adapt(self.settings.lora.as_ref())?;
        self.settings.objective.prepare(model, &self.model)
    }

    fn trainer(&self, traced: &TracedRank) -> Result<Trainer<'static>> {
        let model = self.build_model(traced.mesh.device())?;
        self.settings.check_token_limit(&self.layout, self.settings.seq_len)?;
        let mut settings = self.settings.clone();
        // A dry run touches no folder.
        settings.config.resume = false;
        Ok(settings.trainer(&traced.mesh, &self.layout, &model))
    }

    fn blank_data(&self) -> AnyDataset {
        match self.settings.seq_len {
            Some(seq_len) if self.settings.objective.is_dpo() => AnyDataset::BlankPair { seq_len },
            seq_len => AnyDataset::Blank { seq_len },
        }
    }
}
