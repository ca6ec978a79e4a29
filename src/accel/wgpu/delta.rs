//! The gated delta rule's two kernels. [`gpu::delta`](crate::accel::gpu::delta) does the rest.

use super::Wgpu;
use super::buffer::WgpuBuffer;
use super::operand::Operand;
use super::source::{Form, shader};
use crate::Result;
use crate::accel::delta_slabs::GPU_CHUNK;
use crate::accel::gpu::delta::{DeltaKernels, Solve, SolveGradients};

/// Runs a workgroup for each matrix of the named `operands`, of which the first `inputs` are only
/// read. The very first has a value for each token.
fn run<const N: usize>(
    gpu: &Wgpu,
    name: &'static str,
    inputs: usize,
    operands: [(&'static str, &Operand); N],
) -> Result<()> {
    gpu.each_rows(&operands.map(|(_, operand)| operand.clone()), |matrices, parts| {
        let mut kernel = (gpu.kernel(shader!("delta"), name, 1).threads(GPU_CHUNK))
            .uint("count", matrices.len())
            .uint("len", parts[0].shape[1]);
        for (index, ((name, _), part)) in operands.iter().zip(&parts).enumerate() {
            kernel = kernel.bind(name, part, Form::Scalars, index >= inputs);
        }
        kernel.run_groups(matrices.len())
    })
}

impl DeltaKernels for Wgpu {
    fn solve_chunks(&self, operands: Solve<WgpuBuffer>) -> Result<()> {
        let operands = [
            ("log_decay", operands.log_decay),
            ("beta", operands.beta),
            ("key_dots", operands.key_dots),
            ("scores", operands.scores),
            ("decays", operands.decays),
            ("inverse", operands.inverse),
            ("factors", operands.factors),
        ];
        run(self, "solve_chunks", 3, operands)
    }

    fn chunk_gradients(&self, operands: SolveGradients<WgpuBuffer>) -> Result<()> {
        let operands = [
            ("beta", operands.beta),
            ("decays", operands.decays),
            ("dfrom_start", operands.dfrom_start),
            ("dto_end", operands.dto_end),
            ("key_dots", operands.key_dots),
            ("scores", operands.scores),
            ("dsystem", operands.dsystem),
            ("dscores", operands.dscores),
        ];
        run(self, "chunk_gradients", 4, operands)
    }
}
