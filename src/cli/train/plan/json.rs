//! A plan as JSON.

use serde_json::{Map, Value, json};

use super::rank_plan::{RankPlan, largest, largest_sender};
use super::report::Report;
use super::search::Candidate;
use super::step_model::StepTime;
use crate::train::MemoryCategory;

impl Report<'_> {
    pub fn to_json(&self) -> Value {
        let layout = &self.dry_run.layout;
        let plans =
            if self.is_of_one_rank { std::slice::from_ref(&self.chosen) } else { &self.ranks };
        let mut plan = self.step_figures(plans, self.time.as_ref());
        plan["parameters"] = self.chosen.forecast.parameters.into();
        (plan["ranks"], plan["rank"]) = (layout.ranks().into(), self.chosen.rank.into());
        let described = |of_rank: &RankPlan| {
            let (mut figures, stage) = (
                self.largest_figures(std::slice::from_ref(of_rank)),
                layout.stage_of(of_rank.rank),
            );
            (figures["rank"], figures["stage"]) = (of_rank.rank.into(), stage.into());
            figures["layers"] = layout.stages.get(stage).copied().into();
            figures
        };
        plan["by_rank"] = self.ranks.iter().map(described).collect();
        if let Some(layouts) = &self.layouts {
            let described = |candidate: &Candidate| {
                let time = self.time.as_ref().map(|_| &candidate.time);
                let mut layout = self.step_figures(&candidate.plans, time);
                layout["flags"] = candidate.flags(self.dry_run).into();
                layout
            };
            plan["fits"] = self.fits().into();
            plan["layouts"] = layouts.iter().map(described).collect();
        }
        plan
    }

    fn step_figures(&self, plans: &[RankPlan], time: Option<&StepTime>) -> Value {
        let mut figures = self.largest_figures(plans);
        figures["step_seconds"] = time.map(|time| time.seconds).into();
        let parts = |time: &StepTime| json!({"compute": time.compute, "bubble": time.idle, "links": time.wire});
        figures["step_seconds_by_cause"] = time.map(parts).into();
        figures
    }

    /// Each figure is that of the rank for which it is the largest, as in `metrics.jsonl`.
    fn largest_figures(&self, plans: &[RankPlan]) -> Value {
        let (fullest, busiest) = (&largest(plans).forecast, &largest_sender(plans).forecast);
        let parts = MemoryCategory::ALL
            .map(|category| (category.name().into(), fullest.bytes_for(category).into()));
        let axes =
            busiest.traffic.iter().map(|(axis, traffic)| (axis.clone(), traffic.sent_bytes.into()));
        let most = |figure: fn(&RankPlan) -> f64| plans.iter().map(figure).fold(0.0, f64::max);
        let if_timed = |seconds: f64| self.time.as_ref().map(|_| seconds);
        json!({
            "peak_bytes": fullest.peak_bytes,
            "memory_bytes": Map::from_iter(parts),
            "comm_bytes_per_step": busiest.sent_bytes(),
            "comm_bytes_by_axis": Map::from_iter(axes),
            "flops_per_step": most(|plan| plan.forecast.flops),
            "micro_batches": fullest.micro_batches,
            "least_step_seconds": if_timed(most(|plan| plan.least.of_step())),
            "comm_seconds": if_timed(most(|plan| plan.least.sending())),
        })
    }
}
