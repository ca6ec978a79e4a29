//! A plan for people, and as JSON.

use serde_json::{Map, Value, json};

use super::dry_run::DryRun;
use super::search::Candidate;
use super::timing::SpeedFlags;
use crate::train::{Forecast, MemoryCategory};
use crate::units::{bytes, counted, quantity};

pub(super) struct Report<'a> {
    pub name: &'a str,
    pub dry_run: &'a DryRun,
    pub forecast: Forecast,
    pub speeds: &'a SpeedFlags,
    pub fitting: Option<Fitting>,
}

/// The layouts that fit a device's memory, best first.
pub(super) struct Fitting {
    pub memory: u64,
    pub layouts: Vec<Candidate>,
}

fn seconds(time: f64) -> String {
    match time {
        ..1e-3 => format!("{:.1} µs", time * 1e6),
        ..1.0 => format!("{:.1} ms", time * 1e3),
        _ => format!("{time:.2} s"),
    }
}

impl Report<'_> {
    pub fn to_text(&self) -> String {
        let (DryRun { settings, layout, .. }, forecast) = (self.dry_run, &self.forecast);
        let mut lines = vec![
            format!("model    {}: {} parameters", self.name, quantity(forecast.parameters as f64)),
            format!("layout   {layout}"),
            format!(
                "batch    {} {}; rank {} takes {} in {}",
                settings.config.batch_size,
                settings.seq_len.map_or("images".into(), |len| format!("x {len} tokens")),
                self.dry_run.rank(),
                counted(self.local_samples(), "sample"),
                if forecast.micro_batches == 1 {
                    "one pass".into()
                } else {
                    format!("{} passes", forecast.micro_batches)
                }
            ),
            format!("\nmemory   {} at its peak", bytes(forecast.peak_bytes)),
        ];
        for category in MemoryCategory::ALL {
            let name = category.name().replace('_', " ");
            lines.push(format!("  {name:17}{:>10}", bytes(forecast.bytes_for(category))));
        }
        lines.push(format!("traffic  {} sent in a step", bytes(forecast.sent_bytes())));
        for (axis, traffic) in &forecast.traffic {
            lines.push(format!(
                "  {axis:17}{:>10} in {}",
                bytes(traffic.sent_bytes),
                counted(traffic.calls as usize, "call")
            ));
        }
        lines.push(format!("compute  {:.3e} FLOPs in a step", forecast.flops));
        lines.extend(self.speeds.are_given().then(|| self.time_text()));
        if let Some(idle @ 1..) =
            layout.data_parallel_size().checked_sub(settings.config.batch_size)
        {
            lines.push(format!(
                "\nnote: {} would have no sample; raise --batch-size",
                counted(idle, "data-parallel rank")
            ));
        }
        if let Some(Fitting { memory, layouts }) = &self.fitting {
            lines.push(self.fitting_text(*memory, layouts));
        }
        lines.join("\n")
    }

    fn local_samples(&self) -> usize {
        let share = self.dry_run.layout.data_parallel_rank(self.dry_run.rank());
        self.dry_run.shares().samples_of(share)
    }

    /// What one device would need for the whole step, if it had the memory.
    fn seconds_alone(&self) -> Option<f64> {
        let mut alone =
            DryRun { layout: self.dry_run.layout.alone(), rank: None, ..self.dry_run.clone() };
        alone.settings.config.batch_size = 1;
        alone.settings.config.micro_batch_size = None;
        alone.settings.config.shares.clear();
        Some(
            self.speeds.times(&alone.forecast().ok()?).compute
                * self.dry_run.settings.config.batch_size as f64,
        )
    }

    fn time_text(&self) -> String {
        let times = self.speeds.times(&self.forecast);
        let parts = [
            ("computing", times.compute),
            ("tp traffic", times.tensor_parallel),
            ("dp, fsdp traffic", times.data_parallel),
        ];
        let mut lines = vec![format!("time     at least {} a step", seconds(times.floor()))];
        for (name, time) in parts.into_iter().filter(|&(_, time)| time > 0.0) {
            lines.push(format!("  {name:17}{:>10}", seconds(time)));
        }
        if let Some(alone) = self.seconds_alone().filter(|_| self.dry_run.layout.ranks() > 1) {
            let (ranks, gain) = (self.dry_run.layout.ranks(), alone / times.floor());
            let comparison = if gain < 1.0 {
                format!("at least {:.2} times slower", gain.recip())
            } else {
                format!("at most {gain:.2} times as fast")
            };
            lines.push(format!(
                "  one device would need {}, so {ranks} are {comparison}",
                seconds(alone)
            ));
        }
        if times.data_parallel > times.compute + times.tensor_parallel
            || times.tensor_parallel > times.compute
        {
            lines.push(
                "  the links set the pace, so more machines cannot help at this batch size".into(),
            );
        }
        lines.join("\n")
    }

    fn fitting_text(&self, memory: u64, candidates: &[Candidate]) -> String {
        let (fits, limit) = (self.forecast.peak_bytes <= memory, bytes(memory));
        let mut lines =
            vec![format!("\nThis layout {} {limit}.", if fits { "fits" } else { "does not fit" })];
        let Some(best) = candidates.first() else {
            return lines[0].clone()
                + " Nor does any other that the flags allow; add ranks, or lower --seq-len.";
        };
        let measure = if self.speeds.are_given() { "least time" } else { "rel. time" };
        lines.push(format!("\n{:>10} {:>10} {measure:>10}  flags", "memory", "sent"));
        for candidate in candidates {
            let [time, least] =
                [candidate, best].map(|candidate| self.speeds.times(&candidate.forecast).floor());
            let time = if self.speeds.are_given() {
                seconds(time)
            } else {
                format!("{:.2}", time / least)
            };
            let [memory, sent] =
                [candidate.forecast.peak_bytes, candidate.forecast.sent_bytes()].map(bytes);
            lines.push(format!(
                "{memory:>10} {sent:>10} {time:>10}  {}",
                candidate.flags(self.dry_run)
            ));
        }
        if !self.speeds.are_given() {
            lines.push("The times take 1,000 FLOPs to cost as much as a byte; --tflops and --link-gbits set that.".into());
        }
        lines.push(format!("\nbest: {}", best.flags(self.dry_run)));
        lines.join("\n")
    }

    fn figures(&self, forecast: &Forecast) -> Value {
        let parts = MemoryCategory::ALL
            .map(|category| (category.name().into(), forecast.bytes_for(category).into()));
        let axes = forecast
            .traffic
            .iter()
            .map(|(axis, traffic)| (axis.clone(), traffic.sent_bytes.into()));
        json!({
            "peak_bytes": forecast.peak_bytes,
            "memory_bytes": Map::from_iter(parts),
            "comm_bytes_per_step": forecast.sent_bytes(),
            "comm_bytes_by_axis": Map::from_iter(axes),
            "flops_per_step": forecast.flops,
            "micro_batches": forecast.micro_batches,
            "least_step_seconds": self.speeds.are_given().then(|| self.speeds.times(forecast).floor()),
        })
    }

    pub fn to_json(&self) -> Value {
        let mut plan = self.figures(&self.forecast);
        (plan["parameters"], plan["ranks"]) =
            (self.forecast.parameters.into(), self.dry_run.layout.ranks().into());
        plan["rank"] = self.dry_run.rank().into();
        if let Some(Fitting { memory, layouts }) = &self.fitting {
            let described = |candidate: &Candidate| {
                let mut layout = self.figures(&candidate.forecast);
                layout["flags"] = candidate.flags(self.dry_run).into();
                layout
            };
            plan["fits"] = (self.forecast.peak_bytes <= *memory).into();
            plan["layouts"] = layouts.iter().map(described).collect();
        }
        plan
    }
}
