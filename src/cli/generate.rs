//! `gradmesh generate`.

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Args;
use gradmesh_comms::Collective;

use crate::accel::Accelerator;
use crate::console::{note, show_text};
use crate::data::Tokenizer;
use crate::generate::{Sampling, Writer};
use crate::launch::{DeviceChoice, Launch, RankProgram};
use crate::models::Llama;
use crate::train::find_folder;
use crate::train::options::{not_negative, size, thread_count};
use crate::{Device, Error, Result};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub(super) struct Options {
    /// A Hugging Face folder, such as a run's `model`, or a Hub id
    #[arg(long)]
    model: String,
    /// The text to go on from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The most tokens to add
    #[arg(long, value_name = "N", default_value_t = 100)]
    max_tokens: usize,
    /// 0 takes the likeliest token, and more gives more variety
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = not_negative)]
    temperature: f64,
    /// Draw among only this many of the likeliest tokens
    #[arg(long, value_name = "N", value_parser = size())]
    top_k: Option<usize>,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// auto, cpu, wgpu or cuda
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// CPU threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = thread_count())]
    threads: Option<usize>,
}

pub(super) fn generate(options: &Options) -> Result<ExitCode> {
    Launch::new()
        .device(options.device)
        .threads(options.threads)
        .run_rank(None, |_| Ok(options))?;
    Ok(ExitCode::SUCCESS)
}

impl RankProgram for &Options {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, _: C) -> Result<()> {
        self.write(&Device::new(accelerator))
    }
}

impl Options {
    fn write(&self, device: &Device) -> Result<()> {
        let folder = find_folder(&self.model, true)?;
        let (model, tokenizer) = (&Llama::load(&folder, device)?, &Tokenizer::for_model(&folder)?);
        tokenizer.warning_for(model.config().vocab_size).into_iter().for_each(note);
        let &Self { temperature, top_k, seed, .. } = self;
        let sampling = Sampling { temperature: temperature as f32, top_k, seed };

        // The prompt is shown with the first text, so that a refused one prints nothing.
        let (mut prompt, mut shown) = (Some(self.prompt.as_str()), Ok(()));
        let mut show = |text: &str| {
            if shown.is_ok() {
                shown = show_text(&[prompt.take().unwrap_or_default(), text].concat());
            }
            shown.is_ok()
        };
        Writer { model, tokenizer, device, sampling }.write(
            &self.prompt,
            self.max_tokens,
            &mut show,
        )?;
        show("\n");
        match shown {
            Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
                Err(Error::Io(format!("cannot write the text: {cause}")))
            }
            _ => Ok(()),
        }
    }
}
