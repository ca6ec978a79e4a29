//! Warns of a layout that would spend most of its time on the wire, and names a better one.

use super::explanation::{describe_link, seconds, without_machines};
use super::planned_run;
use super::survey::{Effort, Survey, Timings};
use crate::Result;
use crate::accel::Footprint;
use crate::cli::console::note;
use crate::cli::train::inputs::Inputs;
use crate::cli::train::plan::hardware::{Hardware, Link, Speed};
use crate::cli::train::plan::{Candidate, DryRun, Fixed, StepTime, best_layouts, predicted_step};
use crate::cli::train::rank::Rank;

/// Less time on the wire in a step is worth neither a probe nor a warning.
const LEAST_WIRE_SECONDS: f64 = 0.1;
/// A better layout takes at most this share of the time.
const MUCH_BETTER: f64 = 0.75;
/// Hardly any device is faster. If the links keep up even with these, no device needs timing.
const MOST_FLOPS_OF_A_THREAD: f64 = 300e9;
const MOST_FLOPS_OF_A_GPU: f64 = 1e15;

/// It does nothing on one machine. `timed` has the run and its timings, if those have been taken.
/// Every rank calls it.
pub(super) fn warn_if_wire_bound(
    rank: &Rank,
    inputs: &Inputs,
    survey: &Survey,
    timed: Option<(&DryRun, &Timings)>,
) -> Result<()> {
    if survey.machines.len() == 1 {
        return Ok(());
    }
    let warn = |run: &DryRun, timings: &Timings| {
        // The check of the run's memory reports whatever fails in a plan.
        if rank.is_rank_0()
            && let Ok(Some(warning)) = wire_warning(run, survey, timings)
        {
            note(warning);
        }
    };
    if let Some((run, timings)) = timed {
        warn(run, timings);
        return Ok(());
    }
    let (run, links) =
        (planned_run(rank, inputs)?, survey.time_links(rank, inputs, Effort::QUICK)?);
    let at_best = || {
        let hardware =
            survey.hardware(|_, footprint| highest_speed(footprint), survey.links(&links));
        predicted_step(&run, &hardware).is_ok_and(|time| is_wire_bound(&time))
    };
    if rank.consensus.any([rank.is_rank_0() && at_best()])? == [true] {
        match Timings::take(rank, inputs, survey, links, Effort::QUICK) {
            Ok(timings) => warn(&run, &timings),
            // The run does not depend on the probe.
            Err(error) => tracing::info!("no timing: {}", rank.consensus.recover_from(error)?),
        }
    }
    Ok(())
}

fn highest_speed(footprint: Footprint) -> Speed {
    Speed::Flops(match footprint {
        Footprint::Cpu { threads } => threads as f64 * MOST_FLOPS_OF_A_THREAD,
        Footprint::Gpu(_) => MOST_FLOPS_OF_A_GPU,
    })
}

fn is_wire_bound(time: &StepTime) -> bool {
    time.wire > LEAST_WIRE_SECONDS.max(time.seconds / 2.0)
}

/// `None` unless `run` is bound by the wire, and another layout is much better.
pub(super) fn wire_warning(
    run: &DryRun,
    survey: &Survey,
    timings: &Timings,
) -> Result<Option<String>> {
    let hardware: &Hardware = &timings.hardware(survey);
    let time = predicted_step(run, hardware)?;
    if !is_wire_bound(&time) {
        return Ok(None);
    }
    let best_of = |needed_machines| {
        let fixed = Fixed { needed_machines, ..Fixed::default() };
        best_layouts(run, hardware, &fixed, 1).map(|mut found| found.pop())
    };
    let is_much_better = |candidate: &Candidate, than: &StepTime| {
        candidate.time.seconds <= MUCH_BETTER * than.seconds
    };
    // A layout of all the machines needs only other flags, so it has the advantage.
    let best = match (best_of(None)?, best_of(Some(Vec::new()))?) {
        (Some(of_all), Some(of_fewer)) if !is_much_better(&of_fewer, &of_all.time) => Some(of_all),
        (_, of_fewer) => of_fewer,
    };
    let Some(best) = best.filter(|best| is_much_better(best, &time)) else { return Ok(None) };
    let slowest = timings.links.iter().fold(Link::INSTANT, |worst, timed| worst.and(timed.link));
    let without = without_machines(survey, &best.ranks).map(|words| format!(" {words}"));
    Ok(Some(format!(
        "warning: a step will take about {}, and {} of that on the wire, whose slowest link has {}; \
         `{}`{} should take {}, and `--layout auto` chooses for you",
        seconds(time.seconds),
        seconds(time.wire),
        describe_link(slowest),
        best.flags(run),
        without.unwrap_or_default(),
        seconds(best.time.seconds)
    )))
}
