//! Walks strided views of any dtype in tiles, so that elementwise kernels see plain f32 slices.

use pulp::Arch;
use smallvec::SmallVec;

use super::buffer::Claim;
use super::floats::{from_bf16, narrow, to_bf16, widen};
use super::operands::claim;
use super::{Cpu, CpuView, TASK_ELEMENTS};
use crate::Result;
use crate::accel::{DType, merge_dims};
use crate::error::ensure;

/// Small enough for every operand's tile to stay in the first-level cache.
const TILE: usize = 1024;
const MOST_INPUTS: usize = 2;

type Dims = SmallVec<[usize; 4]>;

/// Computes a tile of the output from the same tile of each input.
pub(super) type TileKernel<'a> = &'a (dyn Fn(&[&[f32]], &mut [f32]) + Sync);

struct Operand {
    start: *mut u8,
    dtype: DType,
    strides: Dims,
    /// Whether a tile can be used where it lies.
    direct: bool,
}

// SAFETY: tasks write disjoint elements of the output, and read only those or unwritten memory.
unsafe impl Sync for Operand {}

impl Operand {
    /// The address of element `column` of row `row`, where rows are counted over `outer`.
    fn address(&self, outer: &[usize], mut row: usize, column: usize) -> *mut u8 {
        let mut index = column * self.strides[outer.len()];
        for (&size, &stride) in outer.iter().zip(&self.strides).rev() {
            index += row % size * stride;
            row /= size;
        }
        self.start.wrapping_add(index * self.dtype.size())
    }

    fn step(&self) -> usize {
        self.strides[self.strides.len() - 1]
    }

    /// # Safety
    /// `tile.len()` elements from `address` on must be claimed, and not be written meanwhile.
    unsafe fn load(&self, arch: Arch, address: *const u8, tile: &mut [f32]) {
        unsafe fn each<T: Copy>(
            from: *const T,
            step: usize,
            tile: &mut [f32],
            f: impl Fn(T) -> f32,
        ) {
            // SAFETY: the caller vouches for every element that is read.
            let read = |index: usize| f(unsafe { *from.add(index) });
            match step {
                0 => tile.fill(read(0)),
                1 => tile.iter_mut().enumerate().for_each(|(i, value)| *value = read(i)),
                _ => tile.iter_mut().enumerate().for_each(|(i, value)| *value = read(i * step)),
            }
        }
        let step = self.step();
        // SAFETY: passed on from the caller.
        unsafe {
            match self.dtype {
                DType::F32 => each(address.cast(), step, tile, |x: f32| x),
                DType::BF16 if step == 1 => {
                    widen(arch, std::slice::from_raw_parts(address.cast(), tile.len()), tile);
                }
                DType::BF16 => each(address.cast(), step, tile, from_bf16),
                DType::U32 => each(address.cast(), step, tile, |x: u32| x as f32),
            }
        }
    }

    /// # Safety
    /// `tile.len()` elements from `address` on must be claimed for this task alone.
    unsafe fn store(&self, arch: Arch, address: *mut u8, tile: &[f32]) {
        unsafe fn each<T>(to: *mut T, step: usize, tile: &[f32], f: impl Fn(f32) -> T) {
            // SAFETY: the caller vouches for every element that is written.
            let write = |index: usize, value: f32| unsafe { to.add(index).write(f(value)) };
            match step {
                1 => tile.iter().enumerate().for_each(|(i, &value)| write(i, value)),
                _ => tile.iter().enumerate().for_each(|(i, &value)| write(i * step, value)),
            }
        }
        let step = self.step();
        // SAFETY: passed on from the caller.
        unsafe {
            match self.dtype {
                DType::F32 => each(address.cast(), step, tile, |x| x),
                DType::BF16 if step == 1 => {
                    narrow(arch, tile, std::slice::from_raw_parts_mut(address.cast(), tile.len()));
                }
                DType::BF16 => each(address.cast(), step, tile, to_bf16),
                DType::U32 => each(address.cast(), step, tile, |x| x as u32),
            }
        }
    }
}

