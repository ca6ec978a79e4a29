//! The library, through its public interface.

mod checkpoints;
mod graphs;
mod layouts;
mod models;
mod support;
mod tensors;
#[cfg(feature = "wgpu")]
mod unlike_devices;
#[cfg(feature = "wgpu")]
mod wgpu;
