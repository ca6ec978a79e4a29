//! The trait that every back end implements.

use super::shapes::check_conversions;
use super::{
    AdamStep, AdamTensors, Attention, AttentionGradients, AttentionOptions, Binary, Blocks,
    Convolution, DeltaHeads, DeltaInputs, DropoutMask, MemoryStats, Norm, Pooler, Pooling,
    Quantization, Reduction, Residual, SampleBounds, SgdStep, SgdTensors, Target, Unary, View,
};
use crate::{Error, Result};

/// A device that owns buffers and runs kernels on them.
///
/// Calls may queue their work and return; they take effect in order. Only [`read`](Self::read) and
/// [`synchronize`](Self::synchronize) wait. Every kernel takes views with no elements, computes in
/// f32 whatever float type each view stores, and gives the same bits each time it runs.
///
/// The caller passes the shapes that each method names. Views are contiguous unless a method says
/// *strided*, and an output overlaps no other operand unless a method says so. Operands may be
/// parts of one buffer, at any offset, and any mix of f32 and bf16. Ids and targets are u32.
///
/// A kernel changes no byte outside its outputs' elements. It rounds bf16 results to the nearest,
/// ties to even, and passes NaN and infinities on as IEEE 754 does. It may flush subnormals to 0.
///
/// A later release may add to [`Unary`] and its like, and a back end answers an operation that it
/// does not know with [`Error::invalid`]. It may also add kernels, whose default is
/// [`Error::Unsupported`]. Tensor operations then compose their result from the older kernels. A
/// kernel that only fuses older ones has those as its default.
pub trait Accelerator: 'static {
    /// A handle to device memory. Clones share it, and the last one to drop frees it.
    type Buffer: Clone + 'static;

    /// A description for people, such as `cpu (AVX2, 8 threads)`.
    fn name(&self) -> String;

    /// The same for two devices only if their kernels give the same bits.
    fn arithmetic(&self) -> String {
        self.name()
    }

    /// The most bytes that it can hand out at once, if it knows.
    fn capacity(&self) -> Option<usize> {
        None
    }

    /// Whether few, large, aligned calls are worth some memory, as on a GPU with tensor cores. The
    /// fused loss then takes thousands of rows at once and pads an odd vocabulary, and a weight's
    /// bf16 copy is kept from forward to backward.
    fn prefers_large_calls(&self) -> bool {
        false
    }

    /// A buffer of `bytes` bytes, which may be zero, with unspecified contents. If there is no
    /// room, the error is [`Error::OutOfMemory`].
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;

    /// Copies `bytes` from the host to `buffer`, from byte `offset` on.
    fn write(&self, buffer: &Self::Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Waits for queued work, and fills `bytes` from `buffer`, from byte `offset` on.
    fn read(&self, buffer: &Self::Buffer, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Waits for queued work.
    fn synchronize(&self) -> Result<()>;

    /// The bytes in use.
    fn memory(&self) -> MemoryStats;

    /// Lowers the peak to the bytes now in use.
    fn reset_peak_memory(&self);

    /// Sets every element of the strided `out`.
    fn fill(&self, value: f32, out: View<Self::Buffer>) -> Result<()>;

    /// Copies between strided views of one shape, converting between any two dtypes.
    ///
    /// u32 to u32 is exact. A float that becomes a u32 is in range, and loses its fraction.
    fn copy(&self, x: View<Self::Buffer>, out: View<Self::Buffer>) -> Result<()>;

    /// Copies each of `sources` to its place in `outs`, which has its shape. All hold floats.
    fn convert_each(
        &self,
        sources: &[View<Self::Buffer>],
        outs: &[View<Self::Buffer>],
    ) -> Result<()> {
        check_conversions(sources, outs)?;
        sources.iter().zip(outs).try_for_each(|(&x, &out)| self.copy(x, out))
    }

    /// `out = op(x)`, on strided views of one shape. `out` may be `x`.
    fn unary(&self, op: Unary, x: View<Self::Buffer>, out: View<Self::Buffer>) -> Result<()>;

    /// `dx = dy·op′(x)`, on strided views of one shape. Where ReLU or a clamp is flat, `dx` is 0
    /// even if `dy` is infinite or NaN.
    fn unary_backward(
        &self,
        op: Unary,
        x: View<Self::Buffer>,
        dy: View<Self::Buffer>,
        dx: View<Self::Buffer>,
    ) -> Result<()>;

    /// `out = op(a, b)`, on strided views of one shape. `out` may be `a`.
    ///
    /// A u32 operand of a comparison, or as a mask, counts as the nearest f32.
    fn binary(
        &self,
        op: Binary,
        a: View<Self::Buffer>,
        b: View<Self::Buffer>,
        out: View<Self::Buffer>,
    ) -> Result<()>;

    /// Reduces `x`, `[outer, length, inner]`, to `out`, `[outer, inner]`.
    fn reduce(&self, op: Reduction, x: View<Self::Buffer>, out: View<Self::Buffer>) -> Result<()>;

    /// Writes the sum of the squares of all elements of `views` to the one element of `out`.
    fn sum_squares(&self, views: &[View<Self::Buffer>], out: View<Self::Buffer>) -> Result<()>;

    /// Multiplies the strided `a`, `[batch, m, k]`, by the strided `b`, `[batch, k, n]`.
    fn matmul(
        &self,
        a: View<Self::Buffer>,
        b: View<Self::Buffer>,
        out: Target<Self::Buffer>,
    ) -> Result<()>;

    /// Whether `dequantize` and `quantized_matmul` may be given blocks of `format`. The default is
    /// the two formats that those kernels began with. Other blocks are then widened on the host.
    fn decodes(&self, format: Quantization) -> bool {
        matches!(format, Quantization::Q8_0 | Quantization::Q4_0)
    }

    /// Writes the values of `blocks` to `out`, `[rows, columns]`.
    fn dequantize(&self, blocks: Blocks<Self::Buffer>, out: View<Self::Buffer>) -> Result<()> {
        let _ = (blocks, out);
        Err(Error::unsupported(self.name(), "dequantize"))
    }

    /// Multiplies `a`, `[m, k]`, by `weight`, `[k, n]`. If `transposed`, `weight` is `[n, k]`, and
    /// its transpose is used. The weight's values never exist whole.
    ///
    /// If `a` is bf16, it may round the weight's values to bf16, as tensor cores need.
    fn quantized_matmul(
        &self,
        transposed: bool,
        a: View<Self::Buffer>,
        weight: Blocks<Self::Buffer>,
        out: Target<Self::Buffer>,
    ) -> Result<()> {
        let _ = (transposed, a, weight, out);
        Err(Error::unsupported(self.name(), "quantized_matmul"))
    }

    /// The softmax of each row of `x`, `[rows, width]`, or its logarithm.
    fn softmax(&self, log: bool, x: View<Self::Buffer>, out: View<Self::Buffer>) -> Result<()>;

    /// The gradient of [`softmax`](Self::softmax), from its result `y`.
    fn softmax_backward(
        &self,
        log: bool,
        y: View<Self::Buffer>,
        dy: View<Self::Buffer>,
        dx: View<Self::Buffer>,
    ) -> Result<()>;

    /// Normalises each row of `x`, `[rows, width]`, times `weight` plus `bias`, both `[width]`.
    fn norm(
        &self,
        norm: Norm,
        x: View<Self::Buffer>,
        weight: View<Self::Buffer>,
        bias: Option<View<Self::Buffer>>,
        out: View<Self::Buffer>,
    ) -> Result<()>;

    /// Writes the sum of `residual`, and the [`norm`](Self::norm) of that sum as it is stored.
    fn add_norm(
        &self,
        norm: Norm,
        residual: Residual<Self::Buffer>,
        weight: View<Self::Buffer>,
        bias: Option<View<Self::Buffer>>,
        out: View<Self::Buffer>,
    ) -> Result<()> {
        self.binary(Binary::Add, residual.x, residual.term, residual.sum)?;
        self.norm(norm, residual.sum, weight, bias, out)
    }

    /// The gradients of [`norm`](Self::norm) for its input and its weight.
    fn norm_backward(
        &self,
        norm: Norm,
        x: View<Self::Buffer>,
        weight: View<Self::Buffer>,
        dy: View<Self::Buffer>,
        dx: Target<Self::Buffer>,
        dweight: View<Self::Buffer>,
    ) -> Result<()>;

    /// `out = activation(gate)·up`.
    fn gated(
        &self,
        activation: Unary,
        gate: View<Self::Buffer>,
        up: View<Self::Buffer>,
        out: View<Self::Buffer>,
    ) -> Result<()>;

    /// The gradients of [`gated`](Self::gated).
    fn gated_backward(
        &self,
        activation: Unary,
        gate: View<Self::Buffer>,
        up: View<Self::Buffer>,
        dy: View<Self::Buffer>,
        dgate: View<Self::Buffer>,
        dup: View<Self::Buffer>,
    ) -> Result<()>;

    /// Applies `mask` to `x`, `[samples, rows, columns]`. It is its own gradient.
    fn dropout(
        &self,
        mask: DropoutMask,
        x: View<Self::Buffer>,
        out: View<Self::Buffer>,
    ) -> Result<()>;

    /// Rotates each head of `x`, `[batch, positions, heads, width]`, pairing element `i` with
    /// `i + width/2`. `cos_sin` is `[positions, 2, width/2]`: cosines, then sines. `inverse` negates
    /// the sines, which gives the gradient.
    fn rotary(
        &self,
        inverse: bool,
        x: View<Self::Buffer>,
        cos_sin: View<Self::Buffer>,
        out: View<Self::Buffer>,
    ) -> Result<()>;

    /// Attention, in memory linear in the count of keys.
    ///
    /// If the queries, keys and values are all bf16, it may round the softmax's weights to bf16
    /// before they multiply the values, as tensor cores need.
    fn attention(&self, operands: Attention<Self::Buffer>) -> Result<()>;

    /// The gradients of [`attention`](Self::attention).
    ///
    /// If the queries, keys, values and the output's gradient are all bf16, it may round the
    /// weights and the scores' gradients to bf16 before they multiply those.
    fn attention_backward(
        &self,
        operands: Attention<Self::Buffer>,
        gradients: AttentionGradients<Self::Buffer>,
    ) -> Result<()>;

    /// [`attention`](Self::attention) with `options`, for heads up to 512 wide. It spends no work
    /// on blocks of keys that a block of queries does not see.
    fn attention_with_options(
        &self,
        operands: Attention<Self::Buffer>,
        options: AttentionOptions,
    ) -> Result<()> {
        let _ = (operands, options);
        Err(Error::unsupported(self.name(), "attention_with_options"))
    }

    /// The gradients of [`attention_with_options`](Self::attention_with_options). A back end has
    /// both kernels or neither.
    fn attention_with_options_backward(
        &self,
        operands: Attention<Self::Buffer>,
        options: AttentionOptions,
        gradients: AttentionGradients<Self::Buffer>,
    ) -> Result<()> {
        let _ = (operands, options, gradients);
        Err(Error::unsupported(self.name(), "attention_with_options_backward"))
    }

    /// The SiLU of a causal depthwise convolution of `x`, `[batch, positions, channels]`, with
    /// `weight`, `[channels, 1, taps]`, whose last tap is for the present position. It sees zeros
    /// before the start of each row, or of each of `samples`, which need a batch of 1.
    fn causal_conv_silu(
        &self,
        samples: Option<SampleBounds>,
        x: View<Self::Buffer>,
        weight: View<Self::Buffer>,
        out: View<Self::Buffer>,
    ) -> Result<()> {
        let _ = (samples, x, weight, out);
        Err(Error::unsupported(self.name(), "causal_conv_silu"))
    }

    /// The gradients of [`causal_conv_silu`](Self::causal_conv_silu). A back end has both kernels
    /// or neither.
    fn causal_conv_silu_backward(
        &self,
        samples: Option<SampleBounds>,
        x: View<Self::Buffer>,
        weight: View<Self::Buffer>,
        dy: View<Self::Buffer>,
        dx: View<Self::Buffer>,
        dweight: View<Self::Buffer>,
    ) -> Result<()> {
        let _ = (samples, x, weight, dy, dx, dweight);
        Err(Error::unsupported(self.name(), "causal_conv_silu_backward"))
    }

    /// The gated delta rule. Each value head has a state `S`, `[key_width, value_width]`, which is
    /// zeros at the start of each row, or of each of `samples`, which need a batch of 1.
    ///
    /// A token's query `q` and key `k` are divided by `√(Σx² + NORM_EPS)`, and `q` also by
    /// `√key_width`. Then `S ← exp(log_decay)·S` and `S ← S + beta·k·(v − Sᵀk)ᵀ`, and `Sᵀq` goes to
    /// `out`, `[batch, positions, value_heads, value_width]`.
    ///
    /// With `state`, `[batch, value_heads, key_width, value_width]`, and no samples, each row
    /// starts from that, and leaves its last state there. A decay below 10⁻²⁰ may count as 0. An
    /// input that is not finite may spoil every result of its row and head.
    fn gated_delta_rule(
        &self,
        heads: DeltaHeads,
        samples: Option<SampleBounds>,
        inputs: DeltaInputs<Self::Buffer>,
        state: Option<View<Self::Buffer>>,
        out: View<Self::Buffer>,
    ) -> Result<()> {
        let _ = (heads, samples, inputs, state, out);
        Err(Error::unsupported(self.name(), "gated_delta_rule"))
    }

    /// The gradients of [`gated_delta_rule`](Self::gated_delta_rule) with no `state`. A back end
    /// has both kernels or neither.
    fn gated_delta_rule_backward(
        &self,
        heads: DeltaHeads,
        samples: Option<SampleBounds>,
        inputs: DeltaInputs<Self::Buffer>,
        dy: View<Self::Buffer>,
        gradients: DeltaInputs<Self::Buffer>,
    ) -> Result<()> {
        let _ = (heads, samples, inputs, dy, gradients);
        Err(Error::unsupported(self.name(), "gated_delta_rule_backward"))
    }

    /// Correlates `x`, `[batch, channels, height, width]`, with `weight`, `[outputs,
    /// channels/groups, rows, columns]`, and adds `bias`, `[outputs]`. `out` is `[batch, outputs,
    /// …]`, with one element for each window that fits in the padded input.
    ///
    /// Here and in pooling, heights and widths are at least 1, and steps, padded sizes and areas
    /// are below 2³¹. Here and in the gradients, a product with padding may be made or left out,
    /// which shows only if its other factor is not finite.
    fn convolution(
        &self,
        options: Convolution,
        x: View<Self::Buffer>,
        weight: View<Self::Buffer>,
        bias: Option<View<Self::Buffer>>,
        out: View<Self::Buffer>,
    ) -> Result<()>;

    /// The gradient of [`convolution`](Self::convolution) for its input. `dy` counts as padded.
    fn convolution_input_gradient(
        &self,
        options: Convolution,
        weight: View<Self::Buffer>,
        dy: View<Self::Buffer>,
        dx: Target<Self::Buffer>,
    ) -> Result<()>;

    /// The gradient of [`convolution`](Self::convolution) for its weight.
    fn convolution_weight_gradient(
        &self,
        options: Convolution,
        x: View<Self::Buffer>,
        dy: View<Self::Buffer>,
        dweight: Target<Self::Buffer>,
    ) -> Result<()>;

    /// Reduces each window that fits in the padded `x`, `[batch, channels, height, width]`, to one
    /// element of `out`, `[batch, channels, …]`.
    fn pool(
        &self,
        op: Pooler<Self::Buffer>,
        options: Pooling,
        x: View<Self::Buffer>,
        out: View<Self::Buffer>,
    ) -> Result<()>;

    /// The gradient of [`pool`](Self::pool). An element gets nothing from a window that it did not
    /// win, even if `dy` is infinite or NaN.
    fn pool_backward(
        &self,
        op: Pooler<Self::Buffer>,
        options: Pooling,
        dy: View<Self::Buffer>,
        dx: Target<Self::Buffer>,
    ) -> Result<()>;

    /// Row `i` of `out` becomes row `ids[i] − first_id` of `table`, or zeros if there is none.
    fn gather_rows(
        &self,
        table: View<Self::Buffer>,
        ids: View<Self::Buffer>,
        first_id: u32,
        out: View<Self::Buffer>,
    ) -> Result<()>;

    /// Adds row `i` of `rows` to row `ids[i] − first_id` of `table`, if there is one. The rows of
    /// one id may be summed in any order that depends only on the operands.
    fn scatter_add_rows(
        &self,
        rows: View<Self::Buffer>,
        ids: View<Self::Buffer>,
        first_id: u32,
        table: View<Self::Buffer>,
    ) -> Result<()>;

    /// The first half of cross-entropy. For each row of `logits`, `[rows, classes]`, it writes to
    /// `statistics`, `[3, rows]`: the largest logit, the sum of `exp(logit − largest)`, and the
    /// logit of class `targets[row] − first_class`, or 0 if there is none.
    ///
    /// A logit of −∞ adds 0 to the sum, even if it is the largest. A NaN makes the sum NaN.
    fn cross_entropy_statistics(
        &self,
        logits: View<Self::Buffer>,
        targets: View<Self::Buffer>,
        first_class: u32,
        statistics: View<Self::Buffer>,
    ) -> Result<()>;

    /// The second half: replaces each logit with its gradient, `(exp(logit − log_sum_exp[row]) −
    /// [it is the target])·weights[row]`.
    fn cross_entropy_gradient(
        &self,
        logits: View<Self::Buffer>,
        targets: View<Self::Buffer>,
        first_class: u32,
        log_sum_exp: View<Self::Buffer>,
        weights: View<Self::Buffer>,
    ) -> Result<()>;

    /// Applies one Adam update to each of `parameters`.
    fn adam(&self, step: AdamStep, parameters: &[AdamTensors<Self::Buffer>]) -> Result<()>;

    /// Applies one SGD update to each of `parameters`.
    fn sgd(&self, step: SgdStep, parameters: &[SgdTensors<Self::Buffer>]) -> Result<()>;
}
