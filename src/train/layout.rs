//! The mesh that the flags ask for, and how the model is spread over it.

use std::fmt;

use super::Options;
use super::options::Precision;
use crate::console::counted;
use crate::launch::Backend;
use crate::models::Llama;
use crate::nn::Layer;
use crate::parallel::{
    DataParallel, Ddp, DeviceMesh, Fsdp, MixedPrecision, Recompute, parallelize,
};
use crate::{DType, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    dp: usize,
    fsdp: usize,
    tp: usize,
    sequence_parallel: bool,
    recompute: bool,
    precision: Precision,
}

impl Layout {
    /// `launched` is the count of ranks that a launcher started, if one did.
    pub fn choose(options: &Options, launched: Option<usize>) -> Result<Self> {
        let flags = [("--dp", options.dp), ("--fsdp", options.fsdp), ("--tp", options.tp)];
        let given: Vec<_> =
            flags.into_iter().filter_map(|(flag, size)| Some((flag, size?))).collect();
        let product = given.iter().fold(1usize, |product, (_, size)| product.saturating_mul(*size));
        let ranks = match launched.or(options.nproc) {
            Some(ranks) => ranks,
            None if !given.is_empty() => product,
            None if options.is_built_in_run() => 2,
            None => Backend::choose(options.device)?.gpus().max(1),
        };
        let &Options { sequence_parallel, recompute, precision, .. } = options;
        if sequence_parallel && options.tp.unwrap_or(1) == 1 {
            let problem = "--sequence-parallel divides among the ranks of --tp; add --tp 2 or more";
            return Err(Error::Input(problem.into()));
        }
        let (dp, tp) = (options.dp.unwrap_or(1), options.tp.unwrap_or(1));
        let fsdp = options.fsdp.unwrap_or(ranks / dp / tp);
        let layout = Self { dp, fsdp, tp, sequence_parallel, recompute, precision };
        if layout.ranks() == ranks {
            return Ok(layout);
        }
        let flags: Vec<_> = given.iter().map(|(flag, size)| format!("{flag} {size}")).collect();
        let needed = if options.fsdp.is_some() { "" } else { "a multiple of " };
        let source = if launched.is_some() { "the launcher started" } else { "--nproc is" };
        Err(Error::Input(format!(
            "the mesh `{}` needs {needed}{}, but {source} {ranks}; make the product of --dp, \
             --fsdp and --tp equal to the count of ranks",
            flags.join(" "),
            counted(product, "rank")
        )))
    }

    pub fn ranks(self) -> usize {
        self.dp.saturating_mul(self.fsdp).saturating_mul(self.tp)
    }

    pub fn axes(self) -> [(&'static str, usize); 3] {
        [("dp", self.dp), ("fsdp", self.fsdp), ("tp", self.tp)]
    }

    /// Which share of the batch `rank` works on, and the count of shares.
    pub fn share_of(self, rank: usize) -> (usize, usize) {
        (rank / self.tp, self.dp * self.fsdp)
    }

    /// Whether `rank` is the first of those that work on its share.
    pub fn leads_its_share(self, rank: usize) -> bool {
        rank.is_multiple_of(self.tp)
    }

    /// Whether gradients can wait for the last micro-batch at no cost in memory.
    pub fn holds_whole_gradients(self) -> bool {
        self.fsdp == 1
    }

    /// What a user may not expect of it with this model.
    pub fn warning_for(self, model: &Llama) -> Option<String> {
        let groups = model.config().num_key_value_heads;
        (!groups.is_multiple_of(self.tp)).then(|| {
            let heads = counted(groups, "key-value head");
            format!(
                "warning: --tp {} does not divide the {heads}, so some ranks will wait",
                self.tp
            )
        })
    }

    /// Gradients are summed, since each rank divides its loss by the whole batch's targets.
    pub fn apply(self, mesh: &DeviceMesh, model: &Layer<Llama>) -> Result<DataParallel> {
        parallelize(model, mesh.axis("tp")?, model.tp_plan(self.sequence_parallel))?;
        if self.recompute {
            Recompute::new().layer(Llama::BLOCKS).reshard_inputs(mesh.axis("tp")?).apply(model)?;
        }
        if self.precision == Precision::Bf16 {
            MixedPrecision::new(DType::BF16).apply(model)?;
        }
        let (dp, fsdp) = (mesh.axis("dp")?, mesh.axis("fsdp")?);
        if self.fsdp == 1 {
            return Ddp::new(dp).sum_gradients().apply(model);
        }
        Fsdp::new(fsdp).replicate(dp).unit(Llama::BLOCKS).sum_gradients().apply(model)
    }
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
        ];
        let others = others.into_iter().filter_map(|(used, words)| used.then_some(words));
        let parts: Vec<String> = data.into_iter().chain(others).collect();
        let with = if parts.is_empty() { "" } else { " with " };
        write!(f, "{}{with}{}", counted(self.ranks(), "rank"), parts.join(", "))
    }
}
