//! `report.html`: a run on one page, which needs no other file and runs no script.

mod curves;
mod exhibits;

use std::path::{Path, PathBuf};

pub(super) use exhibits::{Exhibit, exhibits};

use super::announcement::Facts;
use super::inputs::Inputs;
use super::metrics::METRICS_FILE;
use crate::Result;
use crate::durable::write_file;
use crate::graph::escaped;
use crate::models::any::Cnn;

pub(super) const REPORT_FILE: &str = "report.html";

pub(super) struct Report<'a> {
    pub inputs: &'a Inputs,
    pub facts: &'a Facts,
    pub exhibits: &'a [Exhibit],
    /// How the run ended, and after which step.
    pub ending: (&'static str, u64),
}

impl Report<'_> {
    pub fn write(&self, folder: &Path) -> Result<PathBuf> {
        let (Inputs { source, settings, evaluation, .. }, (how, step)) = (self.inputs, self.ending);
        let flags = settings.lines();
        let flags = flags
            .iter()
            .filter_map(|own| own.split_once(' '))
            .filter(|own| !["unset", "[]"].contains(&own.1));
        let exhibits: String = self.exhibits.iter().map(Exhibit::to_html).collect();
        let (class, key) = match self.exhibits.first() {
            Some(Exhibit::Image { .. }) => ("figures", ""),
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
<p>The run {how} after step {step} of {steps}.</p>
{facts}
<h2>Curves</h2>
<div class="figures">{figures}</div>
<h2>Samples</h2>
<p>From the {set} data{key}.</p>
<div class="{class}">{exhibits}</div>
<h2>Configuration</h2>
{flags}
<details><summary>The model's config.json</summary><pre>{config}</pre></details>
</html>
"#,
            name = escaped(&folder.display().to_string()),
            style = include_str!("style.css"),
            steps = settings.steps,
            facts = table(self.facts.iter().map(|(label, text)| (*label, &text[..]))),
            figures = curves::figures(&folder.join(METRICS_FILE), step),
            set = if evaluation.is_some() { "evaluation" } else { "training" },
            flags = table(flags),
            config = escaped(&source.config.to_json()),
        );
        let path = folder.join(REPORT_FILE);
        write_file(&path, page.as_bytes()).map(|()| path)
    }
}

fn table<'a>(rows: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let row = |(label, text): (&str, &str)| {
        format!("<tr><th>{}</th><td>{}</td></tr>\n", escaped(label), escaped(text))
    };
    format!("<table>\n{}</table>", rows.map(row).collect::<String>())
}

impl Exhibit {
    fn to_html(&self) -> String {
        match self {
            Self::Text { runs, written } => {
                let run = |(text, is_target): &(String, bool)| {
                    if *is_target {
                        format!("<mark>{}</mark>", escaped(text))
                    } else {
                        escaped(text)
                    }
                };
                let written = written.as_ref().map(|own| {
                    let [prompt, text] = own.each_ref().map(|own| escaped(&crate::console::harmless(own)));
                    format!("<p>Given its start, the trained model <ins>writes</ins>:</p>\n<pre>\n{prompt}<ins>{text}</ins></pre>\n")
                });
                format!(
                    "<pre>\n{}</pre>\n{}",
                    runs.iter().map(run).collect::<String>(),
                    written.unwrap_or_default()
                )
            }
            Self::Image { pixels, label, chosen } => {
                let dot = |(at, grey): (usize, &u8)| {
                    format!(
                        "<path d=\"M{} {}h1v1h-1\" fill=\"#{grey:02x}{grey:02x}{grey:02x}\"/>",
                        at % Cnn::SIDE,
                        at / Cnn::SIDE
                    )
                };
                let dots: String =
                    pixels.iter().enumerate().filter(|own| *own.1 > 0).map(dot).collect();
                let (class, verdict) = match chosen {
                    Some(own) if *own == usize::from(*label) => ("", ", right".into()),
                    Some(own) => ("wrong", format!(", taken for {own}")),
                    None => ("", String::new()),
                };
                format!(
                    "<figure class=\"image\"><svg viewBox=\"0 0 {0} {0}\" shape-rendering=\"crispEdges\">{dots}</svg>\
                     <figcaption class=\"{class}\">class {label}{verdict}</figcaption></figure>\n",
                    Cnn::SIDE
                )
            }
        }
    }
}
