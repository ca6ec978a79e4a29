//! Says in words what was timed, what was chosen, and what else could have been.

use super::link_probe::TimedLink;
use super::record::Choice;
use super::selection::Selection;
use super::survey::{Survey, Timings};
use crate::cli::train::plan::hardware::Link;
use crate::cli::train::plan::{Candidate, DryRun, StepTime};
use crate::units::{bytes, counted, quantity};

/// A large job has its slowest devices and links listed, and the rest counted.
const MOST_LISTED: usize = 4;
const MOST_RUNNERS_UP: usize = 3;

pub(super) struct Explanation<'a> {
    pub run: &'a DryRun,
    pub survey: &'a Survey,
    pub timings: &'a Timings,
}

impl Explanation<'_> {
    pub fn of_selection(&self, Selection { chosen, runners_up }: &Selection) -> Vec<String> {
        let StepTime { seconds: step, compute, idle, wire, .. } = chosen.time;
        let [step, compute, idle, wire] = [step, compute, idle, wire].map(seconds);
        let mut lines = self.of_hardware();
        let is_partial = chosen.ranks.len() < self.survey.ranks.len();
        let job = if is_partial { "for a job of only the machines that are left, " } else { "" };
        lines.extend([
            format!("chose   {}", self.describe(chosen)),
            format!("        {job}as flags: {}", chosen.flags(self.run)),
            format!(
                "predict {step} a step: {compute} computing, {idle} waiting for other stages, {wire} on the wire"
            ),
        ]);
        for other in runners_up.iter().take(MOST_RUNNERS_UP) {
            let is_faster = other.time.seconds < chosen.time.seconds;
            let remark = if is_faster { ", a gain too small to trust" } else { "" };
            let (layout, step) = (self.describe(other), seconds(other.time.seconds));
            lines.push(format!("over    {layout}: {step} a step{remark}"));
        }
        if runners_up.is_empty() && self.survey.ranks.len() > 1 {
            lines.push("        no other kind of layout fits the memory and the flags".into());
        }
        lines
    }

    pub fn of_hardware(&self) -> Vec<String> {
        let Self { survey, timings, .. } = self;
        let unit = if self.run.settings.seq_len.is_some() { "tokens" } else { "images" };
        let all_ranks = Vec::from_iter(0..survey.ranks.len());
        let kind = |rank: usize| {
            (survey.machine_of[rank], &survey.ranks[rank].device, timings.speeds[rank])
        };
        let mut groups = Vec::from_iter(all_ranks.chunk_by(|&a, &b| kind(a) == kind(b)));
        let rate = |ranks: &[usize]| timings.tokens_a_second(ranks[0]);
        if groups.len() > MOST_LISTED {
            groups.sort_by(|a, b| rate(a).total_cmp(&rate(b)));
        }
        let device = |ranks: &&[usize]| {
            let facts = &survey.ranks[ranks[0]];
            let (count, each) = if ranks.len() > 1 {
                (format!("{} x ", ranks.len()), " each")
            } else {
                Default::default()
            };
            format!(
                "{}, {count}{}: {} {unit}/s and {} free{each}",
                machine_name(survey, survey.machine_of[ranks[0]]),
                facts.device,
                quantity(rate(ranks)),
                bytes(facts.free_bytes)
            )
        };
        let mut links = timings.links.clone();
        links.sort_by(|a, b| a.link.bytes_per_second.total_cmp(&b.link.bytes_per_second));
        let link = |TimedLink { ranks, link }: &TimedLink| match ranks
            .map(|rank| survey.machine_of[rank])
        {
            [from, to] if from == to => format!("within machine {from}: {}", describe_link(*link)),
            [from, to] => format!("between machines {from} and {to}: {}", describe_link(*link)),
        };
        [listed("device", groups.iter().map(device)), listed("link", links.iter().map(link))]
            .concat()
    }

    fn describe(&self, candidate: &Candidate) -> String {
        let run = &candidate.dry_run;
        let mut parts = vec![run.layout.to_string()];
        if !run.settings.config.shares.is_empty() {
            let shares = run.shares();
            let counts = (0..shares.count()).map(|share| shares.samples_of(share).to_string());
            parts.push(format!("shares of {} samples", Vec::from_iter(counts).join(" + ")));
        }
        if run.micro_batches() > 1 {
            let size = run.settings.largest_micro_batch(&run.layout);
            parts.push(format!("micro-batches of {}", counted(size, "sample")));
        }
        parts.extend(without_machines(self.survey, &candidate.ranks));
        parts.join(", ")
    }
}

/// The first few `lines` under `label`, and the count of the others.
fn listed(label: &str, lines: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let more = lines.len().checked_sub(MOST_LISTED).filter(|&more| more > 0);
    let more = more.map(|more| format!("and {more} more, none of them slower"));
    lines.take(MOST_LISTED).chain(more).map(|line| format!("{label:8}{line}")).collect()
}

/// Names the machines that have none of `ranks`, if there are any.
pub(super) fn without_machines(survey: &Survey, ranks: &[usize]) -> Option<String> {
    let machines = survey.machines.iter().enumerate();
    let absent = machines.filter(|(_, own)| ranks.binary_search(&own[0]).is_err());
    let numbers = Vec::from_iter(absent.map(|(machine, _)| machine.to_string()));
    let plural = if numbers.len() > 1 { "s" } else { "" };
    (!numbers.is_empty()).then(|| format!("without machine{plural} {}", numbers.join(", ")))
}

fn machine_name(survey: &Survey, machine: usize) -> String {
    format!("machine {machine} ({})", survey.ranks[survey.machines[machine][0]].host)
}

/// For a machine that `choice` does not use.
pub(super) fn left_out_message(survey: &Survey, choice: &Choice, must_idle: bool) -> String {
    let writer = choice.ranks[0];
    let ending = if must_idle { "; this command idles until the job ends" } else { "" };
    format!(
        "This machine is left out, since no layout that fits is faster with it. The job goes on, and \
         its output is in {} on {}{ending}.",
        survey.ranks[writer].out,
        machine_name(survey, survey.machine_of[writer])
    )
}

pub(super) fn describe_link(link: Link) -> String {
    let bits = 8.0 * link.bytes_per_second;
    let rate = if bits < 1e9 {
        format!("{:.1} Mbit/s", bits / 1e6)
    } else {
        format!("{:.1} Gbit/s", bits / 1e9)
    };
    format!("{rate}, with {:.2} ms of latency", 1e3 * link.latency_seconds)
}

/// Such as `12.3 s` or `0.045 s`.
pub(super) fn seconds(seconds: f64) -> String {
    let decimals = match seconds {
        ..0.0005 | 100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{seconds:.decimals$} s")
}
