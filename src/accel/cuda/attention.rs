//! Attention: fused kernels on tensor cores where they apply, and else blocks of cuBLAS's products.

mod cublas;
pub(super) mod fused;

pub(super) use fused::FusedAttention;

use super::{Cuda, CudaBuffer};
use crate::Result;
use crate::accel::gpu_scratch::GpuKind;
use crate::accel::shapes::{attention_sizes, check_attention_gradients, check_attention_options};
use crate::accel::{Accelerator, Attention, AttentionGradients, AttentionOptions, DType};
use crate::error::ensure;

impl Cuda {
    /// Lets attention in bf16 run as fused kernels on tensor cores. It is on at first. Without
    /// it, attention is blocks of cuBLAS's products, as it is in f32.
    pub fn allow_fused_attention(mut self, allow: bool) -> Self {
        self.runtime.fused_attention.is_allowed = allow;
        self
    }

    /// Which kernels' scratch a plan must count.
    pub(crate) fn gpu_kind(&self) -> GpuKind {
        if self.runtime.context.card.capability < crate::accel::card::FIRST_WITH_BF16 {
            GpuKind::CudaWithoutBf16
        } else if self.runtime.fused_attention.is_allowed {
            GpuKind::Cuda
        } else {
            GpuKind::CudaUnfused
        }
    }

    /// Compares each fused attention kernel with cuBLAS at its first use. If they differ, a warning
    /// is logged and cuBLAS takes over. It is on at first; tests of those kernels turn it off.
    pub fn check_fused_attention(mut self, check: bool) -> Self {
        self.runtime.fused_attention.is_checked = check;
        self
    }
}

#[derive(Clone, Copy, Debug)]
struct Sizes {
    batch: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    kv_heads: usize,
    width: usize,
}

impl Sizes {
    /// Of operands that have passed [`has_queries`].
    fn of<B>(operands: &Attention<B>) -> Self {
        let (query, key) = (operands.query.shape, operands.key.shape);
        Self {
            batch: query[0],
            queries: query[1],
            keys: key[1],
            heads: query[2],
            kv_heads: key[2],
            width: query[3],
        }
    }

    fn key_shape(&self) -> [usize; 4] {
        [self.batch, self.keys, self.kv_heads, self.width]
    }

    fn statistics_shape(&self) -> [usize; 3] {
        [self.batch, self.heads, self.queries]
    }
}

/// Checks that the operands and the options fit together, and tells whether there is any work.
fn has_queries<B>(operands: &Attention<B>, options: &AttentionOptions) -> Result<bool> {
    let Some([batch, _, _, queries, keys]) = attention_sizes(operands)? else {
        return Ok(false);
    };
    check_attention_options(options, [batch, queries, keys], operands.causal)?;
    let statistics = operands.log_sum_exp.dtype;
    ensure!(statistics == DType::F32, "attention", "log_sum_exp is f32, not {statistics}");
    Ok(true)
}

pub(super) fn attention(
    gpu: &Cuda,
    operands: Attention<CudaBuffer>,
    options: &AttentionOptions,
) -> Result<()> {
    if !has_queries(&operands, options)? {
        return Ok(());
    }
    match fused::kernels_for(gpu, &operands, options, None)? {
        Some(kernels) => kernels.forward(gpu, &operands, options),
        None => cublas::forward(gpu, &operands, options),
    }
}

pub(super) fn attention_backward(
    gpu: &Cuda,
    operands: Attention<CudaBuffer>,
    options: &AttentionOptions,
    gradients: AttentionGradients<CudaBuffer>,
) -> Result<()> {
    if !has_queries(&operands, options)? {
        gpu.fill(0.0, gradients.key)?;
        return gpu.fill(0.0, gradients.value);
    }
    check_attention_gradients(&operands, &gradients)?;
    match fused::kernels_for(gpu, &operands, options, Some(&gradients))? {
        Some(kernels) => kernels.backward(gpu, &operands, options, &gradients),
        None => cublas::backward(gpu, &operands, options, &gradients),
    }
}

/// The most that one call takes from the pool: forward's, or with `gradients` backward's.
pub(in crate::accel) fn scratch_bytes<B>(
    kind: GpuKind,
    operands: &Attention<B>,
    options: &AttentionOptions,
    gradients: Option<&AttentionGradients<B>>,
) -> usize {
    if !has_queries(operands, options).unwrap_or(false) {
        return 0;
    }
    let fused =
        fused::scratch_bytes(operands, options, gradients).filter(|_| kind == GpuKind::Cuda);
    fused.unwrap_or_else(|| cublas::scratch_bytes(kind, operands, options, gradients.is_some()))
}
