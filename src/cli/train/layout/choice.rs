//! The layout that the flags ask for.

use super::{Layout, comma_separated, divisors};
use crate::cli::flag_values::MOST_STAGES;
use crate::cli::train::options::Options;
use crate::units::counted;
use crate::{Error, Result};

impl Layout {
    /// The ranks to start on this one of `nodes` machines. `gpus` counts its GPUs.
    pub fn local_ranks(
        options: &Options,
        nodes: usize,
        gpus: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let (given, product) = given_axes(options);
        // It counts only where `product` has no data-parallel axis.
        let with_shares = product.saturating_mul(options.shares.len());
        Ok(match (options.nproc, &options.device[..]) {
            (Some(ranks), _) => ranks,
            (None, each @ [_, _, ..]) => each.len(),
            _ if with_shares > 0
                && options.dp.or(options.fsdp).is_none()
                && with_shares.is_multiple_of(nodes) =>
            {
                with_shares / nodes
            }
            _ if !given.is_empty() && product.is_multiple_of(nodes) => product / nodes,
            _ if options.is_built_in_run() && nodes == 1 => 2,
            _ => gpus()?.max(1),
        })
    }

    /// `source` says who chose the count of `ranks`. With `--layout auto` it is any layout that the
    /// flags allow, since any axis may then take the ranks that are left.
    pub fn choose(options: &Options, ranks: usize, source: &str) -> Result<Self> {
        let sizes = divisors(ranks).filter(|_| options.layout.is_some());
        let mut filled_in = sizes.flat_map(|size| {
            let [mut piped, mut replicated, mut split] = [(); 3].map(|()| options.clone());
            piped.pp = options.stage_count().or(Some(size));
            replicated.dp.get_or_insert(size);
            split.tp.get_or_insert(size);
            [piped, replicated, split]
        });
        Self::of_flags(options, ranks, source).or_else(|error| {
            filled_in.find_map(|options| Self::of_flags(&options, ranks, source).ok()).ok_or(error)
        })
    }

    fn of_flags(options: &Options, ranks: usize, source: &str) -> Result<Self> {
        check_flags(options)?;
        let [pp, dp, tp] =
            [options.stage_count(), options.dp, options.tp].map(|size| size.unwrap_or(1));
        let layout = Self {
            pp,
            dp,
            fsdp: options.fsdp.unwrap_or(ranks / pp / dp / tp),
            tp,
            stages: if pp > 1 { options.stages.clone() } else { Vec::new() },
            extra_in_flight: options.extra_in_flight.filter(|_| pp > 1).unwrap_or(0),
            sequence_parallel: options.sequence_parallel,
            recompute: options.recompute,
            precision: options.precision.into(),
            reduce_precision: options.reduce_dtype.into(),
        };
        if layout.ranks() == ranks {
            return layout.check_shares(&options.shares).map(|()| layout);
        }
        let (flags, product) = given_axes(options);
        let needed = if options.fsdp.is_some() { "" } else { "a multiple of " };
        Err(Error::Input(format!(
            "the mesh `{}` needs {needed}{}, but {source} {ranks}; make the product of --pp, --dp, \
             --fsdp and --tp equal to the count of ranks",
            flags.join(" "),
            counted(product, "rank")
        )))
    }

    fn check_shares(&self, shares: &[usize]) -> Result<()> {
        let (listed, needed) = (shares.len(), self.data_parallel_size());
        if listed == 0 || listed == needed && shares.iter().any(|&share| share > 0) {
            return Ok(());
        }
        Err(Error::Input(format!(
            "--shares lists {}, and {} has {}; give one for each, not all 0",
            counted(listed, "share"),
            if self.pp > 1 { "each stage" } else { "the job" },
            counted(needed, "data-parallel rank")
        )))
    }

    /// Fails unless any `--stages` adds up to the model's `layers`.
    pub fn check_stages(options: &Options, layers: usize) -> Result<()> {
        let stages = &options.stages;
        let total: usize = stages.iter().sum();
        if stages.is_empty() || total == layers {
            return Ok(());
        }
        Err(Error::Input(format!(
            "--stages {} has {}, and the model has {layers}; make the counts add up to that, or \
             give --pp {} alone to have them chosen",
            comma_separated(stages),
            counted(total, "layer"),
            stages.len()
        )))
    }

    /// With `dp` in the place of `fsdp`, if the flags have left that choice open.
    pub fn replicated(&self, options: &Options) -> Option<Self> {
        let is_open = options.dp.or(options.fsdp).is_none() && self.fsdp > 1;
        is_open.then(|| Self { dp: self.fsdp, fsdp: 1, ..self.clone() })
    }
}

pub(super) fn check_flags(options: &Options) -> Result<()> {
    let listed = options.stages.len();
    let problem = if options.sequence_parallel && options.tp.unwrap_or(1) == 1 {
        "--sequence-parallel divides among the ranks of --tp; add --tp 2 or more".into()
    } else if listed > MOST_STAGES {
        format!("--stages lists {listed} stages; give at most {MOST_STAGES}")
    } else if let Some(pp) = options.pp.filter(|&pp| listed > 0 && pp != listed) {
        format!(
            "--stages lists {}, and --pp is {pp}; give the layers of each stage, or drop --pp",
            counted(listed, "stage")
        )
    } else {
        return Ok(());
    };
    Err(Error::Input(problem))
}

/// The mesh flags that were given, and the product of their sizes.
pub(super) fn given_axes(options: &Options) -> (Vec<String>, usize) {
    let Options { dp, fsdp, tp, stages, .. } = options;
    let (mut flags, mut product) = (Vec::new(), 1usize);
    for (axis, size) in [("pp", options.stage_count()), ("dp", *dp), ("fsdp", *fsdp), ("tp", *tp)] {
        let Some(size) = size else { continue };
        flags.push(match axis {
            "pp" if options.pp.is_none() => format!("--stages {}", comma_separated(stages)),
            _ => format!("--{axis} {size}"),
        });
        product = product.saturating_mul(size);
    }
    (flags, product)
}
