//! `gradmesh data preview`.

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Args;
use serde_json::json;

use super::Options;
use super::data::Data;
use super::settings::Settings;
use super::source::{Origin, Source, find_folder};
use crate::Result;
use crate::console::{counted, say};
use crate::data::{Sample, Subset, Tokenizer, Tokens};
use crate::models::any::Cnn;

#[derive(Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub(crate) struct PreviewOptions {
    #[command(flatten)]
    pub train: Options,
    /// How many samples to show
    #[arg(long, help_heading = "Preview", value_name = "N", default_value_t = 3)]
    first: usize,
    /// Print each sample's ids and targets as a line of JSON
    #[arg(long, help_heading = "Preview")]
    json: bool,
}

pub(crate) fn preview(options: &PreviewOptions) -> Result<ExitCode> {
    let origin = Origin::find(options.train.model.as_deref(), |name| find_folder(name, true))?;
    let source = Source::open(origin)?.with_flags(&options.train)?;
    let seq_len = Settings::new(&options.train, &source)?.seq_len;
    let Data { training, evaluation } = Data::open(&options.train, &source, seq_len)?;
    for index in 0..training.len.min(options.first) {
        say(match (training.sample(index)?, options.json) {
            (Sample::Text(own), true) => json!({"ids": Vec::from_iter(own.ids()), "is_target": Vec::from_iter(own.are_targets())}).to_string(),
            (Sample::Image { pixels, label }, true) => json!({"pixels": pixels, "label": label}).to_string(),
            (Sample::Text(own), false) => format!("sample {}: {}\n", index + 1, marked(&own, &source.tokenizer)?),
            (Sample::Image { pixels, label }, false) => format!("sample {}: class {label}\n{}", index + 1, shaded(&pixels)),
        });
    }
    if !options.json {
        for (label, text) in data_lines(&training, evaluation.as_ref()) {
            say(format!("{label:8}{text}"));
        }
        let changes = data_changes(&training, evaluation.as_ref());
        changes.iter().for_each(|(change, _)| say(format!("        {change}")));
        if changes.is_empty() && source.config.vocabulary().is_some() {
            say("        no record is cut or dropped");
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) fn data_lines(
    training: &Subset,
    evaluation: Option<&Subset>,
) -> Vec<(&'static str, String)> {
    let evaluation = evaluation.map(|own| match own.is_held_out {
        true => ("eval", format!("{} of those, held out", own.len)),
        false => ("eval", own.dataset.summary()),
    });
    [("data", training.dataset.summary())].into_iter().chain(evaluation).collect()
}

/// What is split, cut or dropped, each with whether anything is lost by it.
pub(super) fn data_changes(training: &Subset, evaluation: Option<&Subset>) -> Vec<(String, bool)> {
    let others = evaluation.filter(|own| !own.is_held_out).map(|own| own.dataset.changes());
    let others =
        others.into_iter().flatten().map(|(own, loses)| (format!("in --eval-data, {own}"), loses));
    training.dataset.changes().into_iter().chain(others).collect()
}

fn marked(tokens: &Tokens, tokenizer: &Tokenizer) -> Result<String> {
    let is_coloured = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let [open, close] = if is_coloured { ["\x1b[32m⟦", "⟧\x1b[0m"] } else { ["⟦", "⟧"] };
    let shown = |(text, is_target): (String, bool)| {
        if is_target { format!("{open}{text}{close}") } else { text }
    };
    let text: String = tokens.runs(tokenizer)?.into_iter().map(shown).collect();
    let [all, targets] = [(tokens.ids().len(), "token"), (tokens.targets(), "target")]
        .map(|own| counted(own.0, own.1));
    Ok(format!("{all}, with {targets} in ⟦ ⟧\n{text}"))
}

/// Two rows of pixels to a line, since a character is about twice as high as it is wide.
fn shaded(pixels: &[u8]) -> String {
    const SHADES: &[u8] = b" .:-=+*#%@";
    let line = |rows: &[u8]| {
        let sums =
            rows.iter().zip(&rows[Cnn::SIDE..]).map(|(&a, &b)| usize::from(a) + usize::from(b));
        sums.map(|own| char::from(SHADES[own * SHADES.len() / 511]))
            .chain(['\n'])
            .collect::<String>()
    };
    pixels.chunks(2 * Cnn::SIDE).map(line).collect()
}
