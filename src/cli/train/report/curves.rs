//! The charts of a run's metrics.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use plotters::prelude::*;
use serde_json::Value;

use crate::units::{bytes, quantity};

/// More steps than this are drawn as means of their neighbours.
const MOST_POINTS: u64 = 500;
const SIZE: (u32, u32) = (480, 260);
const COLOURS: [RGBColor; 2] = [RGBColor(0x25, 0x63, 0xeb), RGBColor(0xea, 0x58, 0x0c)];

type Points = Vec<(f64, f64)>;
type Measure = fn(&Value) -> Option<f64>;

struct Chart {
    title: &'static str,
    /// For training, and for evaluation.
    measures: [Measure; 2],
    label: fn(f64) -> String,
    starts_at_zero: bool,
}

const NONE: Measure = |_| None;

fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        0.001..100_000.0 => {
            format!("{value:.4}").trim_end_matches('0').trim_end_matches('.').into()
        }
        _ => format!("{value:.1e}"),
    }
}

const CHARTS: &[Chart] = &[
    Chart {
        title: "Loss",
        measures: [|row| row["loss"].as_f64(), |row| row["eval_loss"].as_f64()],
        label: number,
        starts_at_zero: false,
    },
    Chart {
        title: "Accuracy in evaluation",
        measures: [NONE, |row| row["eval_accuracy"].as_f64()],
        label: |share| number(100.0 * share) + "%",
        starts_at_zero: false,
    },
    Chart {
        title: "Gradient norm",
        measures: [|row| row["grad_norm"].as_f64(), NONE],
        label: number,
        starts_at_zero: true,
    },
    Chart {
        title: "Learning rate",
        measures: [|row| row["lr"].as_f64(), NONE],
        label: number,
        starts_at_zero: true,
    },
    Chart {
        title: "Speed, in targets a second",
        measures: [|row| Some(row["tokens"].as_f64()? / row["step_seconds"].as_f64()?), NONE],
        label: quantity,
        starts_at_zero: true,
    },
    Chart {
        title: "Peak memory of a rank",
        measures: [|row| row["peak_bytes"].as_f64(), NONE],
        label: |count| bytes(count as u64),
        starts_at_zero: true,
    },
];

/// Neighbouring steps that are drawn as one point.
#[derive(Clone, Copy, Default)]
struct Bin {
    step_sum: f64,
    value_sum: f64,
    count: f64,
}

/// The figures, as HTML, for a run that has taken `steps`.
pub(super) fn figures(metrics: &Path, steps: u64) -> String {
    let width = steps.div_ceil(MOST_POINTS).max(1);
    // By chart and by series.
    let empty = vec![Bin::default(); MOST_POINTS as usize + 1];
    let mut bins = vec![[empty.clone(), empty]; CHARTS.len()];
    let lines = File::open(metrics)
        .into_iter()
        .flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
    for row in lines.filter_map(|line| serde_json::from_slice::<Value>(&line).ok()) {
        let Some(step) = row["step"].as_u64().filter(|step| (1..=steps).contains(step)) else {
            continue;
        };
        let measures = CHARTS.iter().flat_map(|chart| chart.measures);
        for (measure, series) in measures.zip(bins.iter_mut().flatten()) {
            if let Some(value) = measure(&row).filter(|value| value.is_finite()) {
                let bin = &mut series[((step - 1) / width) as usize];
                bin.step_sum += step as f64;
                bin.value_sum += value;
                bin.count += 1.0;
            }
        }
    }
    let means = |series: Vec<Bin>| -> Points {
        let filled = series.iter().filter(|bin| bin.count > 0.0);
        filled.map(|bin| (bin.step_sum / bin.count, bin.value_sum / bin.count)).collect()
    };
    let figure = |(chart, series): (&Chart, [Points; 2])| {
        let has_both = series.iter().all(|points| !points.is_empty());
        let key = if has_both {
            " <span class=\"training\">training</span> <span class=\"evaluation\">evaluation</span>"
        } else {
            ""
        };
        Some(format!(
            "<figure><figcaption>{}{key}</figcaption>{}</figure>\n",
            chart.title,
            chart.draw(&series, steps)?
        ))
    };
    CHARTS.iter().zip(bins.into_iter().map(|series| series.map(means))).filter_map(figure).collect()
}

impl Chart {
    /// `None` if there is nothing to draw.
    fn draw(&self, series: &[Points; 2], steps: u64) -> Option<String> {
        let values = || series.iter().flatten().map(|&(_, value)| value);
        let (least, most) = (values().reduce(f64::min)?, values().reduce(f64::max)?);
        let margin = 0.05
            * if self.starts_at_zero || least == most {
                most.abs().max(1e-12)
            } else {
                most - least
            };
        let low = if self.starts_at_zero { 0.0 } else { (least - margin).max(least.min(0.0)) };
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
            let mut builder = ChartBuilder::on(&area);
            builder.margin(8).margin_right(24).x_label_area_size(38).y_label_area_size(64);
            let mut chart =
                builder.build_cartesian_2d(0.0..steps as f64, low..most + margin).ok()?;
            let whole =
                |step: &f64| if step.fract() == 0.0 { step.to_string() } else { String::new() };
            let label = |value: &f64| (self.label)(*value);
            let mut mesh = chart.configure_mesh();
            mesh.x_labels(7)
                .y_labels(7)
                .x_label_formatter(&whole)
                .y_label_formatter(&label)
                .x_desc("step");
            mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.08)).axis_style(BLACK.mix(0.4));
            mesh.label_style(("sans-serif", 15)).draw().ok()?;
            for (points, colour) in series.iter().zip(COLOURS) {
                let line = LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2));
                chart.draw_series(line.point_size(if points.len() <= 20 { 3 } else { 0 })).ok()?;
            }
        }
        Some(svg)
    }
}
