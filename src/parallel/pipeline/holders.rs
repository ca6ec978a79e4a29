//! The stages that store a parameter, and the work that keeps their copies equal.

use std::rc::Rc;

use gradmesh_comms::Pending;

use crate::accel::Binary;
use crate::nn::Replicas;
use crate::parallel::Axis;
use crate::{Result, Tensor};

/// The elements of a tied gradient that travel at once, which need as many again to arrive in.
const SLAB_ELEMENTS: usize = 4 << 20;

/// On any other stage, the parameter's first dimension is empty.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::parallel) struct Holders {
    pub axis: Axis,
    /// In rising order. There are several if the parameter is tied.
    pub stages: Rc<[usize]>,
}

impl Holders {
    pub fn include_this_rank(&self) -> bool {
        self.stages.contains(&self.axis.rank())
    }

    /// Whether this rank's copy is the one that counts.
    pub fn start_with_this_rank(&self) -> bool {
        self.stages[0] == self.axis.rank()
    }

    pub fn are_several(&self) -> bool {
        self.stages.len() > 1
    }

    /// The holders' `local`, which has `shape`, on every stage.
    pub fn broadcast(&self, local: &Tensor, shape: &[usize]) -> Result<Tensor> {
        if self.stages.len() == self.axis.size() {
            return Ok(local.clone());
        }
        let held = match self.start_with_this_rank() {
            true => local.detach().contiguous()?,
            false => local.sibling(shape)?,
        };
        self.axis.group().broadcast(vec![self.axis.span(&held)?], self.stages[0])?.wait()?;
        Ok(held)
    }

    /// Overwrites the contiguous `tensor` with the holders' on those stages where it `is_wanted`.
    pub fn deliver(&self, tensor: &Tensor, is_wanted: bool) -> Result<()> {
        let is_missing = is_wanted && !self.include_this_rank();
        let all = self.axis.exchange(&[u8::from(is_missing)])?;
        if self.start_with_this_rank() {
            let mut missing = (0..all.len()).filter(|&stage| all[stage] == [1]);
            missing.try_for_each(|stage| self.axis.send(tensor, stage))?;
        } else if is_missing {
            self.axis.receive(tensor, self.stages[0])?;
        }
        self.confirm_transfers()
    }

    /// On NCCL an aborted transfer leaves garbage, and only the next call says so.
    pub fn confirm_transfers(&self) -> Result<()> {
        if !self.axis.is_nccl() {
            return Ok(());
        }
        self.axis.device().synchronize()?;
        self.axis.barrier()
    }

    /// The sum of every holder's `local`, with the same bits on each. Only holders call it.
    pub fn sum(&self, local: Tensor) -> Result<Tensor> {
        let total = local.into_exclusive()?;
        let flat = total.reshape(&[total.numel()])?;
        for first in (0..flat.numel()).step_by(SLAB_ELEMENTS) {
            let slab = flat.narrow(0, first, SLAB_ELEMENTS.min(flat.numel() - first))?;
            let terms = self.of_each_holder(&slab)?;
            for term in &terms[1..] {
                terms[0].update(Binary::Add, term)?;
            }
            if !self.start_with_this_rank() {
                slab.write_from(&terms[0])?;
            }
        }
        Ok(total)
    }

    fn of_each_holder(&self, local: &Tensor) -> Result<Vec<Tensor>> {
        let mut calls = self.send_to_the_others(std::slice::from_ref(local))?;
        let mut terms = Vec::new();
        for &stage in self.stages.iter() {
            if stage == self.axis.rank() {
                terms.push(local.clone());
            } else {
                let term = local.sibling(local.shape())?;
                calls.push(self.axis.start_receive(std::slice::from_ref(&term), stage)?);
                terms.push(term);
            }
        }
        calls.into_iter().try_for_each(Pending::wait)?;
        Ok(terms)
    }

    fn send_to_the_others(&self, tensors: &[Tensor]) -> Result<Vec<Pending>> {
        let others = self.stages.iter().filter(|&&stage| stage != self.axis.rank());
        others.map(|&stage| self.axis.start_send(tensors, stage)).collect()
    }
}

impl Replicas for Holders {
    fn identity(&self) -> *const () {
        Rc::as_ptr(&self.stages).cast()
    }

    fn sync_replicas(&self, copies: &[Tensor]) -> Result<()> {
        let calls = if self.start_with_this_rank() {
            self.send_to_the_others(copies)?
        } else if self.include_this_rank() {
            vec![self.axis.start_receive(copies, self.stages[0])?]
        } else {
            Vec::new()
        };
        Ok(calls.into_iter().try_for_each(Pending::wait)?)
    }

    /// A figure of the whole model has been summed over the stages, and so is the same on all.
    fn mean(&self, local: &Tensor) -> Result<Tensor> {
        Ok(local.clone())
    }
}
