//! Runs the conformance suite on gradmesh's own back ends.

mod cpu;
mod cuda;
mod cuda_products;
mod cuda_runtime;
mod faults;
mod long_attention;
mod tiles;
mod translation;
mod wgpu;
