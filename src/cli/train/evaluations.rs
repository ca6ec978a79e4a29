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
    /// Of what was measured. The first release logged none.
    validation_hash: Option<u64>,
}

impl LoggedEvaluation {
    /// From the keys of `row` that start with `prefix`.
    fn of(row: &Value, prefix: &str, step: u64) -> Option<Self> {
        // JSON has null for a number that is not finite.
        let entry = |(key, value): (&String, &Value)| {
            Some((key.strip_prefix(prefix)?.to_owned(), value.as_f64().unwrap_or(f64::NAN)))
        };
        let mut metrics: BTreeMap<_, _> = row.as_object()?.iter().filter_map(entry).collect();
        let validation_hash = row["validation_hash"].as_u64();
        Some(Self { step, loss: metrics.remove("loss")?, metrics, validation_hash })
    }

    fn is_comparable_with(&self, other: &Self) -> bool {
        self.validation_hash.zip(other.validation_hash).is_none_or(|(ours, theirs)| ours == theirs)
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
pub(super) fn evaluation_summary(
    folder: &Path,
    best_saved: Option<u64>,
    is_finished: bool,
) -> Vec<SummaryLine> {
    let (mut initial, mut all) = (None, Vec::new());
    for (step, row) in read_rows(folder) {
        initial = initial.or_else(|| LoggedEvaluation::of(&row, "initial_eval_", 0));
        all.extend(LoggedEvaluation::of(&row, "eval_", step));
    }
    // As for the best checkpoint, the comparison starts again when the data or the objective changes.
    let is_current = |evaluation: &LoggedEvaluation| {
        all.last().is_none_or(|last| last.is_comparable_with(evaluation))
    };
    let since_change = all.iter().rposition(|evaluation| !is_current(evaluation));
    let compared = &all[since_change.map_or(0, |before| before + 1)..];
    let finite = compared.iter().filter(|evaluation| evaluation.loss.is_finite());
    let best = finite.min_by(|a, b| a.loss.total_cmp(&b.loss));

    let mut lines = Vec::new();
    if let Some(initial) = &initial {
        let caveat = if is_current(initial) { "" } else { ", with other data or settings" };
        lines.push(("initial", initial.describe() + caveat));
    }
    let last_label = if is_finished { "final" } else { "latest" };
    for (label, evaluation) in [(last_label, all.last()), ("best", best)] {
        lines.extend(evaluation.map(|evaluation| (label, evaluation.describe())));
    }
    if let Some(step) = best_saved {
        let path = CheckpointDir::of_run(folder).path(step);
        let is_best = best.is_none_or(|best| best.step == step);
        let role = if is_best { "the best checkpoint" } else { "since the best step was not kept" };
        lines.push(("kept", format!("{}, {role}", path.display())));
    }
    lines
}
