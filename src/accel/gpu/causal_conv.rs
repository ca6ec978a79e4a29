//! A causal depthwise convolution and its SiLU, with a thread for some channels of a token.

use super::operand::{GpuBuffer, Operand};
use crate::Result;
use crate::accel::gpu_scratch::CONV_PIECE;
use crate::accel::{Accelerator, CausalConv, DType, Reduction, SampleBounds, View};

/// What every kernel of one call is given. Their other operands are `[tokens, channels]`.
pub(crate) struct Filter<B> {
    /// `[taps, channels]`, in f32.
    pub weights: Operand<B>,
    /// `[tokens]` u32s: how many earlier tokens each may see.
    pub places: Operand<B>,
}

/// A back end that has the convolution's kernels.
pub(crate) trait CausalConvKernels: Accelerator<Buffer: GpuBuffer> + Sized {
    /// Writes the SiLU of the convolution of `x`. With `dy`, it writes `dy` times the SiLU's slope,
    /// which is the gradient of the convolution's sums.
    fn convolve(
        &self,
        filter: &Filter<Self::Buffer>,
        x_and_out: [&Operand<Self::Buffer>; 2],
        dy: Option<&Operand<Self::Buffer>>,
    ) -> Result<()>;

    /// Writes the input's gradient, from that of the sums.
    fn convolve_transposed(
        &self,
        filter: &Filter<Self::Buffer>,
        dsums_and_dx: [&Operand<Self::Buffer>; 2],
    ) -> Result<()>;

    /// Writes the weight's gradient from each [`CONV_PIECE`] tokens to `partials`, `[pieces, taps,
    /// channels]`.
    fn correlate(
        &self,
        filter: &Filter<Self::Buffer>,
        x_dsums_and_partials: [&Operand<Self::Buffer>; 3],
    ) -> Result<()>;
}

/// A weight or its gradient, as `[taps, channels]`.
fn by_tap<B: GpuBuffer>(weight: View<B>, shape: &CausalConv) -> Result<Operand<B>> {
    Ok(Operand::dense(weight, &[shape.channels, shape.taps])?.swapped(0, 1))
}

impl<B: GpuBuffer> Filter<B> {
    fn new(
        gpu: &impl Accelerator<Buffer = B>,
        shape: &CausalConv,
        weight: View<B>,
    ) -> Result<Self> {
        let weights = Operand::scratch(gpu, DType::F32, &[shape.taps, shape.channels])?;
        gpu.copy(by_tap(weight, shape)?.view(), weights.view())?;
        let places = Operand::scratch(gpu, DType::U32, &[shape.tokens()])?;
        gpu.write(&places.buffer, 0, bytemuck::cast_slice(&shape.places))?;
        Ok(Self { weights, places })
    }
}

pub(crate) fn forward<G: CausalConvKernels>(
    gpu: &G,
    samples: Option<&SampleBounds>,
    [x, weight, out]: [View<G::Buffer>; 3],
) -> Result<()> {
    let shape = CausalConv::new(samples, x, weight)?;
    let by_token = |view| Operand::dense(view, &[shape.tokens(), shape.channels]);
    let (x, out) = (by_token(x)?, by_token(out)?);
    if x.numel() == 0 {
        return Ok(());
    }
    gpu.convolve(&Filter::new(gpu, &shape, weight)?, [&x, &out], None)
}

pub(crate) fn backward<G: CausalConvKernels>(
    gpu: &G,
    samples: Option<&SampleBounds>,
    [x, weight, dy]: [View<G::Buffer>; 3],
    [dx, dweight]: [View<G::Buffer>; 2],
) -> Result<()> {
    let shape = CausalConv::new(samples, x, weight)?;
    let by_token = |view| Operand::dense(view, &[shape.tokens(), shape.channels]);
    let (x, dy, dx) = (by_token(x)?, by_token(dy)?, by_token(dx)?);
    if x.numel() == 0 {
        return gpu.fill(0.0, dweight);
    }
    let filter = Filter::new(gpu, &shape, weight)?;
    let dsums = Operand::scratch(gpu, DType::F32, &x.shape)?;
    gpu.convolve(&filter, [&x, &dsums], Some(&dy))?;
    gpu.convolve_transposed(&filter, [&dsums, &dx])?;

    let (pieces, len) = (shape.tokens().div_ceil(CONV_PIECE), filter.weights.numel());
    let partials = Operand::scratch(gpu, DType::F32, &[pieces, shape.taps, shape.channels])?;
    gpu.correlate(&filter, [&x, &dsums, &partials])?;
    let totals = Operand::scratch(gpu, DType::F32, &filter.weights.shape)?;
    let partials = partials.reshaped(&[1, pieces, len]);
    gpu.reduce(Reduction::Sum, partials.view(), totals.reshaped(&[1, len]).view())?;
    gpu.copy(totals.view(), by_tap(dweight, &shape)?.view())
}
