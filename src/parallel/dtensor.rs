//! A tensor spread over ranks.

use std::fmt;

use super::agreement::check_same_across;
use super::distribution::{Distribution, Spread};
use super::redistribute::{redistributed, with_summed_gradient};
use super::{Axis, Placement};
use crate::error::ensure;
use crate::nn::{Param, Region};
use crate::tensor::Dims;
use crate::{DType, Result, Tensor};

/// A global tensor, as this rank's local tensor and a [`Placement`] along each axis of a mesh.
///
/// Along an axis that it has not been placed on, it is replicated. Where two axes shard one
/// dimension, the one placed later cuts the pieces that the earlier one left. That of a
/// [pipeline](super::Pipeline)'s parameter is empty on the stages that do not hold it.
#[derive(Clone)]
pub struct DTensor {
    local: Tensor,
    distribution: Distribution,
}

impl DTensor {
    pub(super) fn new(local: Tensor, distribution: Distribution) -> Self {
        Self { local, distribution }
    }

    /// A tensor of which every rank already holds the same values.
    pub fn replicated(local: &Tensor) -> Self {
        Self::new(local.clone(), Distribution::replicated(local.shape()))
    }

    /// The values of the first rank along each axis of `placements`, placed as those say. Every
    /// rank passes a `whole` of that shape, and each gets the whole gradient.
    pub fn distribute(whole: &Tensor, placements: &[(&Axis, Placement)]) -> Result<Self> {
        let axes: Vec<Axis> = placements.iter().map(|&(axis, _)| axis.clone()).collect();
        check_same_across(&axes, "tensor", &[format!("{whole:?}")])?;
        let first =
            axes.iter().try_fold(whole.detach(), |local, axis| axis.broadcast(&local, 0))?;
        let first =
            first.with_gradient("distribute", &[whole], |dy, inputs| inputs.add(0, || Ok(dy)));
        check_distinct("distribute", placements)?;
        placements
            .iter()
            .try_fold(Self::replicated(&first), |tensor, &(axis, to)| tensor.redistribute(axis, to))
    }

    /// A tensor of global `shape`, of which `local` is what `placements` give this rank.
    pub fn from_local(
        local: &Tensor,
        shape: &[usize],
        placements: &[(&Axis, Placement)],
    ) -> Result<Self> {
        let mut distribution = Distribution::replicated(shape);
        check_distinct("from_local", placements)?;
        placements.iter().try_for_each(|&(axis, placement)| distribution.push(axis, placement))?;
        let expected = distribution.local_shape();
        ensure!(
            local.shape() == &expected[..],
            "from_local",
            "this rank's part of shape {shape:?} under {placements:?} is {expected:?}, not {local:?}"
        );
        Ok(Self::new(local.clone(), distribution))
    }

    /// A parameter's stored value, placed as its layout stores it. It has no gradient.
    pub fn from_param(param: &Param) -> Result<Self> {
        Ok(Self::new(param.local_value()?, Distribution::of(param)))
    }

    /// `local`, which is shaped like the box of `param` that this rank stores.
    pub(crate) fn laid_out_like(param: &Param, local: Tensor) -> Self {
        Self::new(local, Distribution::of(param))
    }

    /// This tensor's values, as f32, in the box that `param` stores on this rank. Every rank calls it.
    pub(crate) fn box_stored_by(&self, param: &Param) -> Result<Tensor> {
        let at_home = self.local.device() == param.device();
        ensure!(at_home, "state", "{self:?} is not on the device of {param:?}");
        if self.distribution == Distribution::of(param) {
            return self.local.detach().to_dtype(DType::F32)?.contiguous();
        }
        param.region().of(&self.full()?.detach())?.copied_as(DType::F32)
    }

    /// The box of the global tensor that this rank holds.
    pub(crate) fn region(&self) -> Region {
        let mut region = Region::whole(self.shape());
        for (axis, cut) in self.distribution.cuts() {
            let (dim, start, len) = cut.piece(axis.rank());
            (region.offset[dim], region.size[dim]) = (region.offset[dim] + start, len);
        }
        if self.distribution.holders.as_ref().is_some_and(|holders| !holders.include_this_rank()) {
            (region.offset[0], region.size[0]) = (0, 0);
        }
        region
    }

    /// The same, with every stage of its pipeline holding it. Every rank calls it.
    fn on_every_stage(&self) -> Result<Self> {
        let mut distribution = self.distribution.clone();
        let local = match distribution.holders.take() {
            Some(holders) => holders.broadcast(&self.local, &distribution.local_shape())?,
            None => self.local.clone(),
        };
        Ok(Self::new(local, distribution))
    }

    /// Replicated wherever it is partial, and with no gradient. Every rank calls it.
    pub(crate) fn summed(&self) -> Result<Self> {
        let plain = Self::new(self.local.detach(), self.distribution.clone());
        let mut partial =
            self.distribution.spreads.iter().filter(|(_, spread)| *spread == Spread::Partial);
        partial.try_fold(plain, |tensor, (axis, _)| tensor.redistribute(axis, Placement::Replicate))
    }

    /// A tensor laid out like this one, whose [`region`](Self::region) has the global `values`.
    pub(crate) fn with_values(&self, values: Tensor) -> Result<Self> {
        // Of the terms of a sum, the first takes it all.
        let mut spreads = self.distribution.spreads.iter();
        if spreads.any(|(axis, spread)| *spread == Spread::Partial && axis.rank() > 0) {
            values.write_constant(0.0)?;
        }
        Ok(Self::new(values, self.distribution.clone()))
    }

