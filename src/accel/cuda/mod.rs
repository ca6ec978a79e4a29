//! The back end for NVIDIA GPUs. Its kernels are cuBLAS and the CUDA C in `shaders/cuda`.

mod attention;
mod blas;
mod causal_conv;
mod compiler;
mod convolution;
mod delta;
mod driver;
mod elementwise;
mod embedding;
mod libraries;
mod list;
mod loan;
mod matmul;
mod memory;
mod modules;
mod norm;
mod norm_bf16;
mod operand;
mod optimizer;
mod pinned;
mod pooling;
mod quantized;
mod reduce;
mod runtime;
mod sliding;
mod softmax;
mod strided;
pub(crate) mod survey;
#[cfg(test)]
mod wheels;

use std::fmt;
use std::sync::Arc;

pub(super) use attention::scratch_bytes as attention_scratch;
use blas::Blas;
use gradmesh_comms::nvidia::ComputeStream;
pub use memory::CudaBuffer;
use runtime::Runtime;

use super::{
    Accelerator, AdamStep, AdamTensors, Attention, AttentionGradients, AttentionOptions, Binary,
    Blocks, Convolution, DeltaHeads, DeltaInputs, DropoutMask, MemoryStats, Norm, Pooler, Pooling,
    Quantization, Reduction, Residual, SampleBounds, SgdStep, SgdTensors, Target, Unary, View, gpu,
};
use crate::Result;

type CudaView<'a> = View<'a, CudaBuffer>;

/// An NVIDIA GPU. The driver, NVRTC and cuBLAS are found at run time.
pub struct Cuda {
    blas: Blas,
    runtime: Runtime,
}

impl Cuda {
    /// Opens the first GPU. If there is none to use, the error says why, and what to do.
    pub fn new() -> Result<Self> {
        Self::for_local_rank(0)
    }

    /// Opens the GPU of a machine's rank `local_rank`. Ranks take the visible GPUs in turn.
    pub fn for_local_rank(local_rank: usize) -> Result<Self> {
        let runtime = Runtime::new(local_rank)?;
        Ok(Self { blas: Blas::new(&runtime)?, runtime })
    }

    /// Lets products of f32 matrices round their factors to TF32, which has 10 bits of mantissa
    /// and runs on tensor cores. It is off at first.
    pub fn allow_tf32(mut self, allow: bool) -> Self {
        *self.blas.tf32.get_mut() = allow;
        self
    }

