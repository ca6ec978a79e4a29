//! Attention's operands as matrices, one for each unit: a key head of one sample.
//!
//! A unit's rows go by position, and then by the query heads that it serves. So one product takes
//! all those heads, and a product over rows sums them.

use super::buckets::Bucket;
use crate::Result;
use crate::accel::cuda::matmul::Operand;
use crate::accel::cuda::{Cuda, CudaView};
use crate::accel::shapes::dims;
use crate::accel::{Accelerator, DType, is_contiguous};

/// Which units the matrices stand for.
#[derive(Clone, Copy)]
pub(super) struct Units<'a> {
    pub kv_heads: usize,
    /// Of operands whose samples lie end to end, the samples to take.
    pub bucket: Option<&'a Bucket>,
}

pub(super) struct Heads<'a> {
    /// `[units, rows, width]`.
    pub matrices: Operand,
    /// The operand, `[batch, kv_heads, positions, group, width]`, if `matrices` is scratch.
    home: Option<Operand>,
    bucket: Option<&'a Bucket>,
}

impl<'a> Heads<'a> {
    /// The values of `view`, in `dtype`. They are copied unless they already form such matrices.
    pub fn read(gpu: &Cuda, view: CudaView, units: Units<'a>, dtype: DType) -> Result<Operand> {
        let Self { matrices, home, bucket } = Self::new(gpu, view, units, dtype, |_| true)?;
        match (home, bucket) {
            (Some(home), Some(bucket)) => bucket.pad(gpu, &home, &matrices)?,
            (Some(home), None) => gpu.copy(home.view(), matrices.reshaped(&home.shape).view())?,
            (None, _) => {}
        }
        Ok(matrices)
    }

    /// Room of `dtype` for the values of `view`, until they are [delivered](Self::deliver).
    pub fn room(gpu: &Cuda, view: CudaView, units: Units<'a>, dtype: DType) -> Result<Self> {
        // cuBLAS does not promise to write matrices that are interleaved.
        Self::new(gpu, view, units, dtype, |heads| is_contiguous(&heads.shape, &heads.strides))
    }

    pub fn deliver(self, gpu: &Cuda) -> Result<()> {
        let Some(home) = self.home else { return Ok(()) };
        match self.bucket {
            Some(bucket) => bucket.unpad(gpu, &home, &self.matrices),
            None => gpu.copy(self.matrices.reshaped(&home.shape).view(), home.view()),
        }
    }

    fn new(
        gpu: &Cuda,
        view: CudaView,
        Units { kv_heads, bucket }: Units<'a>,
        dtype: DType,
        will_do: fn(&Operand) -> bool,
    ) -> Result<Self> {
        let [batch, positions, heads, width] = dims(view)?;
        let group = heads / kv_heads;
        let home = Operand::dense(view, &[batch, positions, kv_heads, group, width])?.swapped(1, 2);
        // The one step of two dimensions together, if they have one.
        let step = |outer: usize| match (&home.shape[outer..], &home.strides[outer..]) {
            (&[_, 1, ..], strides) => Some(strides[0]),
            (shape, strides) => {
                (shape[0] == 1 || strides[0] == shape[1] * strides[1]).then_some(strides[1])
            }
        };
        let [batch, positions] = bucket.map_or([batch, positions], Bucket::shape);
        let shape = [batch * kv_heads, positions * group, width];
        let in_place = step(0).zip(step(2)).map(|(unit, row)| Operand {
            shape: shape[..].into(),
            strides: [unit, row, 1][..].into(),
            ..home.clone()
        });
        Ok(
            match in_place
                .filter(|heads| bucket.is_none() && heads.dtype == dtype && will_do(heads))
            {
                Some(matrices) => Self { matrices, home: None, bucket },
                None => Self {
                    matrices: Operand::scratch(gpu, dtype, &shape)?,
                    home: Some(home),
                    bucket,
                },
            },
        )
    }
}
