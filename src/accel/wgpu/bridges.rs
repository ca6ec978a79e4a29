//! Lets a dispatch bind an operand that crosses a seam of its buffer, by way of a copy in one piece.
//! Windows are cut so that such operands are small.

use std::ops::Range;

use super::Wgpu;
use super::batch::Position;
use super::buffer::{WgpuBuffer, covering_words};
use super::memory::lock;
use super::operand::Operand;
use crate::Result;

/// A copy of the bytes around one seam. All operands that cross the seam share it.
struct Bridge<'a> {
    original: &'a WgpuBuffer,
    seam: usize,
    bytes: Range<usize>,
    copy: WgpuBuffer,
}

impl Bridge<'_> {
    fn serves(&self, operand: &Operand) -> bool {
        crosses(operand, self.original, self.seam)
    }

    /// Moves the whole words of `bytes` to the copy, or else `back`.
    fn carry(&self, bytes: &Range<usize>, back: bool) -> Result<()> {
        let memory = self.original.memory();
        self.original.pieces(covering_words(bytes), usize::MAX).try_for_each(|piece| {
            let mut batch = lock(&memory.batch);
            let original = self.original.locate(piece.start);
            let copy = self.copy.locate(piece.start - self.bytes.start);
            let ends = if back { [copy, original] } else { [original, copy] };
            batch.copy(&memory.driver, ends, piece.len(), None)
        })
    }
}

fn crosses(operand: &Operand, buffer: &WgpuBuffer, seam: usize) -> bool {
    operand.buffer.is(buffer) && buffer.seam_in(&operand.bytes()) == Some(seam)
}

/// Those of one dispatch. Nearly always there is none.
pub(super) struct Bridges<'a>(Vec<Bridge<'a>>);

impl<'a> Bridges<'a> {
    pub fn build(gpu: &Wgpu, operands: &[&'a Operand]) -> Result<Self> {
        let mut bridges = Vec::<Bridge>::new();
        // Every dispatch comes here, so a buffer without seams must cost nothing.
        for &operand in operands.iter().filter(|operand| operand.buffer.has_seams()) {
            let (original, mut bytes) = (&operand.buffer, gpu.bound_bytes(operand));
            let Some(seam) = original.seam_in(&operand.bytes()) else { continue };
            if bridges.iter().any(|bridge| bridge.serves(operand)) {
                continue;
            }
            for other in operands.iter().filter(|other| crosses(other, original, seam)) {
                let theirs = gpu.bound_bytes(other);
                bytes = bytes.start.min(theirs.start)..bytes.end.max(theirs.end);
            }
            if bytes.len() > gpu.memory.largest_buffer {
                return Err(gpu.memory.exhausted(bytes.len()));
            }
            let copy = WgpuBuffer::allocate(&gpu.memory, bytes.len())?;
            let bridge = Bridge { original, seam, bytes, copy };
            bridge.carry(&bridge.bytes, false)?;
            bridges.push(bridge);
        }
        Ok(Self(bridges))
    }

    /// Where the dispatch finds byte `offset` of the buffer of `operand`.
    pub fn locate(&self, operand: &'a Operand, offset: usize) -> Position<'_> {
        match self.0.iter().find(|bridge| bridge.serves(operand)) {
            Some(bridge) => bridge.copy.locate(offset - bridge.bytes.start),
            None => operand.buffer.locate(offset),
        }
    }

    /// Follows the dispatch, for an operand that it wrote.
    pub fn carry_back(&self, operand: &Operand) -> Result<()> {
        let bridge = self.0.iter().find(|bridge| bridge.serves(operand));
        bridge.map_or(Ok(()), |bridge| bridge.carry(&operand.bytes(), true))
    }
}
