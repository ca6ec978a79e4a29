//! One rank's part in a run, from its inputs to its export.

use gradmesh_comms::Job;

use super::Options;
use super::announcement::Facts;
use super::consensus::Consensus;
use super::course::{Course, Ending};
use super::inputs::Inputs;
use super::journal::Journal;
use super::layout::Layout;
use super::plan::admit;
use super::position::Position;
use super::profile::{PROFILE_FILE, Profile};
use super::record::Record;
use super::report::{Exhibit, Report, exhibits};
use super::resume::Resume;
use super::run_folder::RunFolder;
use super::saver::Saver;
use super::signals::StopRequest;
use super::step::Stepper;
use crate::accel::{CardSummary, HostUse};
use crate::console::{self, note, say};
use crate::nn::{Param, sync_replicas};
use crate::optim::AdamW;
use crate::parallel::DeviceMesh;
use crate::{Error, Result};

/// Where a run goes on from.
struct Start {
    folder: RunFolder,
    position: Position,
    /// In words.
    plan: String,
}

pub(super) struct Run<'a> {
    pub options: &'a Options,
    pub job: Option<&'a Job>,
    pub layout: Layout,
    pub mesh: &'a DeviceMesh,
    pub consensus: Consensus<'a>,
    /// This rank's, if it is on CUDA.
    pub card: Option<CardSummary>,
    pub host_use: HostUse,
}

