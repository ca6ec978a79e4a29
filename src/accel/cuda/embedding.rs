//! Not written yet.
#![allow(unused_imports)]

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::*;
use crate::{Error, Result};

pub(super) fn gather_rows(_: &Cuda, _: [CudaView; 3], _: u32) -> Result<()> {
    Err(Error::invalid("embedding", "not on CUDA yet"))
}

pub(super) fn scatter_add_rows(_: &Cuda, _: [CudaView; 3], _: u32) -> Result<()> {
    Err(Error::invalid("embedding", "not on CUDA yet"))
}
