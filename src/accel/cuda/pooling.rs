//! Not written yet.
#![allow(unused_imports)]

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::*;
use crate::{Error, Result};

pub(super) fn pool(_: &Cuda, _: Pooler<CudaBuffer>, _: Pooling, _: [CudaView; 2]) -> Result<()> {
    Err(Error::invalid("pooling", "not on CUDA yet"))
}

pub(super) fn pool_backward(
    _: &Cuda,
    _: Pooler<CudaBuffer>,
    _: Pooling,
    _: CudaView,
    _: Target<CudaBuffer>,
) -> Result<()> {
    Err(Error::invalid("pooling", "not on CUDA yet"))
}
