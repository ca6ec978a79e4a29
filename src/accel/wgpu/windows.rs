//! Cuts a kernel's work into windows whose operands are each within the binding limit.

use std::ops::Range;

use super::Wgpu;
use super::operand::Operand;
use crate::{Error, Result};

/// A binding starts on a boundary of at most 256 bytes, and ends on a whole vector.
const BINDING_SLACK: usize = 256 + 16;

/// An operand that crosses a seam is copied, so it is cut down to this fraction of a segment.
const BRIDGES_IN_A_SEGMENT: usize = 64;
/// A smaller copy costs less than another dispatch.
const SMALL_BRIDGE_BYTES: usize = 64 << 10;

/// Halves of `range`, cut at a whole vector where it is long enough.
fn halves(range: &Range<usize>) -> [Range<usize>; 2] {
    let half = range.len() / 2;
    let middle = range.start + if half >= 4 { half.next_multiple_of(4) } else { half };
    [range.start..middle, middle..range.end]
}

impl Wgpu {
    /// The most bytes that a bound operand may span.
    pub(super) fn window_bytes(&self) -> usize {
        self.binding_limit - BINDING_SLACK
    }

    /// The bytes of its buffer that a binding of `operand` covers.
    pub(super) fn bound_bytes(&self, operand: &Operand) -> Range<usize> {
        let bytes = operand.bytes();
        let start = bytes.start / self.binding_alignment * self.binding_alignment;
        start..start + (bytes.end - start).max(1).next_multiple_of(16)
    }

    /// The bytes by which `operand` is larger than a window should have it.
    fn excess_of(&self, operand: &Operand) -> usize {
        let (bytes, mut most) = (operand.bytes(), self.window_bytes());
        if operand.buffer.seam_in(&bytes).is_some() {
            let bridge = self.memory.segment_bytes() / BRIDGES_IN_A_SEGMENT;
            most = most.min(bridge.max(SMALL_BRIDGE_BYTES));
        }
        bytes.len().saturating_sub(most)
    }

    /// Calls `run` on windows that cover `shape`, each with the operands that `cut` gives for it.
    /// Most often there is one. Along each dimension they come in order, and an empty shape has none.
    pub(super) fn each_window<const DIMS: usize, const OPERANDS: usize>(
        &self,
        shape: [usize; DIMS],
        cut: impl Fn(&[Range<usize>; DIMS]) -> [Operand; OPERANDS],
        mut run: impl FnMut(&[Range<usize>; DIMS], [Operand; OPERANDS]) -> Result<()>,
    ) -> Result<()> {
        if shape.contains(&0) {
            return Ok(());
        }
        let most = self.window_bytes();
        let excess = |operands: &[Operand; OPERANDS]| -> usize {
            operands.iter().map(|operand| self.excess_of(operand)).sum()
        };
        let mut left = vec![shape.map(|size| 0..size)];
        while let Some(window) = left.pop() {
            let operands = cut(&window);
            let too_much = excess(&operands);
            if too_much == 0 {
                run(&window, operands)?;
                continue;
            }
            let halved = (0..DIMS).filter(|&dim| window[dim].len() > 1).map(|dim| {
                halves(&window[dim]).map(|half| {
                    let mut part = window.clone();
                    part[dim] = half;
                    part
                })
            });
            let best = halved.min_by_key(|[first, _]| excess(&cut(first)));
            match best.filter(|[first, _]| excess(&cut(first)) < too_much) {
                Some([first, second]) => left.extend([second, first]),
                None if operands.iter().all(|operand| operand.bytes().len() <= most) => {
                    run(&window, operands)?;
                }
                None => {
                    let name = &self.memory.driver.name;
                    return Err(Error::Device(format!(
                        "one row is past the {most} bytes that {name} binds at once"
                    )));
                }
            }
        }
        Ok(())
    }

    /// [`each_window`](Self::each_window) over the first dimension, which `operands` share. There
    /// is none if the first of them is empty.
    pub(super) fn each_rows<const OPERANDS: usize>(
        &self,
        operands: &[Operand; OPERANDS],
        mut run: impl FnMut(&Range<usize>, [Operand; OPERANDS]) -> Result<()>,
    ) -> Result<()> {
        let rows = if operands[0].numel() == 0 { 0 } else { operands[0].shape[0] };
        self.each_window(
            [rows],
            |[rows]| operands.each_ref().map(|operand| operand.narrow(0, rows)),
            |[rows], parts| run(rows, parts),
        )
    }
}
