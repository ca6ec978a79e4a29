//! The library, through its public interface.

mod bf16_products;
mod checkpoints;
mod frozen;
mod graphs;
mod layouts;
mod models;
mod support;
mod tensors;
#[cfg(feature = "wgpu")]
mod unlike_devices;
#[cfg(feature = "wgpu")]
mod wgpu;
