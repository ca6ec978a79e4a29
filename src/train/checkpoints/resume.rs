//! Finds the newest checkpoint that is whole, and loads it.

use std::error::Error as _;
use std::fmt::Display;
use std::path::Path;
use std::rc::Rc;

use gradmesh_comms::notice;

use super::dir::CheckpointDir;
use super::state::{SavedRun, load_tensors};
use crate::checkpoint::search::{Shortfall, Unusable, read_any_save};
use crate::checkpoint::source::Source;
use crate::checkpoint::staging::{INCOMPLETE, PARTIAL};
use crate::checkpoint::{Ranks, tree_of};
use crate::nn::Layer;
use crate::parallel::DeviceMesh;
use crate::text_file::bad_file;
use crate::train::consensus::Consensus;
use crate::train::optimizer::AnyOptimizer;
use crate::{Error, Result};

/// Refuses the checkpoint at a path, before anything is loaded, if this run cannot continue it.
pub(crate) type ResumeCheck<'a> = &'a dyn Fn(&SavedRun, &Path) -> Result<()>;

/// The source of the error of a resume that finds only [incomplete](Shortfall::Incomplete) checkpoints.
#[derive(Debug, thiserror::Error)]
#[error("no checkpoint is whole without the other hosts that saved it, so bring one of those back")]
pub(crate) struct AbsentHosts;

impl AbsentHosts {
    pub fn caused(error: &Error) -> bool {
        error.source().is_some_and(|source| source.is::<Self>())
    }
}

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
    ///
    /// If the ranks have several disks, each of its files is afterwards on two.
    pub fn load_newest(mut self) -> Result<Option<SavedRun>> {
        let (ranks, mut steps) = (Ranks::from(self.mesh), self.consensus.union(self.dir.steps())?);
        let mut passed_over = Vec::new();
        while let Some(step) = steps.pop() {
            let path = self.dir.path(step);
            match read_any_save(&path, &ranks, |save| Ok((self.load(step, &save)?, save))) {
                Ok((mut saved, save)) => {
                    // The best one may have been removed since.
                    saved.best.take_if(|best| best.step != step && !steps.contains(&best.step));
                    self.free_names(&passed_over)?;
                    self.warn_if_single(step, save.keep_on_two_disks())?;
                    if let Some(best) = saved.best.filter(|best| best.step != step) {
                        self.keep_best_on_two_disks(best.step, &ranks)?;
                    }
                    return Ok(Some(saved));
                }
                Err(unusable) if unusable.shortfall > Shortfall::Damaged => {
                    return self.consensus.agree(Err(unusable.error));
                }
                Err(unusable) => {
                    self.tell_of(step, &unusable, steps.last());
                    passed_over.push((step, unusable));
                }
            }
        }
        let newest = |shortfall| passed_over.iter().find(|(_, why)| why.shortfall == shortfall);
        let oldest_damaged =
            passed_over.iter().rfind(|(_, why)| why.shortfall == Shortfall::Damaged);
        let fail = |why: &Unusable, advice: &dyn Display| {
            self.consensus.agree(Err(Error::Damaged(format!("{}; {advice}", why.error))))
        };
        match (newest(Shortfall::Incomplete), oldest_damaged) {
            (Some((_, why)), _) => {
                fail(why, &AbsentHosts).map_err(|error| error.with_source(AbsentHosts))
            }
            (None, Some((_, why))) => {
                fail(why, &"there is none before it, so restore its files, or start again")
            }
            (None, None) => self.free_names(&passed_over).map(|()| None),
        }
    }

    fn tell_of(&self, step: u64, Unusable { shortfall, error }: &Unusable, earlier: Option<&u64>) {
        let note = |text: String| {
            if self.mesh.rank() == 0 {
                notice::note(&format!("note: {text}"));
            }
        };
        match (shortfall, earlier) {
            (Shortfall::Unfinished, _) => note(format!("the save of step {step} was cut short")),
            (Shortfall::Incomplete, Some(earlier)) => note(format!(
                "parts of the checkpoint of step {step} are on absent hosts; trying that of step \
                 {earlier}"
            )),
            (_, Some(earlier)) => {
                self.consensus.warn(format!("{error}; trying the checkpoint of step {earlier}"));
            }
            (_, None) => {}
        }
    }

    /// Of the checkpoints that were passed over, the first save would take these for damaged.
    fn free_names(&self, passed_over: &[(u64, Unusable)]) -> Result<()> {
        let free = |(step, why): &(u64, Unusable)| match why.shortfall {
            // The start of the run removes it with the other partial ones.
            Shortfall::Unfinished => self.dir.set_aside(*step, &format!("{}cut", &PARTIAL[1..])),
            Shortfall::Incomplete => self.dir.set_aside(*step, INCOMPLETE),
            _ => Ok(()),
        };
        if let Err(error) = self.consensus.agree(passed_over.iter().try_for_each(free)) {
            self.consensus.warn(self.consensus.recover_from(error)?);
        }
        Ok(())
    }

    fn keep_best_on_two_disks(&self, step: u64, ranks: &Ranks) -> Result<()> {
        match read_any_save(&self.dir.path(step), ranks, Ok) {
            Ok(save) => self.warn_if_single(step, save.keep_on_two_disks()),
            // The run does not need it, and an export from it names what it lacks.
            Err(_) => Ok(()),
        }
    }

    fn warn_if_single(&self, step: u64, copied: Result<()>) -> Result<()> {
        if let Err(error) = self.consensus.agree(copied) {
            let error = self.consensus.recover_from(error)?;
            self.consensus.warn(format!(
                "the checkpoint of step {step} could not be copied, so losing a disk may lose it: \
                 {error}"
            ));
        }
        Ok(())
    }

    fn load(&mut self, step: u64, save: &Rc<Source>) -> Result<SavedRun> {
        let (path, checkpoint) = (self.dir.path(step), tree_of(save));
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
