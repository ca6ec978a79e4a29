//! `reduce` and `sum_squares`.

use crate::DType;
use crate::accel::Reduction::{self, *};
use crate::conformance::harness::{Case, LONG, Operand, Outcome, Real, Suite, dot, sum};

fn reference(op: Reduction, terms: impl Iterator<Item = Real> + Clone) -> Real {
    let values = terms.clone().map(|term| term.value);
    match op {
        Sum => sum(terms),
        _ if values.clone().any(f64::is_nan) => f64::NAN.into(),
        Max => values.fold(f64::NEG_INFINITY, f64::max).into(),
        Min => values.fold(f64::INFINITY, f64::min).into(),
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    for op in [Sum, Max, Min] {
        let random = |case: &Case, shape: [usize; 3]| {
            // Values of one sign show an extreme that starts from 0.
            let (low, high) = case.pick(&[(-4.0, 4.0), (1.0, 4.0), (-4.0, -1.0)]);
            reduce(case, op, shape, case.uniform(low, high))
        };
        suite.shapes(24, [4, 200, 20], &random)?;
        suite.shapes(12, [9, 256, 1], &random)?;
        for shape in [[2, LONG, 1], [1, LONG, 2], [LONG, 2, 1], [1, 2, LONG], [3, 300, 70]] {
            suite.fixed(&|case| random(case, shape))?;
        }
        for special in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            for (length, inner) in [(1, 1), (37, 1), (37, 3), (5000, 1)] {
                // It is first, in the middle and last of the three blocks.
                let block = length * inner;
                let places = [0, block + block / 2, 3 * block - 1];
                let source = |index| if places.contains(&index) { special } else { 1.0 };
                suite.plain(&|case| reduce(case, op, [3, length, inner], source))?;
            }
        }
    }

    suite.property(40, &|case| {
        let view = |_| case.dense(&case.any_shape()).holding("view", case.uniform(-4.0, 4.0));
        sum_squares(case, (0..case.below(6)).map(view).collect())
    })?;
    for lens in [vec![], vec![0], vec![LONG, 1, 0, 2 * LONG], vec![3; 300]] {
        suite.fixed(&|case| {
            let view = |&len| case.dense(&[len]).holding("view", case.uniform(-4.0, 4.0));
            sum_squares(case, lens.iter().map(view).collect())
        })?;
    }
    for special in [f64::NAN, f64::NEG_INFINITY] {
        let source = |index| if index == 20 { special } else { 1.0 };
        suite.fixed(&|case| sum_squares(case, vec![case.dense(&[37]).holding("view", source)]))?;
    }
    suite.plain(&each_element_counts_once)
}

fn reduce(case: &Case, op: Reduction, shape: [usize; 3], source: impl Fn(usize) -> f64) -> Outcome {
    let [outer, length, inner] = shape;
    let x = case.dense(&shape).holding("x", source);
    let expected = (0..outer * inner).map(|index| {
        let (x, block, column) = (&x, index / inner, index % inner);
        reference(op, (0..length).map(move |step| x.row(block * length + step)[column]))
    });
    let out = case.dense(&[outer, inner]).output("out", expected);
    case.verify(format!("reduce({op:?})"), [x, out], |kernels, [x, out]| kernels.reduce(op, x, out))
}

fn sum_squares(case: &Case, mut operands: Vec<Operand>) -> Outcome {
    let total = sum(operands.iter().map(|view| dot(&view.values, &view.values)));
    operands.push(case.dense(case.pick(&[&[][..], &[1]])).output("out", [total]));
    case.verify_list(&"sum_squares", &operands, &|kernels, views| {
        kernels.sum_squares(&views[..views.len() - 1], views[views.len() - 1])
    })
}

/// A sum of ones is exact in any order, so even a long one shows a term that is lost or repeated.
fn each_element_counts_once(case: &Case) -> Outcome {
    const LEN: usize = 5 * LONG;
    let x = case.dense(&[1, LEN, 1]).of(DType::F32).holding("x", |_| 1.0);
    let [total, squares] = ["total", "squares"]
        .map(|name| case.dense(&[1, 1]).of(DType::F32).output(name, [Real::exact(LEN as f64)]));
    let method = "reduce(Sum) and sum_squares";
    case.verify(method, [x, total, squares], |kernels, [x, total, squares]| {
        kernels.reduce(Sum, x, total)?;
        kernels.sum_squares(&[x], squares)
    })
}
