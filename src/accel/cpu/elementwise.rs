//! Functions of one or two elements, and gated activations.

use pulp::Arch;

use super::floats::{RUN_LEN, carve};
use super::math::{self, exp, normal_cdf, sigmoid, simd, tanh};
use super::{Cpu, CpuView, TASK_ELEMENTS};
use crate::Result;
use crate::accel::{Binary, Unary};

/// `√(2/π)`, and the cubic term, of GELU's `tanh` form.
const GELU_SCALE: f32 = 0.797_884_6;
const GELU_CUBIC: f32 = 0.044_715;
/// `1/√(2π)`
const NORMAL_PEAK: f32 = 0.398_942_3;

/// Repeats `$body` for each variant, with `$op` a constant there, so that no loop holds a `match`.
macro_rules! specialized {
    ($op:ident: $family:ident { $($variant:ident $({ $($field:tt: $name:ident),+ })?),+ }, $body:expr) => {
        match $op {
            $($family::$variant { $($($field: $name),+)? } => {
                let $op = $family::$variant { $($($field: $name),+)? };
                $body
            })+
        }
    };
    ($op:ident, $body:expr) => {
        specialized!($op: Unary {
            Affine { scale: a, shift: b }, Clamp { min: a, max: b }, Pow { 0: a }, Abs, Square, Sqrt,
            Recip, Exp, Log, Sin, Cos, Relu, Sigmoid, Tanh, Silu, Gelu, GeluTanh
        }, $body)
    };
}

#[inline(always)]
fn indicator(condition: bool) -> f32 {
    if condition { 1.0 } else { 0.0 }
}

/// `Φ(x)` as GELU's `tanh` form has it, since `(1 + tanh u) / 2 = sigmoid(2u)`.
#[inline(always)]
fn approximate_cdf(x: f32) -> f32 {
    sigmoid(2.0 * GELU_SCALE * x * (1.0 + GELU_CUBIC * x * x))
}

#[inline(always)]
fn value(op: Unary, x: f32) -> f32 {
    match op {
        Unary::Affine { scale, shift } => x.mul_add(scale, shift),
        Unary::Clamp { min, max } => math::min(math::max(x, min), max),
        Unary::Pow(power) => x.powf(power),
        Unary::Abs => x.abs(),
        Unary::Square => x * x,
        Unary::Sqrt => x.sqrt(),
        Unary::Recip => 1.0 / x,
        Unary::Exp => exp(x),
        Unary::Log => x.ln(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Relu => math::max(x, 0.0),
        Unary::Sigmoid => sigmoid(x),
        Unary::Tanh => tanh(x),
        Unary::Silu => x * sigmoid(x),
        Unary::Gelu => x * normal_cdf(x),
        Unary::GeluTanh => x * approximate_cdf(x),
    }
}

#[inline(always)]
fn slope(op: Unary, x: f32) -> f32 {
    match op {
        Unary::Affine { scale, .. } => scale,
        Unary::Clamp { min, max } => indicator((x >= min) & (x <= max)),
        Unary::Pow(0.0) => 0.0,
        Unary::Pow(power) => power * x.powf(power - 1.0),
        Unary::Abs => indicator(x > 0.0) - indicator(x < 0.0),
        Unary::Square => 2.0 * x,
        Unary::Sqrt => 0.5 / x.sqrt(),
        Unary::Recip => -1.0 / (x * x),
        Unary::Exp => exp(x),
        Unary::Log => 1.0 / x,
        Unary::Sin => x.cos(),
        Unary::Cos => -x.sin(),
        Unary::Relu => indicator(x > 0.0),
        Unary::Sigmoid => sigmoid(x) * (1.0 - sigmoid(x)),
        Unary::Tanh => 1.0 - tanh(x) * tanh(x),
        Unary::Silu => sigmoid(x) * x.mul_add(1.0 - sigmoid(x), 1.0),
        Unary::Gelu => normal_cdf(x) + x * NORMAL_PEAK * exp(-0.5 * x * x),
        Unary::GeluTanh => {
            let cdf = approximate_cdf(x);
            let inner_slope = 2.0 * GELU_SCALE * (1.0 + 3.0 * GELU_CUBIC * x * x);
            cdf + x * cdf * (1.0 - cdf) * inner_slope
        }
    }
}

#[inline(always)]
fn combine(op: Binary, a: f32, b: f32) -> f32 {
    match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Max => math::max(a, b),
        Binary::Min => math::min(a, b),
        Binary::Equal => indicator(a == b),
        Binary::Less => indicator(a < b),
        Binary::Mask if b == 0.0 => 0.0,
        Binary::Mask => a,
    }
}

