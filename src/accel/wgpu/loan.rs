//! Lends a device buffer's bytes to a ring's transfer thread, while the device goes on computing.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use gradmesh_comms::{Access, HostBuffer, Staged};
use wgpu::MapMode;

use super::mapped::Mapped;
use super::memory::{Memory, WORD, WgpuBuffer, covering_words, lock};
use crate::{Error, Result};

/// The host memory of one loan. Mapped memory is slow to read or cannot be changed, so the ring
/// works on a plain copy.
struct Shuttle {
    words: Vec<u32>,
    down: Option<Mapped>,
}

/// Whether bytes come down from the device, and a size in bytes.
type Kind = (bool, usize);

/// The shuttles that are not on loan, the longest idle first.
#[derive(Default)]
pub(super) struct Shuttles(BTreeMap<Kind, VecDeque<Shuttle>>);

impl Shuttle {
    /// One of up to twice the size serves, so that varying lengths create no more buffers.
    fn take(memory: &Memory, (comes_down, size): Kind) -> Result<Self> {
        let kinds = (comes_down, size)..=(comes_down, size.saturating_mul(2));
        let idle = lock(&memory.shuttles).0.range_mut(kinds).find_map(|(_, idle)| idle.pop_front());
        if let Some(idle) = idle {
            return Ok(idle);
        }
        let down =
            comes_down.then(|| Mapped::new(&memory.driver, MapMode::Read, size)).transpose()?;
        Ok(Self { words: vec![0; size / WORD], down })
    }

    fn kind(&self) -> Kind {
        (self.down.is_some(), self.words.len() * WORD)
    }
}

struct Loan {
    buffer: WgpuBuffer,
    bytes: Range<usize>,
    shuttle: Shuttle,
    /// Whether the buffer takes the changes.
    returns: bool,
    /// The number of the batch that copies the bytes down.
    batch: usize,
}

impl Loan {
    fn start(buffer: &WgpuBuffer, bytes: Range<usize>, access: Access) -> Result<Self> {
        let (memory, bytes) = (buffer.memory(), buffer.range(bytes.start, bytes.len())?);
        let (words, moves) = (covering_words(&bytes), !bytes.is_empty());
        let size = memory.size_for(words.len()).unwrap_or(words.len());
        let returns = matches!(access, Access::Write | Access::Update);
        let kind = (moves && access != Access::Write, size);
        let mut shuttle = Shuttle::take(memory, kind)?;
        let mut batch = lock(&memory.batch);
        let number = batch.number();
        if let Some(down) = &mut shuttle.down {
            let request = Some(down.lend());
            let ends = [(buffer.raw(), words.start), (down.raw(), 0)];
            batch.copy(&memory.driver, ends, words.len(), request)?;
        }
        Ok(Self { buffer: buffer.clone(), bytes, shuttle, returns, batch: number })
    }

    /// Submitting here, and not in `start`, lets one submit serve all the buffers of a call.
    fn come_down(&mut self) -> Result<()> {
        let Some(down) = &self.shuttle.down else { return Ok(()) };
        let Memory { driver, batch, .. } = &**self.buffer.memory();
        let mut batch = lock(batch);
        if batch.number() == self.batch {
            batch.submit(driver)?;
        }
        drop(batch);
        let bytes = &mut bytemuck::cast_slice_mut(&mut self.shuttle.words)[..self.bytes.len()];
        down.read(driver, |held| {
            bytes.copy_from_slice(&held[self.bytes.start % WORD..][..self.bytes.len()])
        })
    }
}

impl HostBuffer for WgpuBuffer {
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
        self.come_down().map_err(Error::into_staging)
    }

    fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.shuttle.words)[..self.bytes.len()]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.shuttle.words)[..self.bytes.len()]
    }

    fn finish(self: Box<Self>) -> gradmesh_comms::Result<()> {
        if self.returns {
            self.buffer.write(self.bytes.start, self.bytes()).map_err(Error::into_staging)?;
        }
        let Self { buffer, shuttle, .. } = *self;
        lock(&buffer.memory().shuttles).0.entry(shuttle.kind()).or_default().push_back(shuttle);
        Ok(())
    }
}
