//! One-way byte streams between two ranks: all that the ring needs of a network.

#[cfg(test)]
pub(crate) mod memory;
pub(crate) mod tcp;

use std::io::{self, IoSlice, IoSliceMut};
use std::task::{Context, Poll};

/// The sending end of a link. What it has taken is delivered even if it is then dropped.
pub(crate) trait Outlet {
    /// Takes at least one byte from the front of `parts`, and says how many.
    fn poll_write(&mut self, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>>;

    /// Ready once the receiving end is gone.
    fn poll_closed(&mut self, cx: &mut Context) -> Poll<io::Error>;
}

/// The receiving end of a link.
pub(crate) trait Inlet {
    /// Fills at least one byte at the front of `parts`. The end of the stream is an error.
    fn poll_read(&mut self, cx: &mut Context, parts: &mut [IoSliceMut]) -> Poll<io::Result<usize>>;
}

/// A receiving end that has yet to join the runtime of the thread that will read it.
pub(crate) type Arrival = Box<dyn FnOnce() -> io::Result<Box<dyn Inlet>> + Send>;
