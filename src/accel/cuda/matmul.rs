//! Not written yet.
#![allow(unused_imports)]

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::*;
use crate::{Error, Result};

pub(super) fn matmul(_: &Cuda, _: CudaView, _: CudaView, _: Target<CudaBuffer>) -> Result<()> {
    Err(Error::invalid("matmul", "not on CUDA yet"))
}
