//! The GPUs' memory pools, which keep what is freed so that a training step asks the driver for
//! nothing. They only keep accounts: the back end makes the memory, and dropping it frees it.

#[cfg(feature = "wgpu")]
mod buffers;
#[cfg(feature = "cuda")]
mod slabs;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(feature = "wgpu")]
pub(super) use buffers::{BufferPool, Lease};
#[cfg(feature = "cuda")]
pub(super) use slabs::{Extent, SlabPool};

pub(super) use super::size_class;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
