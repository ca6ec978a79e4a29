//! Progress through one forward or backward pass over a wrapped model.

use super::plan::{Entry, Plan};
use super::reductions::Reductions;
use crate::parallel::redistribute::PendingCollective;
use crate::{Error, Result, Tensor};

enum GatheredUnit {
    Arriving(PendingCollective),
    Here(Vec<Tensor>),
}

/// A pass's entries are issued strictly in order. What a rank reads decides only when.
#[derive(Default)]
pub(super) struct Sweep {
    entries: Vec<Entry>,
    issued: usize,
    /// For each unit, the place of its gather among the entries.
    places: Vec<Option<usize>>,
    /// The furthest unit that has been read.
    current: Option<usize>,
    /// The units that are gathered now. They outlast the pass if the next one can use them.
    wholes: Vec<(usize, GatheredUnit)>,
}

impl Sweep {
    pub fn start(&mut self, plan: &Plan, entries: Vec<Entry>) {
        self.places = vec![None; plan.units.len()];
        for (place, entry) in entries.iter().enumerate() {
            if let Entry::Gather(unit) | Entry::Kept(unit) = *entry {
                self.places[unit] = Some(place);
            }
        }
        (self.entries, self.issued, self.current) = (entries, 0, None);
    }

    pub fn has_begun(&self) -> bool {
        self.issued > 0
    }

    pub fn gathered_units(&self) -> Vec<usize> {
        self.wholes.iter().map(|&(unit, _)| unit).collect()
    }

    /// The whole value of parameter `member` of `unit`.
    pub fn read(&mut self, plan: &Plan, unit: usize, member: usize) -> Result<Tensor> {
        let Some(index) = self.wholes.iter().position(|&(gathered, _)| gathered == unit) else {
            let members = &plan.units[unit].members;
            let problem = format!(
                "{} was read after its unit, {}, had been freed. List a module's parts in the order \
                 that forward uses them, or turn reshard_after_forward off",
                members.params[member].0, members.name
            );
            return Err(Error::invalid("Fsdp", problem));
        };
        let values = arrived(self.wholes.remove(index).1)?;
        let value = values[member].clone();
        self.wholes.insert(index, (unit, GatheredUnit::Here(values)));
        Ok(value)
    }

    /// Moves on to `unit`: issues everything up to its gather, frees what is behind, and prefetches.
    pub fn reach(&mut self, plan: &Plan, reductions: &mut Reductions, unit: usize) -> Result<()> {
        if let Some(&Some(place)) = self.places.get(unit)
            && self.current.is_none_or(|current| self.places[current] < Some(place))
        {
            self.current = Some(unit);
            self.free_behind(plan)?;
            while self.issued <= place {
                self.issue_next(plan, reductions)?;
                self.free_behind(plan)?;
            }
        }
        self.issue_ready(plan, reductions)
    }

    /// Issues the reductions whose gradients are complete, and the gathers of the next unit and of
    /// those around it. Without resharding, every gather is issued, as every unit is kept anyway.
    fn issue_ready(&mut self, plan: &Plan, reductions: &mut Reductions) -> Result<()> {
        let after_current =
            self.current.and_then(|unit| self.places[unit]).map_or(0, |place| place + 1);
        while let Some(&entry) = self.entries.get(self.issued) {
            let ready = match entry {
                Entry::Reduce(unit) => reductions.is_complete(unit),
                _ if !plan.reshard_after_forward => true,
                Entry::Gather(unit) | Entry::Kept(unit) => {
                    self.entries[after_current..self.issued].iter().all(|&ahead| match ahead {
                        Entry::Gather(outer) | Entry::Kept(outer) => plan.encloses(outer, unit),
                        Entry::Reduce(_) => true,
                    })
                }
            };
            if !ready {
                break;
            }
            self.issue_next(plan, reductions)?;
        }
        Ok(())
    }

    /// Issues all that is left, but for reductions that still wait for a gradient.
    pub fn reach_end(&mut self, plan: &Plan, reductions: &mut Reductions) -> Result<()> {
        let last_gathered = (0..self.places.len()).max_by_key(|&unit| self.places[unit]);
        last_gathered.map_or(Ok(()), |last| self.reach(plan, reductions, last))
    }

    /// Issues all that is left, as the other ranks do, whether or not this one needed it.
    pub fn flush(&mut self, plan: &Plan, reductions: &mut Reductions) -> Result<()> {
        self.reach_end(plan, reductions)?;
        while self.issued < self.entries.len() {
            self.issue_next(plan, reductions)?;
        }
        for (unit, whole) in std::mem::take(&mut self.wholes) {
            self.wholes.push((unit, GatheredUnit::Here(arrived(whole)?)));
        }
        self.start(plan, Vec::new());
        Ok(())
    }

    /// Frees every gathered unit. Call it only after a [`flush`](Self::flush).
    pub fn free_all(&mut self) {
        self.wholes.clear();
    }

    fn issue_next(&mut self, plan: &Plan, reductions: &mut Reductions) -> Result<()> {
        self.issued += 1;
        match self.entries[self.issued - 1] {
            Entry::Reduce(unit) => reductions.start(plan, unit),
            Entry::Kept(_) => Ok(()),
            Entry::Gather(unit) => {
                let Some((axis, cuts)) = &plan.units[unit].sharding else { return Ok(()) };
                let shards =
                    plan.units[unit].members.params.iter().map(|(_, param)| param.value_to_send());
                let shards = shards.collect::<Result<Vec<_>>>()?;
                let collective = PendingCollective::gather(axis, shards.into_iter().zip(cuts))?;
                self.wholes.push((unit, GatheredUnit::Arriving(collective)));
                Ok(())
            }
        }
    }

    fn free_behind(&mut self, plan: &Plan) -> Result<()> {
        let Some(current) = self.current.filter(|_| plan.reshard_after_forward) else {
            return Ok(());
        };
        let places = &self.places;
        let behind = |&mut (unit, _): &mut (usize, GatheredUnit)| {
            places[unit] < places[current] && !plan.encloses(unit, current)
        };
        self.wholes.extract_if(.., behind).try_for_each(|(_, whole)| arrived(whole).map(drop))
    }
}

fn arrived(whole: GatheredUnit) -> Result<Vec<Tensor>> {
    match whole {
        GatheredUnit::Arriving(collective) => collective.wait(),
        GatheredUnit::Here(values) => Ok(values),
    }
}
