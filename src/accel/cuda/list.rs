//! Lists of tensors that one launch serves. The list lies on the device, so it has any length.

use super::operand::{Argument, Array, WIDE};
use super::runtime::{BLOCK, Grid, WARP};
use super::{Cuda, CudaBuffer, CudaView};
use crate::Result;
use crate::accel::Accelerator;

/// The elements that a block takes.
const CHUNK: usize = 1 << 14;

/// `List` of `common.cuh`.
#[repr(C)]
pub(super) struct Entries {
    address: u64,
    count: usize,
    chunk: usize,
}

impl Argument for Entries {}

pub(super) struct List {
    pub entries: Entries,
    /// A block for each chunk.
    pub grid: Grid,
    _memory: CudaBuffer,
}

impl List {
    /// Each of `groups` has contiguous views of one size.
    pub fn new<'a>(
        gpu: &Cuda,
        groups: impl Iterator<Item = (CudaView<'a>, [Option<CudaView<'a>>; 3])>,
    ) -> Result<Self> {
        let (mut words, mut entries, mut chunks, mut longest) = (Vec::<u64>::new(), 0, 0, 0);
        for (first, [second, third, fourth]) in groups {
            let (count, mut arrays) = (first.numel(), [Array::NONE; 4]);
            for (array, view) in arrays.iter_mut().zip([Some(first), second, third, fourth]) {
                *array = view.map_or(Ok(Array::NONE), |view| gpu.dense(view, count))?;
            }
            if count > 0 {
                let aligned = arrays.iter().all(|array| array.is_aligned());
                let wide_count = if aligned { count / WIDE * WIDE } else { 0 };
                words.extend(arrays.iter().flat_map(|array| [array.address, array.dtype() as u64]));
                words.extend([count, chunks, wide_count].map(|word| word as u64));
                entries += 1;
                chunks += count.div_ceil(CHUNK);
                longest = count.max(longest);
            }
        }
        let memory = gpu.allocate(size_of_val(&words[..]))?;
        memory.write(0, bytemuck::cast_slice(&words))?;
        Ok(Self {
            entries: Entries { address: memory.address(), count: entries, chunk: CHUNK },
            grid: Grid::new(chunks, longest.div_ceil(WIDE).next_multiple_of(WARP).min(BLOCK)),
            _memory: memory,
        })
    }
}
