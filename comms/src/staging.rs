//! What a ring needs of a buffer: a way to reach its bytes from the host.

use std::ops::Range;

use crate::Result;

/// What a transfer does with the bytes that it is lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reads them.
    Read,
    /// Overwrites all of them, so their present values need not reach the host.
    Write,
    /// Reads and changes them, and the buffer takes the changes.
    Update,
    /// Reads and changes them, and the buffer may or may not take the changes.
    Scratch,
}

/// A buffer whose bytes can be lent to a transfer thread.
pub trait HostBuffer: 'static {
    /// Starts making `bytes` available on the host, after all work queued on the buffer so far.
    ///
    /// Called on the thread that issues the collective; it should not wait for the device.
    fn stage(&self, bytes: Range<usize>, access: Access) -> Result<Box<dyn Staged>>;
}

/// Bytes on loan to a transfer.
///
/// The loan travels to the transfer thread and back: it is finished or dropped on the thread that
/// made it, so that memory is released in program order.
pub trait Staged: Send {
    /// Waits until the bytes are on the host. Called once, on the transfer thread, before any use.
    fn arrive(&mut self) -> Result<()> {
        Ok(())
    }

    /// The bytes, aligned to their element type.
    fn bytes(&self) -> &[u8];

    /// The bytes, to change. Never called under [`Access::Read`].
    fn bytes_mut(&mut self) -> &mut [u8];

    /// Ends the loan after a successful transfer, giving any changes to the buffer.
    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
