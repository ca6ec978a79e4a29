//! A device's kernels while it keeps only shapes, as it does for the other stages of a pipeline.

use std::rc::Rc;

use super::kernels::with_kernels;
use super::tap::Kernels;
use super::trace::idle;
use super::{
    Accelerator, AdamStep, AdamTensors, AnyBuffer, Attention, AttentionGradients, AttentionOptions,
    Binary, Blocks, Convolution, DeltaHeads, DeltaInputs, DropoutMask, MemoryStats, Norm, Pooler,
    Pooling, Quantization, Reduction, Residual, SampleBounds, SgdStep, SgdTensors, Target, Unary,
    View,
};
use crate::Result;

/// Whether a device skips its work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Skipping {
    #[default]
    No,
    /// Kernels and collectives do nothing, and reading their results gives zeros.
    Yes,
    /// The same, but reading such a result as floats is an error.
    RefusingReads,
}

/// The buffer of a tensor that was made meanwhile. It has no memory.
pub(super) struct NoValues;

/// It has every kernel and format, so no fallback runs. Those change no result's shape.
pub(super) struct Skipped(pub Rc<Kernels>);

impl Accelerator for Skipped {
    type Buffer = AnyBuffer;

    fn name(&self) -> String {
        self.0.name()
    }

    fn decodes(&self, _: Quantization) -> bool {
        true
    }

    fn prefers_large_calls(&self) -> bool {
        self.0.prefers_large_calls()
    }

    fn allocate(&self, _: usize) -> Result<AnyBuffer> {
        Ok(Rc::new(NoValues))
    }

    fn write(&self, _: &AnyBuffer, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&self, buffer: &AnyBuffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if buffer.is::<NoValues>() {
            bytes.fill(0);
            return Ok(());
        }
        self.0.read(buffer, offset, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn memory(&self) -> MemoryStats {
        self.0.memory()
    }

    fn reset_peak_memory(&self) {
        self.0.reset_peak_memory();
    }

    with_kernels!(idle, AnyBuffer);
}
