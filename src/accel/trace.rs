//! An accelerator that holds only sizes, so that a step of any size runs in a moment.

use std::cell::RefCell;
use std::rc::Rc;

use super::kernels::with_kernels;
use super::{
    Accelerator, AdamStep, AdamTensors, Attention, AttentionGradients, AttentionOptions, Binary,
    Blocks, Convolution, DeltaHeads, DeltaInputs, DropoutMask, MemoryStats, Norm, Pooler, Pooling,
    Quantization, Reduction, Residual, SampleBounds, SgdStep, SgdTensors, Target, Unary, View,
};
use crate::{Error, Result};

/// Every read gives zeros. A clone is the same device.
#[derive(Clone)]
pub(crate) struct Trace {
    ledger: Rc<RefCell<Ledger>>,
    /// The bytes that the device in question takes for a request.
    rounding: fn(usize) -> Option<usize>,
    /// What the device in question answers.
    pub prefers_large_calls: bool,
}

#[derive(Default)]
struct Ledger {
    stats: MemoryStats,
    /// By each buffer's number, its bytes and the count of buffers made before it was freed.
    buffers: Vec<(usize, usize)>,
    /// The buffer whose making reached the peak.
    peak_at: usize,
}

#[derive(Clone)]
pub(crate) struct TraceBuffer(Rc<Block>);

struct Block {
    number: usize,
    ledger: Rc<RefCell<Ledger>>,
}

impl Drop for Block {
    fn drop(&mut self) {
        let Ledger { stats, buffers, .. } = &mut *self.ledger.borrow_mut();
        buffers[self.number].1 = buffers.len();
        stats.current_bytes -= buffers[self.number].0;
    }
}

impl Trace {
    pub fn new(rounding: fn(usize) -> Option<usize>) -> Self {
        Self { ledger: Rc::default(), rounding, prefers_large_calls: false }
    }
}

impl Trace {
    /// The numbers and sizes of the buffers that were in use at the peak.
    pub fn buffers_at_peak(&self) -> Vec<(usize, usize)> {
        let Ledger { buffers, peak_at, .. } = &*self.ledger.borrow();
        let made = buffers.iter().enumerate().take(peak_at + 1);
        made.filter(|(_, (_, freed))| freed > peak_at)
            .map(|(number, allocation)| (number, allocation.0))
            .collect()
    }

    /// `None` for another device's.
    pub fn number_of(buffer: &super::AnyBuffer) -> Option<usize> {
        buffer.downcast_ref::<TraceBuffer>().map(|traced| traced.0.number)
    }
}

macro_rules! idle {
    ($($kernel:ident($($usage:ident $argument:tt: $type:ty),+) => $cost:expr;)+) => {$(
        fn $kernel(&self, $(_: $type),+) -> Result<()> {
            Ok(())
        }
    )+};
}
pub(super) use idle;

impl Accelerator for Trace {
    type Buffer = TraceBuffer;

    fn name(&self) -> String {
        "trace".into()
    }

    fn decodes(&self, _: Quantization) -> bool {
        true
    }

    fn prefers_large_calls(&self) -> bool {
        self.prefers_large_calls
    }

    fn allocate(&self, requested: usize) -> Result<TraceBuffer> {
        let Ledger { stats, buffers, peak_at } = &mut *self.ledger.borrow_mut();
        let (number, in_use) = (buffers.len(), stats.current_bytes);
        let bytes =
            (self.rounding)(requested).filter(|&rounded| rounded.checked_add(in_use).is_some());
        let bytes = bytes.ok_or_else(|| Error::OutOfMemory {
            device: "any device".into(),
            requested,
            in_use,
        })?;
        buffers.push((bytes, usize::MAX));
        stats.current_bytes += bytes;
        if stats.current_bytes > stats.peak_bytes {
            (stats.peak_bytes, *peak_at) = (stats.current_bytes, number);
        }
        Ok(TraceBuffer(Rc::new(Block { number, ledger: Rc::clone(&self.ledger) })))
    }

    fn write(&self, _: &TraceBuffer, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&self, _: &TraceBuffer, _: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn memory(&self) -> MemoryStats {
        self.ledger.borrow().stats
    }

    fn reset_peak_memory(&self) {
        let stats = &mut self.ledger.borrow_mut().stats;
        stats.peak_bytes = stats.current_bytes;
    }

    with_kernels!(idle, TraceBuffer);
}
