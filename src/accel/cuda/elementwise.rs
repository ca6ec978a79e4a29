//! Not written yet.
#![allow(unused_imports)]

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::*;
use crate::{Error, Result};

pub(super) fn fill(_: &Cuda, _: f32, _: CudaView) -> Result<()> {
    Err(Error::invalid("elementwise", "not on CUDA yet"))
}

pub(super) fn copy(_: &Cuda, _: CudaView, _: CudaView) -> Result<()> {
    Err(Error::invalid("elementwise", "not on CUDA yet"))
}

pub(super) fn unary<const N: usize>(_: &Cuda, _: &str, _: Unary, _: [CudaView; N]) -> Result<()> {
    Err(Error::invalid("elementwise", "not on CUDA yet"))
}

pub(super) fn binary(_: &Cuda, _: Binary, _: [CudaView; 3]) -> Result<()> {
    Err(Error::invalid("elementwise", "not on CUDA yet"))
}

pub(super) fn dropout(_: &Cuda, _: DropoutMask, _: CudaView, _: CudaView) -> Result<()> {
    Err(Error::invalid("elementwise", "not on CUDA yet"))
}

pub(super) fn rotary(_: &Cuda, _: bool, _: [CudaView; 3]) -> Result<()> {
    Err(Error::invalid("elementwise", "not on CUDA yet"))
}
