//! Compares the ranks' speeds in the first steps, to advise on their shares of the batch.

use std::ops::Range;
use std::time::Duration;

use super::layout::MeshAxes;
use super::shares::{ShareAdvice, Shares};
use crate::Result;
use crate::parallel::DeviceMesh;

/// The steps of a process, from 0, that are timed. The first ones compile and tune.
const MEASURED_STEPS: Range<u64> = 2..5;

#[derive(Default)]
pub(super) struct StragglerTimer {
    steps_seen: u64,
    /// The least time that this rank computed in a timed step.
    quickest: Option<Duration>,
}

impl StragglerTimer {
    /// Runs a step's forward and backward passes, and times them if their turn has come.
    pub fn measure<T>(&mut self, mesh: &DeviceMesh, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_timed = MEASURED_STEPS.contains(&self.steps_seen);
        self.steps_seen += 1;
        if !is_timed {
            return work();
        }
        let (result, busy) = mesh.busy_time(work)?;
        self.quickest = Some(self.quickest.map_or(busy, |earlier| earlier.min(busy)));
        Ok(result)
    }

    /// Better shares, once the last timed step is over. Every rank calls it after each step.
    pub fn advice(
        &self,
        mesh: &DeviceMesh,
        axes: &MeshAxes,
        shares: &Shares,
    ) -> Result<Option<ShareAdvice>> {
        if self.steps_seen != MEASURED_STEPS.end {
            return Ok(None);
        }
        let nanos = self.quickest.unwrap_or_default().as_nanos() as u64;
        let local = [axes.data_parallel_rank() as u64, nanos];
        let mut busy = vec![Duration::ZERO; shares.count()];
        for message in mesh.world().exchange(bytemuck::bytes_of(&local))? {
            let [share, nanos]: [u64; 2] = bytemuck::pod_read_unaligned(&message);
            let slowest = &mut busy[share as usize];
            *slowest = Duration::from_nanos(nanos).max(*slowest);
        }
        Ok(shares.advice(&busy))
    }
}
