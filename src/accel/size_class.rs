//! The sizes in which GPUs hand out memory.

/// What `cuMemAlloc` promises of an address, and what cuBLAS asks of its workspace.
pub(super) const CUDA_ALIGNMENT: usize = 256;

/// The size of the block that serves `bytes` on CUDA.
pub(super) fn cuda_block_size(bytes: usize) -> Option<usize> {
    bytes.max(1).checked_next_multiple_of(CUDA_ALIGNMENT)
}

/// The size of a whole buffer that serves `bytes`: at most a sixteenth more, in whole vectors.
pub(crate) fn size_class(bytes: usize) -> Option<usize> {
    let step = (bytes.checked_next_power_of_two()? / 32).max(256);
    bytes.max(1).checked_next_multiple_of(step)
}
