//! Finds where `--resume` goes on from, and loads that.

use super::consensus::Consensus;
use super::inputs::Inputs;
use super::keys;
use super::position::{Position, restore};
use super::record::{Finished, Record};
use super::run_folder::{MODEL, RunFolder};
use crate::console::{note, say};
use crate::optim::AdamW;
use crate::parallel::DeviceMesh;
use crate::text_file::{bad_file, is_listed};
use crate::{Error, Result, checkpoint};

pub(super) struct Resume<'a> {
    pub mesh: &'a DeviceMesh,
    pub consensus: &'a Consensus<'a>,
    pub folder: &'a RunFolder,
    pub inputs: &'a Inputs,
    pub record: &'a Record,
}

impl Resume<'_> {
    /// Every rank gets rank 0's answer.
    pub fn has_nothing_left(&self) -> Result<bool> {
        let finished = (self.mesh.rank() == 0).then(|| self.is_finished()).transpose();
        Ok(self.consensus.any([self.consensus.agree(finished)? == Some(true)])? == [true])
    }

    pub fn load(&self, optimizer: &mut AdamW) -> Result<Position> {
        let steps = self.consensus.union(self.folder.checkpoints().steps())?;
        for (index, &step) in steps.iter().enumerate().rev() {
            match self.consensus.agree(self.load_step(step, optimizer)) {
                Err(error @ Error::Damaged(_)) if index > 0 => {
                    let (problem, earlier) = (self.consensus.survive(error)?, steps[index - 1]);
                    self.tell(&format!(
                        "warning: {problem}; trying the checkpoint of step {earlier}"
                    ));
                }
                Err(Error::Damaged(problem)) => {
                    return Err(Error::Damaged(format!(
                        "{problem}; there is none before it, so restore its files, or start again \
                         with --overwrite"
                    )));
                }
                outcome => return outcome,
            }
        }
        self.consensus.agree(self.check_nothing_is_lost())?;
        self.tell("note: there is no checkpoint to resume from, so the run starts at step 1");
        Ok(Position::default())
    }

    fn is_finished(&self) -> Result<bool> {
        let name = self.folder.result_name();
        let result = self.folder.path().join(name);
        let Some(Finished { steps, record, .. }) = Finished::read(&result)? else {
            return Ok(false);
        };
        let changes = self.record.check_continues(&record, self.folder.path())?;
        let is_finished = steps >= self.inputs.settings.steps;
        if is_finished {
            changes.iter().for_each(|change| note(format!("note: {change}, to no effect")));
            say(format!(
                "the run is finished, after {steps} steps; its {name} is in {}",
                result.display()
            ));
        } else if !self.folder.checkpoints().steps()?.is_empty() {
            note(format!(
                "note: the {name} of step {steps} is kept in `replaced` until this run is finished; \
                 the steps after the newest checkpoint are taken again"
            ));
        }
        Ok(is_finished)
    }

    fn load_step(&self, step: u64, optimizer: &mut AdamW) -> Result<Position> {
        let (path, last) = (self.folder.checkpoints().path(step), self.inputs.settings.steps);
        let state = checkpoint::open(&path, self.mesh)?;
        let parsed = Position::from_state(&state).and_then(|position| {
            state.get(keys::RUN).and_then(Record::from_state).map(|record| (position, record))
        });
        let (position, record) = parsed.map_err(|_| {
            bad_file("checkpoint", &path, "`gradmesh train` did not write it; move it away")
        })?;
        let changes = self.record.check_continues(&record, &path)?;
        if position.step != step {
            let problem = format!("it is of step {}; give it that name", position.step);
            return Err(bad_file("checkpoint", &path, problem));
        }
        let settings = &self.inputs.settings;
        if settings.counts_epochs && position.samples != step * settings.batch_size as u64 {
            let problem = "it had another --batch-size, so --epochs would miscount; give that size, or --steps";
            return Err(bad_file("checkpoint", &path, problem));
        }
        if step > last {
            return Err(bad_file(
                "checkpoint",
                &path,
                format!("it is past --steps {last}; raise that"),
            ));
        }
        restore(&state, &self.inputs.model, optimizer)?;
        changes.iter().for_each(|change| self.tell(&format!("note: {change}")));
        Ok(position)
    }

    fn check_nothing_is_lost(&self) -> Result<()> {
        let name = self.folder.result_name();
        let result = self.folder.path().join(name);
        if self.mesh.rank() > 0 || !is_listed(&result) {
            return Ok(());
        }
        Err(Error::Input(format!(
            "{} has {} but no checkpoint to go on from; train from it with --{name} {} and another \
             --out",
            self.folder.path().display(),
            if name == MODEL { "a model" } else { "an adapter" },
            result.display()
        )))
    }

    fn tell(&self, line: &str) {
        if self.mesh.rank() == 0 {
            note(line);
        }
    }
}
