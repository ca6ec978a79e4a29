//! Not written yet.
#![allow(unused_imports)]

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::*;
use crate::{Error, Result};

pub(super) fn adam(_: &Cuda, _: AdamStep, _: &[AdamTensors<CudaBuffer>]) -> Result<()> {
    Err(Error::invalid("optimizer", "not on CUDA yet"))
}

pub(super) fn sgd(_: &Cuda, _: SgdStep, _: &[SgdTensors<CudaBuffer>]) -> Result<()> {
    Err(Error::invalid("optimizer", "not on CUDA yet"))
}
