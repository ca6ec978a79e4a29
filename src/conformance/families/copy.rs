//! `fill`, `copy` and `convert_each`. All are exact, but for the rounding of the output's dtype.

use crate::DType;
use crate::conformance::harness::{Case, LONG, Operand, Outcome, Real, Suite};

const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::U32];

/// Ties between two bf16 values, their neighbours, and the ends of the range.
const FLOAT_BITS: [u32; 12] = [
    0x3f80_8000,
    0x3f81_8000,
    0x3f80_8001,
    0x3f81_7fff,
    0xbf80_8000,
    0x3fff_ffff,
    0x7f7f_ffff,
    0x0080_0000,
    0x7f80_0000,
    0xff80_0000,
    0x7fc0_0000,
    0x7fff_ffff,
];
/// Ids that have no exact f32, or whose bits are those of a subnormal or a NaN.
const IDS: [u32; 7] = [0, 1, 257, (1 << 24) + 1, 0x7f80_0001, 0x8000_0000, u32::MAX];

pub(super) fn check(suite: &Suite) -> Outcome {
    for to in DTYPES {
        suite.property(30, &|case| fill(case, to, &case.any_shape()))?;
        for from in DTYPES {
            suite.property(30, &|case| random_copy(case, [from, to], &case.any_shape()))?;
            suite.plain(&|case| random_copy(case, [from, to], &[LONG]))?;
        }
        suite.fixed(&|case| fill(case, to, &[LONG, 2]))?;
        suite.fixed(&|case| {
            let ids = case.strided(&[IDS.len()]).of(DType::U32);
            copy(case, ids.holding("x", |index| IDS[index].into()), to)
        })?;
    }
    for to in [DType::F32, DType::BF16] {
        suite.fixed(&|case| {
            let x = case.strided(&[FLOAT_BITS.len()]).of(DType::F32);
            copy(case, x.holding("x", |index| f32::from_bits(FLOAT_BITS[index]).into()), to)
        })?;
        for (shape, strides) in [([301, 263], [1, 301]), ([LONG, 2], [1, LONG])] {
            suite.fixed(&|case| {
                let transposed = case.with_strides(&shape, &strides);
                copy(case, transposed.holding("x", case.uniform(-4.0, 4.0)), to)
            })?;
        }
    }
    suite.property(20, &|case| {
        convert_each(case, &Vec::from_iter((0..case.below(4)).map(|_| case.any_shape())))
    })?;
    suite.fixed(&|case| convert_each(case, &[vec![5], vec![0], vec![LONG], vec![64, 8]]))
}

fn convert_each(case: &Case, shapes: &[Vec<usize>]) -> Outcome {
    let (mut operands, mut outs) = (Vec::new(), Vec::new());
    for shape in shapes {
        let x = case.dense(shape).holding("x", case.uniform(-300.0, 300.0));
        let out = case.dense(shape).of(case.pick(&[DType::BF16, DType::F32]));
        outs.push(out.output("out", x.values.clone()));
        operands.push(x);
    }
    operands.extend(outs);
    case.verify_list(&"convert_each", &operands, &|kernels, views| {
        let (sources, outs) = views.split_at(shapes.len());
        kernels.convert_each(sources, outs)
    })
}

fn fill(case: &Case, dtype: DType, shape: &[usize]) -> Outcome {
    let value = match dtype {
        DType::U32 => case.pick(&[7.0, 0.0, 70_001.0]),
        _ => case.pick(&[1.7, 0.0, -0.3, f32::NEG_INFINITY]),
    };
    let expected = vec![Real::from(value); shape.iter().product()];
    let out = case.strided(shape).of(dtype).output("out", expected);
    case.verify(format!("fill({value})"), [out], |kernels, [out]| kernels.fill(value, out))
}

fn random_copy(case: &Case, [from, to]: [DType; 2], shape: &[usize]) -> Outcome {
    let high = case.pick(&[300.0, 4e9]);
    let low = if from == DType::U32 || to == DType::U32 { 0.0 } else { -high };
    copy(case, case.broadcast(shape).of(from).holding("x", case.uniform(low, high)), to)
}

fn copy(case: &Case, x: Operand, to: DType) -> Outcome {
    let out = case.strided(&x.layout.shape).of(to).output("out", x.values.clone());
    case.verify("copy", [x, out], |kernels, [x, out]| kernels.copy(x, out))
}
