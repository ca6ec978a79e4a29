//! One rank's part in a run, from its inputs to its export.

use gradmesh_comms::Job;

use super::Options;
use super::consensus::Consensus;
use super::course::{Course, Ending};
use super::inputs::Inputs;
use super::journal::Journal;
use super::layout::Layout;
use super::plan::admit;
use super::position::Position;
use super::profile::{PROFILE_FILE, Profile};
use super::record::Record;
use super::resume::Resume;
use super::run_folder::RunFolder;
use super::saver::Saver;
use super::signals::StopRequest;
use super::source::model_name;
use super::step::Stepper;
use crate::console::{self, note, quantity, say};
use crate::data::BUILTIN_TEXT;
use crate::generate::{Sampling, Writer};
use crate::models::Llama;
use crate::nn::{Param, unify};
use crate::optim::AdamW;
use crate::parallel::DeviceMesh;
use crate::{Error, Result};

const SAMPLE_PROMPT_BYTES: usize = 16;

pub(super) struct Run<'a> {
    pub options: &'a Options,
    pub job: Option<&'a Job>,
    pub layout: Layout,
    pub mesh: &'a DeviceMesh,
    pub consensus: Consensus<'a>,
}

impl Run<'_> {
    pub fn carry_out(&self) -> Result<()> {
        let (mesh, layout, consensus) = (self.mesh, self.layout, &self.consensus);
        let inputs = &Inputs::open(self.options, layout, mesh, consensus)?;
        let (Inputs { source, settings, batches, model }, record) = (inputs, &Record::of(inputs));
        let plan = admit(self, inputs)?;
        let mut stepper = Stepper::new(mesh, layout, settings, batches, model)?;
        let Some((folder, position)) = self.find_start(inputs, record, &mut stepper.optimizer)?
        else {
            return Ok(());
        };
        let (folder, is_first) = (&folder, mesh.rank() == 0);
        let stop_request =
            consensus.agree(StopRequest::listen(self.job.is_none_or(|job| job.local_rank == 0)))?;
        let export = model.parameter_count() * size_of::<f32>() + source.companions.bytes();
        let export = if is_first { export as u64 } else { 0 };
        consensus.agree(folder.prepare(export, self.options.overwrite))?;
        consensus.agree(folder.mark_as_started_by(self.launch_id().filter(|_| is_first)))?;
        let devices = self.describe_devices()?;
        if is_first {
            self.announce(inputs, folder, position, [&devices, &plan]);
        }
        let journal = Journal::open(is_first.then_some(folder), position.step, settings.steps);
        let last = settings.stop_after.unwrap_or(u64::MAX).min(settings.steps);
        let profile = settings
            .profile
            .then(|| Profile::new(folder.path().join(PROFILE_FILE), position.step, last));
        let mut course = Course {
            consensus,
            record,
            stepper,
            profile,
            saver: Saver::new((mesh, consensus), (folder, source), settings.keep, position.step)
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
        drop(course);
        let is_finished = self.conclude(inputs, record, folder, ending)?;
        consensus.agree(outcome)?;
        let shows_sample = is_finished && is_first && self.options.is_built_in_run();
        if shows_sample { self.show_sample(inputs, folder) } else { Ok(()) }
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
    ) -> Result<Option<(RunFolder, Position)>> {
        let (mesh, consensus, params) = (self.mesh, &self.consensus, inputs.model.parameters());
        let make_weights = || {
            let make = |param: &Param| param.local_value_to_update();
            let values = consensus.agree(params.iter().map(make).collect::<Result<Vec<_>>>())?;
            // Hosts may draw the last bit of a random weight differently.
            unify(params.iter().zip(values))
        };
        // A run that cannot start leaves no folder behind.
        if !inputs.settings.resume {
            make_weights()?;
        }
        let folder = RunFolder::claim(self.options, self.launch_id(), consensus)?;
        if !folder.is_resumed() {
            return Ok(Some((folder, Position::default())));
        }
        let resume = Resume { mesh, consensus, folder: &folder, inputs, record };
        let Some(position) = resume.load(optimizer)? else { return Ok(None) };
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
        make_weights().map(|()| Some((folder, position)))
    }

    /// Gives whether the run is finished.
    fn conclude(
        &self,
        inputs: &Inputs,
        record: &Record,
        folder: &RunFolder,
        ending: Ending,
    ) -> Result<bool> {
        let first = (self.mesh.rank() == 0).then_some(folder);
        match ending {
            Ending::Stopped(step) => {
                if first.is_some() {
                    let (steps, out) = (inputs.settings.steps, folder.path().display());
                    say(format!(
                        "stopped after step {step} of {steps}; --resume goes on with the run in {out}"
                    ));
                }
                Ok(false)
            }
            Ending::Diverged(error) => {
                self.export(inputs, None, first)?;
                self.consensus.agree(Err(error))
            }
            Ending::Finished => {
                self.export(inputs, Some(record), first)?;
                self.consensus.agree(folder.remove_replaced_run()).map(|()| true)
            }
        }
    }

    /// Names each kind, if the ranks' differ. Every rank calls it.
    fn describe_devices(&self) -> Result<String> {
        let device = self.mesh.device();
        let own = format!("{}\0{}", device.kernels().arithmetic(), device.name());
        let mut kinds: Vec<(String, String, usize)> = Vec::new();
        for told in self.mesh.world().exchange(own.as_bytes())? {
            let told = String::from_utf8_lossy(&told);
            let (kind, name) = told.split_once('\0').unwrap_or_default();
            match kinds.iter_mut().find(|known| known.0 == kind) {
                Some(known) => known.2 += 1,
                None => kinds.push((kind.into(), name.into(), 1)),
            }
        }
        let each = kinds.iter().map(|(_, name, count)| format!("{count} x {name}"));
        Ok(if kinds.len() == 1 { device.name() } else { Vec::from_iter(each).join(" and ") })
    }

    fn announce(
        &self,
        inputs: &Inputs,
        folder: &RunFolder,
        position: Position,
        [devices, plan]: [&str; 2],
    ) {
        let Inputs { source, settings, batches, model } = inputs;
        let start = if source.has_weights() { "its own weights" } else { "random weights" };
        let (name, count) = (model_name(self.options.model.as_deref()), model.parameter_count());
        say(format!("model   {name}: {} parameters, from {start}", quantity(count as f64)));

        let data = self.options.data.as_ref().map(|path| path.display().to_string());
        let tokens = batches.text().len() as f64;
        say(format!(
            "data    {}: {} tokens{}",
            data.as_deref().unwrap_or("the built-in text"),
            quantity(tokens),
            if source.tokenizer.is_bytes() { ", one for each byte" } else { "" }
        ));
        say(format!(
            "steps   {} of {} x {} tokens ({:.2} epochs), at a rate of {:e}",
            settings.steps,
            settings.batch_size,
            settings.seq_len,
            settings.steps as f64 * batches.targets() as f64 / tokens,
            settings.lr
        ));
        let link = (self.mesh.size() > 1).then(|| format!(" over {}", self.mesh.transport()));
        say(format!("layout  {}{}, on {devices}", self.layout, link.unwrap_or_default()));
        say(format!("plan    {plan}"));
        say(format!("out     {}", folder.path().display()));
        if position.step > 0 {
            say(format!("resume  from {}", folder.checkpoints().path(position.step).display()));
        }

        let warning = source.tokenizer.warning_for(source.config.vocab_size);
        warning.into_iter().filter(|_| source.has_weights()).for_each(note);
        self.layout.warning_for(model).into_iter().for_each(note);
        if self.options.warmup > Some(settings.steps) {
            note("warning: --warmup is past --steps, so the rate never reaches --lr");
        }
        if settings.stop_after > Some(settings.steps) {
            note("warning: --stop-after is past --steps, so it has no effect");
        }
        // A checkpoint has each weight and its two averages. One more exists while it is written.
        let saves = settings
            .checkpoint_every
            .map_or(0, |every| settings.steps / every - position.step / every);
        let kept = settings.keep.map_or(saves, |keep| saves.min(keep as u64 + 1));
        let needed = (count as u64 * 4).saturating_mul(kept.saturating_mul(3) + 1);
        if let Some(free) = folder.free_bytes().filter(|&free| free < needed) {
            let [needed, free] = [needed, free].map(console::bytes);
            note(format!(
                "warning: the checkpoints and the model will take {needed}, and this disk has \
                 {free} free; --keep limits them"
            ));
        }
        let longest = source.config.max_position_embeddings;
        if settings.seq_len > longest {
            note(format!(
                "warning: --seq-len is past the {longest} positions of the model's config"
            ));
        }
    }

    /// With a `record`, the model is marked as that of a finished run.
    fn export(
        &self,
        inputs: &Inputs,
        record: Option<&Record>,
        folder: Option<&RunFolder>,
    ) -> Result<()> {
        let staged = self.consensus.agree(folder.map(RunFolder::stage_model).transpose())?;
        let saved = inputs.model.save(staged.as_deref()).and_then(|()| {
            let Some((folder, staged)) = folder.zip(staged) else { return Ok(()) };
            inputs.source.companions.write(&staged)?;
            record
                .iter()
                .try_for_each(|own| own.write_as_finished(&staged, inputs.settings.steps))?;
            folder.publish_model()?;
            say(format!("saved the model in {}", folder.model().display()));
            Ok(())
        });
        if let Some(folder) = folder.filter(|_| saved.is_err()) {
            folder.discard_staged_model().ok();
        }
        self.consensus.agree(saved)
    }

    /// From the export, so that the other ranks need not take part.
    fn show_sample(&self, inputs: &Inputs, folder: &RunFolder) -> Result<()> {
        let (device, tokenizer) = (self.mesh.device(), &inputs.source.tokenizer);
        let model = &Llama::load(folder.model(), device)?;
        let prompt = &BUILTIN_TEXT[..SAMPLE_PROMPT_BYTES];
        // Past the length that it was trained on, its text falls apart.
        let tokens = inputs.settings.seq_len.saturating_sub(prompt.len()).clamp(16, 400);
        let mut sample = format!("\nA sample:\n{prompt}");
        let writer = Writer { model, tokenizer, device, sampling: Sampling::default() };
        writer.write(prompt, tokens, &mut |text| {
            sample.push_str(text);
            true
        })?;
        console::show_text(&(sample + "\n")).ok();
        Ok(())
    }
}
