//! Kernels that compute each element from the same element of their operands.

use smallvec::SmallVec;

use super::list::List;
use super::operand::{Argument, Mask, WIDE, lanes};
use super::runtime::{Grid, kernel, launch};
use super::strided::{map, walk};
use super::{Cuda, CudaView};
use crate::Result;
use crate::accel::shapes::{check_conversions, dims, rotary_sizes};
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

pub(super) fn convert_each(gpu: &Cuda, sources: &[CudaView], outs: &[CudaView]) -> Result<()> {
    check_conversions(sources, outs)?;
    let groups = sources.iter().zip(outs).map(|(&x, &out)| (x, [Some(out), None, None]));
    let list = List::new(gpu, groups)?;
    launch!(gpu, "copy", "convert_each", list.grid, list.entries)
}

/// The count of packs in each of `views` and their addresses, if all are whole packs of bf16 in one
/// shape. A model's activations are, and have kernels of their own.
fn bf16_packs<const N: usize>(gpu: &Cuda, views: [CudaView; N]) -> Option<(usize, [u64; N])> {
    let (shape, count) = (views[0].shape, views[0].numel());
    if !views
        .iter()
        .all(|view| view.dtype == DType::BF16 && view.shape == shape && view.is_contiguous())
    {
        return None;
    }
    // The general kernel reports a view that is out of bounds.
    let arrays = gpu.all_dense(views, count).ok()?;
    (lanes(count, &arrays) == WIDE).then(|| (count / WIDE, arrays.map(|array| array.address)))
}

pub(super) fn binary(gpu: &Cuda, op: Binary, views: [CudaView; 3]) -> Result<()> {
    if op == Binary::Add
        && let Some((packs, [a, b, out])) = bf16_packs(gpu, views)
    {
        return launch!(gpu, "binary", "add_bf16", Grid::items(packs), packs, a, b, out);
    }
    map(gpu, views, &|shape, [a, b, out]| {
        launch!(gpu, "binary", "binary", shape.grid(), shape, a, b, out, op as u32)
    })
}

/// A [`Unary`]'s number and arguments.
#[repr(C)]
struct Function(u32, [f32; 2]);

impl Argument for Function {}

/// A kernel of `unary.cu`, by the names of its general form and of that for activations in bf16.
pub(super) fn unary<const N: usize>(
    gpu: &Cuda,
    [name, bf16_name]: [&'static str; 2],
    op: Unary,
    views: [CudaView; N],
) -> Result<()> {
    let (number, constants) = op.encoded();
    let function = Function(number as u32, constants);
    if matches!(op, Unary::Relu | Unary::Silu | Unary::Gelu | Unary::GeluTanh)
        && let Some((packs, addresses)) = bf16_packs(gpu, views)
    {
        let mut arguments = SmallVec::<[&dyn Argument; 8]>::from_slice(&[&packs]);
        arguments.extend(addresses.iter().map(|address| address as &dyn Argument));
        arguments.push(&function);
        return gpu.runtime.launch(kernel!("unary", bf16_name), Grid::items(packs), &arguments);
    }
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

pub(super) fn rotary(gpu: &Cuda, inverse: bool, [x, cos_sin, out]: [CudaView; 3]) -> Result<()> {
    let [batch, positions, heads, width] = rotary_sizes(x)?;
    let (strides, half) = ([positions * heads * width, heads * width, width, 1], width / 2);
    let operands = [
        (gpu.dense(x, x.numel())?, &strides[..]),
        (gpu.dense(cos_sin, positions * width)?, &[0, width, 0, 1]),
        (gpu.dense(out, x.numel())?, &strides),
    ];
    let direction: f32 = if inverse { -1.0 } else { 1.0 };
    let is_bf16 = [x.dtype, cos_sin.dtype, out.dtype] == [DType::BF16, DType::F32, DType::BF16];
    walk(&[batch, positions, heads, half], operands, &|shape, [x, cos_sin, out]| {
        let name = if is_bf16 && shape.is_wide() { "rotary_bf16" } else { "rotary" };
        launch!(gpu, "rotary", name, shape.grid(), shape, x, cos_sin, out, half, direction)
    })
}