fn is_same(a: CpuView, b: CpuView) -> bool {
    a.buffer.is(b.buffer) && (a.dtype, a.offset, a.strides) == (b.dtype, b.offset, b.strides)
}

fn has_distinct_elements(view: CpuView) -> bool {
    let mut dims: SmallVec<[_; 4]> = view.strides.iter().zip(view.shape).collect();
    dims.retain(|(_, size)| **size > 1);
    dims.sort_unstable();
    let mut reach = 0;
    dims.into_iter().all(|(&stride, &size)| {
        let clear = stride > reach;
        reach += stride * (size - 1);
        clear
    })
}

impl Cpu {
    /// Applies `kernel` to `inputs`, writing `out`. An input may be the very same view as `out`.
    pub(super) fn map(&self, inputs: &[CpuView], out: CpuView, kernel: TileKernel) -> Result<()> {
        let shape = out.shape;
        let mut claims: SmallVec<[Claim; 3]> = smallvec::smallvec![claim(out, true)?];
        let mut starts: SmallVec<[_; 3]> = smallvec::smallvec![(claims[0].as_ptr(), false)];
        for &input in inputs {
            ensure!(input.shape == shape, "cpu", "shapes {:?} and {shape:?} differ", input.shape);
            let in_place = is_same(input, out);
            if !in_place {
                claims.push(claim(input, false)?);
            }
            starts.push((claims[if in_place { 0 } else { claims.len() - 1 }].as_ptr(), in_place));
        }
        if shape.contains(&0) {
            return Ok(());
        }
        ensure!(has_distinct_elements(out), "cpu", "an output's elements overlap each other");

        let views: SmallVec<[_; 3]> = std::iter::once(out).chain(inputs.iter().copied()).collect();
        let (merged, strides) = merge_dims(shape, &views);
        let operands: SmallVec<[_; 3]> = (views.iter().zip(starts).zip(strides))
            .map(|((view, (start, in_place)), strides)| {
                let direct = view.dtype == DType::F32 && strides.last() == Some(&1) && !in_place;
                Operand { start, dtype: view.dtype, strides, direct }
            })
            .collect();

        let (arch, total) = (self.arch, out.numel());
        self.threads.each((0..total).step_by(TASK_ELEMENTS), |first| {
            let end = total.min(first + TASK_ELEMENTS);
            // SAFETY: `claims` covers every operand, tasks take disjoint ranges of distinct output
            // elements, and an input that is the output is copied before its tile is written.
            unsafe { walk(arch, &operands, &merged, first..end, kernel) };
        });
        Ok(())
    }
}

/// # Safety
/// Every element of each operand must be claimed, and the output's `elements` for this call alone.
unsafe fn walk(
    arch: Arch,
    operands: &[Operand],
    shape: &[usize],
    elements: std::ops::Range<usize>,
    kernel: TileKernel,
) {
    let (outer, width) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
    let (out, inputs) = (&operands[0], &operands[1..]);
    let mut copies = [[0.0; TILE]; MOST_INPUTS];
    let mut result = [0.0; TILE];
    let mut next = elements.start;
    while next < elements.end {
        let (row, column) = (next / width, next % width);
        let len = TILE.min(width - column).min(elements.end - next);
        let mut tiles: [&[f32]; MOST_INPUTS] = [&[]; MOST_INPUTS];
        // SAFETY: `len` elements from (`row`, `column`) on are within the shape, and so claimed.
        unsafe {
            for ((tile, copy), input) in tiles.iter_mut().zip(&mut copies).zip(inputs) {
                let address = input.address(outer, row, column);
                *tile = if input.direct {
                    std::slice::from_raw_parts(address.cast(), len)
                } else {
                    input.load(arch, address, &mut copy[..len]);
                    &copy[..len]
                };
            }
            let address = out.address(outer, row, column);
            if out.direct {
                kernel(&tiles, std::slice::from_raw_parts_mut(address.cast(), len));
            } else {
                kernel(&tiles, &mut result[..len]);
                out.store(arch, address, &result[..len]);
            }
        }
        next += len;
    }
}
