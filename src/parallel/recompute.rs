//! Activation recomputation, also called gradient checkpointing.

use std::cell::Cell;
use std::rc::Rc;

use super::Axis;
use super::distribution::{Distribution, Spread};
use super::redistribute::moved;
use super::selection::Selector;
use crate::error::ensure;
use crate::nn::{Entry, Layer, Module, Param};
use crate::tensor::KeptInput;
use crate::{Result, Tensor};

/// Gradient checkpointing, which trades time for memory: a chosen layer keeps only its input for
/// backward, which then runs its `forward` again. The gradients have the same bits, dropout included.
///
/// The second run has the first one's [`Context`](crate::nn::Context). If it computes other values
/// all the same, since something else that it reads has changed, backward fails and says so.
///
/// Apply it before [`Fsdp`](super::Fsdp), which then makes no unit inside a recomputed layer.
#[derive(Clone, Debug, Default)]
pub struct Recompute {
    selectors: Vec<Selector>,
    reshard: Option<Axis>,
    is_pure: bool,
}

impl Recompute {
    /// Unless layers are chosen, it applies to the model as a whole.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses each layer named by `pattern`, as [`Fsdp::unit`](super::Fsdp::unit) does.
    #[must_use]
    pub fn layer(mut self, pattern: &str) -> Self {
        self.selectors.push(Selector::Name(pattern.to_owned()));
        self
    }

    /// Keeps only this rank's part of the samples of each input, or of the positions if the batch
    /// is one row, and gathers it again for backward. The ranks along `axis` have the same inputs, unless a
    /// [`Style`](super::Style) has sharded them already. The first call checks that.
    #[must_use]
    pub fn reshard_inputs(self, axis: Axis) -> Self {
        Self { reshard: Some(axis), ..self }
    }

    /// Promises that the chosen layers read only their input, their parameters and the context, and
    /// pass every error on with `?`. The two runs' values are then not compared, which saves a wait
    /// for the device, and the second ends before its last product. The blocks of the library's
    /// language models are always taken for pure.
    #[must_use]
    pub fn assume_pure(self) -> Self {
        Self { is_pure: true, ..self }
    }

    /// Marks the layers of `model`.
    pub fn apply<M: Module + ?Sized>(&self, model: &Layer<M>) -> Result<()> {
        let model = model.erased();
        self.selectors.iter().try_for_each(|selector| selector.check_used("Recompute", &model))?;
        let wrapped = model.parameters().iter().any(Param::has_handle);
        ensure!(!wrapped, "Recompute", "the model is already wrapped; apply it before Ddp or Fsdp");
        let mark = |layer: &Layer| {
            let reshard = self.reshard.clone().filter(|axis| axis.size() > 1);
            let keeper = RecomputeInput { reshard, checked: Cell::new(false) };
            layer.set_recomputed(Rc::new(move |input| keeper.keep(input)));
            if self.is_pure {
                layer.assume_pure();
            }
        };
        if self.selectors.is_empty() {
            mark(&model);
        }
        model.walk("", &mut |name, entry| match entry {
            Entry::Layer(layer)
                if self.selectors.iter().any(|selector| selector.matches(name, layer)) =>
            {
                mark(layer)
            }
            _ => {}
        });
        Ok(())
    }
}

/// Keeps one layer's inputs.
struct RecomputeInput {
    reshard: Option<Axis>,
    checked: Cell<bool>,
}

impl RecomputeInput {
    fn keep(&self, input: &Tensor) -> Result<KeptInput> {
        let is_whole = input.piece().is_none() && input.ndim() > 0;
        let Some(axis) = self.reshard.clone().filter(|_| is_whole) else {
            let saved = input.save();
            return Ok(Box::new(move || saved.get()));
        };
        if !self.checked.get() && input.shape()[0] > 0 && input.device().holds_values() {
            check_replicated(input, &axis)?;
            self.checked.set(true);
        }
        let dim = usize::from(matches!(input.shape(), [1, _, _, ..]));
        let shard = Spread::Shard(Distribution::replicated(input.shape()).even_cut(&axis, dim)?);
        let saved = moved(input.detach(), &axis, &Spread::Replicate, &shard)?.save();
        Ok(Box::new(move || moved(saved.get()?, &axis, &shard, &Spread::Replicate)))
    }
}

/// Splicing unlike inputs would give wrong gradients. Once is enough to find a wrong layout.
fn check_replicated(input: &Tensor, axis: &Axis) -> Result<()> {
    let local_sum: f64 = input.to_vec()?.into_iter().map(|value| f64::from(value.abs())).sum();
    let all = axis.exchange(&local_sum.to_ne_bytes())?;
    let all: Vec<f64> = all.iter().map(|bytes| bytemuck::pod_read_unaligned(bytes)).collect();
    ensure!(
        !all.iter().any(|other| (other - all[0]).abs() > 1e-5 * all[0]),
        "Recompute",
        "the ranks along {} have different inputs, {input:?} here; leave out reshard_inputs",
        axis.name()
    );
    Ok(())
}
