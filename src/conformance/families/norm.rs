//! `norm`, `add_norm` and their gradients.

use crate::accel::{Norm, Residual, Target};
use crate::conformance::harness::{Case, Operand, Outcome, Real, Suite, dot, sum};

/// A normalised row, and the factor that normalised it.
fn normalised(norm: Norm, x: &[Real]) -> (Vec<Real>, Real) {
    let mean = mean_if(norm.centered, x);
    let centered: Vec<_> = x.iter().map(|&x| x - mean).collect();
    let scale = Real::ONE / (dot(&centered, &centered) / x.len() as f64 + norm.eps).sqrt();
    (centered.into_iter().map(|x| x * scale).collect(), scale)
}

fn mean_if(wanted: bool, x: &[Real]) -> Real {
    if wanted { sum(x.iter().copied()) / x.len() as f64 } else { Real::ZERO }
}

fn input_gradient(norm: Norm, x: &[Real], weight: &[Real], dy: &[Real]) -> Vec<Real> {
    let (unit, scale) = normalised(norm, x);
    let dunit: Vec<_> = weight.iter().zip(dy).map(|(&weight, &dy)| weight * dy).collect();
    let (mean, along) = (mean_if(norm.centered, &dunit), dot(&dunit, &unit) / x.len() as f64);
    dunit.iter().zip(unit).map(|(&dunit, unit)| (dunit - mean - unit * along) * scale).collect()
}

type Source<'a> = &'a dyn Fn(usize) -> f64;

pub(super) fn check(suite: &Suite) -> Outcome {
    for centered in [false, true] {
        for method in [forward, backward] {
            suite.rows(&|case, shape| {
                let norm = Norm { centered, eps: case.pick(&[1e-5, 1e-6, 0.1]) };
                method(case, norm, shape, &case.uniform(-2.0, 3.0))
            })?;
            // Rows of zeros, rows that `eps` outweighs, and rows whose mean dwarfs their spread.
            let norm = Norm { centered, eps: 1e-5 };
            for (low, high) in [(0.0, 0.0), (-1e-3, 1e-3), (999.0, 1001.0)] {
                suite.plain(&|case| method(case, norm, [3, 67], &case.uniform(low, high)))?;
            }
            let one_nan = |index| if index == 70 { f64::NAN } else { (index % 5) as f64 };
            suite.fixed(&|case| method(case, norm, [3, 67], &one_nan))?;
        }
        let norm = Norm { centered, eps: 1e-5 };
        suite.shapes(20, [9, 140], &|case, shape| of_sum(case, norm, shape, case.one_in(2)))?;
    }
    check_in_bf16(suite)
}

/// Rows that a warp takes, a block, the largest block and none; then more rows than run at once.
fn check_in_bf16(suite: &Suite) -> Outcome {
    for shape in [[0, 8], [7, 8], [13, 576], [2, 8192], [1, 8200], [2100, 16]] {
        // A model's two kinds of norm, and the two cases of a residual gradient.
        for (centered, accumulate) in [(false, true), (true, false)] {
            let norm = Norm { centered, eps: 1e-5 };
            suite.plain_bf16(&|case| forward(case, norm, shape, &case.uniform(-2.0, 3.0)))?;
            suite.plain_bf16(&|case| of_sum(case, norm, shape, centered))?;
            suite.plain_bf16(&|case| {
                gradients(case, norm, shape, &case.uniform(-2.0, 3.0), accumulate)
            })?;
        }
    }
    Ok(())
}

/// The weight, the output for `x`, and perhaps a bias.
fn weight_and_output(case: &Case, norm: Norm, x: &Operand, has_bias: bool) -> Vec<Operand> {
    let (rows, width) = (x.layout.shape[0], x.layout.shape[1]);
    let vector = |name| case.dense(&[width]).holding(name, case.uniform(-2.0, 2.0));
    let (weight, bias) = (vector("weight"), has_bias.then(|| vector("bias")));
    let units = (0..rows).flat_map(|row| normalised(norm, x.row(row)).0.into_iter().enumerate());
    let expected = units.map(|(column, unit)| {
        unit * weight.values[column] + bias.as_ref().map_or(Real::ZERO, |bias| bias.values[column])
    });
    let out = case.dense(&[rows, width]).output("out", expected);
    [weight, out].into_iter().chain(bias).collect()
}

fn forward(case: &Case, norm: Norm, shape: [usize; 2], source: Source) -> Outcome {
    let x = case.dense(&shape).holding("x", source);
    let mut operands = weight_and_output(case, norm, &x, !case.one_in(2));
    operands.insert(0, x);
    case.verify_list(&format!("norm({norm:?})"), &operands, &|kernels, views| {
        kernels.norm(norm, views[0], views[1], views.get(3).copied(), views[2])
    })
}

fn of_sum(case: &Case, norm: Norm, shape: [usize; 2], has_bias: bool) -> Outcome {
    let [x, term] =
        ["x", "term"].map(|name| case.dense(&shape).holding(name, case.uniform(-2.0, 3.0)));
    let stored = case.dense(&shape).holding("sum", |at| x.values[at].value + term.values[at].value);
    let others = weight_and_output(case, norm, &stored, has_bias);
    let sum = stored.layout.output("sum", stored.values);
    let operands: Vec<_> = [x, term, sum].into_iter().chain(others).collect();
    case.verify_list(&format!("add_norm({norm:?})"), &operands, &|kernels, views| {
        let residual = Residual::new(views[0], views[1], views[2]);
        kernels.add_norm(norm, residual, views[3], views.get(5).copied(), views[4])
    })
}

fn backward(case: &Case, norm: Norm, shape: [usize; 2], source: Source) -> Outcome {
    gradients(case, norm, shape, source, case.one_in(2))
}

fn gradients(
    case: &Case,
    norm: Norm,
    [rows, width]: [usize; 2],
    source: Source,
    accumulate: bool,
) -> Outcome {
    let x = case.dense(&[rows, width]).holding("x", source);
    let weight = case.dense(&[width]).holding("weight", case.uniform(-2.0, 2.0));
    let dy = case.dense(&[rows, width]).holding("dy", case.uniform(-2.0, 2.0));

    let dx =
        (0..rows).flat_map(|row| input_gradient(norm, x.row(row), &weight.values, dy.row(row)));
    let dx = case.dense(&[rows, width]).target("dx", accumulate, dx.collect());
    let units: Vec<_> = (0..rows).map(|row| normalised(norm, x.row(row)).0).collect();
    let dweight =
        (0..width).map(|column| sum((0..rows).map(|row| dy.row(row)[column] * units[row][column])));
    let dweight = case.dense(&[width]).output("dweight", dweight);

    let method = format!("norm_backward({norm:?}, accumulate: {accumulate})");
    case.verify(method, [x, weight, dy, dx, dweight], |kernels, [x, weight, dy, view, dweight]| {
        kernels.norm_backward(norm, x, weight, dy, Target { view, accumulate }, dweight)
    })
}
