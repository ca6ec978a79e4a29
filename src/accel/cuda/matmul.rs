//! Matrix products: describes each operand to cuBLAS, or copies it to a form that cuBLAS takes.

use gradmesh_comms::nvidia::CudaMemory;

use super::blas::{LONGEST, Matrices};
use super::{Cuda, CudaBuffer, CudaView};
use crate::Result;
use crate::accel::gpu::operand::{self, GpuBuffer};
use crate::accel::gpu::slabs::{SLAB_VALUES, Slabs};
use crate::accel::shapes::matmul_sizes;
use crate::accel::{Accelerator, Binary, DType, Target};
use crate::error::ensure;

pub(super) type Operand = operand::Operand<CudaBuffer>;

impl GpuBuffer for CudaBuffer {
    fn bytes(&self) -> usize {
        (self.addresses().end - self.address()) as usize
    }
}

/// cuBLAS takes factors of one type. Only bf16 ones run on tensor cores.
pub(super) fn factor_dtype(dtypes: &[DType]) -> DType {
    if dtypes.iter().all(|&dtype| dtype == DType::BF16) { DType::BF16 } else { DType::F32 }
}

pub(super) fn matmul(
    gpu: &Cuda,
    a: CudaView,
    b: CudaView,
    Target { view: out, accumulate }: Target<CudaBuffer>,
) -> Result<()> {
    let [batch, rows, depth, columns] = matmul_sizes(a, b)?;
    let (mut a, mut b) = (Operand::strided(a)?, Operand::strided(b)?);
    let mut out = Operand::dense(out, &[batch, rows, columns])?;
    let stacks = batch > 1 && b.strides[0] == 0 && a.strides[0] == rows * a.strides[1];
    if stacks && batch.saturating_mul(rows) <= LONGEST {
        // One tall product is faster than many that share `b`.
        a.shape[..2].copy_from_slice(&[1, batch * rows]);
        (b, out) = (b.narrow(0, &(0..1)), out.reshaped(&[1, batch * rows, columns]));
    }
    // `multiply` would copy a frozen bf16 weight to f32 whole, if the other factor is f32.
    let dtype = gpu.blas.factor_dtype(factor_dtype(&[a.dtype, b.dtype]));
    let needs_slabs = |factor: &Operand| {
        factor.dtype != dtype && factor.shape[1].saturating_mul(factor.shape[2]) > SLAB_VALUES
    };
    // The dimension of the result that the weight's lines make.
    let dim = match (needs_slabs(&a), needs_slabs(&b)) {
        (_, true) if out.numel() > 0 => 2,
        (true, _) if out.numel() > 0 => 1,
        _ => return multiply(gpu, [&a, &b, &out], accumulate),
    };
    let slabs = Slabs::new([depth, out.shape[dim]], SLAB_VALUES);
    slabs.multiply(gpu, &out, dim, accumulate, |slab, out, accumulate| {
        let mut factors = [a.narrow(2, &slab.depth), b.narrow(1, &slab.depth)];
        factors[dim - 1] = factors[dim - 1].narrow(dim, &slab.lines);
        multiply(gpu, [&factors[0], &factors[1], out], accumulate)
    })
}

/// Like [`matmul`], for shapes that fit. `out` may have gaps between its rows.
pub(super) fn multiply(gpu: &Cuda, [a, b, out]: [&Operand; 3], accumulate: bool) -> Result<()> {
    let sizes = [a.shape[0], a.shape[1], a.shape[2], b.shape[2]];
    if sizes.contains(&0) {
        return if accumulate { Ok(()) } else { gpu.fill(0.0, out.view()) };
    }
    ensure!(
        sizes[1..].iter().all(|&side| side <= LONGEST),
        "matmul",
        "shape {:?} by {:?} has a side past cuBLAS's limit of {LONGEST}; multiply it in parts",
        a.shape,
        b.shape
    );
    let dtype = gpu.blas.factor_dtype(factor_dtype(&[a.dtype, b.dtype]));
    let ((a, _a_copy), (b, _b_copy)) = (factor(gpu, a, dtype)?, factor(gpu, b, dtype)?);
    let run = |out, accumulate| {
        // SAFETY: `by_row` has checked each operand's bounds, and the copies are still held.
        unsafe { gpu.blas.multiply(sizes, [a, b, out], accumulate) }
    };
    if let Some(out) = by_row(gpu, out)?.filter(|_| [dtype, DType::F32].contains(&out.dtype)) {
        return run(out, accumulate);
    }
    let (matrices, wide) = scratch(gpu, DType::F32, &out.shape)?;
    run(matrices, false)?;
    if accumulate {
        gpu.binary(Binary::Add, out.view(), wide.view(), out.view())
    } else {
        gpu.copy(wide.view(), out.view())
    }
}

/// `None` unless its rows are contiguous, and neither overlap nor lie too far apart.
fn by_row(gpu: &Cuda, operand: &Operand) -> Result<Option<Matrices>> {
    let (first, Operand { shape, strides, .. }) = (gpu.strided(operand.view())?, operand);
    let pitch = if shape[1] == 1 { shape[2] } else { strides[1] };
    let fits = (shape[2] == 1 || strides[2] == 1) && (shape[2]..=LONGEST).contains(&pitch);
    Ok(fits.then_some(Matrices { first, by_column: false, pitch, step: strides[0] }))
}

fn scratch(gpu: &Cuda, dtype: DType, shape: &[usize]) -> Result<(Matrices, Operand)> {
    let room = Operand::scratch(gpu, dtype, shape)?;
    let (first, step) = (gpu.strided(room.view())?, room.strides[0]);
    Ok((Matrices { first, by_column: false, pitch: shape[2], step }, room))
}

/// `operand` as matrices of `dtype`, with the copy that holds them if it takes one.
fn factor(gpu: &Cuda, operand: &Operand, dtype: DType) -> Result<(Matrices, Option<Operand>)> {
    let transpose = operand.clone().swapped(1, 2);
    if operand.dtype == dtype {
        for (lines, by_column) in [(operand, false), (&transpose, true)] {
            if let Some(matrices) = by_row(gpu, lines)? {
                return Ok((Matrices { by_column, ..matrices }, None));
            }
        }
    }
    // The copy reads along the shorter step, and takes a broadcast matrix once.
    let by_column = operand.strides[1] < operand.strides[2];
    let count = if operand.strides[0] == 0 { 1 } else { operand.shape[0] };
    let source = if by_column { &transpose } else { operand }.narrow(0, &(0..count));
    let (matrices, copy) = scratch(gpu, dtype, &source.shape)?;
    gpu.copy(source.view(), copy.view())?;
    let step = if count == 1 { 0 } else { matrices.step };
    Ok((Matrices { by_column, step, ..matrices }, Some(copy)))
}
