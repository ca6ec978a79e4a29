//! `gradmesh data preview`.

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Args;
use serde_json::{Value, json};

use super::data::{AnySample, RunData};
use super::options::Options;
use super::settings::Settings;
use super::source::ModelSource;
use crate::Result;
use crate::cli::console::{note, say};
use crate::data::{Dataset, PreferencePair, TextSpan, Tokenizer, Tokens};
use crate::models::Cnn;
use crate::units::counted;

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
    let source = ModelSource::without_weights(&options.train)?;
    source.check_end_tokens()?;
    let seq_len = Settings::new(&options.train, &source)?.seq_len;
    let data = RunData::open(&options.train, &source, seq_len)?;
    for index in 0..data.training.len().min(options.first) {
        let number = index + 1;
        say(match data.training.sample(index)? {
            sample if options.json => to_json(&sample).to_string(),
            AnySample::Text(tokens) => {
                format!("sample {number}: {}\n", marked(&tokens, &source.tokenizer)?)
            }
            AnySample::Pair(PreferencePair { chosen, rejected }) => format!(
                "sample {number}, chosen: {}\n\nsample {number}, rejected: {}\n",
                marked(&chosen, &source.tokenizer)?,
                marked(&rejected, &source.tokenizer)?
            ),
            AnySample::Image(image) => {
                format!("sample {number}: class {}\n{}", image.label, shaded(&image.pixels))
            }
        });
    }
    if options.json {
        for change in data.changes().iter().filter(|change| change.loses_data) {
            note(format!("warning: {}", change.description));
        }
    } else {
        for (label, text) in data.summaries() {
            say(format!("{label:8}{text}"));
        }
        let changes = data.changes();
        for change in &changes {
            let label = if change.loses_data { "warning" } else { "" };
            say(format!("{label:8}{}", change.description));
        }
        if changes.is_empty() && seq_len.is_some() {
            say("        no record is cut or dropped");
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn to_json(sample: &AnySample) -> Value {
    let of_tokens = |tokens: &Tokens| json!({"ids": Vec::from_iter(tokens.ids()), "is_target": Vec::from_iter(tokens.target_mask())});
    match sample {
        AnySample::Text(tokens) => of_tokens(tokens),
        AnySample::Pair(pair) => {
            json!({"chosen": of_tokens(&pair.chosen), "rejected": of_tokens(&pair.rejected)})
        }
        AnySample::Image(image) => json!({"pixels": image.pixels, "label": image.label}),
    }
}

fn marked(tokens: &Tokens, tokenizer: &Tokenizer) -> Result<String> {
    let is_coloured = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let [open, close] = if is_coloured { ["\x1b[32m⟦", "⟧\x1b[0m"] } else { ["⟦", "⟧"] };
    let shown = |TextSpan { text, is_target }| {
        if is_target { format!("{open}{text}{close}") } else { text }
    };
    let text: String = tokens.spans(tokenizer)?.into_iter().map(shown).collect();
    let all = counted(tokens.ids().len(), "token");
    let targets = counted(tokens.target_count(), "target");
    Ok(format!("{all}, with {targets} in ⟦ ⟧\n{text}"))
}

/// Two rows of pixels to a line, since a character is about twice as high as it is wide.
fn shaded(pixels: &[u8]) -> String {
    const SHADES: &[u8] = b" .:-=+*#%@";
    let line = |rows: &[u8]| {
        let sums =
            rows.iter().zip(&rows[Cnn::SIDE..]).map(|(&a, &b)| usize::from(a) + usize::from(b));
        sums.map(|sum| char::from(SHADES[sum * SHADES.len() / 511]))
            .chain(['\n'])
            .collect::<String>()
    };
    pixels.chunks(2 * Cnn::SIDE).map(line).collect()
}
