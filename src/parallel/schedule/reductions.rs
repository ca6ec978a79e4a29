//! A backward pass's new gradients, on their way over the ranks to the stored ones.

use gradmesh_comms::ReduceOp;

use super::plan::Plan;
use crate::error::ensure;
use crate::nn::Param;
use crate::parallel::redistribute::Moving;
use crate::{DType, Result, Tensor};

/// One unit's gradients in a collective.
struct Travelling {
    unit: usize,
    /// Which of the unit's parameters they belong to, and whether this rank used each.
    members: Vec<(usize, bool)>,
    moving: Moving,
    /// How many of the unit's replicated axes they have been started along.
    axes_started: usize,
}

pub(super) struct Reductions {
    /// By unit and parameter: what backward has added since the last reduction.
    fresh: Vec<Vec<Option<Tensor>>>,
    /// By unit: the parameters whose gradients this pass has yet to complete.
    awaited: Vec<usize>,
    travelling: Vec<Travelling>,
    /// Reduced gradients of parameters that this rank did not use, and perhaps none did.
    in_doubt: Vec<(usize, usize, Tensor)>,
}

impl Reductions {
    pub fn new(plan: &Plan) -> Self {
        let fresh = plan.units.iter().map(|unit| vec![None; unit.members.params.len()]).collect();
        let awaited = vec![0; plan.units.len()];
        Self { fresh, awaited, travelling: Vec::new(), in_doubt: Vec::new() }
    }

    pub fn fresh(&mut self, unit: usize, member: usize) -> &mut Option<Tensor> {
        &mut self.fresh[unit][member]
    }

    pub fn expect(&mut self, unit: usize) {
        self.awaited[unit] += 1;
    }

    pub fn complete_one(&mut self, unit: usize) {
        self.awaited[unit] -= 1;
    }

    pub fn is_complete(&self, unit: usize) -> bool {
        self.awaited[unit] == 0
    }

    /// Sends `unit`'s gradients, with zeros for the missing, and takes the earlier ones a step on.
    pub fn start(&mut self, plan: &Plan, unit: usize) -> Result<()> {
        let own = &plan.units[unit];
        ensure!(
            self.is_complete(unit),
            "Fsdp",
            "backward left {} before its gradients were complete. List a module's parts in the \
             order that forward uses them, or turn reshard_after_forward off",
            own.members.name
        );
        let (mut members, mut terms) = (Vec::new(), Vec::new());
        for (member, (_, param)) in own.members.params.iter().enumerate() {
            let fresh = self.fresh[unit][member].take();
            if param.is_trainable() {
                members.push((member, fresh.is_some()));
                let term = fresh.map_or_else(|| zeros_as_read(plan, unit, member), Ok)?;
                terms.push(term.to_dtype(param.precision().reduced)?);
            }
        }
        if members.is_empty() {
            return Ok(());
        }
        let (moving, axes_started) = match &own.sharding {
            Some((axis, cuts)) => {
                // A scatter takes memory for its result, so the earlier unit frees its own first.
                self.advance(plan)?;
                let cuts = members.iter().map(|&(member, _)| &cuts[member]);
                (Moving::scatter(axis, terms.into_iter().zip(cuts), plan.op)?, 0)
            }
            None => {
                let moving = Moving::reduce(&own.copies[0], terms, plan.op)?;
                self.advance(plan)?;
                (moving, 1)
            }
        };
        self.travelling.push(Travelling { unit, members, moving, axes_started });
        Ok(())
    }

    /// Waits for each travelling unit, and sends it along its next axis or stores it.
    fn advance(&mut self, plan: &Plan) -> Result<()> {
        for Travelling { unit, members, moving, axes_started } in
            std::mem::take(&mut self.travelling)
        {
            let gradients = moving.wait()?;
            if let Some(axis) = plan.units[unit].copies.get(axes_started) {
                let (moving, axes_started) =
                    (Moving::reduce(axis, gradients, plan.op)?, axes_started + 1);
                self.travelling.push(Travelling { unit, members, moving, axes_started });
                continue;
            }
            for ((member, used), gradient) in members.into_iter().zip(gradients) {
                let gradient = gradient.to_dtype(DType::F32)?;
                if used {
                    param(plan, unit, member).add_local_grad(gradient)?;
                } else {
                    self.in_doubt.push((unit, member, gradient));
                }
            }
        }
        Ok(())
    }

    /// Stores every gradient. A parameter that no rank used gets none, so that it does not decay.
    pub fn finish(&mut self, plan: &Plan) -> Result<()> {
        while !self.travelling.is_empty() {
            self.advance(plan)?;
        }
        let widest = self.fresh.iter().map(Vec::len).max().unwrap_or_default();
        let mut used = vec![1; self.fresh.len() * widest];
        self.in_doubt.iter().for_each(|&(unit, member, _)| used[unit * widest + member] = 0);
        let used = Tensor::from_ids(plan.axes[0].device(), &used, &[used.len()])?;
        let used =
            plan.axes.iter().try_fold(used, |used, axis| axis.all_reduce(&used, ReduceOp::Max))?;
        // Most often nothing is in doubt, and the device need not be waited for.
        let used = if self.in_doubt.is_empty() { Vec::new() } else { used.to_ids()? };
        for (unit, member, gradient) in self.in_doubt.drain(..) {
            if used[unit * widest + member] != 0 {
                param(plan, unit, member).add_local_grad(gradient)?;
            }
        }
        Ok(())
    }
}

fn param(plan: &Plan, unit: usize, member: usize) -> &Param {
    &plan.units[unit].members.params[member].1
}

/// Zeros in the shape in which the model reads a parameter.
fn zeros_as_read(plan: &Plan, unit: usize, member: usize) -> Result<Tensor> {
    let param = param(plan, unit, member);
    let mut shape = param.local_shape();
    if let Some((_, cuts)) = &plan.units[unit].sharding {
        shape[cuts[member].dim] = cuts[member].total();
    }
    Tensor::zeros(param.device(), &shape)
}
