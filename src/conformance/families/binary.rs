//! `binary`.

use crate::DType;
use crate::accel::Binary::{self, *};
use crate::conformance::harness::{Case, LONG, Operand, Outcome, Real, Suite};

fn reference(op: Binary, a: Real, b: Real) -> Real {
    // Ids are compared as the nearest f32.
    let (x, y) = (a.value as f32, b.value as f32);
    match op {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div if y.is_infinite() => (x / y).into(),
        Div => a / b,
        Max | Min if x.is_nan() || y.is_nan() => f64::NAN.into(),
        Max => x.max(y).into(),
        Min => x.min(y).into(),
        Equal => Real::indicator(x == y),
        Less => Real::indicator(x < y),
        Mask if y == 0.0 => Real::ZERO,
        Mask => a,
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    for op in [Add, Sub, Mul, Div, Max, Min, Equal, Less, Mask] {
        suite.property(30, &|case| random(case, op, &case.any_shape()))?;
        suite.fixed(&|case| every_pair_of_special_values(case, op))?;
        suite.property(3, &|case| with_itself(case, op))?;
    }
    for op in [Equal, Less, Mask] {
        suite.property(16, &|case| with_ids(case, op))?;
    }
    // A bias along the rows, and a factor for each row.
    for shape in [[LONG, 2], [2, LONG]] {
        suite.fixed(&|case| random(case, Sub, &shape))?;
        for strides in [[0, 1], [1, 0]] {
            suite.plain(&|case| {
                let a = case.dense(&shape).holding("a", case.uniform(-4.0, 4.0));
                let b = case.with_strides(&shape, &strides).holding("b", case.uniform(-4.0, 4.0));
                binary(case, Mul, a, b)
            })?;
        }
    }
    [Add, Mul].into_iter().try_for_each(|op| suite.plain_bf16(&|case| random(case, op, &[9, 264])))
}

fn results(op: Binary, a: &Operand, b: &Operand) -> Vec<Real> {
    a.values.iter().zip(&b.values).map(|(&a, &b)| reference(op, a, b)).collect()
}

fn binary(case: &Case, op: Binary, a: Operand, b: Operand) -> Outcome {
    let out = case.strided(&a.layout.shape).output("out", results(op, &a, &b));
    case.verify(format!("binary({op:?})"), [a, b, out], |kernels, [a, b, out]| {
        kernels.binary(op, a, b, out)
    })
}

fn random(case: &Case, op: Binary, shape: &[usize]) -> Outcome {
    let (noise, coarse) = (case.uniform(-4.0, 4.0), matches!(op, Equal | Less | Mask));
    // Whole numbers, so that ties and zeros are common.
    let source = |index| if coarse { noise(index).round() } else { noise(index) };
    let b = case.broadcast(shape).holding("b", source);
    if !case.one_in(3) {
        return binary(case, op, case.broadcast(shape).holding("a", source), b);
    }
    let a = case.strided(shape).holding("a", source);
    let expected = results(op, &a, &b);
    case.verify(format!("binary({op:?}) in place"), [a.becoming(expected), b], |kernels, [a, b]| {
        kernels.binary(op, a, b, a)
    })
}

fn every_pair_of_special_values(case: &Case, op: Binary) -> Outcome {
    let special = [0.0, -0.0, 1.5, -2.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let count = special.len();
    let a = case.strided(&[count, count]).holding("a", |index| special[index / count]);
    let b = case.strided(&[count, count]).holding("b", |index| special[index % count]);
    binary(case, op, a, b)
}

fn with_itself(case: &Case, op: Binary) -> Outcome {
    let shape = case.any_shape();
    let a = case.broadcast(&shape).holding("a", case.uniform(-4.0, 4.0));
    let out = case.strided(&shape).output("out", results(op, &a, &a));
    case.verify(format!("binary({op:?}) of a and a"), [a, out], |kernels, [a, out]| {
        kernels.binary(op, a, a, out)
    })
}

fn with_ids(case: &Case, op: Binary) -> Outcome {
    let ids = [0.0, 1.0, 2.0, 50_256.0, 50_257.0, crate::IGNORED_TARGET.into()];
    let shape = case.any_shape();
    let dtypes = match op {
        Mask => [DType::F32, DType::U32],
        _ => case.pick(&[[DType::U32, DType::F32], [DType::U32; 2], [DType::BF16, DType::U32]]),
    };
    let a = case.broadcast(&shape).of(dtypes[0]).holding("a", case.among(&ids));
    binary(case, op, a, case.broadcast(&shape).of(dtypes[1]).holding("b", case.among(&ids)))
}
