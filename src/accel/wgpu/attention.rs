//! Attention.

use super::{Wgpu, WgpuBuffer};
use crate::accel::{Attention, AttentionGradients};
use crate::{Error, Result};

pub(super) fn attention(_: &Wgpu, _: Attention<WgpuBuffer>) -> Result<()> {
    Err(Error::invalid("attention", "it is not written for wgpu yet"))
}

pub(super) fn attention_backward(
    _: &Wgpu,
    _: Attention<WgpuBuffer>,
    _: AttentionGradients<WgpuBuffer>,
) -> Result<()> {
    Err(Error::invalid("attention", "it is not written for wgpu yet"))
}
