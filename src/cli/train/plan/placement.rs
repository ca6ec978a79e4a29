//! Which devices and links each stage of a mesh gets.

use super::hardware::{Hardware, Link, RankHardware};
use crate::cli::train::layout::Layout;
use crate::train::Shares;

/// A rank, which also stands for the like ranks that follow it in its stage.
#[derive(Clone, Copy)]
pub(super) struct Worker {
    pub rank: usize,
    pub hardware: RankHardware,
    pub samples: usize,
}

#[derive(Clone)]
pub(super) struct StagePlacement {
    pub workers: Vec<Worker>,
    pub dp: Link,
    pub fsdp: Link,
    pub tp: Link,
    pub to_next: Link,
    pub to_previous: Link,
}

#[derive(Clone)]
pub(super) struct Placement {
    pub stages: Vec<StagePlacement>,
    pub largest_share: usize,
}

impl Placement {
    /// The stages form a ring here, since the first and the last exchange a tied weight's gradient.
    pub fn new(layout: &Layout, shares: &Shares, hardware: &Hardware) -> Self {
        let stage = |stage: usize| {
            let ranks = layout.ranks_of_stage(stage);
            let mut workers = Vec::<Worker>::new();
            for rank in ranks.clone() {
                let samples = shares.samples_of(layout.data_parallel_rank(rank));
                let worker = Worker { rank, hardware: hardware.ranks[rank], samples };
                if !workers.last().is_some_and(|last| last.is_like(&worker)) {
                    workers.push(worker);
                }
            }
            let link = |axis: &str, steps: usize| {
                let pair = |rank| (rank, layout.rank_along(axis, rank, steps));
                hardware.slowest_link(axis, ranks.clone().map(pair))
            };
            let [dp, fsdp, tp, to_next] = ["dp", "fsdp", "tp", "pp"].map(|axis| link(axis, 1));
            StagePlacement {
                workers,
                dp,
                fsdp,
                tp,
                to_next,
                to_previous: link("pp", layout.pp - 1),
            }
        };
        Self { stages: (0..layout.pp).map(stage).collect(), largest_share: shares.largest() }
    }

    pub fn with_instant_links(&self) -> Self {
        let mut free = self.clone();
        for stage in &mut free.stages {
            [stage.dp, stage.fsdp, stage.tp, stage.to_next, stage.to_previous] = [Link::INSTANT; 5];
        }
        free
    }
}

impl Worker {
    fn is_like(&self, other: &Self) -> bool {
        let elsewhere = RankHardware { machine: self.hardware.machine, ..other.hardware };
        self.samples == other.samples && self.hardware == elsewhere
    }
}
