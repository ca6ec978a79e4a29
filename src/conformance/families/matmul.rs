//! `matmul`.

use crate::DType;
use crate::accel::Target;
use crate::conformance::harness::{Case, LONG, Layout, Operand, Outcome, Real, Suite, dot};

fn reference(a: &Operand, b: &Operand) -> Vec<Real> {
    let (batch, m, k, n) =
        (a.layout.shape[0], a.layout.shape[1], a.layout.shape[2], b.layout.shape[2]);
    let mut out = vec![Real::ZERO; batch * m * n];
    for index in 0..batch {
        for column in 0..n {
            let right: Vec<_> = (0..k).map(|step| b.row(index * k + step)[column]).collect();
            for row in index * m..(index + 1) * m {
                out[row * n + column] = dot(a.row(row), &right);
            }
        }
    }
    out
}

/// Whether each of `a` and `b` is stored transposed.
const FORMS: [[bool; 2]; 4] = [[false, false], [false, true], [true, false], [true, true]];

pub(super) fn check(suite: &Suite) -> Outcome {
    let any_strides = |case: &Case, [batch, m, k, n]: [usize; 4]| {
        let layouts = [case.broadcast(&[batch, m, k]), case.broadcast(&[batch, k, n])];
        random(case, layouts, case.one_in(2))
    };
    suite.shapes(100, [3, 9, 20, 20], &any_strides)?;
    suite.shapes(40, [2, 40, 70, 140], &any_strides)?;

    for (index, form) in FORMS.into_iter().enumerate() {
        let few_rows = (1..=7).flat_map(|m| [[1, m, 811, 37], [1, m, 43, 821]]);
        let blocks = [[1, 101, 811, 35], [1, 29, 50, 821], [2, 133, 67, 131], [1, 128, 64, 256]];
        for shape in few_rows.chain(blocks) {
            suite.fixed(&|case| random(case, stored(case, shape, form), case.one_in(2)))?;
        }
        let large = [1, [1, 3, 7, 13][index], 803, 805];
        suite.plain(&|case| random(case, stored(case, large, form), index % 2 == 0))?;
        for m in [1, 9] {
            suite.plain(&|case| special_values_stay_in_their_lines(case, m, form))?;
        }
    }
    for shape in [[65_536, 2, 2, 2], [1, LONG, 2, 2], [1, 2, LONG, 2], [1, 2, 2, LONG]] {
        suite.plain(&|case| random(case, stored(case, shape, FORMS[0]), false))?;
    }
    for accumulate in [false, true] {
        suite.fixed(&|case| random(case, stored(case, [2, 3, 0, 5], FORMS[0]), accumulate))?;
    }
    // Chance seldom makes all three bf16, which is how a model has them. A kernel may take the
    // depth in pairs, and must round each result once, however many blocks the depth has.
    for (index, form) in FORMS.into_iter().enumerate() {
        for shape in [[1, 1, 1025, 37], [1, 13, 803, 67], [2, 17, 1600, 33], [1, 805, 35, 19]] {
            suite.fixed(&|case| all_bf16(case, shape, form, case.one_in(2)))?;
        }
        suite.plain(&|case| all_bf16(case, [1, 803, 801 + index, 5], form, index < 2))?;
        suite.plain(&|case| all_bf16(case, [1, 7, 809, 130], form, true))?;
    }
    Ok(())
}

fn stored(case: &Case, [batch, m, k, n]: [usize; 4], form: [bool; 2]) -> [Layout; 2] {
    [(m, k, form[0]), (k, n, form[1])].map(|(rows, columns, transposed)| {
        let [down, across] = if transposed { [1, rows] } else { [columns, 1] };
        case.with_strides(&[batch, rows, columns], &[rows * columns, down, across])
    })
}

fn random(case: &Case, [a, b]: [Layout; 2], accumulate: bool) -> Outcome {
    let source = case.uniform(-1.0, 1.0);
    matmul(case, [a.holding("a", &source), b.holding("b", &source)], None, accumulate)
}

fn all_bf16(case: &Case, shape: [usize; 4], form: [bool; 2], accumulate: bool) -> Outcome {
    let [a, b] = stored(case, shape, form).map(|layout| layout.of(DType::BF16));
    let source = case.uniform(-1.0, 1.0);
    matmul(case, [a.holding("a", &source), b.holding("b", &source)], Some(DType::BF16), accumulate)
}

/// A NaN spoils one row of the result and an infinity one column, whatever a tile is padded with.
fn special_values_stay_in_their_lines(case: &Case, m: usize, form: [bool; 2]) -> Outcome {
    let (k, n) = (19, 21);
    let [a, b] = stored(case, [2, m, k, n], form);
    let a = a.holding("a", |index| if index == m * k { f64::NAN } else { 0.5 });
    let b = b.holding("b", |index| if index == k * n - 1 { f64::INFINITY } else { 2.0 });
    matmul(case, [a, b], None, false)
}

/// Without a `dtype`, the result's is chosen by chance.
fn matmul(case: &Case, [a, b]: [Operand; 2], dtype: Option<DType>, accumulate: bool) -> Outcome {
    let shape = [a.layout.shape[0], a.layout.shape[1], b.layout.shape[2]];
    let layout = case.dense(&shape);
    let layout = Layout { dtype: dtype.unwrap_or(layout.dtype), ..layout };
    let out = layout.target("out", accumulate, reference(&a, &b));
    case.verify(
        format!("matmul(accumulate: {accumulate})"),
        [a, b, out],
        |kernels, [a, b, view]| kernels.matmul(a, b, Target { view, accumulate }),
    )
}
