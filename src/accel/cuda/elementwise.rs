//! Kernels that compute each element from the same element of their operands.

use smallvec::SmallVec;

use super::operand::{Argument, Mask};
use super::runtime::{kernel, launch};
use super::strided::{map, walk};
use super::{Cuda, CudaView};
use crate::Result;
use crate::accel::shapes::{dims, rotary_sizes};
use crate::accel::{Binary, DType, DropoutMask, Unary, View};

pub(super) fn fill(gpu: &Cuda, value: f32, out: CudaView) -> Result<()> {
    map(gpu, [out], &|shape, [out]| launch!(gpu, "copy", "fill", shape.grid(), shape, out, value))
}

pub(super) fn copy(gpu: &Cuda, x: CudaView, out: CudaView) -> Result<()> {
    let mut views = [x, out];
    if x.dtype == DType::U32 && out.dtype == DType::U32 {
        // A copy of f32s keeps every bit.
        views = views.map(|view| View { dtype: DType::F32, ..view });
    }
    map(gpu, views, &|shape, [x, out]| launch!(gpu, "copy", "copy", shape.grid(), shape, x, out))
}

pub(super) fn binary(gpu: &Cuda, op: Binary, views: [CudaView; 3]) -> Result<()> {
    map(gpu, views, &|shape, [a, b, out]| {
        launch!(gpu, "binary", "binary", shape.grid(), shape, a, b, out, op as u32)
    })
}

/// A [`Unary`]'s number and arguments.
#[repr(C)]
struct Function(u32, [f32; 2]);

impl Argument for Function {}

/// A kernel of `unary.cu`.
pub(super) fn unary<const N: usize>(
    gpu: &Cuda,
    name: &'static str,
    op: Unary,
    views: [CudaView; N],
) -> Result<()> {
    let (number, constants) = op.encoded();
    let function = Function(number as u32, constants);
    map(gpu, views, &|shape, operands| {
        let mut arguments = SmallVec::<[&dyn Argument; 8]>::from_slice(&[&shape]);
        arguments.extend(operands.iter().map(|operand| operand as &dyn Argument));
        arguments.push(&function);
        gpu.runtime.launch(kernel!("unary", name), shape.grid(), &arguments)
    })
}

pub(super) fn dropout(gpu: &Cuda, mask: DropoutMask, x: CudaView, out: CudaView) -> Result<()> {
    let shape @ [_, rows, columns] = dims(x)?;
    let arrays = [gpu.dense(x, x.numel())?, gpu.dense(out, x.numel())?];
    let strides = [rows * columns, columns, 1];
    walk(&shape, arrays.map(|array| (array, &strides[..])), &|shape, [x, out]| {
        launch!(gpu, "dropout", "dropout", shape.grid(), shape, x, out, Mask::from(mask))
    })
}

pub(super) fn rotary(gpu: &Cuda, inverse: bool, [x, turns, out]: [CudaView; 3]) -> Result<()> {
    let [batch, positions, heads, width] = rotary_sizes(x)?;
    let (strides, half) = ([positions * heads * width, heads * width, width, 1], width / 2);
    let operands = [
        (gpu.dense(x, x.numel())?, &strides[..]),
        (gpu.dense(turns, positions * width)?, &[0, width, 0, 1]),
        (gpu.dense(out, x.numel())?, &strides),
    ];
    let direction: f32 = if inverse { -1.0 } else { 1.0 };
    walk(&[batch, positions, heads, half], operands, &|shape, [x, turns, out]| {
        launch!(gpu, "rotary", "rotary", shape.grid(), shape, x, turns, out, half, direction)
    })
}
