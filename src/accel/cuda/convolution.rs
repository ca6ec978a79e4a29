//! Not written yet.
#![allow(unused_imports)]

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::*;
use crate::{Error, Result};

pub(super) fn forward(
    _: &Cuda,
    _: Convolution,
    _: [CudaView; 3],
    _: Option<CudaView>,
) -> Result<()> {
    Err(Error::invalid("convolution", "not on CUDA yet"))
}

pub(super) fn input_gradient(
    _: &Cuda,
    _: Convolution,
    _: [CudaView; 2],
    _: Target<CudaBuffer>,
) -> Result<()> {
    Err(Error::invalid("convolution", "not on CUDA yet"))
}

pub(super) fn weight_gradient(
    _: &Cuda,
    _: Convolution,
    _: [CudaView; 2],
    _: Target<CudaBuffer>,
) -> Result<()> {
    Err(Error::invalid("convolution", "not on CUDA yet"))
}
