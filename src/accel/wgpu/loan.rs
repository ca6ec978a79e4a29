//! Lends a device buffer's bytes to a ring's transfer thread, while the device goes on computing.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Range, RangeInclusive};

use gradmesh_comms::{Access, HostBuffer, Staged};
use wgpu::MapMode;

use super::buffer::{WORD, WgpuBuffer, covering_words};
use super::logbook::{LOGBOOK_BYTES, Logbook};
use super::mapped::Mapped;
use super::memory::{Memory, lock};
use crate::{Error, Result};

/// Smaller shuttles are kept when they are outgrown, since all of them add up to little.
const SMALLEST_FREED_BYTES: usize = 1 << 20;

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

impl Shuttles {
    /// One of up to twice the size serves, so that varying lengths create no more buffers.
    ///
    /// If none does, the caller makes one, which replaces an idle one of at least half its size.
    /// Growing lengths would otherwise leave a shuttle behind in every size class.
    fn take(&mut self, (comes_down, size): Kind) -> Option<Shuttle> {
        let serving = self.take_smallest(comes_down, size..=size.saturating_mul(2));
        if serving.is_none() && size > SMALLEST_FREED_BYTES {
            drop(self.take_smallest(comes_down, (size / 2).max(SMALLEST_FREED_BYTES)..=size));
        }
        serving
    }

    fn take_smallest(&mut self, comes_down: bool, sizes: RangeInclusive<usize>) -> Option<Shuttle> {
        let kinds = (comes_down, *sizes.start())..=(comes_down, *sizes.end());
        self.0.range_mut(kinds).find_map(|(_, idle)| idle.pop_front())
    }

    fn put_back(&mut self, shuttle: Shuttle) {
        self.0.entry(shuttle.kind()).or_default().push_back(shuttle);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl Shuttle {
    fn take(memory: &Memory, (comes_down, size): Kind) -> Result<Self> {
        if let Some(idle) = lock(&memory.shuttles).take((comes_down, size)) {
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
        lock(&buffer.memory().shuttles).put_back(shuttle);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lends all `sizes` at once, and counts the shuttles that had to be made.
    fn lend(shuttles: &mut Shuttles, sizes: &[usize]) -> usize {
        let (mut lent, mut made) = (Vec::new(), 0);
        for &size in sizes {
            lent.push(shuttles.take((false, size)).unwrap_or_else(|| {
                made += 1;
                Shuttle { words: vec![0; size / WORD], down: Vec::new(), receipt: None }
            }));
        }
        lent.into_iter().for_each(|shuttle| shuttles.put_back(shuttle));
        made
    }

    #[test]
    fn growing_loans_leave_no_shuttles_behind() {
        let mut shuttles = Shuttles::default();
        for mib in 2..=8 {
            lend(&mut shuttles, &[mib << 20; 2]);
        }
        let idle = Vec::from_iter(shuttles.0.values().flatten().map(Shuttle::kind));
        assert_eq!(idle, [(false, 8 << 20); 2]);
    }

    #[test]
    fn repeated_loans_soon_make_no_shuttle() {
        let mut shuttles = Shuttles::default();
        let calls: [&[usize]; 3] = [&[2 << 20], &[3 << 20], &[5 << 20, 2 << 20]];
        let mut step = || calls.iter().map(|sizes| lend(&mut shuttles, sizes)).sum::<usize>();
        assert_eq!([step(), step()], [4, 0]);
    }
}
