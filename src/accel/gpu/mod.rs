//! Host logic that the GPU back ends share.

pub(crate) mod attention_trial;
pub(crate) mod convolution;
pub(crate) mod frame;
pub(crate) mod operand;
pub(crate) mod quantized;
pub(crate) mod slabs;
