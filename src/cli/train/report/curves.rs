//! The charts of a run's metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use plotters::prelude::*;

use crate::cli::train::evaluations::is_share;
use crate::cli::train::metrics_log::read_rows;
use crate::graph::escaped;
use crate::units::{bytes, quantity};

/// More steps than this are drawn as means of their neighbours.
const MOST_POINTS: u64 = 500;
const SIZE: (u32, u32) = (480, 260);
const COLOURS: [RGBColor; 2] = [RGBColor(0x25, 0x63, 0xeb), RGBColor(0xea, 0x58, 0x0c)];

type Points = Vec<(f64, f64)>;

struct Chart {
    title: String,
    /// The names of its series, for training and for evaluation. A run may lack either.
    series: [String; 2],
    label: fn(f64) -> String,
    starts_at_zero: bool,
}

/// The series that no key of the metrics holds.
const SPEED: &str = "speed";

fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        0.001..100_000.0 => {
            format!("{value:.4}").trim_end_matches('0').trim_end_matches('.').into()
        }
        _ => format!("{value:.1e}"),
    }
}

/// The charts for a run with `series`, whose inputs are called `unit`.
fn charts(series: &BTreeMap<String, Points>, unit: &str) -> Vec<Chart> {
    let compared = |title: String, training: String, name: &str| Chart {
        title,
        series: [training, format!("eval_{name}")],
        label: if is_share(name) { |share| number(100.0 * share) + "%" } else { number },
        starts_at_zero: false,
    };
    let from_zero = |title: &str, name: &str, label| Chart {
        title: title.into(),
        series: [name.into(), String::new()],
        label,
        starts_at_zero: true,
    };
    let keys = series.keys();
    let metrics = keys.filter_map(|key| key.strip_prefix("train_").or(key.strip_prefix("eval_")));
    let mut charts = vec![compared("Loss".into(), "loss".into(), "loss")];
    for name in BTreeSet::from_iter(metrics.filter(|&name| name != "loss")) {
        let training = format!("train_{name}");
        let scope = if series.contains_key(&training) { "" } else { " in evaluation" };
        charts.push(compared(format!("{}{scope}", title_of(name)), training, name));
    }
    charts.extend([
        from_zero("Gradient norm", "grad_norm", number),
        from_zero("Learning rate", "lr", number),
        from_zero(&format!("Speed, in {unit} a second"), SPEED, quantity),
        from_zero("Peak memory of a rank", "peak_bytes", |count| bytes(count as u64)),
    ]);
    charts
}

/// `Reward margin` for `reward_margin`.
fn title_of(metric: &str) -> String {
    let mut letters = metric.chars();
    let first = letters.next().map(|letter| letter.to_ascii_uppercase());
    escaped(&String::from_iter(first.into_iter().chain(letters)).replace('_', " "))
}

/// Neighbouring steps that are drawn as one point.
#[derive(Clone, Copy, Default)]
struct Bin {
    step_sum: f64,
    value_sum: f64,
    count: f64,
}

/// The figures, as HTML, for the run in `folder`, which has taken `steps`.
pub(super) fn figures(folder: &Path, steps: u64, reads_tokens: bool) -> String {
    let (unit, inputs_key) =
        if reads_tokens { ("tokens", "input_tokens") } else { ("images", "tokens") };
    let all = read_series(folder, steps, inputs_key);
    let figure = |chart: &Chart| {
        let series = chart.series.each_ref().map(|name| all.get(name).cloned().unwrap_or_default());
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
    charts(&all, unit).iter().filter_map(figure).collect()
}

/// Each number in the metrics as a curve, by its key. The evaluation before step 1 is at step 0.
fn read_series(folder: &Path, steps: u64, inputs_key: &str) -> BTreeMap<String, Points> {
    let width = steps.div_ceil(MOST_POINTS).max(1);
    let mut bins: BTreeMap<String, BTreeMap<u64, Bin>> = BTreeMap::new();
    let mut add = |name: &str, step: u64, value: Option<f64>| {
        if let Some(value) = value.filter(|value| value.is_finite()) {
            let bin = bins.entry(name.into()).or_default().entry(step.div_ceil(width)).or_default();
            bin.step_sum += step as f64;
            bin.value_sum += value;
            bin.count += 1.0;
        }
    };
    for (step, row) in read_rows(folder).filter(|(step, _)| (1..=steps).contains(step)) {
        for (key, value) in row.as_object().into_iter().flatten() {
            match key.strip_prefix("initial_") {
                Some(key) => add(key, 0, value.as_f64()),
                None => add(key, step, value.as_f64()),
            }
        }
        let inputs_and_seconds = row[inputs_key].as_f64().zip(row["step_seconds"].as_f64());
        add(SPEED, step, inputs_and_seconds.map(|(inputs, seconds)| inputs / seconds));
    }
    let mean = |bin: &Bin| (bin.step_sum / bin.count, bin.value_sum / bin.count);
    bins.into_iter().map(|(name, bins)| (name, bins.values().map(mean).collect())).collect()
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
