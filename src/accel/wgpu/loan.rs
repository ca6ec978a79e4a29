//! Lends a device buffer's bytes to a ring's transfer thread, while the device goes on computing.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use gradmesh_comms::{Access, HostBuffer, Staged};
use wgpu::MapMode;

use super::buffer::{WORD, WgpuBuffer, covering_words};
use super::logbook::{LOGBOOK_BYTES, Logbook};
use super::mapped::Mapped;
use super::memory::{Memory, lock};
use crate::{Error, Result};

/// The host memory of one loan. Mapped memory is slow to read or cannot be changed, so the ring
/// works on a plain copy.
struct Shuttle {
    words: Vec<u32>,
    /// One for each segment's worth of the words. There is none unless bytes come down.
    down: Vec<Mapped>,
    /// The logbook comes down with them, so that no other rank gets the bytes of lost work.
    receipt: Option<Mapped>,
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
        let most = memory.segment_bytes();
        let starts = (0..size).step_by(most).filter(|_| comes_down);
        let mapped = |size| Mapped::new(&memory.driver, MapMode::Read, size);
        let down = starts.map(|start| mapped(most.min(size - start))).collect::<Result<_>>()?;
        let receipt = comes_down.then(|| mapped(LOGBOOK_BYTES)).transpose()?;
        Ok(Self { words: vec![0; size / WORD], down, receipt })
    }

    fn kind(&self) -> Kind {
        (!self.down.is_empty(), self.words.len() * WORD)
    }
}

struct Loan {
    buffer: WgpuBuffer,
    bytes: Range<usize>,
    shuttle: Shuttle,
    /// Whether the buffer takes the changes.
    returns: bool,
    /// The number of the batch that copies the last bytes down.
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
        let (mut number, most) = (batch.number(), memory.segment_bytes());
        for (down, start) in shuttle.down.iter_mut().zip(words.clone().step_by(most)) {
            let end = words.end.min(start + most);
            for piece in buffer.pieces(start..end, most) {
                if let Some(receipt) = shuttle.receipt.as_mut().filter(|_| piece.end == words.end) {
                    number = batch.number();
                    batch.lend_for_logbook(receipt);
                }
                let request = (piece.end == end).then(|| down.lend());
                let ends = [buffer.locate(piece.start), (down.raw(), piece.start - start)];
                batch.copy(&memory.driver, ends, piece.len(), request)?;
            }
        }
        Ok(Self { buffer: buffer.clone(), bytes, shuttle, returns, batch: number })
    }

    /// Submitting here, and not in `start`, lets one submit serve all the buffers of a call.
    fn come_down(&mut self) -> Result<()> {
        let Shuttle { words, down, receipt: Some(receipt) } = &mut self.shuttle else {
            return Ok(());
        };
        let Memory { driver, batch, .. } = &**self.buffer.memory();
        let mut batch = lock(batch);
        if batch.number() == self.batch {
            batch.submit(driver)?;
        }
        drop(batch);
        receipt.read(driver, |held| Logbook::check(driver, held, self.batch))??;
        let mut left: &mut [u8] = &mut bytemuck::cast_slice_mut(words)[..self.bytes.len()];
        let mut skipped = self.bytes.start % WORD;
        for down in down {
            if left.is_empty() {
                break;
            }
            let copied = down.read(driver, |held| {
                let len = left.len().min(held.len() - skipped);
                left[..len].copy_from_slice(&held[skipped..][..len]);
                len
            })?;
            (left, skipped) = (&mut left[copied..], 0);
        }
        Ok(())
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
