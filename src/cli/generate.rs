//! `gradmesh generate`.

use std::io::{self, ErrorKind, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use gradmesh_comms::Collective;

use super::console::{note, show_text};
use super::flag_values::{FLAG_NAMES, not_negative, quantization, size, thread_count};
use super::train::open_with_adapter;
use crate::accel::{Accelerator, Quantization};
use crate::data::{ChatTemplate, Message, Tokenizer};
use crate::generate::{Generator, Sampling};
use crate::launch::{DeviceChoice, Launch, RankProgram};
use crate::{Device, Error, Result};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub(super) struct Options {
    /// A Hugging Face folder, such as a run's `model`, or a Hub id
    #[arg(long)]
    model: String,
    /// A PEFT LoRA adapter for the model, such as a run's `adapter`
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// Quantise the model's linear layers, as the run that trained --adapter did
    #[arg(long, value_name = "FORMAT", value_parser = quantization(), requires = "adapter")]
    quantize: Option<Quantization>,
    /// The text to continue, or with --chat the message to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present = "chat")]
    prompt: Option<String>,
    /// Answer through the model's chat template. With no --prompt, answer each line of input
    #[arg(long)]
    chat: bool,
    /// The chat's system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "chat")]
    system: Option<String>,
    /// The most tokens to add
    #[arg(long, value_name = "N", default_value_t = 100)]
    max_tokens: usize,
    /// 0 takes the likeliest token, and more gives more variety
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = not_negative)]
    temperature: f64,
    /// Draw among only this many of the likeliest tokens
    #[arg(long, value_name = "N", value_parser = size())]
    top_k: Option<usize>,
    /// The seed for sampling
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
        let (source, model) =
            open_with_adapter(device, &self.model, self.adapter.as_deref(), self.quantize)?;
        let refusal =
            |problem: &str| Error::Input(format!("cannot use the model {}: {problem}", self.model));
        let Some((model, vocabulary)) = model.language().zip(source.config.vocabulary()) else {
            return Err(refusal("it classifies images; name a language model"));
        };
        let tokenizer = &source.tokenizer;
        if let Some(warning) = tokenizer.missing_file_warning(vocabulary.size) {
            note(format!("warning: {warning}"));
        }
        let &Self { temperature, top_k, seed, .. } = self;
        let generator = Generator::new(model, tokenizer, vocabulary)
            .sampling(Sampling { temperature: temperature as f32, top_k, seed })
            .setting_names(FLAG_NAMES);
        if !self.chat {
            let prompt = self.prompt.as_deref().unwrap_or_default();
            return self.show(&generator, &generator.prompt_ids(prompt)?, prompt, "").map(drop);
        }
        // The error's advice names a flag that only `train` has.
        let without_advice =
            |error: Error| refusal(error.to_string().split(';').next().unwrap_or_default());
        let template = source.chat_template().map_err(without_advice)?;
        self.converse(&generator.stop_at(template.end_token()), tokenizer, &template)
    }

    /// Answers `--prompt`, or else each line of standard input.
    fn converse(
        &self,
        generator: &Generator,
        tokenizer: &Tokenizer,
        template: &ChatTemplate,
    ) -> Result<()> {
        let mut messages = Vec::from_iter(self.system.as_ref().map(Message::system));
        let mut answer = |question: &str| {
            messages.push(Message::user(question));
            let prompt = tokenizer.encode(&template.render_prompt(&messages)?)?;
            let ending = if template.end_token().is_none() { template.answer_ending() } else { "" };
            messages.push(Message::assistant(self.show(generator, &prompt, "", ending)?));
            Ok(())
        };
        if let Some(prompt) = &self.prompt {
            return answer(prompt);
        }
        if io::stdin().is_terminal() {
            note("Type a message and press Enter. Ctrl-C ends the chat.");
        }
        io::stdin().lines().try_for_each(|line| {
            let line =
                line.map_err(|cause| Error::Input(format!("cannot read standard input: {cause}")))?;
            let line = line.trim_start_matches('\u{feff}');
            if line.trim().is_empty() { Ok(()) } else { answer(line) }
        })
    }

    /// Prints `opening` and the model's text, up to any `ending` that is not empty. Gives that text.
    fn show(
        &self,
        generator: &Generator,
        ids: &[u32],
        opening: &str,
        ending: &str,
    ) -> Result<String> {
        // The opening is shown with the first text, so that a refused prompt prints nothing.
        let (mut opening, mut outcome) = (Some(opening), Ok(()));
        let mut show = |text: &str| {
            if outcome.is_ok() {
                outcome = show_text(&[opening.take().unwrap_or_default(), text].concat());
            }
            outcome.is_ok()
        };
        let (mut text, mut shown) = (String::new(), 0);
        let end_of = |text: &str| text.find(ending).filter(|_| !ending.is_empty());
        generator.stream(ids, self.max_tokens, |part| {
            text.push_str(part);
            let certain = end_of(&text)
                .unwrap_or(text.floor_char_boundary(text.len().saturating_sub(ending.len())));
            show(&text[std::mem::replace(&mut shown, certain)..certain]) && end_of(&text).is_none()
        })?;
        text.truncate(end_of(&text).unwrap_or(text.len()));
        show(&format!("{}\n", &text[shown..]));
        match outcome {
            Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
                Err(Error::Io(format!("cannot write the text: {cause}")))
            }
            _ => Ok(text),
        }
    }
}
