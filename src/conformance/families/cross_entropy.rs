//! `cross_entropy_statistics` and `cross_entropy_gradient`.

use super::embedding::place;
use super::softmax::extreme_logits;
use crate::DType;
use crate::conformance::harness::{Case, Outcome, Real, Suite, largest, sum};

/// A row's largest logit, its sum of exponentials, and its target's logit.
fn reference(logits: &[Real], target: Option<usize>) -> [Real; 3] {
    let shift = largest(logits);
    let possible = logits.iter().filter(|logit| logit.value != f64::NEG_INFINITY);
    let total = sum(possible.map(|&logit| (logit - shift).exp()));
    let shift = if total.value.is_nan() { Real::ANY } else { shift };
    [shift, total, target.map_or(Real::ZERO, |class| logits[class])]
}

fn reference_gradient(logit: Real, is_target: bool, log_sum_exp: Real, weight: Real) -> Real {
    (logit - log_sum_exp).exp() * weight - Real::indicator(is_target) * weight
}

pub(super) fn check(suite: &Suite) -> Outcome {
    suite.rows(&|case, shape| both(case, shape, &case.uniform(-4.0, 4.0)))?;
    for classes in [2, 7, 37, 600] {
        suite.fixed(&|case| both(case, [6, classes], &extreme_logits(case, classes)))?;
    }
    // A NaN reaches its row's sum. A rank whose classes are all masked adds nothing to the others'.
    let spoiled = |index| match index {
        20 => f64::NAN,
        38..57 => f64::NEG_INFINITY,
        _ => 1.0,
    };
    suite.fixed(&|case| both(case, [4, 19], &spoiled))
}

fn both(case: &Case, [rows, classes]: [usize; 2], source: &dyn Fn(usize) -> f64) -> Outcome {
    let first_class = case.first_id();
    let logits = case.dense(&[rows, classes]).holding("logits", source);
    let targets = case.dense(&[rows]).of(DType::U32);
    let targets = targets.holding("targets", case.ids(first_class, classes));
    let places: Vec<_> = targets.values.iter().map(|&id| place(id, first_class, classes)).collect();

    let by_row: Vec<_> = (0..rows).map(|row| reference(logits.row(row), places[row])).collect();
    let expected = (0..3).flat_map(|statistic| by_row.iter().map(move |row| row[statistic]));
    let operands = [logits, targets, case.dense(&[3, rows]).output("statistics", expected)];
    let method = format!("cross_entropy_statistics(first_class: {first_class})");
    case.verify_list(&method, &operands, &|kernels, views| {
        kernels.cross_entropy_statistics(views[0], views[1], first_class, views[2])
    })?;

    let [logits, targets, _] = operands;
    // As if another rank held one more class, with a logit of 0.
    let log_sum_exp = case.dense(&[rows]).holding("log_sum_exp", |row| {
        let [largest, total, _] = by_row[row].map(|statistic| statistic.value);
        let shift = largest.max(0.0);
        shift + (total * (largest - shift).exp() + (-shift).exp()).ln()
    });
    let weights = case.dense(&[rows]).holding("weights", case.among(&[1.0, 0.37, -2.0, 0.0]));
    let gradient = |(index, &logit)| {
        let (row, class): (usize, usize) = (index / classes, index % classes);
        let is_target = places[row] == Some(class);
        reference_gradient(logit, is_target, log_sum_exp.values[row], weights.values[row])
    };
    let expected: Vec<_> = logits.values.iter().enumerate().map(gradient).collect();
    let operands = [logits.becoming(expected), targets, log_sum_exp, weights];
    let method = format!("cross_entropy_gradient(first_class: {first_class})");
    case.verify(method, operands, |kernels, [logits, targets, log_sum_exp, weights]| {
        kernels.cross_entropy_gradient(logits, targets, first_class, log_sum_exp, weights)
    })
}
