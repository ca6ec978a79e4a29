//! Plans kernels that compute each element from the same element of strided operands.

use std::array;

use super::operand::{Argument, Array, WIDE};
use super::runtime::Grid;
use super::{Cuda, CudaView};
use crate::Result;
use crate::accel::merge_dims;
use crate::error::ensure;

/// The dimensions that a kernel walks. The host loops over any more.
const RANK: usize = 4;
/// A run this long is worth a second launch for the elements after its last whole pack.
const LONG_RUN: usize = 1 << 14;

/// As in `common.cuh`: the innermost dimension is first.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Shape {
    sizes: [usize; RANK],
    count: usize,
    rank: u32,
    lanes: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Strided {
    array: Array,
    strides: [usize; RANK],
}

impl Argument for Shape {}
impl Argument for Strided {}

impl Shape {
    pub fn grid(self) -> Grid {
        Grid::items(self.count)
    }

    /// Whether a thread takes [`WIDE`] elements at a time.
    pub fn is_wide(self) -> bool {
        self.lanes as usize == WIDE
    }
}

type Launch<'a, const N: usize> = &'a dyn Fn(Shape, [Strided; N]) -> Result<()>;

/// Covers views of one shape with launches, in as few dimensions as they allow.
pub(super) fn map<const N: usize>(
    gpu: &Cuda,
    views: [CudaView; N],
    launch: Launch<N>,
) -> Result<()> {
    let (shape, mut arrays) = (views[N - 1].shape, [Array::NONE; N]);
    for (array, view) in arrays.iter_mut().zip(views) {
        ensure!(view.shape == shape, "cuda", "shapes {:?} and {shape:?} differ", view.shape);
        *array = gpu.strided(view)?;
    }
    if shape.contains(&0) {
        return gpu.runtime.context.enter();
    }
    let (shape, strides) = merge_dims(shape, &views);
    let operands = array::from_fn(|index| (arrays[index], &strides[index][..]));
    match shape[..] {
        [len] if len > LONG_RUN && !len.is_multiple_of(WIDE) => {
            let body = len / WIDE * WIDE;
            walk(&[body], operands, launch)?;
            walk(
                &[len - body],
                operands.map(|(array, steps)| (array.skip(body * steps[0]), steps)),
                launch,
            )
        }
        _ => walk(&shape, operands, launch),
    }
}

/// Covers arrays and their strides with launches, keeping the dimensions of `shape`.
pub(super) fn walk<const N: usize>(
    shape: &[usize],
    operands: [(Array, &[usize]); N],
    launch: Launch<N>,
) -> Result<()> {
    if shape.len() > RANK {
        let dim = (0..shape.len() - 1).min_by_key(|&dim| shape[dim]).unwrap_or_default();
        let without = |all: &[usize]| [&all[..dim], &all[dim + 1..]].concat();
        let (rest, strides) = (without(shape), operands.map(|(_, strides)| without(strides)));
        return (0..shape[dim]).try_for_each(|index| {
            let first = operands.map(|(array, strides)| array.skip(index * strides[dim]));
            walk(&rest, array::from_fn(|operand| (first[operand], &strides[operand][..])), launch)
        });
    }
    let reversed = |all: &[usize], padding| -> [usize; RANK] {
        array::from_fn(|dim| all.iter().rev().nth(dim).copied().unwrap_or(padding))
    };
    let mut sizes = reversed(shape, 1);
    let operands =
        operands.map(|(array, strides)| Strided { array, strides: reversed(strides, 0) });
    let allows_packs = |&Strided { array, strides: [step, outer @ ..] }: &Strided| {
        let rows_align = || outer.iter().all(|stride| stride.is_multiple_of(WIDE));
        step == 0 || (step == 1 && array.is_aligned() && rows_align())
    };
    let wide = sizes[0].is_multiple_of(WIDE) && operands.iter().all(allows_packs);
    let lanes = if wide { WIDE } else { 1 };
    sizes[0] /= lanes;
    let (count, rank) = (sizes.iter().product(), shape.len() as u32);
    launch(Shape { sizes, count, rank, lanes: lanes as u32 }, operands)
}
