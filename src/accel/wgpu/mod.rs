//! The back end for Vulkan, Metal and DX12. Its kernels are the WGSL in `shaders/wgsl`.

pub(crate) mod adapters;
mod attention;
mod batch;
mod bridges;
pub(crate) mod budget;
mod buffer;
mod causal_conv;
mod convolution;
mod cooperative;
mod delta;
mod driver;
mod dropout;
mod elementwise;
mod embedding;
mod kernel;
mod loan;
mod logbook;
mod mapped;
mod matmul;
mod memory;
mod norm;
mod open;
mod operand;
mod optimizer;
mod pipelines;
mod pooling;
mod quantized;
mod reduce;
mod sliding;
mod softmax;
mod source;
mod windows;

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use adapters::Adapter;
pub use buffer::WgpuBuffer;
use memory::{Memory, lock};
pub use open::{WgpuProbe, WgpuRestrictions};
use pipelines::Pipelines;

use super::{
    Accelerator, AdamStep, AdamTensors, Attention, AttentionGradients, AttentionOptions, Binary,
    Blocks, Convolution, DeltaHeads, DeltaInputs, DropoutMask, MemoryStats, Norm, Pooler, Pooling,
    Quantization, Reduction, SampleBounds, SgdStep, SgdTensors, Target, Unary, View, gpu,
};
use crate::Result;

type WgpuView<'a> = View<'a, WgpuBuffer>;

/// A GPU of any maker, through Vulkan, Metal or DX12.
pub struct Wgpu {
    adapter: Adapter,
    memory: Arc<Memory>,
    pipelines: Rc<Pipelines>,
    uniforms: wgpu::Buffer,
    binding_limit: usize,
    binding_alignment: usize,
    subgroups: bool,
    tuner: matmul::Tuner,
    cooperative: cooperative::Cooperative,
}

impl fmt::Debug for Wgpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl Accelerator for Wgpu {
    type Buffer = WgpuBuffer;

    fn name(&self) -> String {
        format!("wgpu ({})", self.adapter)
    }

    fn arithmetic(&self) -> String {
        let matrices = cooperative::in_use(self);
        format!("{}, {}; {matrices}", self.name(), self.adapter.details())
    }

    fn capacity(&self) -> Option<usize> {
        lock(&self.memory.pool).limit()
    }

    fn allocate(&self, bytes: usize) -> Result<WgpuBuffer> {
        WgpuBuffer::allocate(&self.memory, bytes)
    }

    fn write(&self, buffer: &WgpuBuffer, offset: usize, bytes: &[u8]) -> Result<()> {
        buffer.write(offset, bytes)
    }

