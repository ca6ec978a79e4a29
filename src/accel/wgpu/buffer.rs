//! A tensor's memory, and the computing thread's transfers to and from it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::batch::Position;
use super::driver::count;
use super::logbook::{LOGBOOK_BYTES, Logbook};
use super::memory::{Block, INBOX_BYTES, Memory, lock};
use crate::Result;
use crate::error::ensure;

/// Copies move whole words of this many bytes.
pub(super) const WORD: usize = 4;
/// No device has the memory for more, so a larger request fails before it takes any.
const MOST_BYTES: u64 = 1 << 40;

/// Memory of a [`Wgpu`](super::Wgpu) device. A ring moves it through the host.
#[derive(Clone)]
pub struct WgpuBuffer(Arc<Segments>);

/// One of the adapter's buffers, or several if the largest that it allows is too small. Where one
/// ends and the next begins is a seam.
struct Segments {
    memory: Arc<Memory>,
    blocks: SmallVec<[Arc<Block>; 1]>,
    /// Of each block but the last. It is `usize::MAX` if there is only one.
    segment_bytes: usize,
    len: usize,
}

/// The whole words that hold `bytes`.
pub(super) fn covering_words(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / WORD * WORD..bytes.end.next_multiple_of(WORD)
}

impl WgpuBuffer {
    pub(super) fn allocate(memory: &Arc<Memory>, len: usize) -> Result<Self> {
        let most = lock(&memory.pool).limit().map_or(MOST_BYTES, |limit| limit as u64);
        if len as u64 > most {
            return Err(memory.exhausted(len));
        }
        let segment_bytes =
            if len <= memory.largest_buffer { usize::MAX } else { memory.segment_bytes() };
        let mut blocks = SmallVec::new();
        for start in (0..len.max(1)).step_by(segment_bytes) {
            let Some(block) = memory.allocate(segment_bytes.min(len - start))? else {
                drop(blocks);
                return Err(memory.exhausted(len));
            };
            blocks.push(block);
        }
        Ok(Self(Arc::new(Segments { memory: Arc::clone(memory), blocks, segment_bytes, len })))
    }

    pub(super) fn memory(&self) -> &Arc<Memory> {
        &self.0.memory
    }

    /// Where the adapter has the byte at `offset`, which may be the buffer's end.
    pub(super) fn locate(&self, offset: usize) -> Position<'_> {
        let Segments { blocks, segment_bytes, .. } = &*self.0;
        let index = (offset / segment_bytes).min(blocks.len() - 1);
        (blocks[index].raw(), offset - index * segment_bytes)
    }

    pub(super) fn has_seams(&self) -> bool {
        self.0.blocks.len() > 1
    }

    /// The first seam that `bytes` cross.
    pub(super) fn seam_in(&self, bytes: &Range<usize>) -> Option<usize> {
        let next = (bytes.start + 1).checked_next_multiple_of(self.0.segment_bytes)?;
        (next < bytes.end.min(self.len())).then_some(next)
    }

    /// `bytes` in pieces of at most `most`, none of which crosses a seam.
    pub(super) fn pieces(
        &self,
        mut bytes: Range<usize>,
        most: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let end = self.seam_in(&bytes).unwrap_or(bytes.end);
            let piece = bytes.start..end.min(bytes.start.saturating_add(most));
            bytes.start = piece.end;
            (!piece.is_empty()).then_some(piece)
        })
    }

    pub(super) fn len(&self) -> usize {
        self.0.len
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        let (bytes, whole) = (offset..offset.saturating_add(len), self.len());
        ensure!(bytes.end <= whole, "wgpu", "bytes {bytes:?} are outside a buffer of {whole}");
        Ok(bytes)
    }

    pub(super) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let whole = self.range(offset, bytes.len())?;
        let Memory { driver, batch, inbox, .. } = &**self.memory();
        let mut inbox = lock(inbox);
        const PIECE: usize = INBOX_BYTES - LOGBOOK_BYTES - WORD;
        for Range { start, end } in self.pieces(whole, PIECE) {
            let piece = &mut bytes[start - offset..end - offset];
            let (words, request) = (covering_words(&(start..end)), inbox.lend());
            let mut open = lock(batch);
            let ends = [self.locate(words.start), (inbox.raw(), LOGBOOK_BYTES)];
            let number = open.number();
            open.copy_logbook_to(inbox.raw());
            open.copy(driver, ends, words.len(), Some(request))?;
            drop(open);
            self.memory().synchronize()?;
            count(&driver.counters.readbacks);
            inbox.read(driver, |held| {
                piece.copy_from_slice(&held[LOGBOOK_BYTES + start - words.start..][..piece.len()]);
                Logbook::check(driver, held, number)
            })??;
        }
        driver.check()
    }

    pub(super) fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let end = self.range(offset, bytes.len())?.end;
        let Memory { driver, batch, .. } = &**self.memory();
        let first_word = offset.next_multiple_of(WORD).min(end);
        let words = first_word..first_word + (end - first_word) / WORD * WORD;
        self.write_part_of_word(offset, &bytes[..words.start - offset])?;
        for Range { start, end } in self.pieces(words.clone(), usize::MAX) {
            lock(batch).upload(driver, self.locate(start), &bytes[start - offset..end - offset])?;
        }
        self.write_part_of_word(words.end, &bytes[words.end - offset..])
    }

    /// Waits for the word's other bytes, unless they are only the padding after the buffer.
    fn write_part_of_word(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (mut word, start) = ([0; WORD], offset / WORD * WORD);
        let used = WORD.min(self.len() - start);
        if bytes.len() < used {
            self.read(start, &mut word[..used])?;
        }
        word[offset - start..][..bytes.len()].copy_from_slice(bytes);
        let Memory { driver, batch, .. } = &**self.memory();
        lock(batch).upload(driver, self.locate(start), &word)
    }
}

impl fmt::Debug for WgpuBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WgpuBuffer({} bytes)", self.len())
    }
}
