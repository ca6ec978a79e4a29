//! Lends a device buffer's bytes to a ring's transfer thread, while the device goes on computing.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use gradmesh_comms::{Access, HostBuffer, Staged};

use super::CudaBuffer;
use super::driver::{Context, Event, Stream};
use super::pinned::Pinned;
use crate::accel::pool::{lock, size_class};
use crate::{Error, Result};

/// The streams and host memory of all loans.
pub(super) struct HostStaging {
    /// One each way, so that bytes going up never queue behind a wait for a later kernel.
    down: Stream,
    up: Stream,
    /// By size, the longest idle first.
    idle: Mutex<BTreeMap<usize, VecDeque<Shuttle>>>,
}

struct Shuttle {
    size: usize,
    pinned: Pinned,
    /// The point in the computing stream at which the loan began.
    began: Event,
}

impl HostStaging {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { down: Stream::new(context)?, up: Stream::new(context)?, idle: Mutex::default() })
    }

    /// One of up to twice the size serves, so that varying lengths pin no more memory.
    fn shuttle(&self, size: usize) -> Result<Shuttle> {
        let (context, sizes) = (&self.down.context, size..=size.saturating_mul(2));
        let idle = lock(&self.idle).range_mut(sizes).find_map(|(_, idle)| idle.pop_front());
        if let Some(idle) = idle {
            return Ok(idle);
        }
        Ok(Shuttle { size, pinned: Pinned::new(context, size)?, began: Event::new(context)? })
    }
}

struct Loan {
    /// Before `buffer`: if the loan is abandoned, dropping this waits for the copy from that.
    shuttle: Shuttle,
    buffer: CudaBuffer,
    address: u64,
    len: usize,
    /// Whether the buffer takes the changes.
    returns: bool,
    arrived: bool,
}

impl Loan {
    fn start(buffer: &CudaBuffer, bytes: Range<usize>, access: Access) -> Result<Self> {
        let (memory, len) = (buffer.memory(), bytes.len());
        let (address, size) = (buffer.locate(bytes.start, len)?, size_class(len).unwrap_or(len));
        let mut shuttle = memory.host_staging.shuttle(size)?;
        memory.stream.record(&shuttle.began)?;
        if len > 0 && access != Access::Write {
            memory.host_staging.down.wait_for(&shuttle.began)?;
            // SAFETY: the loan holds the buffer until the copy has ended.
            unsafe { shuttle.pinned.download(&memory.host_staging.down, len, address) }?;
        }
        let returns = len > 0 && matches!(access, Access::Write | Access::Update);
        Ok(Self { shuttle, buffer: buffer.clone(), address, len, returns, arrived: false })
    }

    /// Waits for the copy down, or else for the shuttle's last copy up.
    fn wait(&mut self) -> Result<()> {
        if !self.arrived {
            self.shuttle.pinned.moved.synchronize()?;
            self.arrived = true;
        }
        Ok(())
    }

    fn end(mut self) -> Result<()> {
        self.wait()?;
        let (memory, Shuttle { pinned, began, .. }) = (self.buffer.memory(), &self.shuttle);
        if self.returns {
            // Kernels from before the loan may still use these bytes.
            memory.host_staging.up.wait_for(began)?;
            // SAFETY: the computing stream waits for the copy, and so does whatever frees the buffer.
            unsafe { pinned.upload(&memory.host_staging.up, 0..self.len, self.address) }?;
            memory.stream.wait_for(&pinned.moved)?;
        }
        lock(&memory.host_staging.idle)
            .entry(self.shuttle.size)
            .or_default()
            .push_back(self.shuttle);
        Ok(())
    }

    fn on_host(&self) -> Range<usize> {
        0..if self.arrived { self.len } else { 0 }
    }
}

impl HostBuffer for CudaBuffer {
    fn stage(
        &self,
        bytes: Range<usize>,
        access: Access,
    ) -> gradmesh_comms::Result<Box<dyn Staged>> {
        Ok(Box::new(Loan::start(self, bytes, access).map_err(Error::into_staging)?))
    }
}

impl Staged for Loan {
    fn arrive(&mut self) -> gradmesh_comms::Result<()> {
        self.wait().map_err(Error::into_staging)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: no copy is in flight from the arrival to the end.
        unsafe { self.shuttle.pinned.bytes(self.on_host()) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        let range = self.on_host();
        // SAFETY: as above.
        unsafe { self.shuttle.pinned.bytes_mut(range) }
    }

    fn finish(self: Box<Self>) -> gradmesh_comms::Result<()> {
        self.end().map_err(Error::into_staging)
    }
}