    fn read(&self, buffer: &WgpuBuffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        buffer.read(offset, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        self.memory.synchronize()
    }

    fn memory(&self) -> MemoryStats {
        lock(&self.memory.pool).stats()
    }

    fn reset_peak_memory(&self) {
        let stats = &mut lock(&self.memory.pool).stats;
        stats.peak_bytes = stats.current_bytes;
    }

    fn fill(&self, value: f32, out: WgpuView) -> Result<()> {
        elementwise::fill(self, value, out)
    }

    fn copy(&self, x: WgpuView, out: WgpuView) -> Result<()> {
        elementwise::copy(self, x, out)
    }

    fn unary(&self, op: Unary, x: WgpuView, out: WgpuView) -> Result<()> {
        elementwise::unary(self, "unary", op, [("x", x), ("out", out)], 1)
    }

    fn unary_backward(&self, op: Unary, x: WgpuView, dy: WgpuView, dx: WgpuView) -> Result<()> {
        elementwise::unary(self, "unary_backward", op, [("x", x), ("dy", dy), ("dx", dx)], 2)
    }

    fn binary(&self, op: Binary, a: WgpuView, b: WgpuView, out: WgpuView) -> Result<()> {
        elementwise::binary(self, op, [a, b, out])
    }

    fn reduce(&self, op: Reduction, x: WgpuView, out: WgpuView) -> Result<()> {
        reduce::reduce(self, op, x, out)
    }

    fn sum_squares(&self, views: &[WgpuView], out: WgpuView) -> Result<()> {
        reduce::sum_squares(self, views, out)
    }

    fn matmul(&self, a: WgpuView, b: WgpuView, out: Target<WgpuBuffer>) -> Result<()> {
        matmul::matmul(self, a, b, out)
    }

    fn decodes(&self, _: Quantization) -> bool {
        true
    }

    fn dequantize(&self, blocks: Blocks<WgpuBuffer>, out: WgpuView) -> Result<()> {
        quantized::dequantize(self, blocks, out)
    }

    fn quantized_matmul(
        &self,
        transposed: bool,
        a: WgpuView,
        weight: Blocks<WgpuBuffer>,
        out: Target<WgpuBuffer>,
    ) -> Result<()> {
        quantized::quantized_matmul(self, transposed, a, weight, out)
    }

    fn softmax(&self, log: bool, x: WgpuView, out: WgpuView) -> Result<()> {
        softmax::softmax(self, log, x, out)
    }

    fn softmax_backward(&self, log: bool, y: WgpuView, dy: WgpuView, dx: WgpuView) -> Result<()> {
        softmax::softmax_backward(self, log, [y, dy, dx])
    }

    fn norm(
        &self,
        norm: Norm,
        x: WgpuView,
        weight: WgpuView,
        bias: Option<WgpuView>,
        out: WgpuView,
    ) -> Result<()> {
        norm::norm(self, norm, [x, weight, out], bias)
    }

    fn norm_backward(
        &self,
        norm: Norm,
        x: WgpuView,
        weight: WgpuView,
        dy: WgpuView,
        dx: Target<WgpuBuffer>,
        dweight: WgpuView,
    ) -> Result<()> {
        norm::norm_backward(self, norm, [x, weight, dy, dweight], dx)
    }

    fn gated(&self, activation: Unary, gate: WgpuView, up: WgpuView, out: WgpuView) -> Result<()> {
        elementwise::unary(self, "gated", activation, [("gate", gate), ("up", up), ("out", out)], 2)
    }

    fn gated_backward(
        &self,
        activation: Unary,
        gate: WgpuView,
        up: WgpuView,
        dy: WgpuView,
        dgate: WgpuView,
        dup: WgpuView,
    ) -> Result<()> {
        let operands = [("gate", gate), ("up", up), ("dy", dy), ("dgate", dgate), ("dup", dup)];
        elementwise::unary(self, "gated_backward", activation, operands, 3)
    }

    fn dropout(&self, mask: DropoutMask, x: WgpuView, out: WgpuView) -> Result<()> {
        dropout::dropout(self, mask, x, out)
    }

    fn rotary(&self, inverse: bool, x: WgpuView, cos_sin: WgpuView, out: WgpuView) -> Result<()> {
        elementwise::rotary(self, inverse, [x, cos_sin, out])
    }

    fn attention(&self, operands: Attention<WgpuBuffer>) -> Result<()> {
        cooperative::attention::attention(self, operands, &AttentionOptions::default())
    }

    fn attention_backward(
        &self,
        operands: Attention<WgpuBuffer>,
        gradients: AttentionGradients<WgpuBuffer>,
    ) -> Result<()> {
        cooperative::attention::attention_backward(
            self,
            operands,
            &AttentionOptions::default(),
            gradients,
        )
    }

    fn attention_with_options(
        &self,
        operands: Attention<WgpuBuffer>,
        options: AttentionOptions,
    ) -> Result<()> {
        cooperative::attention::attention(self, operands, &options)
    }

    fn attention_with_options_backward(
        &self,
        operands: Attention<WgpuBuffer>,
        options: AttentionOptions,
        gradients: AttentionGradients<WgpuBuffer>,
    ) -> Result<()> {
        cooperative::attention::attention_backward(self, operands, &options, gradients)
    }

    fn causal_conv_silu(
        &self,
        samples: Option<SampleBounds>,
        x: WgpuView,
        weight: WgpuView,
        out: WgpuView,
    ) -> Result<()> {
        gpu::causal_conv::forward(self, samples.as_ref(), [x, weight, out])
    }

    fn causal_conv_silu_backward(
        &self,
        samples: Option<SampleBounds>,
        x: WgpuView,
        weight: WgpuView,
        dy: WgpuView,
        dx: WgpuView,
        dweight: WgpuView,
    ) -> Result<()> {
        gpu::causal_conv::backward(self, samples.as_ref(), [x, weight, dy], [dx, dweight])
    }

    fn gated_delta_rule(
        &self,
        heads: DeltaHeads,
        samples: Option<SampleBounds>,
        inputs: DeltaInputs<WgpuBuffer>,
        state: Option<WgpuView>,
        out: WgpuView,
    ) -> Result<()> {
        gpu::delta::forward(self, heads, samples.as_ref(), &inputs, state, out)
    }

    fn gated_delta_rule_backward(
        &self,
        heads: DeltaHeads,
        samples: Option<SampleBounds>,
        inputs: DeltaInputs<WgpuBuffer>,
        dy: WgpuView,
        gradients: DeltaInputs<WgpuBuffer>,
    ) -> Result<()> {
        gpu::delta::backward(self, heads, samples.as_ref(), &inputs, dy, &gradients)
    }

    fn convolution(
        &self,
        options: Convolution,
        x: WgpuView,
        weight: WgpuView,
        bias: Option<WgpuView>,
        out: WgpuView,
    ) -> Result<()> {
        convolution::forward(self, options, [x, weight, out], bias)
    }

    fn convolution_input_gradient(
        &self,
        options: Convolution,
        weight: WgpuView,
        dy: WgpuView,
        dx: Target<WgpuBuffer>,
    ) -> Result<()> {
        convolution::input_gradient(self, options, [weight, dy], dx)
    }

    fn convolution_weight_gradient(
        &self,
        options: Convolution,
        x: WgpuView,
        dy: WgpuView,
        dweight: Target<WgpuBuffer>,
    ) -> Result<()> {
        convolution::weight_gradient(self, options, [x, dy], dweight)
    }

    fn pool(
        &self,
        op: Pooler<WgpuBuffer>,
        options: Pooling,
        x: WgpuView,
        out: WgpuView,
    ) -> Result<()> {
        pooling::pool(self, op, options, [x, out])
    }

    fn pool_backward(
        &self,
        op: Pooler<WgpuBuffer>,
        options: Pooling,
        dy: WgpuView,
        dx: Target<WgpuBuffer>,
    ) -> Result<()> {
        pooling::pool_backward(self, op, options, dy, dx)
    }

    fn gather_rows(
        &self,
        table: WgpuView,
        ids: WgpuView,
        first_id: u32,
        out: WgpuView,
    ) -> Result<()> {
        embedding::gather_rows(self, [table, ids, out], first_id)
    }

    fn scatter_add_rows(
        &self,
        rows: WgpuView,
        ids: WgpuView,
        first_id: u32,
        table: WgpuView,
    ) -> Result<()> {
        embedding::scatter_add_rows(self, [rows, ids, table], first_id)
    }

    fn cross_entropy_statistics(
        &self,
        logits: WgpuView,
        targets: WgpuView,
        first_class: u32,
        statistics: WgpuView,
    ) -> Result<()> {
        softmax::cross_entropy_statistics(self, [logits, targets, statistics], first_class)
    }

    fn cross_entropy_gradient(
        &self,
        logits: WgpuView,
        targets: WgpuView,
        first_class: u32,
        log_sum_exp: WgpuView,
        weights: WgpuView,
    ) -> Result<()> {
        softmax::cross_entropy_gradient(self, [logits, targets, log_sum_exp, weights], first_class)
    }

    fn adam(&self, step: AdamStep, parameters: &[AdamTensors<WgpuBuffer>]) -> Result<()> {
        parameters.iter().try_for_each(|tensors| optimizer::adam(self, step, tensors))
    }

    fn sgd(&self, step: SgdStep, parameters: &[SgdTensors<WgpuBuffer>]) -> Result<()> {
        parameters.iter().try_for_each(|tensors| optimizer::sgd(self, step, tensors))
    }
}
