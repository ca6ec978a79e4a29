//! `unary`, `gated` and their gradients.

use std::f64::consts::{FRAC_2_PI, SQRT_2, TAU};

use crate::accel::Unary::{self, *};
use crate::conformance::harness::{Case, LONG, Layout, Operand, Outcome, Real, Suite};

const OPS: [Unary; 22] = [
    Affine { scale: -1.7, shift: 0.3 },
    Clamp { min: -1.0, max: 0.5 },
    Clamp { min: 1.0, max: f32::INFINITY },
    Pow(0.0),
    Pow(2.0),
    Pow(3.0),
    Pow(-0.5),
    Pow(1.7),
    Abs,
    Square,
    Sqrt,
    Recip,
    Exp,
    Log,
    Sin,
    Cos,
    Relu,
    Sigmoid,
    Tanh,
    Silu,
    Gelu,
    GeluTanh,
];
const GELU_CUBIC: f64 = 0.044715;

fn sigmoid(x: Real) -> Real {
    Real::ONE / ((-x).exp() + 1.0)
}

fn normal_cdf(x: Real) -> Real {
    Real::near(libm::erfc(-x.value / SQRT_2) / 2.0, 4.0)
}

fn gelu_tanh(x: Real) -> Real {
    ((x + x * x * x * GELU_CUBIC) * FRAC_2_PI.sqrt()).tanh()
}

/// A GPU's sine and cosine have an absolute error, which grows with the angle.
fn wave(value: f64, angle: Real) -> Real {
    Real::near(value, 8.0 + 2.0 * angle.value.abs())
}

fn value(op: Unary, x: Real) -> Real {
    match op {
        Affine { scale, shift } => x * scale + shift,
        Clamp { min, max } => x.value.clamp(min.into(), max.into()).into(),
        Pow(power) => x.pow(power.into()),
        Abs => x.value.abs().into(),
        Square => x * x,
        Sqrt => x.sqrt(),
        Recip => Real::ONE / x,
        Exp => x.exp(),
        Log => x.ln(),
        Sin => wave(x.value.sin(), x),
        Cos => wave(x.value.cos(), x),
        Relu => x.value.clamp(0.0, f64::INFINITY).into(),
        Sigmoid => sigmoid(x),
        Tanh => x.tanh(),
        Silu => x * sigmoid(x),
        Gelu => x * normal_cdf(x),
        GeluTanh => x * (gelu_tanh(x) + 1.0) * 0.5,
    }
}

fn slope(op: Unary, x: Real) -> Real {
    let one = Real::ONE;
    match op {
        Affine { scale, .. } => scale.into(),
        Clamp { min, max } => Real::indicator((min.into()..=max.into()).contains(&x.value)),
        Pow(0.0) => Real::ZERO,
        Pow(power) => x.pow(f64::from(power) - 1.0) * power,
        Abs => Real::indicator(x.value > 0.0) - Real::indicator(x.value < 0.0),
        Square => x * 2.0,
        Sqrt => one / x.sqrt() * 0.5,
        Recip => -one / (x * x),
        Exp => x.exp(),
        Log => one / x,
        Sin => wave(x.value.cos(), x),
        Cos => wave(-x.value.sin(), x),
        Relu => Real::indicator(x.value > 0.0),
        Sigmoid => sigmoid(x) * (one - sigmoid(x)),
        Tanh => one - x.tanh() * x.tanh(),
        Silu => sigmoid(x) * (one + x * (one - sigmoid(x))),
        Gelu => normal_cdf(x) + x * (x * x * -0.5).exp() / TAU.sqrt(),
        GeluTanh => {
            let (tanh, inner) =
                (gelu_tanh(x), (one + x * x * (3.0 * GELU_CUBIC)) * FRAC_2_PI.sqrt());
            (one + tanh + x * (one - tanh) * (one + tanh) * inner) * 0.5
        }
    }
}

type Source<'a> = &'a dyn Fn(usize) -> f64;
type Method = fn(&Case, Unary, &[usize], Source) -> Outcome;
const METHODS: [Method; 4] = [unary, unary_backward, gated, gated_backward];

