//! Not written yet.
#![allow(unused_imports)]

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::*;
use crate::{Error, Result};

pub(super) fn reduce(_: &Cuda, _: Reduction, _: CudaView, _: CudaView) -> Result<()> {
    Err(Error::invalid("reduce", "not on CUDA yet"))
}

pub(super) fn sum_squares(_: &Cuda, _: &[CudaView], _: CudaView) -> Result<()> {
    Err(Error::invalid("reduce", "not on CUDA yet"))
}
