//! `dequantize` and `quantized_matmul`.

mod reference;

use half::{bf16, f16};

use crate::accel::{Blocks, Quantization, Target};
use crate::conformance::harness::{
    Case, Kernels, LONG, Layout, Operand, Outcome, Real, Suite, dot,
};
use crate::{DType, Error, Result};

/// The formats that the kernels began with. They cover the shapes, so the others get fewer cases.
const FIRST_FORMATS: [Quantization; 2] = [Quantization::Q8_0, Quantization::Q4_0];
const BLOCK_LEN: usize = 32;
/// Real weights often have scales below 6.1e-5, which are subnormal in f16 and must not become 0.
const EDGE_SCALES: [f64; 9] =
    [0.0, -0.0, 6e-8, -3e-5, 6.1e-5, 6.2e-5, 65_504.0, f64::NEG_INFINITY, f64::NAN];

/// A matrix of blocks with random codes.
struct Weight {
    words: Operand,
    /// In row-major order, as f32 holds them.
    values: Vec<f64>,
}

impl Weight {
    /// `scales` gives each f16 of each block, before it is rounded.
    fn new(
        case: &Case,
        format: Quantization,
        [rows, columns]: [usize; 2],
        scales: &dyn Fn(usize) -> f64,
    ) -> Self {
        let (blocks, random_byte) = (columns / format.block_len(), case.uniform(0.0, 256.0));
        let (mut bytes, mut values) = (Vec::new(), Vec::new());
        for row in 0..rows {
            for block in row * blocks..(row + 1) * blocks {
                let mut stored =
                    Vec::from_iter((0..format.block_bytes()).map(|_| random_byte(0) as u8));
                for &start in reference::f16_starts(format) {
                    stored[start..start + 2]
                        .copy_from_slice(&f16::from_f64(scales(block)).to_le_bytes());
                }
                values.extend(reference::values(format, &stored));
                bytes.extend(stored);
            }
            // The padding is a NaN to a kernel that takes it for a scale.
            bytes.resize(bytes.len().next_multiple_of(size_of::<u32>()), 0xff);
        }
        let layout = case.dense(&[rows, format.row_words(columns)]).of(DType::U32);
        let word = |index: usize| f64::from(u32::from_ne_bytes(bytes.as_chunks().0[index]));
        Self { words: layout.holding("words", word), values }
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    for format in FIRST_FORMATS {
        check_dequantize(suite, format)?;
        check_products(suite, format, true)?;
        check_products(suite, format, false)?;
    }
    let mut later = Quantization::ALL.into_iter().filter(|format| !FIRST_FORMATS.contains(format));
    later.try_for_each(|format| check_later_format(suite, format))
}

/// A back end is never handed a format that it does not decode.
fn check_decodes(kernels: Kernels, format: Quantization) -> Result<()> {
    let lacking = || Error::unsupported(kernels.name(), "decodes");
    kernels.decodes(format).then_some(()).ok_or_else(lacking)
}

fn check_later_format(suite: &Suite, format: Quantization) -> Outcome {
    let block_len = format.block_len();
    let random = |case: &Case, [rows, blocks]: [usize; 2]| {
        dequantize(case, format, [rows, blocks * block_len], &case.uniform(-0.1, 0.1))
    };
    suite.shapes(4, [5, 3], &random)?;
    suite.plain(&|case| random(case, [1, LONG / block_len]))?;
    suite
        .plain(&|case| dequantize(case, format, [3, 3 * block_len], &|block| EDGE_SCALES[block]))?;
    // Thin and not, with rows that end in padding, and deep enough for the CPU to cut in a block.
    for sizes in [[1, 9, 3], [3, 5, 1280 / block_len], [7, 11, 1280 / block_len]] {
        for transposed in [true, false] {
            suite.fixed(&|case| {
                let accumulate = case.one_in(2);
                let product = Product { format, transposed, sizes, dtype: None, accumulate };
                product.check(case, &case.uniform(-0.01, 0.01))
            })?;
        }
    }
    if format != Quantization::Q6K {
        return Ok(());
    }
    // A device with small bindings cuts these rows, which it may do only between pairs of blocks.
    [true, false].into_iter().try_for_each(|transposed| {
        let product =
            Product { format, transposed, sizes: [5, 80, 5], dtype: None, accumulate: false };
        suite.plain(&|case| product.check(case, &case.uniform(-0.01, 0.01)))
    })
}

fn check_dequantize(suite: &Suite, format: Quantization) -> Outcome {
    let random = |case: &Case, [rows, blocks]: [usize; 2]| {
        dequantize(case, format, [rows, blocks * BLOCK_LEN], &case.uniform(-0.1, 0.1))
    };
    suite.shapes(30, [9, 7], &random)?;
    for shape in [[37, 33], [LONG / 8, 1], [2, 2 * LONG / BLOCK_LEN]] {
        suite.fixed(&|case| random(case, shape))?;
    }
    suite.fixed(&|case| dequantize(case, format, [3, 3 * BLOCK_LEN], &|block| EDGE_SCALES[block]))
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
        check_decodes(kernels, format)?;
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
        let columns = blocks * format.block_len();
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
            check_decodes(kernels, format)?;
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
