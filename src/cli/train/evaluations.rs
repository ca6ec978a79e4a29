//! A run's evaluations in words, for the log and the report.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::announcement::SummaryLine;
use super::metrics_log::read_rows;
use crate::train::CheckpointDir;

/// Each metric after two spaces, such as `  accuracy 91.20%`.
pub(super) fn describe_metrics(metrics: &BTreeMap<String, f64>) -> String {
    let describe = |(name, mean): (&String, &f64)| {
        if is_share(name) {
            format!("  {name} {:.2}%", 100.0 * mean)
        } else {
            format!("  {name} {mean:.4}")
        }
    };
    metrics.iter().map(describe).collect()
}

/// Whether the metric is shown as a percentage.
pub(super) fn is_share(metric: &str) -> bool {
    metric.contains("accurac")
}

struct LoggedEvaluation {
    step: u64,
    loss: f64,
    metrics: BTreeMap<String, f64>,
}

impl LoggedEvaluation {
    /// From the keys of `row` that start with `prefix`.
    fn of(row: &Value, prefix: &str, step: u64) -> Option<Self> {
        // JSON has null for a number that is not finite.
        let entry = |(key, value): (&String, &Value)| {
            Some((key.strip_prefix(prefix)?.to_owned(), value.as_f64().unwrap_or(f64::NAN)))
        };
        let mut metrics: BTreeMap<_, _> = row.as_object()?.iter().filter_map(entry).collect();
        Some(Self { step, loss: metrics.remove("loss")?, metrics })
    }

    fn describe(&self) -> String {
        let when = match self.step {
            0 => "before step 1".into(),
            step => format!("after step {step}"),
        };
        format!("eval loss {:.4}{}  {when}", self.loss, describe_metrics(&self.metrics))
    }
}

/// The first, last and best evaluation of the run in `folder`, also from before a resume.
/// `best_saved` is the step of its best checkpoint.
pub(super) fn evaluation_summary(folder: &Path, best_saved: Option<u64>) -> Vec<SummaryLine> {
    let (mut initial, mut all) = (None, Vec::new());
    for (step, row) in read_rows(folder) {
        initial = initial.or_else(|| LoggedEvaluation::of(&row, "initial_eval_", 0));
        all.extend(LoggedEvaluation::of(&row, "eval_", step));
    }
    let finite = all.iter().filter(|evaluation| evaluation.loss.is_finite());
    let best = finite.min_by(|a, b| a.loss.total_cmp(&b.loss));
    let mut lines = Vec::new();
    for (label, evaluation) in
        [("initial", initial.as_ref()), ("final", all.last()), ("best", best)]
    {
        lines.extend(evaluation.map(|evaluation| (label, evaluation.describe())));
    }
    if let Some(step) = best_saved {
        let path = CheckpointDir::of_run(folder).path(step);
        lines.push(("kept", format!("{}, the best checkpoint", path.display())));
    }
    lines
}
