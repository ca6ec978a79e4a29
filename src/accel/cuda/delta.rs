//! The gated delta rule's two kernels. [`gpu::delta`](crate::accel::gpu::delta) does the rest.

use super::matmul::Operand;
use super::operand::Argument;
use super::runtime::{Grid, launch};
use super::{Cuda, CudaBuffer};
use crate::Result;
use crate::accel::delta_slabs::GPU_CHUNK;
use crate::accel::gpu::delta::{DeltaKernels, Solve, SolveGradients};

/// A struct of `delta.cu` that holds `N` pointers.
#[repr(C)]
struct Addresses<const N: usize>([u64; N]);

impl<const N: usize> Argument for Addresses<N> {}

/// Runs a block for each matrix of `operands`, of which the first has a value for each token.
fn run<const N: usize>(gpu: &Cuda, name: &'static str, operands: [&Operand; N]) -> Result<()> {
    let mut addresses = [0; N];
    for (address, operand) in addresses.iter_mut().zip(operands) {
        *address = gpu.dense(operand.view(), operand.numel())?.address;
    }
    let (grid, len) = (Grid::new(operands[0].shape[0], GPU_CHUNK), operands[0].shape[1] as i32);
    launch!(gpu, "delta", name, grid, Addresses(addresses), len)
}

impl DeltaKernels for Cuda {
    fn solve_chunks(&self, operands: Solve<CudaBuffer>) -> Result<()> {
        let Solve { log_decay, beta, key_dots, scores, decays, inverse, factors } = operands;
        run(self, "solve_chunks", [log_decay, beta, key_dots, scores, decays, inverse, factors])
    }

    fn chunk_gradients(&self, operands: SolveGradients<CudaBuffer>) -> Result<()> {
        let SolveGradients {
            beta,
            decays,
            dfrom_start,
            dto_end,
            key_dots,
            scores,
            dsystem,
            dscores,
        } = operands;
        run(
            self,
            "chunk_gradients",
            [beta, decays, dfrom_start, dto_end, key_dots, scores, dsystem, dscores],
        )
    }
}
