//! The causal convolution's kernels.

use super::matmul::Operand;
use super::operand::{Argument, Array, lanes};
use super::runtime::{Grid, launch};
use super::{Cuda, CudaBuffer};
use crate::Result;
use crate::accel::gpu::causal_conv::{CausalConvKernels, Filter};
use crate::accel::gpu_scratch::CONV_PIECE;

/// `Call` of `causal_conv.cu`.
#[repr(C)]
struct Call {
    weights: Array,
    x: Array,
    /// The gradient of the result, or of the convolution's sums.
    gradient: Array,
    out: Array,
    places: u64,
    tokens: usize,
    channels: usize,
    taps: usize,
    piece: usize,
    /// The packs of `out`, each of `lanes` elements.
    count: usize,
    lanes: u32,
}

impl Argument for Call {}

fn run(
    gpu: &Cuda,
    name: &'static str,
    filter: &Filter<CudaBuffer>,
    [x, gradient]: [Option<&Operand>; 2],
    out: &Operand,
) -> Result<()> {
    let (tokens, taps, channels) =
        (filter.places.numel(), filter.weights.shape[0], filter.weights.shape[1]);
    let array = |x: Option<&Operand>| x.map_or(Ok(Array::NONE), |x| gpu.strided(x.view()));
    let (len, places) = (out.numel(), gpu.ids(filter.places.view(), tokens)?);
    let arrays @ [weights, x, gradient, out] =
        [array(Some(&filter.weights))?, array(x)?, array(gradient)?, array(Some(out))?];
    let lanes = lanes(channels, &arrays);
    let (count, piece, lanes) = (len / lanes, CONV_PIECE, lanes as u32);
    let call =
        Call { weights, x, gradient, out, places, tokens, channels, taps, piece, count, lanes };
    launch!(gpu, "causal_conv", name, Grid::items(count), call)
}

impl CausalConvKernels for Cuda {
    fn convolve(
        &self,
        filter: &Filter<CudaBuffer>,
        [x, out]: [&Operand; 2],
        dy: Option<&Operand>,
    ) -> Result<()> {
        run(self, "causal_conv", filter, [Some(x), dy], out)
    }

    fn convolve_transposed(
        &self,
        filter: &Filter<CudaBuffer>,
        [dsums, dx]: [&Operand; 2],
    ) -> Result<()> {
        run(self, "causal_conv_transposed", filter, [None, Some(dsums)], dx)
    }

    fn correlate(
        &self,
        filter: &Filter<CudaBuffer>,
        [x, dsums, partials]: [&Operand; 3],
    ) -> Result<()> {
        run(self, "causal_conv_correlate", filter, [Some(x), Some(dsums)], partials)
    }
}
