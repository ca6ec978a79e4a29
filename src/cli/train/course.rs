//! The loop over a run's steps, with its checkpoints and its stops.

use std::time::Instant;

use super::batches::Batches;
use super::consensus::Consensus;
use super::journal::Journal;
use super::position::Position;
use super::profile::Profile;
use super::record::Record;
use super::saver::Saver;
use super::signals::StopRequest;
use super::step::Stepper;
use crate::{Error, Result};

/// After this many skipped steps in a row, more are a waste of time.
const MOST_SKIPPED_IN_A_ROW: u64 = 50;

/// The steps of a process, from 0, in which ranks compare their speeds. The first compile and tune.
const MEASURED_STEPS: std::ops::Range<u64> = 2..5;

/// Every rank ends the same way.
pub(super) enum Ending {
    Finished,
    /// Its last step has been saved.
    Stopped,
    /// The weights are still worth exporting.
    Diverged(Error),
}

pub(super) struct Course<'a> {
    pub consensus: &'a Consensus<'a>,
    pub record: &'a Record,
    pub stepper: Stepper<'a>,
    pub evaluation: Option<&'a Batches>,
    pub saver: Saver<'a>,
    pub journal: Journal,
    pub profile: Option<Profile>,
    pub stop_request: StopRequest,
    pub position: Position,
    /// By this process.
    pub steps_taken: u64,
    /// Why the latest save failed, if it did.
    pub unsaved: Option<Error>,
}

impl Course<'_> {
    pub fn follow(&mut self) -> Result<Ending> {
        let mut ending = Ending::Finished;
        while self.position.step < self.stepper.settings.steps && matches!(ending, Ending::Finished)
        {
            ending = self.advance()?;
        }
        self.write_profile()?;
        self.journal.sum_up();
        self.finish_saving()?;
        if let (Ending::Stopped, step) = (&ending, self.position.step)
            && let Some(error) = self.unsaved.take()
        {
            let problem =
                format!("the run stopped after step {step} with no checkpoint of it: {error}");
            return self.consensus.agree(Err(Error::Io(problem)));
        }
        Ok(ending)
    }

    /// Takes a step. `Finished` means only that nothing ends the run early.
    fn advance(&mut self) -> Result<Ending> {
        let settings = self.stepper.settings;
        let is_measured =
            self.stepper.batches.shares.count() > 1 && MEASURED_STEPS.contains(&self.steps_taken);
        let (mesh, model) = (self.stepper.mesh, &self.stepper.model.layer);
        let mut take = || self.stepper.take(self.position, is_measured);
        let mut report = match &mut self.profile {
            Some(profile) => profile.around((mesh, model), self.position.step + 1, take)?,
            None => take()?,
        };
        if self.profile.as_ref().is_some_and(|own| own.is_complete_after(report.step)) {
            self.write_profile()?;
        }
        self.steps_taken += 1;
        if is_measured && self.steps_taken == MEASURED_STEPS.end {
            self.stepper.hint()?.inspect(|hint| self.journal.say(hint));
        }
        let skipped_in_a_row = if report.skipped { self.position.skipped_in_a_row + 1 } else { 0 };
        let (step, samples) = (report.step, self.position.samples + settings.batch_size as u64);
        self.position = Position { step, samples, skipped_in_a_row };

        let evaluation = self.evaluation.filter(|_| settings.evaluates_after(step));
        report.evaluation = evaluation.map(|own| self.stepper.evaluate(own)).transpose()?;

        let [is_asked, is_writing] =
            self.consensus.any([self.stop_request.is_made(), self.saver.is_writing()])?;
        let diverged = skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW.min(settings.steps);
        let is_planned = settings.stop_after == Some(step);
        let stops = (is_asked || is_planned) && step < settings.steps;
        let is_regular = settings.checkpoint_every.is_some_and(|every| step.is_multiple_of(every));
        let saves = (stops || is_planned || is_regular) && !diverged;

        let stalled = Instant::now();
        let finishes = self.saver.is_under_way() && (saves || !is_writing);
        let saved = finishes.then(|| self.finish_saving()).transpose();
        let saved = saved.and_then(|_| saves.then(|| self.start_saving(stops)).transpose());
        report.checkpoint_seconds = (finishes || saves).then(|| stalled.elapsed().as_secs_f64());
        self.journal.record(&report);
        saved?;

        Ok(if diverged {
            Ending::Diverged(Error::Device(format!(
                "no gradient was finite in steps {} to {step}; lower --lr, or check the weights",
                step + 1 - skipped_in_a_row
            )))
        } else if stops {
            Ending::Stopped
        } else {
            Ending::Finished
        })
    }

    fn write_profile(&mut self) -> Result<()> {
        let written =
            self.profile.take().map(|mut own| own.write(self.stepper.mesh)).transpose()?;
        written.flatten().inspect(|words| self.journal.say(words));
        Ok(())
    }

    fn start_saving(&mut self, stops: bool) -> Result<()> {
        let Stepper { model, optimizer, .. } = &self.stepper;
        let state = self.position.state_with(model, optimizer, self.record);
        self.saver
            .start(self.position.step, state, stops)
            .or_else(|error| self.go_on_unsaved(error))
    }

    fn finish_saving(&mut self) -> Result<()> {
        if self.saver.is_under_way() {
            self.journal.sync();
        }
        match self.saver.finish() {
            Ok(None) => {}
            Ok(Some(folder)) => {
                self.unsaved = None;
                self.journal.say(&format!("saved {}", folder.display()));
                if let Err(error) = self.saver.remove_old() {
                    self.journal.warn(&self.consensus.survive(error)?.to_string());
                }
            }
            Err(error) => self.go_on_unsaved(error)?,
        }
        Ok(())
    }

    /// Stopping would lose the steps since the last checkpoint, and the next save may succeed.
    fn go_on_unsaved(&mut self, error: Error) -> Result<()> {
        let error = self.consensus.survive(error)?;
        self.journal
            .warn(&format!("a checkpoint was not saved, and the earlier ones are kept: {error}"));
        self.unsaved = Some(error);
        Ok(())
    }
}
