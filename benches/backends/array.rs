//! The operands of kernels that are timed alone.

use gradmesh::accel::{AnyBuffer, View};
use gradmesh::{DType, Device, Result};
use half::bf16;

use crate::random::uniform;

/// A large array repeats so many random values. It is a prime, so that no two rows are equal.
const PATTERN_LEN: usize = 262_147;

pub struct Array {
    buffer: AnyBuffer,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl Array {
    /// `pattern` is repeated until the array is full.
    fn repeating(device: &Device, dtype: DType, shape: &[usize], pattern: &[u8]) -> Result<Self> {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        let buffer = device.kernels().allocate(bytes)?;
        for offset in (0..bytes).step_by(pattern.len()) {
            let len = pattern.len().min(bytes - offset);
            device.kernels().write(&buffer, offset, &pattern[..len])?;
        }
        let strides = (1..=shape.len()).map(|dim| shape[dim..].iter().product()).collect();
        Ok(Self { buffer, dtype, shape: shape.into(), strides })
    }

    /// Values from −1 to 1. Zeros would flatter a GPU, which draws less power on them.
    pub fn random(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        // Two bf16 fill a word, and WGPU writes whole words fastest.
        let len = shape.iter().product::<usize>().min(PATTERN_LEN) * 2;
        let values = (0..len).map(|index| 2.0 * uniform("values", index) as f32 - 1.0);
        let pattern: Vec<u8> = match dtype {
            DType::BF16 => values.flat_map(|value| bf16::from_f32(value).to_ne_bytes()).collect(),
            _ => values.flat_map(f32::to_ne_bytes).collect(),
        };
        Self::repeating(device, dtype, shape, &pattern)
    }

    pub fn full(device: &Device, value: f32, shape: &[usize]) -> Result<Self> {
        let pattern = vec![value; PATTERN_LEN];
        Self::repeating(device, DType::F32, shape, bytemuck::cast_slice(&pattern))
    }

    pub fn ids(device: &Device, ids: &[u32]) -> Result<Self> {
        Self::repeating(device, DType::U32, &[ids.len()], bytemuck::cast_slice(ids))
    }

    /// With its last two dimensions swapped.
    pub fn transposed(mut self) -> Self {
        let last = self.shape.len() - 1;
        self.shape.swap(last - 1, last);
        self.strides.swap(last - 1, last);
        self
    }

    pub fn view(&self) -> View<'_, AnyBuffer> {
        let Self { buffer, dtype, shape, strides } = self;
        View { buffer, dtype: *dtype, offset: 0, shape, strides }
    }

    pub fn bytes(&self) -> usize {
        self.view().numel() * self.dtype.size()
    }
}
