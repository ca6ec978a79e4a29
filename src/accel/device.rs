//! The handle by which tensors refer to their accelerator.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use super::erased::Erased;
use super::{Accelerator, AnyBuffer, MemoryStats};
use crate::Result;
use crate::random::Stream;

/// A shared handle to an [`Accelerator`] of any type.
///
/// A device and its tensors belong to the thread that made them; kernels use threads of their own.
#[derive(Clone)]
pub struct Device(Rc<Shared>);

struct Shared {
    kernels: Box<dyn Accelerator<Buffer = AnyBuffer>>,
    seed: Cell<u64>,
    streams_drawn: Cell<u64>,
}

impl Device {
    /// Takes over `accelerator`.
    pub fn new(accelerator: impl Accelerator) -> Self {
        let kernels = Box::new(Erased(accelerator));
        Self(Rc::new(Shared { kernels, seed: Cell::new(0), streams_drawn: Cell::new(0) }))
    }

    /// A description for people, such as `cpu (AVX2, 8 threads)`.
    pub fn name(&self) -> String {
        self.kernels().name()
    }

    /// Restarts the random numbers of parameters created from now on. The first seed is 0.
    ///
    /// The same seed and the same order of creation give the same bits on every device and layout.
    pub fn set_seed(&self, seed: u64) {
        self.0.seed.set(seed);
        self.0.streams_drawn.set(0);
    }

    /// Waits for all queued work.
    pub fn synchronize(&self) -> Result<()> {
        self.kernels().synchronize()
    }

    /// The bytes in use.
    pub fn memory(&self) -> MemoryStats {
        self.kernels().memory()
    }

    /// Lowers the peak to the bytes now in use.
    pub fn reset_peak_memory(&self) {
        self.kernels().reset_peak_memory();
    }

    /// Its accelerator, with the buffer type hidden.
    pub fn kernels(&self) -> &dyn Accelerator<Buffer = AnyBuffer> {
        &*self.0.kernels
    }

    /// Random numbers that no earlier call has given since the seed was set.
    pub(crate) fn next_stream(&self) -> Stream {
        let drawn = self.0.streams_drawn.get() + 1;
        self.0.streams_drawn.set(drawn);
        Stream::new(self.0.seed.get(), drawn)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