impl Run<'_> {
    pub fn carry_out(&self, inputs: &Inputs) -> Result<()> {
        let (mesh, layout, consensus) = (self.mesh, self.layout, &self.consensus);
        let is_first_here = self.job.is_none_or(|job| job.local_rank == 0);
        let (Inputs { settings, batches, evaluation, model, .. }, record) =
            (inputs, &Record::of(inputs));
        let attachments = consensus.agree(self.attachments(inputs))?;
        let mut stepper = Stepper::new(mesh, layout, settings, batches, model)?;
        let Some(Start { folder, position, plan }) =
            self.find_start(inputs, record, &mut stepper.optimizer)?
        else {
            return Ok(());
        };
        let (folder, is_first) = (&folder, mesh.rank() == 0);
        let stop_request = consensus.agree(StopRequest::listen(is_first_here))?;
        let export = if is_first { inputs.export_bytes() } else { 0 };
        consensus.agree(folder.prepare(export, self.options.overwrite))?;
        consensus.agree(folder.mark_as_started_by(self.launch_id().filter(|_| is_first)))?;
        let facts = self.facts(inputs, plan)?;
        if is_first {
            facts.iter().for_each(|(label, text)| say(format!("{label:8}{text}")));
            say(format!("out     {}", folder.path().display()));
            if position.step > 0 {
                say(format!("resume  from {}", folder.checkpoints().path(position.step).display()));
            }
            self.warnings(inputs, folder, position.step).into_iter().for_each(note);
        }
        let unit = match batches.samples.dataset.common_size() {
            Some(size) if size.positions == 0 => "images",
            Some(_) => "tokens",
            None => "targets",
        };
        let journal =
            Journal::open(is_first.then_some(folder), position.step, settings.steps, unit);
        let last = settings.stop_after.unwrap_or(u64::MAX).min(settings.steps);
        let profile = settings
            .profile
            .then(|| Profile::new(folder.path().join(PROFILE_FILE), position.step, last));
        let mut course = Course {
            consensus,
            record,
            stepper,
            evaluation: evaluation.as_ref(),
            profile,
            saver: Saver::new(
                (mesh, consensus),
                (folder, attachments),
                settings.keep,
                position.step,
            )
            .leaving_room_for(export),
            journal: consensus.agree(journal)?,
            stop_request,
            position,
            steps_taken: 0,
            unsaved: None,
        };
        let ending = course.follow()?;
        let unsaved =
            course.unsaved.take().map(|error| Error::Io(format!("the last save failed: {error}")));
        let outcome = course.journal.outcome.clone().and(unsaved.map_or(Ok(()), Err));
        let step = course.position.step;
        drop(course);
        self.conclude(inputs, (record, &facts), folder, (ending, step))?;
        consensus.agree(outcome)
    }

    /// The same after a restart by our launcher.
    fn launch_id(&self) -> Option<&str> {
        self.job?.launch_id.as_deref()
    }

    /// Claims the folder, and gives the model its weights. `None` if there is nothing to do.
    fn find_start(
        &self,
        inputs: &Inputs,
        record: &Record,
        optimizer: &mut AdamW,
    ) -> Result<Option<Start>> {
        let (mesh, consensus, params) =
            (self.mesh, &self.consensus, inputs.model.layer.parameters());
        let make_weights = || {
            let make = |param: &Param| param.local_value_to_update();
            let values = consensus.agree(params.iter().map(make).collect::<Result<Vec<_>>>())?;
            // Hosts may draw the last bit of a random weight differently.
            sync_replicas(params.iter().zip(values))
        };
        // A run that cannot start leaves no folder behind.
        let start_afresh = || admit(self, inputs).and_then(|plan| make_weights().map(|()| plan));
        let plan = (!inputs.settings.resume).then(start_afresh).transpose()?;
        let folder = RunFolder::claim(self.options, self.launch_id(), consensus)?;
        let resume = Resume { mesh, consensus, folder: &folder, inputs, record };
        if folder.is_resumed() && resume.has_nothing_left()? {
            return Ok(None);
        }
        let plan = plan.map_or_else(|| admit(self, inputs), Ok)?;
        if !folder.is_resumed() {
            return Ok(Some(Start { folder, position: Position::default(), plan }));
        }
        let position = resume.load(optimizer)?;
        let is_reached = |&stop: &u64| stop <= position.step && stop < inputs.settings.steps;
        if let Some(stop) = inputs.settings.stop_after.filter(is_reached) {
            if mesh.rank() == 0 {
                say(format!(
                    "the run is at step {}; to go on, drop or raise --stop-after {stop}",
                    position.step
                ));
            }
            return Ok(None);
        }
        make_weights().map(|()| Some(Start { folder, position, plan }))
    }

    fn conclude(
        &self,
        inputs: &Inputs,
        (record, facts): (&Record, &Facts),
        folder: &RunFolder,
        (ending, step): (Ending, u64),
    ) -> Result<()> {
        let first = (self.mesh.rank() == 0).then_some(folder);
        let (how, tried) = match ending {
            Ending::Stopped => ("stopped", 0),
            Ending::Diverged(_) => self.export(inputs, None, first).map(|()| ("diverged", 0))?,
            Ending::Finished => {
                self.export(inputs, Some(record), first)?;
                self.consensus.agree(folder.remove_replaced_run())?;
                ("finished", inputs.settings.samples)
            }
        };
        let exhibits = &exhibits(inputs, self.mesh, tried)?;
        match first
            .map(|own| Report { inputs, facts, exhibits, ending: (how, step) }.write(own.path()))
        {
            Some(Ok(path)) => say(format!("saved a report in {}", path.display())),
            Some(Err(error)) => note(format!("warning: {error}")),
            None => {}
        }
        match (ending, first, exhibits.first()) {
            (Ending::Diverged(error), ..) => return self.consensus.agree(Err(error)),
            (Ending::Stopped, Some(_), _) => {
                let (steps, out) = (inputs.settings.steps, folder.path().display());
                say(format!(
                    "stopped after step {step} of {steps}; --resume goes on with the run in {out}"
                ));
            }
            (_, Some(_), Some(Exhibit::Text { written: Some(parts), .. }))
                if self.options.is_built_in_run() =>
            {
                console::show_text(&format!("\nA sample:\n{}\n", parts.concat())).ok();
            }
            _ => {}
        }
        Ok(())
    }
}
