//! Random problems in bf16, on which a back end compares two ways to compute attention.

use half::bf16;

use super::operand::{GpuBuffer, Operand};
use crate::Result;
use crate::accel::{
    Accelerator, Attention, AttentionGradients, AttentionOptions, DType, DropoutMask, SampleBounds,
};
use crate::random::Stream;

/// Each result, and how far the two may be apart, as a share of its largest value. Both may round
/// weights and results to bf16, which has one part in 256.
const RESULTS: [(&str, f32); 5] = [
    ("output", 0.02),
    ("log-sum-exp", 0.0002),
    ("gradient of the queries", 0.03),
    ("gradient of the keys", 0.03),
    ("gradient of the values", 0.03),
];

pub(crate) struct Trial {
    /// Each is the batch, the tokens, the heads and the width.
    query_shape: [usize; 4],
    key_shape: [usize; 4],
    causal: bool,
    dropout: Option<DropoutMask>,
    options: AttentionOptions,
}

impl Trial {
    /// Packed causal samples with a window, and grouped heads with no mask.
    pub fn for_checks(width: usize, soft_cap: bool, dropout: bool) -> Result<[Self; 2]> {
        let dropout = dropout.then_some(DropoutMask {
            key: [1, 2],
            threshold: 1 << 30,
            scale: 4.0 / 3.0,
            first_sample: 3,
            first_column: 4,
            row_pitch: 200,
        });
        let soft_cap = soft_cap.then_some(2.0);
        let samples = Some(SampleBounds::from_lengths([21, 150])?);
        let packed = Self {
            query_shape: [1, 171, 2, width],
            key_shape: [1, 171, 1, width],
            causal: true,
            dropout,
            options: AttentionOptions { window: Some(110), samples, soft_cap },
        };
        let grouped = Self {
            query_shape: [1, 40, 4, width],
            key_shape: [1, 135, 2, width],
            causal: false,
            dropout,
            options: AttentionOptions { window: None, samples: None, soft_cap },
        };
        Ok([packed, grouped])
    }

    /// As a language model has it.
    #[cfg(feature = "wgpu")]
    pub fn causal(query_shape @ [batch, tokens, _, width]: [usize; 4], kv_heads: usize) -> Self {
        let (key_shape, options) = ([batch, tokens, kv_heads, width], AttentionOptions::default());
        Self { query_shape, key_shape, causal: true, dropout: None, options }
    }

    pub fn arrays<B: GpuBuffer>(
        &self,
        gpu: &impl Accelerator<Buffer = B>,
    ) -> Result<TrialArrays<'_, B>> {
        let Self { query_shape: query_shape @ [batch, queries, heads, _], key_shape, .. } = self;
        let inputs = [
            random(gpu, query_shape, 0)?,
            random(gpu, key_shape, 1)?,
            random(gpu, key_shape, 2)?,
            random(gpu, query_shape, 3)?,
        ];
        let results = [
            unwritten(gpu, DType::BF16, query_shape)?,
            unwritten(gpu, DType::F32, &[*batch, *heads, *queries])?,
            unwritten(gpu, DType::BF16, query_shape)?,
            unwritten(gpu, DType::BF16, key_shape)?,
            unwritten(gpu, DType::BF16, key_shape)?,
        ];
        Ok(TrialArrays { trial: self, inputs, results })
    }

    /// What `both_passes` writes.
    pub fn results<B: GpuBuffer>(
        &self,
        gpu: &impl Accelerator<Buffer = B>,
        both_passes: impl FnOnce(&TrialArrays<B>) -> Result<()>,
    ) -> Result<Results> {
        let arrays = self.arrays(gpu)?;
        both_passes(&arrays)?;
        arrays.results.iter().map(|result| values(gpu, result)).collect::<Result<_>>().map(Results)
    }
}

pub(crate) struct TrialArrays<'a, B> {
    trial: &'a Trial,
    /// The queries, the keys, the values and the output's gradient.
    inputs: [Operand<B>; 4],
    /// In the order of [`RESULTS`].
    results: [Operand<B>; 5],
}

impl<B: GpuBuffer> TrialArrays<'_, B> {
    pub fn views(&self) -> (Attention<'_, B>, &AttentionOptions, AttentionGradients<'_, B>) {
        let [query, key, value, doutput] = self.inputs.each_ref().map(Operand::view);
        let [output, log_sum_exp, dquery, dkey, dvalue] =
            self.results.each_ref().map(Operand::view);
        let Trial { query_shape: [.., width], causal, dropout, ref options, .. } = *self.trial;
        let scale = (width as f32).sqrt().recip();
        (
            Attention { query, key, value, output, log_sum_exp, scale, causal, dropout },
            options,
            AttentionGradients { output: doutput, query: dquery, key: dkey, value: dvalue },
        )
    }
}

/// The values of each of [`RESULTS`].
pub(crate) struct Results(Vec<Vec<f32>>);

impl Results {
    /// The first difference from the results of `source`, in words.
    pub fn difference_from(&self, reference: &Self, source: &str) -> Option<String> {
        let mut all = RESULTS.into_iter().zip(self.0.iter().zip(&reference.0));
        all.find_map(|((name, share), (found, expected))| {
            let tolerance = share * expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
            // A NaN agrees with nothing.
            let agrees = |index: usize| (found[index] - expected[index]).abs() <= tolerance;
            let index = (0..found.len()).find(|&index| !agrees(index))?;
            Some(format!("its {name} has {} where {source} has {}", found[index], expected[index]))
        })
    }
}

/// In bf16, from -2 to 2.
fn random<B: GpuBuffer>(
    gpu: &impl Accelerator<Buffer = B>,
    shape: &[usize],
    number: u64,
) -> Result<Operand<B>> {
    let (operand, stream) = (Operand::scratch(gpu, DType::BF16, shape)?, Stream::new(0, number));
    let draw = |index| bf16::from_f32(4.0 * stream.uniform(index) - 2.0);
    let values = Vec::from_iter((0..operand.numel() as u64).map(draw));
    gpu.write(&operand.buffer, 0, bytemuck::cast_slice(&values))?;
    Ok(operand)
}

/// All NaN, since reused memory may hold the other way's results.
fn unwritten<B: GpuBuffer>(
    gpu: &impl Accelerator<Buffer = B>,
    dtype: DType,
    shape: &[usize],
) -> Result<Operand<B>> {
    let operand = Operand::scratch(gpu, dtype, shape)?;
    gpu.fill(f32::NAN, operand.view())?;
    Ok(operand)
}

/// Those of a contiguous operand, on the host.
pub(crate) fn values<B: GpuBuffer>(
    gpu: &impl Accelerator<Buffer = B>,
    operand: &Operand<B>,
) -> Result<Vec<f32>> {
    let wide = Operand::scratch(gpu, DType::F32, &operand.shape)?;
    gpu.copy(operand.view(), wide.view())?;
    let mut values = vec![0.0; wide.numel()];
    gpu.read(&wide.buffer, 0, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}
