//! Matrix products.

use super::{Wgpu, WgpuBuffer, WgpuView};
use crate::accel::Target;
use crate::{Error, Result};

pub(super) fn matmul(_: &Wgpu, _: WgpuView, _: WgpuView, _: Target<WgpuBuffer>) -> Result<()> {
    Err(Error::invalid("matmul", "it is not written for wgpu yet"))
}
