//! A plan for people, and as JSON.

use serde_json::{Map, Value, json};

use super::forecast::{Forecast, PART_NAMES};
use super::rehearsal::Rehearsal;
use super::search::Candidate;
use super::timing::Speeds;
use crate::console::{bytes, counted, quantity};

pub(super) struct Report<'a> {
    pub name: &'a str,
    pub rehearsal: &'a Rehearsal,
    pub forecast: Forecast,
    pub speeds: &'a Speeds,
    /// A device's memory, and the layouts that fit it.
    pub fitting: Option<(u64, Vec<Candidate>)>,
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
        let (Rehearsal { settings, layout, .. }, forecast) = (self.rehearsal, &self.forecast);
        let mut lines = vec![
            format!("model    {}: {} parameters", self.name, quantity(forecast.parameters as f64)),
            format!("layout   {layout}"),
            format!(
                "batch    {} {}; rank {} takes {} in {}",
                settings.batch_size,
                if settings.seq_len == 0 {
                    "images".into()
                } else {
                    format!("x {} tokens", settings.seq_len)
                },
                self.rehearsal.rank(),
                counted(self.own_samples(), "sample"),
                if forecast.micro_batches == 1 {
                    "one pass".into()
                } else {
                    format!("{} passes", forecast.micro_batches)
                }
            ),
            format!("\nmemory   {} at its peak", bytes(forecast.peak_bytes)),
        ];
        let parts = PART_NAMES.iter().zip(forecast.parts);
        lines.extend(
            parts.map(|(name, own)| format!("  {:17}{:>10}", name.replace('_', " "), bytes(own))),
        );
        lines.push(format!("traffic  {} sent in a step", bytes(forecast.sent_bytes())));
        for (axis, own) in &forecast.traffic {
            lines.push(format!(
                "  {axis:17}{:>10} in {}",
                bytes(own.sent_bytes),
                counted(own.calls as usize, "call")
            ));
        }
        lines.push(format!("compute  {:.3e} FLOPs in a step", forecast.flops));
        lines.extend(self.speeds.are_given().then(|| self.time_text()));
        if let Some(idle @ 1..) = layout.share_of(0).1.checked_sub(settings.batch_size) {
            lines.push(format!(
                "\nnote: {} would have no sample; raise --batch-size",
                counted(idle, "data-parallel rank")
            ));
        }
        lines.extend(
            self.fitting.iter().map(|(memory, candidates)| self.fitting_text(*memory, candidates)),
        );
        lines.join("\n")
    }

    fn own_samples(&self) -> usize {
        let share = self.rehearsal.layout.share_of(self.rehearsal.rank()).0;
        self.rehearsal.shares().micro_batches(share, None)[0].len()
    }

    /// What one device would need for the whole step, if it had the memory.
    fn seconds_alone(&self) -> Option<f64> {
        let mut alone = Rehearsal {
            layout: self.rehearsal.layout.alone(),
            rank: None,
            ..self.rehearsal.clone()
        };
        (alone.settings.batch_size, alone.settings.micro_batch_size, alone.settings.shares) =
            (1, None, Vec::new());
        Some(
            self.speeds.times(&alone.forecast().ok()?).compute
                * self.rehearsal.settings.batch_size as f64,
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
        lines.extend(
            parts
                .iter()
                .filter(|own| own.1 > 0.0)
                .map(|(name, own)| format!("  {name:17}{:>10}", seconds(*own))),
        );
        if let Some(alone) = self.seconds_alone().filter(|_| self.rehearsal.layout.ranks() > 1) {
            let (ranks, gain) = (self.rehearsal.layout.ranks(), alone / times.floor());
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
        let (fits, room) = (self.forecast.peak_bytes <= memory, bytes(memory));
        let mut lines =
            vec![format!("\nThis layout {} {room}.", if fits { "fits" } else { "does not fit" })];
        let Some(best) = candidates.first() else {
            return lines[0].clone()
                + " Nor does any other that the flags allow; add ranks, or lower --seq-len.";
        };
        let measure = if self.speeds.are_given() { "least time" } else { "rel. time" };
        lines.push(format!("\n{:>10} {:>10} {measure:>10}  flags", "memory", "sent"));
        for own in candidates {
            let [time, least] = [own, best].map(|own| self.speeds.times(&own.forecast).floor());
            let time = if self.speeds.are_given() {
                seconds(time)
            } else {
                format!("{:.2}", time / least)
            };
            let [memory, sent] = [own.forecast.peak_bytes, own.forecast.sent_bytes()].map(bytes);
            lines
                .push(format!("{memory:>10} {sent:>10} {time:>10}  {}", own.flags(self.rehearsal)));
        }
        if !self.speeds.are_given() {
            lines.push("The times take 1,000 FLOPs to cost as much as a byte; --tflops and --link-gbits set that.".into());
        }
        lines.push(format!("\nbest: {}", best.flags(self.rehearsal)));
        lines.join("\n")
    }

    fn figures(&self, forecast: &Forecast) -> Value {
        let parts =
            PART_NAMES.iter().zip(forecast.parts).map(|(name, own)| (name.to_string(), own.into()));
        let axes = forecast.traffic.iter().map(|(axis, own)| (axis.clone(), own.sent_bytes.into()));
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
            (self.forecast.parameters.into(), self.rehearsal.layout.ranks().into());
        plan["rank"] = self.rehearsal.rank().into();
        if let Some((memory, candidates)) = &self.fitting {
            let described = |own: &Candidate| {
                let mut layout = self.figures(&own.forecast);
                layout["flags"] = own.flags(self.rehearsal).into();
                layout
            };
            plan["fits"] = (self.forecast.peak_bytes <= *memory).into();
            plan["layouts"] = candidates.iter().map(described).collect();
        }
        plan
    }
}
