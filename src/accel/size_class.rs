//! The sizes in which GPUs hand out memory.

/// The size of the buffer that serves `bytes` on a GPU: at most a sixteenth more, in whole vectors.
pub(crate) fn size_class(bytes: usize) -> Option<usize> {
    let step = (bytes.checked_next_power_of_two()? / 32).max(256);
    bytes.max(1).checked_next_multiple_of(step)
}
