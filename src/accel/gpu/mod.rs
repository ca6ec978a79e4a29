//! Host logic that the GPU back ends share.

pub(crate) mod attention_trial;
pub(crate) mod causal_conv;
pub(crate) mod convolution;
pub(crate) mod delta;
pub(crate) mod frame;
pub(crate) mod operand;
pub(crate) mod quantized;
pub(crate) mod slabs;
