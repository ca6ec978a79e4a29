//! The causal convolution's kernels. A window of tokens also binds the neighbours that it reads.

use std::ops::Range;

use super::Wgpu;
use super::buffer::WgpuBuffer;
use super::kernel::Kernel;
use super::operand::{Operand, lanes_for};
use super::reduce::covered;
use super::source::{Form, shader};
use crate::Result;
use crate::accel::gpu::causal_conv::{CausalConvKernels, Filter};
use crate::accel::gpu_scratch::CONV_PIECE;
use crate::error::ensure;

/// What one thread loops over.
const MOST_TAPS: usize = 1 << 14;

fn taps(filter: &Filter<WgpuBuffer>) -> Result<usize> {
    let taps = filter.weights.shape[0];
    ensure!(
        taps <= MOST_TAPS,
        "causal_conv_silu",
        "{taps} taps are past wgpu's limit of {MOST_TAPS}"
    );
    Ok(taps)
}

/// `tokens`, and the earlier ones that they may see.
fn with_earlier(tokens: &Range<usize>, taps: usize) -> Range<usize> {
    tokens.start.saturating_sub(taps - 1)..tokens.end
}

/// Runs what `kernel` gives for some lanes, with a thread for each vector of `out`.
fn run<'a>(
    kernel: impl FnOnce(usize) -> Kernel<'a>,
    places: &'a Operand,
    inputs: &[(&'static str, &'a Operand)],
    out: &'a Operand,
) -> Result<()> {
    let lanes = lanes_for(inputs.iter().map(|&(_, input)| input).chain([out]));
    let kernel =
        inputs.iter().fold(kernel(lanes), |kernel, (name, input)| kernel.input(name, input));
    (kernel.bind("places", places, Form::Ids, false).output("out", out))
        .uint("count", out.numel() / lanes)
        .uint("width", out.shape[out.shape.len() - 1] / lanes)
        .uint("tokens", places.numel())
        .run_threads(out.numel() / lanes)
}

impl CausalConvKernels for Wgpu {
    fn convolve(
        &self,
        filter: &Filter<WgpuBuffer>,
        [x, out]: [&Operand; 2],
        dy: Option<&Operand>,
    ) -> Result<()> {
        let (taps, is_backward) = (taps(filter)?, dy.is_some());
        let cut = |[tokens]: &[Range<usize>; 1]| {
            let [places, dy, out] =
                [&filter.places, dy.unwrap_or(x), out].map(|all| all.narrow(0, tokens));
            [places, x.narrow(0, &with_earlier(tokens, taps)), filter.weights.clone(), dy, out]
        };
        self.each_window([x.shape[0]], cut, |_, [places, x, weights, dy, out]| {
            let kernel = |lanes| {
                (self.kernel(shader!("causal_conv"), "causal_conv", lanes))
                    .constant("BACKWARD", is_backward)
                    .uint("taps", taps)
                    .uint("earlier", x.shape[0] - out.shape[0])
            };
            run(kernel, &places, &[("x", &x), ("weights", &weights), ("dy", &dy)], &out)
        })
    }

    fn convolve_transposed(
        &self,
        filter: &Filter<WgpuBuffer>,
        [dsums, dx]: [&Operand; 2],
    ) -> Result<()> {
        let (taps, all) = (taps(filter)?, dx.shape[0]);
        let cut = |[tokens]: &[Range<usize>; 1]| {
            let readers = tokens.start..all.min(tokens.end + taps - 1);
            let [places, dsums] = [&filter.places, dsums].map(|all| all.narrow(0, &readers));
            [places, dsums, filter.weights.clone(), dx.narrow(0, tokens)]
        };
        self.each_window([all], cut, |_, [places, dsums, weights, dx]| {
            let name = "causal_conv_transposed";
            let kernel =
                |lanes| self.kernel(shader!("causal_conv"), name, lanes).uint("taps", taps);
            run(kernel, &places, &[("dsums", &dsums), ("weights", &weights)], &dx)
        })
    }

    fn correlate(
        &self,
        filter: &Filter<WgpuBuffer>,
        [x, dsums, partials]: [&Operand; 3],
    ) -> Result<()> {
        let taps = taps(filter)?;
        let cut = |[pieces]: &[Range<usize>; 1]| {
            let tokens = covered(pieces, CONV_PIECE, x.shape[0]);
            let [places, dsums] = [&filter.places, dsums].map(|all| all.narrow(0, &tokens));
            [places, x.narrow(0, &with_earlier(&tokens, taps)), dsums, partials.narrow(0, pieces)]
        };
        self.each_window([partials.shape[0]], cut, |_, [places, x, dsums, partials]| {
            let kernel = |lanes| {
                (self.kernel(shader!("causal_conv"), "causal_conv_correlate", lanes))
                    .uint("piece", CONV_PIECE)
                    .uint("taps", taps)
                    .uint("earlier", x.shape[0] - dsums.shape[0])
            };
            run(kernel, &places, &[("x", &x), ("dsums", &dsums)], &partials)
        })
    }
}
