//! `report.html`: a run on one page, which needs no other file and runs no script.

mod curves;
mod samples;

use std::path::{Path, PathBuf};

pub(super) use samples::{SampleOutput, sample_outputs};

use self::samples::GeneratedText;
use super::announcement::SummaryLine;
use super::files::REPORT_FILE;
use super::inputs::Inputs;
use crate::Result;
use crate::data::{Image, TextSpan};
use crate::durable::replace_file;
use crate::graph::escaped;
use crate::messages::harmless;
use crate::models::Cnn;
use crate::train::keys::UNSET;

pub(super) struct Report<'a> {
    pub inputs: &'a Inputs,
    pub summary: &'a [SummaryLine],
    pub outputs: &'a [SampleOutput],
    /// How the run ended, such as `finished`.
    pub ending: &'a str,
    /// The last step taken.
    pub step: u64,
}

impl Report<'_> {
    pub fn write(&self, folder: &Path) -> Result<PathBuf> {
        let Self { inputs: Inputs { source, settings, data, .. }, ending, step, .. } = *self;
        let mut flags = settings.all_flags();
        flags.retain(|(_, value)| ![UNSET, "[]"].contains(&value.as_str()));
        let outputs: String = self.outputs.iter().map(output_html).collect();
        let (class, key) = match self.outputs.first() {
            Some(SampleOutput::Image { .. }) => ("figures", ""),
            _ => ("texts", ", with their <mark>targets</mark> marked"),
        };
        let page = format!(
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}</title>
<style>{style}</style>
<h1>{name}</h1>
<p>The run {ending} after step {step} of {steps}.</p>
{summary}
<h2>Curves</h2>
<div class="figures">{figures}</div>
<h2>Samples</h2>
<p>From the {set} data{key}.</p>
<div class="{class}">{outputs}</div>
<h2>Configuration</h2>
{flags}
<details><summary>The model's config.json</summary><pre>{config}</pre></details>
</html>
"#,
            name = escaped(&folder.display().to_string()),
            style = include_str!("style.css"),
            steps = settings.config.steps,
            summary = table(self.summary),
            figures = curves::figures(folder, step, settings.seq_len.is_some()),
            set = if data.evaluation.is_some() { "evaluation" } else { "training" },
            flags = table(&flags),
            config = escaped(&source.config.to_json()),
        );
        let path = folder.join(REPORT_FILE);
        replace_file(&path, page.as_bytes()).map(|()| path)
    }
}

fn table(rows: &[(&str, String)]) -> String {
    let row = |(label, text): &(&str, String)| {
        format!("<tr><th>{}</th><td>{}</td></tr>\n", escaped(label), escaped(text))
    };
    format!("<table>\n{}</table>", rows.iter().map(row).collect::<String>())
}

fn output_html(output: &SampleOutput) -> String {
    match output {
        SampleOutput::Text { spans, rejected, generated } => {
            text_html(spans, rejected.as_deref(), generated.as_ref())
        }
        SampleOutput::Image { image, predicted } => image_html(image, *predicted),
    }
}

fn spans_html(spans: &[TextSpan]) -> String {
    let span_html = |TextSpan { text, is_target }: &TextSpan| {
        if *is_target { format!("<mark>{}</mark>", escaped(text)) } else { escaped(text) }
    };
    format!("<pre>\n{}</pre>\n", spans.iter().map(span_html).collect::<String>())
}

fn text_html(
    spans: &[TextSpan],
    rejected: Option<&[TextSpan]>,
    generated: Option<&GeneratedText>,
) -> String {
    let mut html = spans_html(spans);
    if let Some(rejected) = rejected {
        html = format!("<p>Chosen:</p>\n{html}<p>Rejected:</p>\n{}", spans_html(rejected));
    }
    if let Some(GeneratedText { prompt, continuation, cut_by }) = generated {
        let [prompt, continuation] = [prompt, continuation].map(|text| escaped(&harmless(text)));
        html += &format!(
            "<p>Given its start, the trained model <ins>writes</ins>:</p>\n\
             <pre>\n{prompt}<ins>{continuation}</ins></pre>\n"
        );
        if let Some(limit) = cut_by {
            html +=
                &format!("<p class=\"cut\">This text was cut short by {}.</p>\n", escaped(limit));
        }
    }
    html
}

fn image_html(Image { pixels, label, .. }: &Image, predicted: Option<u32>) -> String {
    let dot = |(at, grey): (usize, &u8)| {
        let (x, y) = (at % Cnn::SIDE, at / Cnn::SIDE);
        format!("<path d=\"M{x} {y}h1v1h-1\" fill=\"#{grey:02x}{grey:02x}{grey:02x}\"/>")
    };
    let dots: String = pixels.iter().enumerate().filter(|(_, grey)| **grey > 0).map(dot).collect();
    let (class, verdict) = match predicted {
        Some(predicted) if predicted == u32::from(*label) => ("", ", right".into()),
        Some(predicted) => ("wrong", format!(", taken for {predicted}")),
        None => ("", String::new()),
    };
    format!(
        "<figure class=\"image\"><svg viewBox=\"0 0 {0} {0}\" shape-rendering=\"crispEdges\">{dots}</svg>\
         <figcaption class=\"{class}\">class {label}{verdict}</figcaption></figure>\n",
        Cnn::SIDE
    )
}
