//! Finds the newest checkpoint that is whole, and loads it.

use std::path::Path;

use super::dir::CheckpointDir;
use super::state::{SavedRun, load_tensors};
use crate::nn::Layer;
use crate::parallel::DeviceMesh;
use crate::text_file::bad_file;
use crate::train::consensus::Consensus;
use crate::train::optimizer::AnyOptimizer;
use crate::{Error, Result, checkpoint};

/// Refuses the checkpoint at a path, before anything is loaded, if this run cannot continue it.
pub(crate) type ResumeCheck<'a> = &'a dyn Fn(&SavedRun, &Path) -> Result<()>;

pub(in crate::train) struct CheckpointLoader<'a> {
    pub dir: CheckpointDir,
    pub mesh: &'a DeviceMesh,
    pub consensus: &'a Consensus,
    pub model: Layer,
    pub optimizer: &'a mut dyn AnyOptimizer,
    pub check: ResumeCheck<'a>,
}

impl CheckpointLoader<'_> {
    /// `None` if there is no checkpoint. Every rank calls it.
    pub fn load_newest(mut self) -> Result<Option<SavedRun>> {
        let mut steps = self.consensus.union(self.dir.steps())?;
        while let Some(step) = steps.pop() {
            let loaded = self.load(step);
            match (self.consensus.agree(loaded), steps.last()) {
                (Err(error @ Error::Damaged(_)), Some(earlier)) => {
                    let problem = self.consensus.recover_from(error)?;
                    self.consensus
                        .warn(format!("{problem}; trying the checkpoint of step {earlier}"));
                }
                (Err(Error::Damaged(problem)), None) => {
                    return Err(Error::Damaged(format!(
                        "{problem}; there is none before it, so restore its files, or start again"
                    )));
                }
                (outcome, _) => {
                    let mut saved = outcome?;
                    // The best one may have been removed since.
                    saved.best.take_if(|best| best.step != step && !steps.contains(&best.step));
                    return Ok(Some(saved));
                }
            }
        }
        Ok(None)
    }

    fn load(&mut self, step: u64) -> Result<SavedRun> {
        let path = self.dir.path(step);
        let checkpoint = checkpoint::open(&path, self.mesh)?;
        let saved = SavedRun::from_checkpoint(&checkpoint).map_err(|_| {
            bad_file("checkpoint", &path, "gradmesh's trainer did not write it; move it away")
        })?;
        if saved.state.step != step {
            let problem = format!("it is of step {}; give it that name", saved.state.step);
            return Err(bad_file("checkpoint", &path, problem));
        }
        (self.check)(&saved, &path)?;
        load_tensors(&checkpoint, &self.model, self.optimizer)?;
        Ok(saved)
    }
}
