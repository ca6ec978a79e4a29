//! Runs the conformance suite on gradmesh's own back ends.

mod cpu;
mod faults;
mod translation;
mod tiles;
mod wgpu;