    /// The stream on which it computes, for NCCL to order its transfers against.
    pub fn compute_stream(&self) -> ComputeStream {
        let Runtime { context, stream, .. } = &self.runtime;
        let owner = Arc::clone(stream);
        // SAFETY: the stream belongs to the context, and `owner` keeps both alive.
        unsafe {
            ComputeStream::new(context.raw.cast(), stream.raw.cast(), context.card.uuid, owner)
        }
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl Accelerator for Cuda {
    type Buffer = CudaBuffer;

    fn arithmetic(&self) -> String {
        format!("cuda on {}, TF32 {}", self.runtime.context.card.name, self.blas.tf32.get())
    }

    fn name(&self) -> String {
        self.runtime.context.card.to_string()
    }

    fn capacity(&self) -> Option<usize> {
        self.runtime.memory.capacity()
    }

    fn prefers_large_calls(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<CudaBuffer> {
        self.runtime.memory.allocate(bytes)
    }

    fn write(&self, buffer: &CudaBuffer, offset: usize, bytes: &[u8]) -> Result<()> {
        buffer.write(offset, bytes)
    }

    fn read(&self, buffer: &CudaBuffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        buffer.read(offset, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        self.runtime.stream.synchronize()
    }

    fn memory(&self) -> MemoryStats {
        self.runtime.memory.stats()
    }

    fn reset_peak_memory(&self) {
        self.runtime.memory.reset_peak();
    }

    fn fill(&self, value: f32, out: CudaView) -> Result<()> {
        elementwise::fill(self, value, out)
    }

    fn copy(&self, x: CudaView, out: CudaView) -> Result<()> {
        elementwise::copy(self, x, out)
    }

    fn convert_each(&self, sources: &[CudaView], outs: &[CudaView]) -> Result<()> {
        elementwise::convert_each(self, sources, outs)
    }

    fn unary(&self, op: Unary, x: CudaView, out: CudaView) -> Result<()> {
        elementwise::unary(self, ["unary", "unary_bf16"], op, [x, out])
    }

    fn unary_backward(&self, op: Unary, x: CudaView, dy: CudaView, dx: CudaView) -> Result<()> {
        elementwise::unary(self, ["unary_backward", "unary_backward_bf16"], op, [x, dy, dx])
    }

    fn binary(&self, op: Binary, a: CudaView, b: CudaView, out: CudaView) -> Result<()> {
        elementwise::binary(self, op, [a, b, out])
    }

    fn reduce(&self, op: Reduction, x: CudaView, out: CudaView) -> Result<()> {
        reduce::reduce(self, op, x, out)
    }

    fn sum_squares(&self, views: &[CudaView], out: CudaView) -> Result<()> {
        reduce::sum_squares(self, views, out)
    }

    fn matmul(&self, a: CudaView, b: CudaView, out: Target<CudaBuffer>) -> Result<()> {
        matmul::matmul(self, a, b, out)
    }

    fn decodes(&self, _: Quantization) -> bool {
        true
    }

    fn dequantize(&self, blocks: Blocks<CudaBuffer>, out: CudaView) -> Result<()> {
        quantized::dequantize(self, blocks, out)
    }

    fn quantized_matmul(
        &self,
        transposed: bool,
        a: CudaView,
        weight: Blocks<CudaBuffer>,
        out: Target<CudaBuffer>,
    ) -> Result<()> {
        quantized::quantized_matmul(self, transposed, a, weight, out)
    }

    fn softmax(&self, log: bool, x: CudaView, out: CudaView) -> Result<()> {
        softmax::softmax(self, log, x, out)
    }

    fn softmax_backward(&self, log: bool, y: CudaView, dy: CudaView, dx: CudaView) -> Result<()> {
        softmax::softmax_backward(self, log, [y, dy, dx])
    }

    fn norm(
        &self,
        norm: Norm,
        x: CudaView,
        weight: CudaView,
        bias: Option<CudaView>,
        out: CudaView,
    ) -> Result<()> {
        norm::norm(self, norm, [x, weight, out], bias)
    }

    fn add_norm(
        &self,
        norm: Norm,
        residual: Residual<CudaBuffer>,
        weight: CudaView,
        bias: Option<CudaView>,
        out: CudaView,
    ) -> Result<()> {
        norm::add_norm(self, norm, residual, [weight, out], bias)
    }

    fn norm_backward(
        &self,
        norm: Norm,
        x: CudaView,
        weight: CudaView,
        dy: CudaView,
        dx: Target<CudaBuffer>,
        dweight: CudaView,
    ) -> Result<()> {
        norm::norm_backward(self, norm, [x, weight, dy, dweight], dx)
    }

    fn gated(&self, activation: Unary, gate: CudaView, up: CudaView, out: CudaView) -> Result<()> {
        elementwise::unary(self, ["gated", "gated_bf16"], activation, [gate, up, out])
    }

    fn gated_backward(
        &self,
        activation: Unary,
        gate: CudaView,
        up: CudaView,
        dy: CudaView,
        dgate: CudaView,
        dup: CudaView,
    ) -> Result<()> {
        let kernels = ["gated_backward", "gated_backward_bf16"];
        elementwise::unary(self, kernels, activation, [gate, up, dy, dgate, dup])
    }

    fn dropout(&self, mask: DropoutMask, x: CudaView, out: CudaView) -> Result<()> {
        elementwise::dropout(self, mask, x, out)
    }

    fn rotary(&self, inverse: bool, x: CudaView, cos_sin: CudaView, out: CudaView) -> Result<()> {
        elementwise::rotary(self, inverse, [x, cos_sin, out])
    }

    fn attention(&self, operands: Attention<CudaBuffer>) -> Result<()> {
        attention::attention(self, operands, &AttentionOptions::default())
    }

    fn attention_backward(
        &self,
        operands: Attention<CudaBuffer>,
        gradients: AttentionGradients<CudaBuffer>,
    ) -> Result<()> {
        attention::attention_backward(self, operands, &AttentionOptions::default(), gradients)
    }

    fn attention_with_options(
        &self,
        operands: Attention<CudaBuffer>,
        options: AttentionOptions,
    ) -> Result<()> {
        attention::attention(self, operands, &options)
    }

    fn attention_with_options_backward(
        &self,
        operands: Attention<CudaBuffer>,
        options: AttentionOptions,
        gradients: AttentionGradients<CudaBuffer>,
    ) -> Result<()> {
        attention::attention_backward(self, operands, &options, gradients)
    }

    fn causal_conv_silu(
        &self,
        samples: Option<SampleBounds>,
        x: CudaView,
        weight: CudaView,
        out: CudaView,
    ) -> Result<()> {
        gpu::causal_conv::forward(self, samples.as_ref(), [x, weight, out])
    }

    fn causal_conv_silu_backward(
        &self,
        samples: Option<SampleBounds>,
        x: CudaView,
        weight: CudaView,
        dy: CudaView,
        dx: CudaView,
        dweight: CudaView,
    ) -> Result<()> {
        gpu::causal_conv::backward(self, samples.as_ref(), [x, weight, dy], [dx, dweight])
    }

    fn gated_delta_rule(
        &self,
        heads: DeltaHeads,
        samples: Option<SampleBounds>,
        inputs: DeltaInputs<CudaBuffer>,
        state: Option<CudaView>,
        out: CudaView,
    ) -> Result<()> {
        self.blas.without_tf32(|| {
            gpu::delta::forward(self, heads, samples.as_ref(), &inputs, state, out)
        })
    }

    fn gated_delta_rule_backward(
        &self,
        heads: DeltaHeads,
        samples: Option<SampleBounds>,
        inputs: DeltaInputs<CudaBuffer>,
        dy: CudaView,
        gradients: DeltaInputs<CudaBuffer>,
    ) -> Result<()> {
        self.blas.without_tf32(|| {
            gpu::delta::backward(self, heads, samples.as_ref(), &inputs, dy, &gradients)
        })
    }

    fn convolution(
        &self,
        options: Convolution,
        x: CudaView,
        weight: CudaView,
        bias: Option<CudaView>,
        out: CudaView,
    ) -> Result<()> {
        convolution::forward(self, options, [x, weight, out], bias)
    }

    fn convolution_input_gradient(
        &self,
        options: Convolution,
        weight: CudaView,
        dy: CudaView,
        dx: Target<CudaBuffer>,
    ) -> Result<()> {
        convolution::input_gradient(self, options, [weight, dy], dx)
    }

    fn convolution_weight_gradient(
        &self,
        options: Convolution,
        x: CudaView,
        dy: CudaView,
        dweight: Target<CudaBuffer>,
    ) -> Result<()> {
        convolution::weight_gradient(self, options, [x, dy], dweight)
    }

    fn pool(
        &self,
        op: Pooler<CudaBuffer>,
        options: Pooling,
        x: CudaView,
        out: CudaView,
    ) -> Result<()> {
        pooling::pool(self, op, options, [x, out])
    }

    fn pool_backward(
        &self,
        op: Pooler<CudaBuffer>,
        options: Pooling,
        dy: CudaView,
        dx: Target<CudaBuffer>,
    ) -> Result<()> {
        pooling::pool_backward(self, op, options, dy, dx)
    }

    fn gather_rows(
        &self,
        table: CudaView,
        ids: CudaView,
        first_id: u32,
        out: CudaView,
    ) -> Result<()> {
        embedding::gather_rows(self, [table, ids, out], first_id)
    }

    fn scatter_add_rows(
        &self,
        rows: CudaView,
        ids: CudaView,
        first_id: u32,
        table: CudaView,
    ) -> Result<()> {
        embedding::scatter_add_rows(self, [rows, ids, table], first_id)
    }

    fn cross_entropy_statistics(
        &self,
        logits: CudaView,
        targets: CudaView,
        first_class: u32,
        statistics: CudaView,
    ) -> Result<()> {
        softmax::cross_entropy_statistics(self, [logits, targets, statistics], first_class)
    }

    fn cross_entropy_gradient(
        &self,
        logits: CudaView,
        targets: CudaView,
        first_class: u32,
        log_sum_exp: CudaView,
        weights: CudaView,
    ) -> Result<()> {
        softmax::cross_entropy_gradient(self, [logits, targets, log_sum_exp, weights], first_class)
    }

    fn adam(&self, step: AdamStep, parameters: &[AdamTensors<CudaBuffer>]) -> Result<()> {
        optimizer::adam(self, step, parameters)
    }

    fn sgd(&self, step: SgdStep, parameters: &[SgdTensors<CudaBuffer>]) -> Result<()> {
        optimizer::sgd(self, step, parameters)
    }
}
