//! Turns one rank's failure into every rank's, so that all stop together and it is told once.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::rc::Rc;

use gradmesh_comms::notice;

use crate::parallel::{Axis, first_failure};
use crate::{Error, Result};

/// Every rank makes each call.
#[derive(Clone)]
pub(crate) struct Consensus {
    pub world: Axis,
    /// Set while every rank has the same error.
    pub failure_shared: Rc<Cell<bool>>,
    /// Adds advice to this rank's error before the others get its text.
    pub add_advice: Rc<dyn Fn(Error) -> Error>,
}

impl Consensus {
    pub fn new(world: &Axis) -> Self {
        Self {
            world: world.clone(),
            failure_shared: Rc::default(),
            add_advice: Rc::new(|error| error),
        }
    }

    /// `result`, unless any rank's is an error.
    pub fn agree<T>(&self, result: Result<T>) -> Result<T> {
        let result = result.map_err(&*self.add_advice);
        match first_failure(&self.world, result.as_ref().err()) {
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
    pub fn recover_from(&self, error: Error) -> Result<Error> {
        if self.failure_shared.replace(false) { Ok(error) } else { Err(error) }
    }

    /// For each flag, whether it is set on any rank.
    pub fn any<const N: usize>(&self, local: [bool; N]) -> Result<[bool; N]> {
        let all = self.world.exchange(&local.map(u8::from))?;
        Ok(std::array::from_fn(|flag| all.iter().any(|theirs| theirs.get(flag) == Some(&1))))
    }

    /// The numbers that any rank has, in order.
    pub fn union(&self, local: Result<Vec<u64>>) -> Result<Vec<u64>> {
        let all = self.world.exchange(bytemuck::cast_slice(&self.agree(local)?))?;
        let numbers = all.iter().flat_map(|bytes| bytes.as_chunks().0);
        let numbers: BTreeSet<u64> = numbers.copied().map(u64::from_le_bytes).collect();
        Ok(numbers.into_iter().collect())
    }

    /// Rank 0's `text`.
    pub fn broadcast(&self, text: &str) -> Result<String> {
        let sent = if self.world.rank() == 0 { text } else { "" };
        Ok(String::from_utf8_lossy(&self.world.exchange(sent.as_bytes())?[0]).into_owned())
    }

    /// Logs once what holds for every rank.
    pub fn warn(&self, warning: impl Display) {
        if self.world.rank() == 0 {
            notice::warning(&warning.to_string());
        }
    }
}
