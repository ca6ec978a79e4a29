//! The mesh, precision and recomputation that the flags ask for.

use std::fmt;

use super::options::Options;
use crate::models::AnyConfig;
use crate::train::{Precision, Shares, TrainConfig};
use crate::units::counted;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub dp: usize,
    pub fsdp: usize,
    pub tp: usize,
    pub sequence_parallel: bool,
    recompute: bool,
    precision: Precision,
    reduce_precision: Precision,
}

impl Layout {
    /// The ranks to start on this one of `nodes` machines. `gpus` counts its GPUs.
    pub fn local_ranks(
        options: &Options,
        nodes: usize,
        gpus: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let (given, product) = given_axes(options);
        let shares = options.shares.len() * options.tp.unwrap_or(1);
        Ok(match (options.nproc, &options.device[..]) {
            (Some(ranks), _) => ranks,
            (None, each @ [_, _, ..]) => each.len(),
            _ if shares > 0
                && options.dp.or(options.fsdp).is_none()
                && shares.is_multiple_of(nodes) =>
            {
                shares / nodes
            }
            _ if !given.is_empty() && product.is_multiple_of(nodes) => product / nodes,
            _ if options.is_built_in_run() && nodes == 1 => 2,
            _ => gpus()?.max(1),
        })
    }

    /// `source` says who chose the count of `ranks`.
    pub fn choose(options: &Options, ranks: usize, source: &str) -> Result<Self> {
        let (given, product) = given_axes(options);
        let &Options { sequence_parallel, recompute, .. } = options;
        if sequence_parallel && options.tp.unwrap_or(1) == 1 {
            let problem = "--sequence-parallel divides among the ranks of --tp; add --tp 2 or more";
            return Err(Error::Input(problem.into()));
        }
        let (dp, tp) = (options.dp.unwrap_or(1), options.tp.unwrap_or(1));
        let fsdp = options.fsdp.unwrap_or(ranks / dp / tp);
        let layout = Self {
            dp,
            fsdp,
            tp,
            sequence_parallel,
            recompute,
            precision: options.precision.into(),
            reduce_precision: options.reduce_dtype.into(),
        };
        if layout.ranks() == ranks {
            return layout.check_shares(&options.shares).map(|()| layout);
        }
        let flags: Vec<_> = given.iter().map(|(flag, size)| format!("{flag} {size}")).collect();
        let needed = if options.fsdp.is_some() { "" } else { "a multiple of " };
        Err(Error::Input(format!(
            "the mesh `{}` needs {needed}{}, but {source} {ranks}; make the product of --dp, \
             --fsdp and --tp equal to the count of ranks",
            flags.join(" "),
            counted(product, "rank")
        )))
    }

    fn check_shares(self, shares: &[usize]) -> Result<()> {
        let (listed, needed) = (shares.len(), self.dp * self.fsdp);
        if listed == 0 || listed == needed && shares.iter().any(|&share| share > 0) {
            return Ok(());
        }
        Err(Error::Input(format!(
            "--shares lists {}, and the job has {}; give one for each, not all 0",
            counted(listed, "share"),
            counted(needed, "data-parallel rank")
        )))
    }

    pub fn ranks(self) -> usize {
        self.dp.saturating_mul(self.fsdp).saturating_mul(self.tp)
    }

    pub fn axes(self) -> [(&'static str, usize); 3] {
        [("dp", self.dp), ("fsdp", self.fsdp), ("tp", self.tp)]
    }

    /// The distinct groups of several ranks that a rank is in, the whole job included.
    pub fn groups(self) -> usize {
        let axes = self.axes().iter().filter(|&&(_, size)| size > 1).count();
        axes + usize::from(axes > 1)
    }

    /// The count of ranks that work on different data.
    pub fn data_parallel_size(self) -> usize {
        self.dp * self.fsdp
    }

    /// Which share of the batch `rank` works on.
    pub fn data_parallel_rank(self, rank: usize) -> usize {
        rank / self.tp
    }

    /// The first of those with the most samples. Cuts give it the largest pieces too.
    pub fn largest_rank(self, shares: &Shares) -> usize {
        shares.index_of_largest() * self.tp
    }

    /// Every mesh of as many ranks, with no recomputation. Sequence parallelism only ever helps.
    pub fn alternatives(self) -> Vec<Self> {
        let divisors = |of: usize| (1..=of).filter(move |divisor| of.is_multiple_of(*divisor));
        let with_tp = |tp: usize| {
            let (rest, sequence_parallel) = (self.ranks() / tp, tp > 1);
            divisors(rest).map(move |fsdp| Self {
                dp: rest / fsdp,
                fsdp,
                tp,
                sequence_parallel,
                recompute: false,
                ..self
            })
        };
        divisors(self.ranks()).flat_map(with_tp).collect()
    }

    /// With `dp` in the place of `fsdp`, if the flags have left that choice open.
    pub fn replicated(self, options: &Options) -> Option<Self> {
        let is_open = options.dp.or(options.fsdp).is_none() && self.fsdp > 1;
        is_open.then_some(Self { dp: self.fsdp, fsdp: 1, ..self })
    }

    pub fn recomputing(self) -> Self {
        Self { recompute: true, ..self }
    }

    /// On one rank, with no recomputation.
    pub fn alone(self) -> Self {
        Self { dp: 1, fsdp: 1, tp: 1, sequence_parallel: false, recompute: false, ..self }
    }

    /// The flags that choose it, when they follow the flags that chose `given`.
    pub fn flags(self, given: Self) -> String {
        let mut flags = Vec::from(self.axes().map(|(axis, size)| format!("--{axis} {size}")));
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
    fn reduces_in_bf16(self) -> bool {
        self.reduce_precision == Precision::Bf16 && self.dp * self.fsdp > 1
    }

    /// What a user may not expect of it with this model.
    pub fn warning_for(self, config: &AnyConfig) -> Option<String> {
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
    pub fn applied_to(self, config: &TrainConfig) -> TrainConfig {
        let Self { precision, reduce_precision, recompute, .. } = self;
        TrainConfig { precision, reduce_precision, recompute, ..config.clone() }
    }
}

/// The mesh flags that were given, and the product of their sizes.
fn given_axes(options: &Options) -> (Vec<(&'static str, usize)>, usize) {
    let flags = [("--dp", options.dp), ("--fsdp", options.fsdp), ("--tp", options.tp)];
    let given: Vec<_> = flags.into_iter().filter_map(|(flag, size)| Some((flag, size?))).collect();
    let product = given.iter().fold(1usize, |product, (_, size)| product.saturating_mul(*size));
    (given, product)
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dp, fsdp, tp, .. } = *self;
        let data = match (dp, fsdp) {
            (1, 1) => None,
            (_, 1) => Some("DDP".into()),
            (1, _) => Some("FSDP".into()),
            _ => Some(format!("HSDP ({dp} copies in {fsdp} shards)")),
        };
        let others = [
            (tp > 1, format!("{tp}-way tensor parallelism")),
            (tp > 1 && self.sequence_parallel, "sequence parallelism".into()),
            (self.recompute, "recomputation".into()),
            (self.precision == Precision::Bf16, "bf16".into()),
            (self.reduces_in_bf16(), "gradients summed in bf16".into()),
        ];
        let others = others.into_iter().filter_map(|(used, words)| used.then_some(words));
        let parts: Vec<String> = data.into_iter().chain(others).collect();
        let with = if parts.is_empty() { "" } else { " with " };
        write!(f, "{}{with}{}", counted(self.ranks(), "rank"), parts.join(", "))
    }
}
