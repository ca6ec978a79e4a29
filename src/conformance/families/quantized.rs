//! `dequantize` and `quantized_matmul`.

use half::{bf16, f16};

use crate::DType;
use crate::accel::{Blocks, Quantization, Target};
use crate::conformance::harness::{Case, LONG, Layout, Operand, Outcome, Real, Suite, dot};

const FORMATS: [Quantization; 2] = [Quantization::Q8_0, Quantization::Q4_0];
const BLOCK_LEN: usize = 32;

/// A matrix of blocks with random codes.
struct Weight {
    words: Operand,
    /// In row-major order. A scale has 11 significant bits and a code 8, so f32 holds each exactly.
    values: Vec<f64>,
}

impl Weight {
    /// `scales` gives the scale of each block, which is then rounded to f16.
    fn new(
        case: &Case,
        format: Quantization,
        [rows, columns]: [usize; 2],
        scales: &dyn Fn(usize) -> f64,
    ) -> Self {
        let (blocks, random_byte) = (columns / BLOCK_LEN, case.uniform(0.0, 256.0));
        let (mut bytes, mut values) = (Vec::new(), Vec::new());
        for row in 0..rows {
            for block in row * blocks..(row + 1) * blocks {
                let scale = f16::from_f64(scales(block));
                let codes: Vec<_> =
                    (2..format.block_bytes()).map(|_| random_byte(0) as u8).collect();
                values.extend(integers(format, &codes).into_iter().map(|q| scale.to_f64() * q));
                bytes.extend(scale.to_le_bytes());
                bytes.extend(codes);
            }
            // The padding is a NaN to a kernel that takes it for a scale.
            bytes.resize(bytes.len().next_multiple_of(size_of::<u32>()), 0xff);
        }
        let layout = case.dense(&[rows, format.row_words(columns)]).of(DType::U32);
        let word = |index: usize| f64::from(u32::from_ne_bytes(bytes.as_chunks().0[index]));
        Self { words: layout.holding("words", word), values }
    }
}

