//! `softmax` and its gradient.

use crate::conformance::harness::{Case, Outcome, Real, Suite, dot, largest, sum};

fn reference(log: bool, x: &[Real]) -> Vec<Real> {
    let shift = largest(x);
    let total = sum(x.iter().map(|&x| (x - shift).exp()));
    let log_total = total.ln();
    x.iter().map(|&x| if log { x - shift - log_total } else { (x - shift).exp() / total }).collect()
}

fn reference_gradient(log: bool, y: &[Real], dy: &[Real]) -> Vec<Real> {
    let total = if log { sum(dy.iter().copied()) } else { dot(y, dy) };
    let each = y.iter().zip(dy);
    each.map(|(&y, &dy)| if log { dy - y.exp() * total } else { y * dy - y * total }).collect()
}

/// Logits of `[rows, width]` that overflow a careless softmax, or mask classes out.
pub(super) fn extreme_logits(case: &Case, width: usize) -> impl Fn(usize) -> f64 {
    const MASKED: f64 = f64::NEG_INFINITY;
    let mixed = case.among(&[14.0, -14.0, 100.0, -100.0, 99.0, 0.0, MASKED]);
    move |index| match (index / width, index % width) {
        (0, column) => -100.0 - column as f64,
        (1, _) => -1e30,
        (2, column) if column < width - 1 => MASKED,
        (_, column) if column == width - 1 => 14.0,
        _ => mixed(index),
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    for log in [false, true] {
        suite.rows(&|case, shape| both(case, log, shape, &case.uniform(-4.0, 4.0)))?;
        for width in [2, 7, 37, 600] {
            suite.fixed(&|case| both(case, log, [6, width], &extreme_logits(case, width)))?;
        }
        // One row with a NaN and one with nothing but −∞ are NaN, and their neighbours are not.
        let spoiled = |index| match index {
            20 => f64::NAN,
            38..57 => f64::NEG_INFINITY,
            _ => 1.0,
        };
        suite.fixed(&|case| both(case, log, [4, 19], &spoiled))?;
    }
    Ok(())
}

fn both(case: &Case, log: bool, shape: [usize; 2], source: &dyn Fn(usize) -> f64) -> Outcome {
    let rows = 0..shape[0];
    let x = case.dense(&shape).holding("x", source);
    let result: Vec<_> = rows.clone().flat_map(|row| reference(log, x.row(row))).collect();
    let y = case.dense(&shape).holding("y", |index| result[index].value);
    let out = case.dense(&shape).output("out", result);
    case.verify(format!("softmax(log: {log})"), [x, out], |kernels, [x, out]| {
        kernels.softmax(log, x, out)
    })?;

    let dy = case.dense(&shape).holding("dy", case.uniform(-2.0, 2.0));
    let expected = rows.flat_map(|row| reference_gradient(log, y.row(row), dy.row(row)));
    let dx = case.dense(&shape).output("dx", expected);
    case.verify(format!("softmax_backward(log: {log})"), [y, dy, dx], |kernels, [y, dy, dx]| {
        kernels.softmax_backward(log, y, dy, dx)
    })
}
