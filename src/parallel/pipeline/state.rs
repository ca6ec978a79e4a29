//! Makes the stages agree on a model's gradients and buffers after their passes.

use std::collections::HashMap;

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
        // Only the exceptions travel, since there seldom are any.
        let is_unused_here = |&index: &u32| {
            let (param, _) = trainable[index as usize];
            param.is_held() && param.unscaled_grad().is_none()
        };
        let unused = Vec::from_iter((0..trainable.len() as u32).filter(is_unused_here));
        let mut idle_holders = HashMap::<u32, usize>::new();
        for message in self.axis.exchange(bytemuck::cast_slice(&unused))? {
            for &index in message.as_chunks().0 {
                *idle_holders.entry(u32::from_ne_bytes(index)).or_default() += 1;
            }
        }
        for (index, (param, holders)) in (0..).zip(trainable) {
            if idle_holders.get(&index) == Some(&holders.stages.len()) {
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
