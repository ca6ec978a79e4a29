//! Runs the conformance suite on gradmesh's own back ends.
//!
//! `scripts/arm-check` sets `cpu_only`, since its emulator is too slow for more than NEON.

#[cfg(not(cpu_only))]
#[path = "../../../tests/common/child.rs"]
mod child;
#[cfg(not(cpu_only))]
mod cooperative;
#[cfg(not(cpu_only))]
mod cpu;
#[cfg(not(cpu_only))]
mod cuda;
#[cfg(not(cpu_only))]
mod cuda_attention;
#[cfg(not(cpu_only))]
mod cuda_products;
#[cfg(not(cpu_only))]
mod cuda_runtime;
#[cfg(not(cpu_only))]
mod faults;
#[cfg(not(cpu_only))]
mod frozen_weights;
#[cfg(not(cpu_only))]
mod long_attention;
#[cfg(not(cpu_only))]
mod long_options;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(not(cpu_only))]
mod tiles;
#[cfg(not(cpu_only))]
mod translation;
#[cfg(not(cpu_only))]
mod wgpu;
