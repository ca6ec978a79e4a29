//! The mesh that the flags ask for, and how the model is spread over it.

use std::fmt;

use super::Options;
use crate::console::counted;
use crate::launch::Backend;
use crate::models::Llama;
use crate::nn::Layer;
use crate::parallel::{DataParallel, Ddp, DeviceMesh, Fsdp};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    dp: usize,
    fsdp: usize,
}

impl Layout {
    /// `launched` is the count of ranks that a launcher started, if one did.
    pub fn choose(options: &Options, launched: Option<usize>) -> Result<Self> {
        let given: Vec<(&str, usize)> = [("--dp", options.dp), ("--fsdp", options.fsdp)]
            .into_iter()
            .filter_map(|(flag, size)| Some((flag, size?)))
            .collect();
        let product = given.iter().fold(1usize, |product, (_, size)| product.saturating_mul(*size));
        let ranks = match launched.or(options.nproc) {
            Some(ranks) => ranks,
            None if !given.is_empty() => product,
            None if options.is_built_in_run() => 2,
            None => Backend::choose(options.device)?.gpus().max(1),
        };
        let dp = options.dp.unwrap_or(1);
        let layout = Self { dp, fsdp: options.fsdp.unwrap_or(ranks / dp) };
        if layout.ranks() == ranks {
            return Ok(layout);
        }
        let flags: Vec<_> = given.iter().map(|(flag, size)| format!("{flag} {size}")).collect();
        let needed = if options.fsdp.is_some() { "" } else { "a multiple of " };
        let source = if launched.is_some() { "the launcher started" } else { "--nproc is" };
        Err(Error::Input(format!(
            "the mesh `{}` needs {needed}{}, but {source} {ranks}; make the product of --dp and \
             --fsdp equal to the count of ranks",
            flags.join(" "),
            counted(product, "rank")
        )))
    }

    pub fn ranks(self) -> usize {
        self.dp.saturating_mul(self.fsdp)
    }

    pub fn axes(self) -> [(&'static str, usize); 2] {
        [("dp", self.dp), ("fsdp", self.fsdp)]
    }

    /// Whether gradients can wait for the last micro-batch at no cost in memory.
    pub fn holds_whole_gradients(self) -> bool {
        self.fsdp == 1
    }

    /// Gradients are summed, since each rank divides its loss by the whole batch's targets.
    pub fn apply(self, mesh: &DeviceMesh, model: &Layer<Llama>) -> Result<DataParallel> {
        let (dp, fsdp) = (mesh.axis("dp")?, mesh.axis("fsdp")?);
        if self.fsdp == 1 {
            return Ddp::new(dp).sum_gradients().apply(model);
        }
        Fsdp::new(fsdp).replicate(dp).unit(Llama::BLOCKS).sum_gradients().apply(model)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&counted(self.ranks(), "rank"))?;
        match (self.dp, self.fsdp) {
            (1, 1) => Ok(()),
            (_, 1) => f.write_str(" with DDP"),
            (1, _) => f.write_str(" with FSDP"),
            (dp, fsdp) => write!(f, " with HSDP ({dp} copies in {fsdp} shards)"),
        }
    }
}
