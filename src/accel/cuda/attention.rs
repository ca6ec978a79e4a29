//! Not written yet.
#![allow(unused_imports)]

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::*;
use crate::{Error, Result};

pub(super) fn attention(_: &Cuda, _: Attention<CudaBuffer>) -> Result<()> {
    Err(Error::invalid("attention", "not on CUDA yet"))
}

pub(super) fn attention_backward(
    _: &Cuda,
    _: Attention<CudaBuffer>,
    _: AttentionGradients<CudaBuffer>,
) -> Result<()> {
    Err(Error::invalid("attention", "not on CUDA yet"))
}
