//! A tensor spread over ranks.

use std::fmt;

use super::distribution::{Distribution, Spread};
use super::redistribute::{moved, redistributed};
use super::{Axis, Placement};
use crate::error::ensure;
use crate::nn::Param;
use crate::{Result, Tensor};

/// A global tensor, as this rank's local tensor and a [`Placement`] along each axis of a mesh.
///
/// Along an axis that it has not been placed on, it is replicated. Where two axes shard one
/// dimension, the one placed later cuts the pieces that the earlier one left.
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

    /// A tensor of global `shape`, of which `local` is what `placements` give this rank.
    pub fn from_local(
        local: &Tensor,
        shape: &[usize],
        placements: &[(&Axis, Placement)],
    ) -> Result<Self> {
        let mut distribution = Distribution::replicated(shape);
        for (index, &(axis, placement)) in placements.iter().enumerate() {
            let repeated = placements[..index].iter().any(|&(earlier, _)| earlier == axis);
            ensure!(!repeated, "from_local", "axis {} has two placements", axis.name());
            distribution.push(axis, placement)?;
        }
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
            let axis = axis.clone();
            // Not detached, so that a parameter stays one that backward can gather again.
            Ok(local.clone().with_gradient("to_local", &[&local], move |dy, inputs| {
                inputs.add(0, || moved(dy, &axis, &Spread::Partial, &Spread::Replicate))
            }))
        })
    }

    /// The same global tensor, placed as `to` along `axis`. Gradients flow through it.
    ///
    /// Every rank of the mesh calls it.
    pub fn redistribute(&self, axis: &Axis, to: Placement) -> Result<Self> {
        let from = self.distribution.along(axis);
        if from.placement() == to {
            return Ok(self.clone());
        }
        // A later cut of the same dimension depends on this one, so it is undone and made again.
        let later = self.distribution.cuts().skip_while(|&(own, _)| own != axis).skip(1);
        if let Spread::Shard(cut) = from
            && let Some((inner, _)) = later.filter(|(_, other)| other.dim == cut.dim).last()
        {
            let whole = self.redistribute(inner, Placement::Replicate)?;
            return whole.redistribute(axis, to)?.redistribute(inner, Placement::Shard(cut.dim));
        }
        let mut distribution = self.distribution.clone();
        distribution.spreads.retain(|(own, _)| own != axis);
        distribution.push(axis, to)?;
        let local = redistributed(&self.local, axis, from, distribution.along(axis))?;
        Ok(Self::new(local, distribution))
    }

    /// The whole tensor, on every rank. Every rank of the mesh calls it.
    pub fn full(&self) -> Result<Tensor> {
        let mut axes = self.distribution.spreads.iter().rev().map(|(axis, _)| axis);
        let whole =
            axes.try_fold(self.clone(), |x, axis| x.redistribute(axis, Placement::Replicate))?;
        Ok(whole.local)
    }
}

impl fmt::Debug for DTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DTensor({}, {:?}", self.local.dtype(), self.shape())?;
        for (axis, spread) in &self.distribution.spreads {
            write!(f, ", {}: {:?}", axis.name(), spread.placement())?;
        }
        f.write_str(")")
    }
}
