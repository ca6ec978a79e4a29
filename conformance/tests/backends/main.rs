//! Runs the conformance suite on gradmesh's own back ends.

cfg_select! {
    // Under `scripts/arm-check`, whose emulator is too slow for every instruction set.
    cpu_only => {
        mod neon;
    }
    _ => {
        mod cooperative;
        mod cpu;
        mod cuda;
        mod cuda_attention;
        mod cuda_products;
        mod cuda_runtime;
        mod faults;
        mod frozen_weights;
        mod long_attention;
        mod long_options;
        mod tiles;
        mod translation;
        mod wgpu;
    }
}
