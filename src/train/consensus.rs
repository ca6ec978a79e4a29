//! Turns one rank's failure into every rank's, so that all stop together and it is told once.

use std::cell::Cell;

use crate::parallel::Axis;
use crate::{Error, Result};

pub(super) struct Consensus<'a> {
    pub world: &'a Axis,
    /// Set once every rank has the same error.
    pub failure_shared: &'a Cell<bool>,
}

impl Consensus<'_> {
    /// `result`, unless any rank's is an error. Every rank calls it.
    pub fn agree<T>(&self, result: Result<T>) -> Result<T> {
        let result = result.map_err(super::with_memory_advice);
        let own = match &result {
            Ok(_) => Vec::new(),
            Err(error) => [&[error.exit_status()], error.to_string().as_bytes()].concat(),
        };
        let all = match self.world.exchange(&own) {
            Ok(all) => all,
            Err(lost) => return result.and(Err(lost)),
        };
        let Some(rank) = all.iter().position(|report| !report.is_empty()) else { return result };
        self.failure_shared.set(true);
        let mut message = String::from_utf8_lossy(&all[rank][1..]).into_owned();
        if rank > 0 {
            message = format!("on rank {rank}: {message}");
        }
        Err(if all[rank][0] == 2 { Error::Input(message) } else { Error::Io(message) })
    }
}
