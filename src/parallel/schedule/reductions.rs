//! A backward pass's new gradients, on their way over the ranks to the stored ones.

use gradmesh_comms::ReduceOp;

use super::plan::Plan;
use crate::accel::Binary;
use crate::error::ensure;
use crate::nn::Param;
use crate::parallel::Axis;
use crate::parallel::distribution::Cut;
use crate::parallel::redistribute::PendingCollective;
use crate::tensor::sum_gradients;
use crate::{DType, Result, Tensor};

/// One unit's gradients in a collective.
struct InFlightReduction {
    unit: usize,
    /// Which of the unit's parameters they belong to, and whether this rank used each.
    members: Vec<(usize, bool)>,
    collective: PendingCollective,
    /// How many of the unit's replicated axes they have been started along.
    axes_started: usize,
}

pub(super) struct Reductions {
    /// By unit and parameter: what backward has added since the last reduction.
    fresh: Vec<Vec<Option<Tensor>>>,
    /// By unit: the parameters whose gradients this pass has yet to complete.
    awaited: Vec<usize>,
    in_flight: Vec<InFlightReduction>,
    /// Reduced gradients of parameters that this rank did not use, and perhaps none did.
    in_doubt: Vec<(usize, usize, Tensor)>,
}

impl Reductions {
    pub fn new(plan: &Plan) -> Self {
        let fresh = plan.units.iter().map(|unit| vec![None; unit.members.params.len()]).collect();
        let awaited = vec![0; plan.units.len()];
        Self { fresh, awaited, in_flight: Vec::new(), in_doubt: Vec::new() }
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

    /// Lets backward add to the stored gradients of whole parameters, which then travel themselves.
    /// Every rank has the same, so the mean keeps them.
    pub fn adopt_stored(&mut self, plan: &Plan) -> Result<()> {
        let whole =
            plan.units.iter().zip(&mut self.fresh).filter(|(unit, _)| unit.sharding.is_none());
        for ((_, param), fresh) in
            whole.flat_map(|(unit, fresh)| unit.members.params.iter().zip(fresh))
        {
            if plan.op == ReduceOp::Mean
                && let Some(stored) = take_if_it_can_travel(param)?
            {
                *fresh = Some(fresh.take().into_iter().try_fold(stored, sum_gradients)?);
            }
        }
        Ok(())
    }

    /// Sends `unit`'s gradients, with zeros for the missing, and takes the earlier ones a step on.
    pub fn start(&mut self, plan: &Plan, unit: usize) -> Result<()> {
        let planned = &plan.units[unit];
        ensure!(
            self.is_complete(unit),
            "Fsdp",
            "backward left {} before its gradients were complete. List a module's parts in the \
             order that forward uses them, or turn reshard_after_forward off",
            planned.members.name
        );
        let (mut members, mut terms) = (Vec::new(), Vec::new());
        for (member, (_, param)) in planned.members.params.iter().enumerate() {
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
        let (collective, axes_started) = match &planned.sharding {
            Some((axis, cuts)) => {
                // A scatter takes memory for its result, so the earlier unit frees its own first.
                self.advance(plan)?;
                let mut folded = Vec::new();
                for (term, &(member, used)) in terms.into_iter().zip(&members) {
                    let can_fold = used && planned.copies.is_empty();
                    let stored = can_fold.then(|| take_if_it_can_travel(param(plan, unit, member)));
                    folded.push(match stored.transpose()?.flatten() {
                        Some(stored) => {
                            with_stored_piece(term, stored, (axis, &cuts[member]), plan.op)?
                        }
                        None => term,
                    });
                }
                let cuts = members.iter().map(|&(member, _)| &cuts[member]);
                (PendingCollective::scatter(axis, folded.into_iter().zip(cuts), plan.op)?, 0)
            }
            None => {
                let collective = PendingCollective::reduce(&planned.copies[0], terms, plan.op)?;
                self.advance(plan)?;
                (collective, 1)
            }
        };
        self.in_flight.push(InFlightReduction { unit, members, collective, axes_started });
        Ok(())
    }

    /// Waits for each unit in flight, and sends it along its next axis or stores it.
    fn advance(&mut self, plan: &Plan) -> Result<()> {
        for InFlightReduction { unit, members, collective, axes_started } in
            std::mem::take(&mut self.in_flight)
        {
            let gradients = collective.wait()?;
            if let Some(axis) = plan.units[unit].copies.get(axes_started) {
                let (collective, axes_started) =
                    (PendingCollective::reduce(axis, gradients, plan.op)?, axes_started + 1);
                self.in_flight.push(InFlightReduction { unit, members, collective, axes_started });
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
        while !self.in_flight.is_empty() {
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

/// The stored gradient, unless a reduction would round it.
fn take_if_it_can_travel(param: &Param) -> Result<Option<Tensor>> {
    if param.precision().reduced == DType::F32 { param.take_local_grad() } else { Ok(None) }
}

/// Adds a stored gradient to this rank's piece of `term`, so that the result of their scatter can
/// take its memory.
fn with_stored_piece(
    term: Tensor,
    stored: Tensor,
    (axis, cut): (&Axis, &Cut),
    op: ReduceOp,
) -> Result<Tensor> {
    let (term, stored) = (term.into_exclusive()?, stored.into_exclusive()?);
    if op == ReduceOp::Mean {
        stored.update(Binary::Mul, &Tensor::full(axis.device(), axis.size() as f32, &[])?)?;
    }
    let (dim, start, len) = cut.piece(axis.rank());
    term.narrow(dim as isize, start, len)?.update(Binary::Add, &stored).map(|()| term)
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
