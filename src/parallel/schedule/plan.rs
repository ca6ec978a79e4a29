//! The order of a wrapped model's collectives. It is plain data, and the same on every rank.

use gradmesh_comms::ReduceOp;

use crate::parallel::Axis;
use crate::parallel::distribution::Cut;
use crate::parallel::units::Members;

pub(in crate::parallel) struct Unit {
    pub members: Members,
    /// The axis that its parameters are sharded along, and the cut of each.
    pub sharding: Option<(Axis, Vec<Cut>)>,
    /// The axes along which its stored parameters are copies.
    pub copies: Vec<Axis>,
}

impl Unit {
    pub fn replicated(members: Members, axes: &[Axis]) -> Self {
        let copies = axes.iter().filter(|axis| axis.size() > 1).cloned().collect();
        Self { members, sharding: None, copies }
    }
}

pub(in crate::parallel) struct Plan {
    /// In the order of their first use in forward, outer before inner.
    pub units: Vec<Unit>,
    /// Every axis along which ranks have different data.
    pub axes: Vec<Axis>,
    pub op: ReduceOp,
    pub reshard_after_forward: bool,
}

/// Something to do to the unit with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Gather(usize),
    /// Stands for a gather that is not needed, since forward left the unit whole.
    Kept(usize),
    Reduce(usize),
}

impl Plan {
    fn is_sharded(&self, unit: usize) -> bool {
        self.units[unit].sharding.is_some()
    }

    pub(super) fn encloses(&self, outer: usize, inner: usize) -> bool {
        self.units[outer].members.encloses(&self.units[inner].members)
    }

    pub(super) fn forward(&self) -> Vec<Entry> {
        (0..self.units.len()).filter(|&unit| self.is_sharded(unit)).map(Entry::Gather).collect()
    }

    /// A unit's gather, with those of the units around it, comes before the reduction of the one
    /// ahead of it, so that it can be issued while that one's gradients are still being computed.
    /// Without resharding all gathers come first, since units may then be used in any order.
    pub(super) fn backward(&self, kept: &[usize], reduce: bool) -> Vec<Entry> {
        let mut entries = Vec::new();
        let mut opened = vec![false; self.units.len()];
        let mut next_gather = 0;
        for unit in (0..self.units.len()).rev() {
            let needed = |&outer: &usize| self.is_sharded(outer) && self.encloses(outer, unit);
            let opening: Vec<Entry> =
                (0..=unit)
                    .filter(needed)
                    .filter(|&outer| !std::mem::replace(&mut opened[outer], true))
                    .map(|outer| {
                        if kept.contains(&outer) {
                            Entry::Kept(outer)
                        } else {
                            Entry::Gather(outer)
                        }
                    })
                    .collect();
            let count = opening.len();
            entries.splice(next_gather..next_gather, opening);
            if count > 0 {
                next_gather =
                    if self.reshard_after_forward { entries.len() } else { next_gather + count };
            }
            if reduce {
                entries.push(Entry::Reduce(unit));
            }
        }
        entries
    }
}
