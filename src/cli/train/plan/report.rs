//! A plan for people.

use super::dry_run::DryRun;
use super::hardware::Hardware;
use super::rank_plan::{RankPlan, largest_sender};
use super::search::Candidate;
use super::step_model::{StepTime, layer_ranges, predicted_step};
use crate::train::MemoryCategory;
use crate::units::{bytes, counted, quantity};

pub(super) struct Report<'a> {
    pub name: &'a str,
    pub dry_run: &'a DryRun,
    pub hardware: &'a Hardware,
    /// The rank that the report is about.
    pub chosen: RankPlan,
    /// Whether a flag chose it.
    pub is_of_one_rank: bool,
    /// [`RankPlan::of_each_kind`].
    pub ranks: Vec<RankPlan>,
    /// If the flags give speeds.
    pub time: Option<StepTime>,
    /// The layouts that fit `--memory`, best first, if that is given.
    pub layouts: Option<Vec<Candidate>>,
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
        let (DryRun { settings, layout, .. }, forecast) = (self.dry_run, &self.chosen.forecast);
        let mut lines = vec![
            format!("model    {}: {} parameters", self.name, quantity(forecast.parameters as f64)),
            format!("layout   {layout}"),
            format!(
                "batch    {} {}; rank {} takes {} in {}",
                settings.config.batch_size,
                settings.seq_len.map_or("images".into(), |len| format!("x {len} tokens")),
                self.chosen.rank,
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
        lines.extend(self.time.as_ref().map(|time| self.time_text(time)));
        lines.extend((self.ranks.len() > 1).then(|| self.table_of_ranks()));
        if let Some(idle @ 1..) =
            layout.data_parallel_size().checked_sub(settings.config.batch_size)
        {
            lines.push(format!(
                "\nnote: {} would have no sample; raise --batch-size",
                counted(idle, "data-parallel rank")
            ));
        }
        lines.extend(self.layouts.as_ref().map(|layouts| self.fitting_text(layouts)));
        lines.join("\n")
    }

    pub fn fits(&self) -> bool {
        self.ranks.iter().chain([&self.chosen]).all(RankPlan::fits)
    }

    fn local_samples(&self) -> usize {
        let share = self.dry_run.layout.data_parallel_rank(self.chosen.rank);
        self.dry_run.shares().samples_of(share)
    }

    /// What the fastest device would need for the whole step, if it had the memory.
    fn seconds_alone(&self) -> Option<f64> {
        let alone = self.dry_run.of_one_sample(self.dry_run.layout.alone());
        let fastest = self.ranks.iter().min_by(|a, b| {
            let [a, b] = [a, b].map(|plan| self.hardware.ranks[plan.rank].speed.stated_flops());
            b.total_cmp(&a)
        })?;
        let sample = predicted_step(&alone, &self.hardware.of_ranks(&[fastest.rank])).ok()?;
        Some(sample.seconds * self.dry_run.settings.config.batch_size as f64)
    }

    fn time_text(&self, time: &StepTime) -> String {
        let mut lines = vec![format!("time     about {} a step", seconds(time.seconds))];
        let parts = [
            ("computing", time.compute),
            ("pipeline bubble", time.idle),
            ("waiting for links", time.wire),
        ];
        // Rounding leaves a part that is none a little above 0.
        for (name, part) in parts.into_iter().filter(|&(_, part)| part > 1e-9 * time.seconds) {
            lines.push(format!("  {name:17}{:>10}", seconds(part)));
        }
        let least = self.chosen.least;
        let sending = [
            ("pp", least.pipeline),
            ("dp and fsdp", least.data_parallel),
            ("tp", least.tensor_parallel),
        ];
        for (axes, time) in sending.into_iter().filter(|&(_, time)| time > 0.0) {
            lines.push(format!("  the {axes} traffic takes {} on its link", seconds(time)));
        }
        let ranks = self.dry_run.layout.ranks();
        if let Some(alone) = self.seconds_alone().filter(|_| ranks > 1) {
            let comparison = match alone / time.seconds {
                gain @ ..1.0 => format!("{:.2} times slower", gain.recip()),
                gain => format!("{gain:.2} times as fast"),
            };
            lines.push(format!(
                "  one device would need {}, so {ranks} are {comparison}",
                seconds(alone)
            ));
        }
        if least.data_parallel.max(least.pipeline) > time.compute + least.tensor_parallel
            || least.tensor_parallel > time.compute
        {
            lines.push(
                "  the links set the pace, so more machines cannot help in this layout".into(),
            );
        }
        lines.join("\n")
    }

    /// The layers of the stage of `rank`, numbered from 0, and what else it has.
    fn describe_stage(&self, rank: usize) -> String {
        let layout = &self.dry_run.layout;
        let stage = layout.stage_of(rank);
        let Some(layers) = layer_ranges(&layout.stages).nth(stage) else { return "all".into() };
        let parts = [
            (stage == 0).then(|| "input".into()),
            (layers.len() == 1).then(|| layers.start.to_string()),
            (layers.len() > 1).then(|| format!("{}-{}", layers.start, layers.end - 1)),
            (stage + 1 == layout.pp).then(|| "output".into()),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        if parts.is_empty() { "none".into() } else { parts.join(", ") }
    }

    fn table_of_ranks(&self) -> String {
        let row = |[stage, rank, layers, memory, sent, flops, compute, sending]: [String; 8]| {
            let line = format!(
                "{stage:>5} {rank:>6}  {layers:16}{memory:>10} {sent:>10} {flops:>9} {compute:>10} {sending:>10}"
            );
            line.trim_end().to_owned()
        };
        let timed = |text: String| if self.time.is_some() { text } else { String::new() };
        let [stage, rank, layers, memory, sent, flops, compute, sending] =
            ["stage", "rank", "layers", "memory", "sent", "FLOPs", "computing", "sending"]
                .map(String::from);
        let heading =
            row([stage, rank, layers, memory, sent, flops, timed(compute), timed(sending)]);
        let rows = self.ranks.iter().map(|RankPlan { rank, forecast, least, .. }| {
            row([
                self.dry_run.layout.stage_of(*rank).to_string(),
                rank.to_string(),
                self.describe_stage(*rank),
                bytes(forecast.peak_bytes),
                bytes(forecast.sent_bytes()),
                format!("{:.2e}", forecast.flops),
                timed(seconds(least.compute)),
                timed(seconds(least.sending())),
            ])
        });
        format!("\n{heading}\n{}", Vec::from_iter(rows).join("\n"))
    }

    fn fitting_text(&self, candidates: &[Candidate]) -> String {
        let memory = self.chosen.memory;
        let is_even = self.hardware.ranks.iter().all(|rank| rank.memory == memory);
        let verdict = match self.ranks.iter().chain([&self.chosen]).find(|plan| !plan.fits()) {
            None if is_even => format!("fits {}", bytes(memory)),
            None => "fits every rank's memory".into(),
            Some(_) if is_even => format!("does not fit {}", bytes(memory)),
            Some(short) => {
                format!("does not fit the {} of rank {}", bytes(short.memory), short.rank)
            }
        };
        let mut lines = vec![format!("\nThis layout {verdict}.")];
        let Some(best) = candidates.first() else {
            return lines[0].clone()
                + " Nor does any other that the flags allow; add ranks, or lower --seq-len.";
        };
        let measure = if self.time.is_some() { "time" } else { "rel. time" };
        lines.push(format!("\n{:>10} {:>10} {measure:>10}  flags", "memory", "sent"));
        for candidate in candidates {
            let time = match self.time {
                Some(_) => seconds(candidate.time.seconds),
                None => format!("{:.2}", candidate.time.seconds / best.time.seconds),
            };
            let sent = largest_sender(&candidate.plans).forecast.sent_bytes();
            let [memory, sent] = [candidate.peak_bytes(), sent].map(bytes);
            lines.push(format!(
                "{memory:>10} {sent:>10} {time:>10}  {}",
                candidate.flags(self.dry_run)
            ));
        }
        if self.time.is_none() {
            lines.push("The times take 1,000 FLOPs to cost as much as a byte; --tflops and --link-gbits set that.".into());
        }
        lines.push(format!("\nbest: {}", best.flags(self.dry_run)));
        lines.join("\n")
    }
}
