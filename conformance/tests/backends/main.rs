//! Runs the conformance suite on gradmesh's own back ends.

mod cpu;
mod cuda_products;
mod faults;
mod long_attention;
mod tiles;
mod translation;
mod wgpu;
