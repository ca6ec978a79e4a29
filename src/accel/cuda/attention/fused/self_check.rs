//! Compares fused kernels with cuBLAS, on packed causal samples and on grouped heads with no mask.

use half::bf16;

use super::kernels::Kernels;
use crate::Result;
use crate::accel::cuda::Cuda;
use crate::accel::cuda::attention::{Sizes, cublas};
use crate::accel::cuda::matmul::Operand;
use crate::accel::{
    Accelerator, Attention, AttentionGradients, AttentionOptions, DType, DropoutMask, SampleBounds,
};
use crate::random::Stream;

/// Each result, and how far the two may be apart, as a share of its largest value. Both round
/// weights and results to bf16, which has one part in 256.
const RESULTS: [(&str, f32); 5] = [
    ("output", 0.02),
    ("log-sum-exp", 0.0002),
    ("gradient of the queries", 0.03),
    ("gradient of the keys", 0.03),
    ("gradient of the values", 0.03),
];

/// What differs, in words.
pub(super) fn first_difference(gpu: &Cuda, kernels: &Kernels) -> Result<Option<String>> {
    for trial in Trial::all(kernels)? {
        let mut kernels = *kernels;
        kernels.keeps_groups_whole = trial.keeps_groups_whole;
        let (found, expected) = (trial.run(gpu, Some(&kernels))?, trial.run(gpu, None)?);
        for (((name, share), found), expected) in RESULTS.into_iter().zip(found).zip(expected) {
            let tolerance = share * expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
            // A NaN agrees with nothing.
            let agrees = |index: usize| (found[index] - expected[index]).abs() <= tolerance;
            if let Some(index) = (0..found.len()).find(|&index| !agrees(index)) {
                let (found, expected) = (found[index], expected[index]);
                return Ok(Some(format!("its {name} has {found} where cuBLAS has {expected}")));
            }
        }
    }
    Ok(None)
}

struct Trial {
    sizes: Sizes,
    causal: bool,
    keeps_groups_whole: bool,
    dropout: Option<DropoutMask>,
    options: AttentionOptions,
}

impl Trial {
    fn all(kernels: &Kernels) -> Result<[Self; 2]> {
        let (variant, width) = (kernels.variant, kernels.variant.width);
        let dropout = variant.dropout.then_some(DropoutMask {
            key: [1, 2],
            threshold: 1 << 30,
            scale: 4.0 / 3.0,
            first_sample: 3,
            first_column: 4,
            row_pitch: 200,
        });
        let soft_cap = variant.soft_cap.then_some(2.0);
        let samples = Some(SampleBounds::from_lengths([21, 150])?);
        let packed = Self {
            sizes: Sizes { batch: 1, queries: 171, keys: 171, heads: 2, kv_heads: 1, width },
            causal: true,
            keeps_groups_whole: false,
            dropout,
            options: AttentionOptions { window: Some(110), samples, soft_cap },
        };
        let grouped = Self {
            sizes: Sizes { batch: 1, queries: 40, keys: 135, heads: 4, kv_heads: 2, width },
            causal: false,
            keeps_groups_whole: true,
            dropout,
            options: AttentionOptions { window: None, samples: None, soft_cap },
        };
        Ok([packed, grouped])
    }

    /// The [`RESULTS`] of `kernels`, or else of cuBLAS.
    fn run(&self, gpu: &Cuda, kernels: Option<&Kernels>) -> Result<Vec<Vec<f32>>> {
        let (like_query, like_key) = (self.sizes.query_shape(), self.sizes.key_shape());
        let (query, doutput) = (random(gpu, &like_query, 0)?, random(gpu, &like_query, 1)?);
        let (key, value) = (random(gpu, &like_key, 2)?, random(gpu, &like_key, 3)?);
        let results = [
            unwritten(gpu, DType::BF16, &like_query)?,
            unwritten(gpu, DType::F32, &self.sizes.statistics_shape())?,
            unwritten(gpu, DType::BF16, &like_query)?,
            unwritten(gpu, DType::BF16, &like_key)?,
            unwritten(gpu, DType::BF16, &like_key)?,
        ];
        let [output, log_sum_exp, dquery, dkey, dvalue] = results.each_ref().map(Operand::view);
        let operands = Attention {
            query: query.view(),
            key: key.view(),
            value: value.view(),
            output,
            log_sum_exp,
            scale: (self.sizes.width as f32).sqrt().recip(),
            causal: self.causal,
            dropout: self.dropout,
        };
        let gradients =
            AttentionGradients { output: doutput.view(), query: dquery, key: dkey, value: dvalue };
        if let Some(kernels) = kernels {
            kernels.forward(gpu, &operands, &self.options)?;
            kernels.backward(gpu, &operands, &self.options, &gradients)?;
        } else {
            cublas::forward(gpu, &operands, &self.options)?;
            cublas::backward(gpu, &operands, &self.options, &gradients)?;
        }
        results.iter().map(|result| values(gpu, result)).collect()
    }
}

/// In bf16, from -2 to 2.
fn random(gpu: &Cuda, shape: &[usize], number: u64) -> Result<Operand> {
    let (operand, stream) = (Operand::scratch(gpu, DType::BF16, shape)?, Stream::new(0, number));
    let draw = |index| bf16::from_f32(4.0 * stream.uniform(index) - 2.0);
    let values = Vec::from_iter((0..operand.numel() as u64).map(draw));
    gpu.write(&operand.buffer, 0, bytemuck::cast_slice(&values))?;
    Ok(operand)
}

/// All NaN, since reused memory may hold the other path's results.
fn unwritten(gpu: &Cuda, dtype: DType, shape: &[usize]) -> Result<Operand> {
    let operand = Operand::scratch(gpu, dtype, shape)?;
    gpu.fill(f32::NAN, operand.view())?;
    Ok(operand)
}

fn values(gpu: &Cuda, operand: &Operand) -> Result<Vec<f32>> {
    let wide = Operand::scratch(gpu, DType::F32, &operand.shape)?;
    gpu.copy(operand.view(), wide.view())?;
    let mut values = vec![0.0; wide.numel()];
    gpu.read(&wide.buffer, 0, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}
