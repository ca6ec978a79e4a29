//! What one sample takes of each part of the model, from which every layout's costs follow.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::dry_run::DryRun;
use super::hardware::{PartSeconds, Speed};
use crate::Result;
use crate::cli::train::layout::Layout;
use crate::train::{Boundary, PartCost, PartCosts, Weights};
use crate::workers::in_parallel;

pub(super) const MOST_THREADS: usize = 8;

/// The settings of a layout that change what a part does on a rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Variant {
    tp: usize,
    sequence_parallel: bool,
    recompute: bool,
}

impl Variant {
    const WHOLE: Self = Self { tp: 1, sequence_parallel: false, recompute: false };

    fn of(&Layout { tp, sequence_parallel, recompute, .. }: &Layout) -> Self {
        Self { tp, sequence_parallel, recompute }
    }

    fn keeping_activations(self) -> Self {
        Self { recompute: false, ..self }
    }
}

/// The workloads of some layouts of one run.
pub(super) struct Workloads(BTreeMap<Variant, Workload>);

impl Workloads {
    pub fn trace<'a>(given: &DryRun, layouts: impl Iterator<Item = &'a Layout>) -> Result<Self> {
        let used = BTreeSet::from_iter(layouts.map(Variant::of));
        let related = |&variant: &Variant| [variant, variant.keeping_activations(), Variant::WHOLE];
        let needed = Vec::from_iter(BTreeSet::from_iter(used.iter().flat_map(related)));
        let traced = in_parallel(&needed, MOST_THREADS, |variant| {
            let Variant { tp, sequence_parallel, recompute } = *variant;
            let mut layout = given.layout.alone();
            (layout.tp, layout.sequence_parallel, layout.recompute) =
                (tp, sequence_parallel, recompute);
            given.of_one_sample(layout).part_costs()
        })?;
        let costs = BTreeMap::from_iter(needed.into_iter().zip(traced));
        let workload = |variant: Variant| {
            let [own, keeping, whole] = related(&variant).map(|variant| &costs[&variant]);
            (variant, Workload::new(given, own, keeping, whole))
        };
        Ok(Self(used.into_iter().map(workload).collect()))
    }

    pub fn of(&self, layout: &Layout) -> &Workload {
        &self.0[&Variant::of(layout)]
    }
}

/// The work of a stage on one sample of the longest length, for the first rank of a `tp` group.
#[derive(Clone, Copy, Default)]
pub(super) struct StageWork {
    pub cost: PartCost,
    /// The parameters outside the blocks, which FSDP gathers as one unit.
    pub outer: Weights,
    /// The parameters of the largest block.
    pub largest_block: Weights,
    /// The activations of the block that backward is recomputing.
    pub recomputing_bytes: f64,
    /// Its blocks' arithmetic, in average blocks of the unsharded model.
    blocks: f64,
    /// The arithmetic that backward does again, in the same unit.
    recomputed_blocks: f64,
    /// Its share of the output layer.
    output: f64,
}

pub(super) struct Workload {
    costs: PartCosts,
    /// Each block as a stage of its own.
    blocks: Vec<StageWork>,
    /// This rank's share of the output layer's arithmetic.
    output_share: f64,
    /// The mean length of a sample over the longest.
    pub fill: f64,
    mean_tokens: f64,
}

impl Workload {
    /// `keeping` is `own` without recomputation, and `whole` is also without tensor parallelism.
    fn new(given: &DryRun, own: &PartCosts, keeping: &PartCosts, whole: &PartCosts) -> Self {
        let all_flops: f64 = whole.blocks.iter().map(|block| block.forward.flops).sum();
        let mean_flops = (all_flops / whole.blocks.len().max(1) as f64).max(1.0);
        let block = |(&cost, keeping): (&PartCost, &PartCost)| StageWork {
            cost,
            largest_block: cost.weights,
            recomputing_bytes: (keeping.kept_bytes - cost.kept_bytes).max(0.0),
            blocks: cost.forward.flops / mean_flops,
            recomputed_blocks: (cost.backward.flops - keeping.backward.flops) / mean_flops,
            ..StageWork::default()
        };
        let longest = given.settings.seq_len.unwrap_or(1) as f64;
        let mean_tokens = given.mean_tokens.unwrap_or(longest);
        Self {
            blocks: own.blocks.iter().zip(&keeping.blocks).map(block).collect(),
            output_share: own.output.forward.flops / whole.output.forward.flops.max(1.0),
            costs: own.clone(),
            fill: mean_tokens / longest,
            mean_tokens,
        }
    }

    pub fn layers(&self) -> usize {
        self.blocks.len()
    }

    /// What enters the layer of this number, or else the output layer.
    pub fn boundary(&self, layer: usize) -> Boundary {
        self.costs.boundaries[layer]
    }

    /// The parameters that the first and the last stage both hold.
    pub fn tied(&self) -> Weights {
        self.costs.tied
    }

    /// The work of `stage`, of so many `stages`, if it has these `layers`.
    pub fn stage(&self, stage: usize, stages: usize, layers: Range<usize>) -> StageWork {
        let PartCosts { input, output, tied, .. } = self.costs;
        let is_last = stage + 1 == stages;
        let mut cost = if stage == 0 { input } else { PartCost::default() };
        if is_last {
            cost = cost + output;
        }
        if stages == 1 {
            cost.weights.stored_bytes -= tied.stored_bytes;
            cost.weights.gathered_bytes -= tied.gathered_bytes;
            cost.weights.trained -= tied.trained;
        }
        let output = if is_last { self.output_share } else { 0.0 };
        let ends = StageWork { cost, outer: cost.weights, output, ..StageWork::default() };
        layers.fold(ends, |work, layer| self.with_layer(work, layer))
    }

    pub fn with_layer(&self, work: StageWork, layer: usize) -> StageWork {
        let block = &self.blocks[layer];
        let is_larger = block.largest_block.gathered_bytes > work.largest_block.gathered_bytes;
        StageWork {
            cost: work.cost + block.cost,
            largest_block: if is_larger { block.largest_block } else { work.largest_block },
            recomputing_bytes: work.recomputing_bytes.max(block.recomputing_bytes),
            blocks: work.blocks + block.blocks,
            recomputed_blocks: work.recomputed_blocks + block.recomputed_blocks,
            ..work
        }
    }

    /// The seconds of arithmetic in the forward and the backward pass of a micro-batch of `samples`.
    pub fn pass_seconds(&self, work: &StageWork, speed: &Speed, samples: f64) -> [f64; 2] {
        match speed {
            Speed::Flops(rate) => [work.cost.forward, work.cost.backward]
                .map(|pass| pass.flops * samples * self.fill / rate),
            Speed::Measured(measured) => {
                let seconds = |part: PartSeconds| {
                    [part.forward, part.backward]
                        .map(|pass| pass.for_tokens(samples * self.mean_tokens))
                };
                let (block, output) = (seconds(measured.block), seconds(measured.output));
                let [forward, backward] =
                    [0, 1].map(|pass| work.blocks * block[pass] + work.output * output[pass]);
                [forward, backward + work.recomputed_blocks * block[0]]
            }
        }
    }
}
