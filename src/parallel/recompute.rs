//! Activation recomputation.

use std::rc::Rc;

use super::Axis;
use super::distribution::{Distribution, Spread};
use super::redistribute::moved;
use super::selection::Selector;
use crate::nn::{Entry, Layer, Module};
use crate::tensor::KeptInput;
use crate::{Result, Tensor};

/// Trades time for memory: a chosen layer keeps only its input for backward, which then runs its
/// `forward` again. The gradients have the same bits, dropout included.
///
/// Apply it before [`Fsdp`](super::Fsdp), which then makes no unit inside a recomputed layer.
#[derive(Clone, Debug, Default)]
pub struct Recompute {
    selectors: Vec<Selector>,
    reshard: Option<Axis>,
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

    /// Chooses each layer that is an `M`.
    #[must_use]
    pub fn layer_of_type<M: Module>(mut self) -> Self {
        self.selectors.push(Selector::of_type::<M>());
        self
    }

    /// Keeps only this rank's part of the first dimension of each input, and gathers it again for
    /// backward. The ranks along `axis` have the same inputs, unless a
    /// [`Style`](super::Style) has sharded them already.
    #[must_use]
    pub fn reshard_inputs(self, axis: Axis) -> Self {
        Self { reshard: Some(axis), ..self }
    }

    /// Marks the layers of `model`.
    pub fn apply<M: Module + ?Sized>(&self, model: &Layer<M>) -> Result<()> {
        let model = model.erased();
        self.selectors.iter().try_for_each(|selector| selector.check_used("Recompute", &model))?;
        let reshard = self.reshard.clone().filter(|axis| axis.size() > 1);
        let keep = Rc::new(move |input: &Tensor| keep(input, reshard.as_ref()));
        if self.selectors.is_empty() {
            model.set_recomputed(keep.clone());
        }
        model.walk("", &mut |name, entry| match entry {
            Entry::Layer(layer) if self.selectors.iter().any(|own| own.matches(name, layer)) => {
                layer.set_recomputed(keep.clone());
            }
            _ => {}
        });
        Ok(())
    }
}

fn keep(input: &Tensor, reshard: Option<&Axis>) -> Result<KeptInput> {
    let Some(axis) = reshard.filter(|_| input.piece().is_none() && input.ndim() > 0) else {
        let saved = input.save();
        return Ok(Box::new(move || saved.get()));
    };
    let shard = Spread::Shard(Distribution::replicated(input.shape()).even_cut(axis, 0)?);
    let (saved, axis) =
        (moved(input.detach(), axis, &Spread::Replicate, &shard)?.save(), axis.clone());
    Ok(Box::new(move || moved(saved.get()?, &axis, &shard, &Spread::Replicate)))
}
