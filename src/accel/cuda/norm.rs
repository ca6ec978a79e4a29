//! Not written yet.
#![allow(unused_imports)]

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::*;
use crate::{Error, Result};

pub(super) fn norm(_: &Cuda, _: Norm, _: [CudaView; 3], _: Option<CudaView>) -> Result<()> {
    Err(Error::invalid("norm", "not on CUDA yet"))
}

pub(super) fn norm_backward(
    _: &Cuda,
    _: Norm,
    _: [CudaView; 4],
    _: Target<CudaBuffer>,
) -> Result<()> {
    Err(Error::invalid("norm", "not on CUDA yet"))
}
