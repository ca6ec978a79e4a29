//! The library, through its public interface.

mod layouts;
mod models;
mod support;
mod tensors;
#[cfg(feature = "wgpu")]
mod wgpu;
