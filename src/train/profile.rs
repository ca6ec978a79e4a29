//! A few steps of every rank, as a file that Perfetto opens.

use std::path::PathBuf;
use std::rc::Rc;

use gradmesh_comms::notice;

use crate::Result;
use crate::durable::write_file;
use crate::graph::timeline::Timeline;
use crate::nn::Layer;
use crate::parallel::DeviceMesh;

pub(crate) const PROFILE_FILE: &str = "profile.json";
const STEPS: u64 = 3;

pub(super) struct Profile {
    path: PathBuf,
    first_step: u64,
    timeline: Option<Rc<Timeline>>,
}

impl Profile {
    /// For a run that has `taken` steps, and ends at step `last`.
    pub fn new(path: PathBuf, taken: u64, last: u64) -> Self {
        // A process's first step also compiles and tunes.
        Self { path, first_step: last.min(taken + 2), timeline: None }
    }

    /// Takes `step` by `work`, and times it if its turn has come.
    pub fn around<T>(
        &mut self,
        mesh: &DeviceMesh,
        model: &Layer,
        step: u64,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if step == self.first_step {
            mesh.world().barrier()?;
            self.timeline = Some(Rc::new(Timeline::new(mesh.device(), model, mesh.rank())));
        }
        let Some(timeline) = &self.timeline else { return work() };
        mesh.device().tapped(timeline.clone(), || timeline.spanning(&format!("step {step}"), work))
    }

    pub fn is_complete_after(&self, step: u64) -> bool {
        step + 1 == self.first_step + STEPS
    }

    /// Every rank calls it. Returns the file's path on rank 0, if it was written.
    pub fn write(self, mesh: &DeviceMesh) -> Result<Option<PathBuf>> {
        let Some(timeline) = self.timeline else { return Ok(None) };
        let ranks = mesh.world().exchange(timeline.to_lines().as_bytes())?;
        if mesh.rank() > 0 {
            return Ok(None);
        }
        let file = [&b"{\"traceEvents\":[\n"[..], &ranks.join(&b",\n"[..]), b"\n]}\n"].concat();
        let written =
            write_file(&self.path, &file).inspect_err(|error| notice::warning(&error.to_string()));
        Ok(written.ok().map(|()| self.path))
    }
}