/// What the `codes` of a block stand for, before its scale.
fn integers(format: Quantization, codes: &[u8]) -> Vec<f64> {
    match format {
        Quantization::Q8_0 => codes.iter().map(|&code| f64::from(code.cast_signed())).collect(),
        Quantization::Q4_0 => {
            let (low, high) =
                (codes.iter().map(|code| code % 16), codes.iter().map(|code| code / 16));
            low.chain(high).map(|code| f64::from(code) - 8.0).collect()
        }
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    for format in FORMATS {
        check_dequantize(suite, format)?;
        check_products(suite, format, true)?;
        check_products(suite, format, false)?;
    }
    Ok(())
}

fn check_dequantize(suite: &Suite, format: Quantization) -> Outcome {
    let random = |case: &Case, [rows, blocks]: [usize; 2]| {
        dequantize(case, format, [rows, blocks * BLOCK_LEN], &case.uniform(-0.1, 0.1))
    };
    suite.shapes(30, [9, 7], &random)?;
    for shape in [[37, 33], [LONG / 8, 1], [2, 2 * LONG / BLOCK_LEN]] {
        suite.fixed(&|case| random(case, shape))?;
    }
    // Real weights often have scales below 6.1e-5, which are subnormal in f16 and must not become 0.
    let scales = [0.0, -0.0, 6e-8, -3e-5, 6.1e-5, 6.2e-5, 65_504.0, f64::NEG_INFINITY, f64::NAN];
    suite.fixed(&|case| dequantize(case, format, [3, 3 * BLOCK_LEN], &|block| scales[block]))
}

fn dequantize(
    case: &Case,
    format: Quantization,
    shape @ [_, columns]: [usize; 2],
    scales: &dyn Fn(usize) -> f64,
) -> Outcome {
    let Weight { words, values } = Weight::new(case, format, shape, scales);
    let out = case.dense(&shape).output("out", values.into_iter().map(Real::exact));
    case.verify(format!("dequantize({format})"), [words, out], |kernels, [words, out]| {
        kernels.dequantize(Blocks::new(words, format, columns), out)
    })
}

#[derive(Clone, Copy)]
struct Product {
    format: Quantization,
    transposed: bool,
    /// The rows of `a`, the rows of the weight, and the blocks in each of those.
    sizes: [usize; 3],
    /// Of `a` and the result. Without it, each is chosen by chance.
    dtype: Option<DType>,
    accumulate: bool,
}

fn check_products(suite: &Suite, format: Quantization, transposed: bool) -> Outcome {
    let product = |case: &Case, sizes| Product {
        format,
        transposed,
        sizes,
        dtype: None,
        accumulate: case.one_in(2),
    };
    let random = |case: &Case, sizes| product(case, sizes).check(case, &case.uniform(-0.1, 0.1));
    suite.shapes(25, [12, 40, 5], &random)?;
    let thin = (1..=4).flat_map(|rows| [[rows, 37, 27], [rows, 811, 2]]);
    let wide_and_deep = [[5, 803, 9], [9, 45, 129], [133, 67, 3], [64, 128, 4], [805, 9, 1]];
    for sizes in thin.chain(wide_and_deep) {
        suite.fixed(&|case| random(case, sizes))?;
    }
    for sizes in [[2, LONG / 8, 1], [2, 2, LONG / BLOCK_LEN]] {
        suite.plain(&|case| random(case, sizes))?;
    }
    // With such scales the weights are exact in bf16, so the tolerance allows one rounding of the
    // result, and not one for each part of the depth.
    let powers_of_two = [0.25, -0.125, 0.0625];
    for (sizes, accumulate) in [([1, 70, 33], true), ([7, 1001, 5], true), ([19, 70, 65], false)] {
        suite.fixed(&|case| {
            let product = Product { dtype: Some(DType::BF16), accumulate, ..product(case, sizes) };
            product.check(case, &case.among(&powers_of_two))
        })?;
    }
    // A NaN for a scale spoils the results that its block is a part of, and no others.
    let one_nan = |block| if block == 4 { f64::NAN } else { 0.01 };
    [1, 9]
        .into_iter()
        .try_for_each(|rows| suite.plain(&|case| product(case, [rows, 5, 3]).check(case, &one_nan)))
}

impl Product {
    fn check(self, case: &Case, scales: &dyn Fn(usize) -> f64) -> Outcome {
        let Self { format, transposed, sizes: [m, rows, blocks], dtype, accumulate } = self;
        let columns = blocks * BLOCK_LEN;
        let [k, n] = if transposed { [columns, rows] } else { [rows, columns] };
        let dense = |shape: [usize; 2]| {
            let layout = case.dense(&shape);
            Layout { dtype: dtype.unwrap_or(layout.dtype), ..layout }
        };
        let a = dense([m, k]).holding("a", case.uniform(-1.0, 1.0));
        let Weight { words, values } = Weight::new(case, format, [rows, columns], scales);

        let mut expected = vec![Real::ZERO; m * n];
        for column in 0..n {
            let place = |step| if transposed { column * k + step } else { step * n + column };
            let right: Vec<_> =
                (0..k).map(|step| as_factor(values[place(step)], a.layout.dtype)).collect();
            for row in 0..m {
                expected[row * n + column] = dot(a.row(row), &right);
            }
        }
        let out = dense([m, n]).target("out", accumulate, expected);
        let method = format!(
            "quantized_matmul({format}, transposed: {transposed}, accumulate: {accumulate})"
        );
        case.verify(method, [a, words, out], |kernels, [a, words, view]| {
            let weight = Blocks::new(words, format, columns);
            kernels.quantized_matmul(transposed, a, weight, Target { view, accumulate })
        })
    }
}

/// A weight as it multiplies an operand of `dtype`, for which it may be rounded to bf16.
fn as_factor(weight: f64, dtype: DType) -> Real {
    let may_change = dtype == DType::BF16 && bf16::from_f64(weight).to_f64() != weight;
    if may_change { Real::exact(weight).maybe_bf16() } else { Real::exact(weight) }
}