    /// The placements as text, such as `tp: Shard(0), dp: Shard(0)`.
    pub(crate) fn placements(&self) -> String {
        let Distribution { spreads, holders, .. } = &self.distribution;
        let stages = holders.iter().map(|held| format!("{}: {:?}", held.axis.name(), held.stages));
        let others = spreads
            .iter()
            .map(|(axis, spread)| format!("{}: {:?}", axis.name(), spread.placement()));
        Vec::from_iter(stages.chain(others)).join(", ")
    }

    /// The global shape.
    pub fn shape(&self) -> &[usize] {
        &self.distribution.shape
    }

    /// How it is placed along `axis`.
    pub fn placement(&self, axis: &Axis) -> Placement {
        self.distribution.along(axis).placement()
    }

    /// This rank's tensor, for work that the ranks along each replicated axis all repeat.
    pub fn to_local(&self) -> Tensor {
        self.local.clone()
    }

    /// This rank's tensor, for work that differs between the ranks along the replicated axes
    /// `differing`, as with different data. Backward sums the ranks' gradients along those.
    pub fn to_local_with_partial_gradient(&self, differing: &[&Axis]) -> Result<Tensor> {
        differing.iter().enumerate().try_fold(self.local.clone(), |local, (index, &axis)| {
            let replicated = self.placement(axis) == Placement::Replicate;
            ensure!(replicated, "to_local", "{self:?} is not replicated along {}", axis.name());
            let placed = self.distribution.spreads.iter().map(|(other, _)| other);
            let mut others = placed.chain(differing[..index].iter().copied());
            others.try_for_each(|other| other.check_crosses("to_local", axis))?;
            Ok(with_summed_gradient(&local, axis))
        })
    }

    /// Runs `function`, such as a module's `forward`, on the local tensor, and places the result
    /// alike. Along each axis it is replicated or sharded on dimension 0, the samples.
    ///
    /// Plain parameters count as replicated. Along an axis that shards the samples, their
    /// gradients are only this rank's, unless [`Ddp`](super::Ddp) or [`Fsdp`](super::Fsdp) wraps them.
    pub fn map_local(&self, function: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let spreads = self.distribution.spreads.clone();
        let by_sample = spreads.iter().all(|(_, spread)| spread.placement() == Placement::Shard(0));
        ensure!(
            by_sample,
            "map_local",
            "{self:?} is neither replicated nor sharded on dimension 0"
        );
        let input = self.on_every_stage()?.local;
        let local = function(&input)?;
        let mut shape = Dims::from(local.shape());
        if !spreads.is_empty() {
            let keeps_samples = shape.first() == input.shape().first();
            ensure!(keeps_samples, "map_local", "{local:?} has other samples than {input:?}");
            shape[0] = self.shape()[0];
        }
        Ok(Self::new(local, Distribution { shape, spreads, holders: None }))
    }

    /// The same global tensor, placed as `to` along `axis`. Gradients flow through it.
    ///
    /// Every rank of the mesh calls it.
    pub fn redistribute(&self, axis: &Axis, to: Placement) -> Result<Self> {
        if self.distribution.holders.is_some() {
            return self.on_every_stage()?.redistribute(axis, to);
        }
        let from = self.distribution.along(axis);
        if from.placement() == to {
            return Ok(self.clone());
        }
        // A later cut of the same dimension depends on this one, so it is undone and made again.
        let later = self.distribution.cuts().skip_while(|&(placed, _)| placed != axis).skip(1);
        if let Spread::Shard(cut) = from
            && let Some((inner, _)) = later.filter(|(_, other)| other.dim == cut.dim).last()
        {
            let whole = self.redistribute(inner, Placement::Replicate)?;
            return whole.redistribute(axis, to)?.redistribute(inner, Placement::Shard(cut.dim));
        }
        let mut distribution = self.distribution.clone();
        distribution.spreads.retain(|(placed, _)| placed != axis);
        distribution.push(axis, to)?;
        let local = redistributed(&self.local, axis, from, distribution.along(axis))?;
        Ok(Self::new(local, distribution))
    }

    /// The whole tensor, on every rank. Every rank of the mesh calls it.
    pub fn full(&self) -> Result<Tensor> {
        let mut axes = self.distribution.spreads.iter().rev().map(|(axis, _)| axis);
        let whole = axes.try_fold(self.on_every_stage()?, |x, axis| {
            x.redistribute(axis, Placement::Replicate)
        })?;
        Ok(whole.local)
    }
}

fn check_distinct(operation: &'static str, placements: &[(&Axis, Placement)]) -> Result<()> {
    for (index, &(axis, _)) in placements.iter().enumerate() {
        let repeated = placements[..index].iter().any(|&(earlier, _)| earlier == axis);
        ensure!(!repeated, operation, "axis {} has two placements", axis.name());
    }
    Ok(())
}

impl fmt::Debug for DTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (dtype, shape, placements) = (self.local.dtype(), self.shape(), self.placements());
        let comma = if placements.is_empty() { "" } else { ", " };
        write!(f, "DTensor({dtype}, {shape:?}{comma}{placements})")
    }
}
