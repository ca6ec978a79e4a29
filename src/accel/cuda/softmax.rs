//! Not written yet.
#![allow(unused_imports)]

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::*;
use crate::{Error, Result};

pub(super) fn softmax(_: &Cuda, _: bool, _: CudaView, _: CudaView) -> Result<()> {
    Err(Error::invalid("softmax", "not on CUDA yet"))
}

pub(super) fn softmax_backward(_: &Cuda, _: bool, _: [CudaView; 3]) -> Result<()> {
    Err(Error::invalid("softmax", "not on CUDA yet"))
}

pub(super) fn cross_entropy_statistics(_: &Cuda, _: [CudaView; 3], _: u32) -> Result<()> {
    Err(Error::invalid("softmax", "not on CUDA yet"))
}

pub(super) fn cross_entropy_gradient(_: &Cuda, _: [CudaView; 4], _: u32) -> Result<()> {
    Err(Error::invalid("softmax", "not on CUDA yet"))
}
