//! The mesh, stages, precision and recomputation of a run.

mod choice;
mod fitting;

use std::fmt;
use std::ops::Range;

pub(super) use self::fitting::fit_mesh;
use crate::models::AnyConfig;
use crate::train::{Precision, Shares, TrainConfig};
use crate::units::counted;

/// In ascending order.
fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub pp: usize,
    pub dp: usize,
    pub fsdp: usize,
    pub tp: usize,
    /// The layers of each stage. It is empty with no pipeline, and until a pipeline has been cut.
    pub stages: Vec<usize>,
    pub extra_in_flight: usize,
    pub sequence_parallel: bool,
    pub recompute: bool,
    pub precision: Precision,
    pub reduce_precision: Precision,
}

impl Layout {
    /// The mesh, the outermost axis first.
    pub fn axes(&self) -> [(&'static str, usize); 4] {
        [("pp", self.pp), ("dp", self.dp), ("fsdp", self.fsdp), ("tp", self.tp)]
    }

    pub fn ranks(&self) -> usize {
        self.axes().iter().fold(1, |ranks, &(_, size)| ranks.saturating_mul(size))
    }

    /// The size of `axis`, and how far apart the numbers of two neighbours along it are.
    fn size_and_stride(&self, axis: &str) -> (usize, usize) {
        let from_axis = self.axes().into_iter().skip_while(|&(name, _)| name != axis);
        let mut sizes = from_axis.map(|(_, size)| size);
        (sizes.next().unwrap_or(1), sizes.product())
    }

    fn place_along(&self, axis: &str, rank: usize) -> usize {
        let (size, stride) = self.size_and_stride(axis);
        rank / stride % size
    }

    /// The rank that is so many `steps` after `rank` in its ring along `axis`.
    pub fn rank_along(&self, axis: &str, rank: usize, steps: usize) -> usize {
        let ((size, stride), place) = (self.size_and_stride(axis), self.place_along(axis, rank));
        rank - place * stride + (place + steps) % size * stride
    }

    pub fn stage_of(&self, rank: usize) -> usize {
        self.place_along("pp", rank)
    }

    pub fn ranks_of_stage(&self, stage: usize) -> Range<usize> {
        self.rank_along("pp", 0, stage)..self.rank_along("pp", 0, stage) + self.ranks() / self.pp
    }

    /// The distinct groups of several ranks that a rank is in, the whole job included.
    pub fn groups(&self) -> usize {
        let axes = self.axes().iter().filter(|&&(_, size)| size > 1).count();
        axes + usize::from(axes > 1)
    }

    /// The count of ranks that work on different data.
    pub fn data_parallel_size(&self) -> usize {
        self.dp * self.fsdp
    }

    /// Which share of the batch `rank` works on.
    pub fn data_parallel_rank(&self, rank: usize) -> usize {
        self.place_along("dp", rank) * self.fsdp + self.place_along("fsdp", rank)
    }

    /// The first rank of `stage` with the most samples. Cuts give it the largest pieces too.
    pub fn largest_rank(&self, stage: usize, shares: &Shares) -> usize {
        let share = shares.index_of_largest();
        let places = [("pp", stage), ("dp", share / self.fsdp), ("fsdp", share % self.fsdp)];
        places.into_iter().fold(0, |rank, (axis, place)| self.rank_along(axis, rank, place))
    }

    /// [`stages`](Self::stages), also where a model of so many `layers` has no pipeline.
    pub fn layers_by_stage(&self, layers: usize) -> Vec<usize> {
        match self.stages.is_empty() {
            true => crate::tensor::chunk_sizes(layers, self.pp),
            false => self.stages.clone(),
        }
    }

    pub fn with_stages(&self, stages: Vec<usize>, extra_in_flight: usize) -> Self {
        let stages = if self.pp > 1 { stages } else { Vec::new() };
        Self { stages, extra_in_flight, ..self.clone() }
    }

    /// Every mesh of so many `ranks`, with and without recomputation, and with its stages not yet
    /// cut. Sequence parallelism only ever helps.
    pub fn alternatives(&self, ranks: usize) -> Vec<Self> {
        let mut all = Vec::new();
        for pp in divisors(ranks) {
            for tp in divisors(ranks / pp) {
                for fsdp in divisors(ranks / pp / tp) {
                    let (dp, sequence_parallel) = (ranks / pp / tp / fsdp, tp > 1);
                    let mesh = Self { pp, dp, fsdp, tp, sequence_parallel, ..self.alone() };
                    all.extend([false, true].map(|recompute| Self { recompute, ..mesh.clone() }));
                }
            }
        }
        all
    }

    /// On one rank, with no recomputation.
    pub fn alone(&self) -> Self {
        Self {
            pp: 1,
            dp: 1,
            fsdp: 1,
            tp: 1,
            stages: Vec::new(),
            extra_in_flight: 0,
            sequence_parallel: false,
            recompute: false,
            ..*self
        }
    }

    /// The flags that choose it, when they follow the flags that chose `given`.
    pub fn flags(&self, given: &Self) -> String {
        let has_pipeline = self.pp > 1 || given.pp > 1;
        let axes = self.axes().into_iter().filter(|&(axis, _)| axis != "pp" || has_pipeline);
        let mut flags = Vec::from_iter(axes.map(|(axis, size)| format!("--{axis} {size}")));
        if !self.stages.is_empty() || !given.stages.is_empty() {
            let stages = self.layers_by_stage(given.stages.iter().sum());
            flags.push(format!("--stages {}", comma_separated(&stages)));
        }
        if self.extra_in_flight > 0 || given.extra_in_flight > 0 {
            flags.push(format!("--extra-in-flight {}", self.extra_in_flight));
        }
        for (name, is_on, was_on) in [
            ("sequence-parallel", self.sequence_parallel, given.sequence_parallel),
            ("recompute", self.recompute, given.recompute),
        ] {
            flags.extend(
                (is_on || was_on).then(|| format!("--{}{name}", if is_on { "" } else { "no-" })),
            );
        }
        flags.join(" ")
    }

    /// Gradients that do not travel are not rounded.
    fn reduces_in_bf16(&self) -> bool {
        self.reduce_precision == Precision::Bf16 && self.data_parallel_size() > 1
    }

    /// What a user may not expect of it with this model.
    pub fn warning_for(&self, config: &AnyConfig) -> Option<String> {
        let groups = config.key_value_heads()?;
        (!groups.is_multiple_of(self.tp)).then(|| {
            let heads = counted(groups, "key-value head");
            format!(
                "warning: --tp {} does not divide the {heads}, so some ranks will wait",
                self.tp
            )
        })
    }

    /// `config` with this layout's settings. The mesh says the rest.
    pub fn applied_to(&self, config: &TrainConfig) -> TrainConfig {
        let Self { precision, reduce_precision, recompute, stages, extra_in_flight, .. } =
            self.clone();
        TrainConfig {
            precision,
            reduce_precision,
            recompute,
            stages,
            extra_in_flight,
            ..config.clone()
        }
    }

    fn describe_pipeline(&self) -> String {
        let mut text = format!("{} pipeline stages", self.pp);
        if !self.stages.is_empty() {
            let counts = Vec::from_iter(self.stages.iter().map(usize::to_string));
            text += &format!(" of {} layers", counts.join(" + "));
        }
        if self.extra_in_flight > 0 {
            text += &format!(" ({} extra in flight)", self.extra_in_flight);
        }
        text
    }
}

/// As a flag takes a list.
pub(super) fn comma_separated(numbers: &[usize]) -> String {
    Vec::from_iter(numbers.iter().map(usize::to_string)).join(",")
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pp, dp, fsdp, tp, .. } = *self;
        let data = match (dp, fsdp) {
            (_, 1) => "DDP".into(),
            (1, _) => "FSDP".into(),
            _ => format!("HSDP ({dp} copies in {fsdp} shards)"),
        };
        let parts = [
            (pp > 1, self.describe_pipeline()),
            (self.data_parallel_size() > 1, data),
            (tp > 1, format!("{tp}-way tensor parallelism")),
            (tp > 1 && self.sequence_parallel, "sequence parallelism".into()),
            (self.recompute, "recomputation".into()),
            (self.precision == Precision::Bf16, "bf16".into()),
            (self.reduces_in_bf16(), "gradients summed in bf16".into()),
        ];
        let parts =
            Vec::from_iter(parts.into_iter().filter_map(|(used, words)| used.then_some(words)));
        let with = if parts.is_empty() { "" } else { " with " };
        write!(f, "{}{with}{}", counted(self.ranks(), "rank"), parts.join(", "))
    }
}