/// Copies contiguous floats in one pass, as each cast of a weight does.
pub(super) fn convert(cpu: &Cpu, x: CpuView, out: CpuView) -> Result<()> {
    let (arch, len) = (cpu.arch, x.numel());
    let (x, mut out) = (cpu.floats(x, len)?, cpu.floats_mut(out, len)?);
    let tasks = out.floats_mut().chunks(TASK_ELEMENTS).zip(x.floats().chunks(TASK_ELEMENTS));
    cpu.threads.each(tasks, |(out, x)| out.assign(arch, x));
    Ok(())
}

pub(super) fn unary(arch: Arch, op: Unary, x: &[f32], out: &mut [f32]) {
    simd!(arch, {
        specialized!(op, {
            for (out, &x) in out.iter_mut().zip(x) {
                *out = value(op, x);
            }
        })
    });
}

pub(super) fn unary_backward(arch: Arch, op: Unary, x: &[f32], dy: &[f32], dx: &mut [f32]) {
    simd!(arch, {
        specialized!(op, {
            for ((dx, &x), &dy) in dx.iter_mut().zip(x).zip(dy) {
                let slope = slope(op, x);
                let blocked = matches!(op, Unary::Relu | Unary::Clamp { .. }) && slope == 0.0;
                *dx = if blocked { 0.0 } else { dy * slope };
            }
        })
    });
}

pub(super) fn binary(arch: Arch, op: Binary, a: &[f32], b: &[f32], out: &mut [f32]) {
    simd!(arch, {
        specialized!(op: Binary { Add, Sub, Mul, Div, Max, Min, Equal, Less, Mask }, {
            for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                *out = combine(op, a, b);
            }
        })
    });
}

pub(super) fn gated(arch: Arch, op: Unary, gate: &[f32], up: &[f32], out: &mut [f32]) {
    simd!(arch, {
        specialized!(op, {
            for ((out, &gate), &up) in out.iter_mut().zip(gate).zip(up) {
                *out = value(op, gate) * up;
            }
        })
    });
}

pub(super) fn gated_backward(
    cpu: &Cpu,
    op: Unary,
    [gate, up, dy]: [CpuView; 3],
    [dgate, dup]: [CpuView; 2],
) -> Result<()> {
    let (arch, len) = (cpu.arch, gate.numel());
    let (gate, up, dy) = (cpu.floats(gate, len)?, cpu.floats(up, len)?, cpu.floats(dy, len)?);
    let (mut dgate, mut dup) = (cpu.floats_mut(dgate, len)?, cpu.floats_mut(dup, len)?);
    let [gate, up, dy] = [&gate, &up, &dy].map(|input| input.floats());
    let tasks =
        dgate.floats_mut().chunks(TASK_ELEMENTS).zip(dup.floats_mut().chunks(TASK_ELEMENTS));
    cpu.each_with_scratch(5 * RUN_LEN, tasks.enumerate(), |scratch, (task, (dgate, dup))| {
        let [gate_room, up_room, dy_room, dgate_room, dup_room] = carve(scratch, [RUN_LEN; 5]);
        let runs = dgate.chunks(RUN_LEN).zip(dup.chunks(RUN_LEN));
        for (first, (dgate, dup)) in (task * TASK_ELEMENTS..).step_by(RUN_LEN).zip(runs) {
            let run = first..first + dgate.len();
            let inputs = [
                gate.slice(run.clone()).read(arch, gate_room),
                up.slice(run.clone()).read(arch, up_room),
                dy.slice(run).read(arch, dy_room),
            ];
            let (mut dgate, mut dup) =
                (dgate.open(arch, dgate_room, false), dup.open(arch, dup_room, false));
            gated_gradients(arch, op, inputs, &mut dgate, &mut dup);
        }
    })
}

fn gated_gradients(
    arch: Arch,
    op: Unary,
    [gate, up, dy]: [&[f32]; 3],
    dgate: &mut [f32],
    dup: &mut [f32],
) {
    let inputs = gate.iter().zip(up).zip(dy);
    simd!(arch, {
        specialized!(op, {
            for ((dgate, dup), ((&gate, &up), &dy)) in dgate.iter_mut().zip(dup).zip(inputs) {
                *dgate = dy * up * slope(op, gate);
                *dup = dy * value(op, gate);
            }
        })
    });
}
