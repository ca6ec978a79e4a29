//! Turns one rank's failure into every rank's, so that all stop together and it is told once.

use std::cell::Cell;
use std::collections::BTreeSet;

use super::advice::MemoryAdvice;
use crate::parallel::{Axis, first_failure};
use crate::{Error, Result};

pub(super) struct Consensus<'a> {
    pub world: &'a Axis,
    /// Set while every rank has the same error.
    pub failure_shared: &'a Cell<bool>,
    /// It changes once the run's batches and layout are settled.
    pub memory_advice: &'a Cell<MemoryAdvice>,
}

impl Consensus<'_> {
    /// `result`, unless any rank's is an error. Every rank calls it.
    pub fn agree<T>(&self, result: Result<T>) -> Result<T> {
        let result = result.map_err(|error| self.memory_advice.get().add_to(error));
        match first_failure(self.world, result.as_ref().err()) {
            Ok(None) => result,
            Ok(Some(failure)) => {
                self.failure_shared.set(true);
                Err(failure)
            }
            Err(lost) => result.and(Err(lost)),
        }
    }

    /// Every rank does `work`, and those that go `first` finish before the others start.
    pub fn in_turn<T>(&self, first: bool, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        let early = self.agree(first.then(&mut work).transpose())?;
        self.agree(early.map_or_else(work, Ok))
    }

    /// Lets the run go on after `error`, if all ranks have it and so are still in step.
    pub fn survive(&self, error: Error) -> Result<Error> {
        if self.failure_shared.replace(false) { Ok(error) } else { Err(error) }
    }

    /// For each flag, whether it is set on any rank.
    pub fn any<const N: usize>(&self, own: [bool; N]) -> Result<[bool; N]> {
        let all = self.world.exchange(&own.map(u8::from))?;
        Ok(std::array::from_fn(|flag| all.iter().any(|theirs| theirs.get(flag) == Some(&1))))
    }

    /// The numbers that any rank has, in order.
    pub fn union(&self, own: Result<Vec<u64>>) -> Result<Vec<u64>> {
        let all = self.world.exchange(bytemuck::cast_slice(&self.agree(own)?))?;
        let numbers = all.iter().flat_map(|own| own.as_chunks().0).copied().map(u64::from_le_bytes);
        Ok(numbers.collect::<BTreeSet<_>>().into_iter().collect())
    }
}