pub(super) fn check(suite: &Suite) -> Outcome {
    for op in OPS {
        let low = if matches!(op, Sqrt | Log | Pow(-0.5 | 1.7)) { 0.01 } else { -6.0 };
        // Kinks, poles, and the points where a careless formula overflows.
        let points = [0.0, 0.5, 1.0, -1.0, 1e-4, -1e-4, 14.0, -14.0, 100.0, -100.0];
        for method in METHODS {
            suite.property(8, &|case| {
                method(case, op, &case.any_shape(), &case.uniform(low, 6.0))
            })?;
            // Past its range an f32 is infinite, even if a later factor would have brought it back.
            let points = points.map(|x: f64| if op == Exp { x.min(80.0) } else { x });
            suite.fixed(&|case| method(case, op, &[points.len()], &|index| points[index]))?;
        }
        suite.fixed(&|case| unary(case, op, &[3], &|index| [1.0, f64::NAN, 2.0][index]))?;
    }
    for op in [Exp, Tanh, Relu, Abs] {
        let points = [f64::NEG_INFINITY, -200.0, 100.0];
        suite.fixed(&|case| unary(case, op, &[points.len()], &|index| points[index]))?;
    }
    for method in METHODS {
        suite.fixed(&|case| method(case, Silu, &[LONG], &case.uniform(-6.0, 6.0)))?;
    }
    for method in METHODS {
        for op in [Relu, Silu, Gelu, GeluTanh, Tanh] {
            suite.plain_bf16(&|case| method(case, op, &[9, 264], &case.uniform(-6.0, 6.0)))?;
            let points = [0.0, 1.0, 1e-4, -1e-4, 14.0, -14.0, 100.0, -100.0];
            suite.plain_bf16(&|case| method(case, op, &[points.len()], &|index| points[index]))?;
        }
    }
    Ok(())
}

fn factor(case: &Case, layout: Layout, name: &'static str) -> Operand {
    layout.holding(name, case.uniform(-2.0, 2.0))
}

fn unary(case: &Case, op: Unary, shape: &[usize], source: Source) -> Outcome {
    let in_place = case.one_in(3);
    let x = if in_place { case.strided(shape) } else { case.broadcast(shape) }.holding("x", source);
    let expected: Vec<_> = x.values.iter().map(|&x| value(op, x)).collect();
    if in_place {
        let method = format!("unary({op:?}) in place");
        return case.verify(method, [x.becoming(expected)], |kernels, [x]| kernels.unary(op, x, x));
    }
    let out = case.strided(shape).output("out", expected);
    case.verify(format!("unary({op:?})"), [x, out], |kernels, [x, out]| kernels.unary(op, x, out))
}

fn unary_backward(case: &Case, op: Unary, shape: &[usize], source: Source) -> Outcome {
    let x = case.broadcast(shape).holding("x", source);
    let dy = factor(case, case.broadcast(shape), "dy");
    let expected = x.values.iter().zip(&dy.values).map(|(&x, &dy)| dy * slope(op, x));
    let dx = case.strided(shape).output("dx", expected);
    case.verify(format!("unary_backward({op:?})"), [x, dy, dx], |kernels, [x, dy, dx]| {
        kernels.unary_backward(op, x, dy, dx)
    })
}

fn gated(case: &Case, op: Unary, shape: &[usize], source: Source) -> Outcome {
    let gate = case.dense(shape).holding("gate", source);
    let up = factor(case, case.dense(shape), "up");
    let expected = gate.values.iter().zip(&up.values).map(|(&gate, &up)| value(op, gate) * up);
    let out = case.dense(shape).output("out", expected);
    case.verify(format!("gated({op:?})"), [gate, up, out], |kernels, [gate, up, out]| {
        kernels.gated(op, gate, up, out)
    })
}

fn gated_backward(case: &Case, op: Unary, shape: &[usize], source: Source) -> Outcome {
    let gate = case.dense(shape).holding("gate", source);
    let [up, dy] = ["up", "dy"].map(|name| factor(case, case.dense(shape), name));
    let each = || gate.values.iter().zip(&up.values).zip(&dy.values);
    let dgate = each().map(|((&gate, &up), &dy)| dy * up * slope(op, gate));
    let dup = each().map(|((&gate, _), &dy)| dy * value(op, gate));
    let (dgate, dup) =
        (case.dense(shape).output("dgate", dgate), case.dense(shape).output("dup", dup));
    let (method, operands) = (format!("gated_backward({op:?})"), [gate, up, dy, dgate, dup]);
    case.verify(method, operands, |kernels, [gate, up, dy, dgate, dup]| {
        kernels.gated_backward(op, gate, up, dy, dgate, dup)
    })
}
