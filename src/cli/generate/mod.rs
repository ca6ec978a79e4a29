//! `gradmesh generate`.

mod batch;
mod prompts;
mod writer;

use std::io::{self, ErrorKind, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use gradmesh_comms::Collective;

use self::prompts::{Prompt, PromptsFile};
use self::writer::{Ending, Writer};
use super::console::{note, show_text};
use super::flag_values::{not_negative, size, thread_count, top_p};
use super::train::ModelFlags;
use crate::accel::Accelerator;
use crate::data::Message;
use crate::generate::Sampling;
use crate::launch::{DeviceChoice, Launch, RankProgram};
use crate::{Device, Error, Result};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub(super) struct Options {
    #[command(flatten)]
    model: ModelFlags,
    /// The text to continue, or with --chat the message to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(required_unless_present_any = ["chat", "prompts"])]
    prompt: Option<String>,
    /// A batch: one prompt on each line, or JSON Lines with `prompt` or `messages`. It prints JSON Lines
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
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
    /// Draw among only the likeliest tokens whose probabilities sum to this
    #[arg(long, value_name = "P", value_parser = top_p)]
    top_p: Option<f32>,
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
        // A mistake in the file should not wait for a download.
        let file = self.prompts.as_deref().map(PromptsFile::read).transpose()?;
        let (source, model) = self.model.open(device)?;
        if self.temperature == 0.0 && (self.top_k.is_some() || self.top_p.is_some()) {
            note("warning: --top-k and --top-p have no effect at --temperature 0; raise it");
        }
        let has_chats = self.chat || file.as_ref().is_some_and(PromptsFile::has_chats);
        let writer = Writer::new(self, &source, &model, has_chats)?;
        match (&file, &self.prompt) {
            (Some(file), _) => batch::answer_all(self, &writer, file),
            (None, Some(text)) if !self.chat => {
                self.show(&writer, &Prompt::Text(text.clone()), text).map(drop)
            }
            (None, _) => self.converse(&writer),
        }
    }

    /// For the prompt at `index` in a batch. Each has its own draws, so a repeated prompt gets
    /// another answer.
    fn sampling(&self, index: usize) -> Sampling {
        let &Self { temperature, top_k, top_p, seed, .. } = self;
        Sampling {
            temperature: temperature as f32,
            top_k,
            top_p,
            seed: seed.wrapping_add(index as u64),
        }
    }

    /// Answers `--prompt`, or else each line of standard input.
    fn converse(&self, writer: &Writer) -> Result<()> {
        let mut messages = Vec::from_iter(self.system.as_ref().map(Message::system));
        let mut answer = |question: &str| {
            messages.push(Message::user(question));
            let text = self.show(writer, &Prompt::Chat(messages.clone()), "")?;
            messages.push(Message::assistant(text));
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

    /// Prints `opening` and the model's text. Gives that text.
    fn show(&self, writer: &Writer, prompt: &Prompt, opening: &str) -> Result<String> {
        // The opening is shown with the first text, so that a refused prompt prints nothing.
        let (mut opening, mut outcome) = (Some(opening), Ok(()));
        let mut show = |text: &str| {
            if outcome.is_ok() {
                outcome = show_text(&[opening.take().unwrap_or_default(), text].concat());
            }
            outcome.is_ok()
        };
        let (text, ending) = writer.write(prompt, self.sampling(0), &mut show)?;
        show("\n");
        if is_still_read(outcome)? {
            match ending {
                Ending::Stop => {}
                Ending::MaxTokens => {
                    note(format!(
                        "note: the text was cut short by --max-tokens {}",
                        self.max_tokens
                    ));
                }
                Ending::LastPosition => {
                    note("note: the text was cut short by the model's last position")
                }
            }
        }
        Ok(text)
    }
}

/// After a write to standard output. A closed pipe is no error.
fn is_still_read(written: io::Result<()>) -> Result<bool> {
    match written {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(cause) => Err(Error::Io(format!("cannot write the text: {cause}"))),
    }
}
