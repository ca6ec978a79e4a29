//! A number that tells tensors of one shape apart, computed on their device.

use crate::accel::DType;
use crate::random::Stream;
use crate::tensor::Tensor;
use crate::{Result, no_grad};

impl Tensor {
    /// A sum of its elements, each with a random weight of its own, so that moving or negating
    /// elements changes it too. Equal tensors give the same bits. The result is `[1, 1]`.
    pub(in crate::tensor) fn checksum(&self) -> Result<Self> {
        let weighted_row_sums = |matrix: &Self, stream: u64| {
            let ([rows, width], stream) =
                ([0, 1].map(|dim| matrix.shape()[dim]), Stream::new(0, stream));
            let weights = Vec::from_iter((0..width as u64).map(|index| stream.normal(index)));
            let weights = Self::from_slice(&self.device, &weights, &[width, 1])?;
            let sums = Self::uninitialized(&self.device, DType::F32, &[rows, 1])?;
            sums.write_product(matrix, &weights.to_dtype(matrix.dtype)?, false)?;
            sums.reshape(&[1, rows])
        };
        no_grad(|| {
            let floats =
                if self.dtype.is_float() { self.detach() } else { self.to_dtype(DType::F32)? };
            weighted_row_sums(&weighted_row_sums(&floats.as_rows()?, 0)?, 1)
        })
    }
}
