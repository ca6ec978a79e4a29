//! One rank's part in a run, from its inputs to its export.

use super::Options;
use super::consensus::Consensus;
use super::inputs::Inputs;
use super::layout::Layout;
use super::progress::Progress;
use super::run_folder::RunFolder;
use super::source::model_name;
use super::step::Stepper;
use crate::console::{self, note, quantity, say};
use crate::data::BUILTIN_TEXT;
use crate::generate::{Sampling, Writer};
use crate::models::Llama;
use crate::parallel::{DataParallel, DeviceMesh};
use crate::{Error, Result};

/// After this many skipped steps in a row, more are a waste of time.
const MOST_SKIPPED_IN_A_ROW: u64 = 50;
const SAMPLE_PROMPT_BYTES: usize = 16;

pub(super) struct Run<'a> {
    pub options: &'a Options,
    pub layout: Layout,
    pub mesh: &'a DeviceMesh,
    pub consensus: Consensus<'a>,
}

impl Run<'_> {
    pub fn carry_out(&self) -> Result<()> {
        let inputs = Inputs::open(self.options, self.mesh, &self.consensus)?;
        let wrapping = self.layout.apply(self.mesh, &inputs.model)?;
        let params = inputs.model.parameters();
        self.consensus.agree(params.iter().try_for_each(|param| param.local_value().map(drop)))?;
        let folder = (self.mesh.rank() == 0).then(|| self.claim_folder(&inputs));
        let mut folder = self.consensus.agree(folder.transpose())?;
        if let Some(folder) = &folder {
            self.announce(&inputs, folder);
        }
        let outcome = self.train(&inputs, wrapping, folder.as_mut())?;
        self.export(&inputs, folder.as_ref())?;
        self.consensus.agree(outcome)?;
        let Some(folder) = folder else { return Ok(()) };
        folder.remove_replaced_run()?;
        if self.options.is_built_in_run() { self.show_sample(&inputs, &folder) } else { Ok(()) }
    }

    fn claim_folder(&self, inputs: &Inputs) -> Result<RunFolder> {
        let folder = match &self.options.out {
            Some(path) => RunFolder::claim(path, self.options.overwrite)?,
            None => RunFolder::create(model_name(self.options.model.as_deref()))?,
        };
        let export =
            inputs.model.parameter_count() * size_of::<f32>() + inputs.source.companions.bytes();
        folder.prepare(export as u64)?;
        Ok(folder)
    }

    fn announce(&self, inputs: &Inputs, folder: &RunFolder) {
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
        let device = self.mesh.device().name();
        say(format!("layout  {}{}, on {device}", self.layout, link.unwrap_or_default()));
        say(format!("out     {}", folder.path().display()));

        let warning = source.tokenizer.warning_for(source.config.vocab_size);
        warning.into_iter().filter(|_| source.has_weights()).for_each(note);
        if self.options.warmup > Some(settings.steps) {
            note("warning: --warmup is past --steps, so the rate never reaches --lr");
        }
        let longest = source.config.max_position_embeddings;
        if settings.seq_len > longest {
            note(format!(
                "warning: --seq-len is past the {longest} positions of the model's config"
            ));
        }
    }

    /// The inner error is one that leaves the ranks in step and the weights worth exporting.
    fn train(
        &self,
        Inputs { settings, batches, model, .. }: &Inputs,
        wrapping: DataParallel,
        mut folder: Option<&mut RunFolder>,
    ) -> Result<Result<()>> {
        let params = model.parameters();
        let optimizer = settings.optimizer(&params);
        let deferring = self.layout.holds_whole_gradients().then_some(wrapping);
        let mut stepper =
            Stepper { mesh: self.mesh, settings, batches, model, params, optimizer, deferring };
        let mut progress = folder.is_some().then(|| Progress::new(settings.steps));
        let (mut recorded, mut skipped_in_a_row) = (Ok(()), 0);
        for step in 1..=settings.steps {
            let report = stepper.take(step)?;
            if let Some((folder, progress)) = folder.as_deref_mut().zip(progress.as_mut()) {
                progress.show(&report);
                if report.skipped {
                    progress.warn(&format!("step {step} was skipped: its gradient is not finite"));
                }
                // A full disk may have room again by the end, so the run goes on.
                if recorded.is_ok() {
                    recorded = folder.record(&report);
                    if let Err(error) = &recorded {
                        progress.warn(&format!("{error}; training goes on without metrics"));
                    }
                }
            }
            skipped_in_a_row = if report.skipped { skipped_in_a_row + 1 } else { 0 };
            if skipped_in_a_row == MOST_SKIPPED_IN_A_ROW.min(settings.steps) {
                return Ok(Err(Error::Device(format!(
                    "no gradient was finite in steps {} to {step}; lower --lr, or check the weights",
                    step + 1 - skipped_in_a_row
                ))));
            }
            if let Some(progress) = progress.take_if(|_| step == settings.steps) {
                progress.finish(&report);
            }
        }
        Ok(recorded)
    }

    fn export(&self, inputs: &Inputs, folder: Option<&RunFolder>) -> Result<()> {
        let staged = self.consensus.agree(folder.map(RunFolder::stage_model).transpose())?;
        let saved = inputs.model.save(staged.as_deref()).and_then(|()| {
            let Some((folder, staged)) = folder.zip(staged) else { return Ok(()) };
            inputs.source.companions.write(&staged)?;
            folder.publish_model()?;
            say(format!("saved the model in {}", folder.model().display()));
            Ok(())
        });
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
