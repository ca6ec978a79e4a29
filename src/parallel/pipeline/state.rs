//! Makes the stages agree on a model's gradients and buffers after their passes.

use super::Holders;
use crate::nn::{Assigned, Buffer, Param};
use crate::parallel::Axis;
use crate::tensor::{Phase, Scope};
use crate::{Result, Tensor};

pub(super) struct ModelState {
    pub axis: Axis,
    pub params: Vec<(Param, Holders)>,
    pub buffers: Vec<Buffer>,
}

impl ModelState {
    /// Leaves each tied parameter's gradient so far on one stage, so that the next sum has it once.
    pub fn start_gradients(&self) -> Result<()> {
        for (param, holders) in &self.params {
            if holders.are_several() && !holders.start_with_this_rank() {
                param.take_local_grad()?;
            }
        }
        Ok(())
    }

    /// Sums the gradients of tied parameters. A parameter that has a gradient on any stage gets one
    /// on all, if only an empty one, so that every rank's optimizer keeps the same entries.
    pub fn finish_gradients(&self) -> Result<()> {
        let _scope = Scope::outside_layers(Phase::Update).enter();
        let trainable =
            Vec::from_iter(self.params.iter().filter(|(param, _)| param.is_trainable()));
        if trainable.is_empty() {
            return Ok(());
        }
        let has_gradient = |(param, _): &&(Param, _)| u8::from(param.unscaled_grad().is_some());
        let all = self.axis.exchange(&Vec::from_iter(trainable.iter().map(has_gradient)))?;
        for (index, (param, holders)) in trainable.into_iter().enumerate() {
            if !all.iter().any(|used| used.get(index) == Some(&1)) {
                continue;
            }
            let gradient = match param.take_local_grad()? {
                Some(gradient) => gradient,
                None => Tensor::zeros(param.device(), &param.local_shape())?,
            };
            let is_tied_here = holders.are_several() && holders.include_this_rank();
            param.add_local_grad(if is_tied_here { holders.sum(gradient)? } else { gradient })?;
        }
        Ok(())
    }

    /// Gives all stages the buffers that any has assigned. Every stage runs every assignment, if
    /// only on shapes, so all know whether there was one.
    pub fn share_buffers(&self) -> Result<()> {
        let assigned =
            self.buffers.iter().filter_map(|buffer| Some((buffer, buffer.take_assigned()?)));
        let (buffers, places): (Vec<_>, Vec<_>) = assigned.unzip();
        if buffers.is_empty() {
            return Ok(());
        }
        let here =
            Vec::from_iter(places.into_iter().map(|place| u8::from(place == Assigned::Here)));
        let all = self.axis.exchange(&here)?;
        let source = |index: usize| all.iter().rposition(|here| here.get(index) == Some(&1));
        for stage in 0..self.axis.size() {
            let mut spans = Vec::new();
            for (index, buffer) in buffers.iter().enumerate() {
                if source(index) == Some(stage) {
                    let value = buffer.stored().copied()?;
                    spans.push(self.axis.span(&value)?);
                    buffer.replace(value);
                }
            }
            if !spans.is_empty() {
                self.axis.group().broadcast(spans, stage)?.wait()?;
            }
        }
        Ok(())
    }
}
