//! Hides an accelerator's buffer type, so that everything above is compiled once.

use std::any::Any;
use std::rc::Rc;

use super::kernels::{argument, with_kernels};
use super::operands::{Usage, Views};
use super::skipping::NoValues;
use super::{
    Accelerator, AdamStep, AdamTensors, Attention, AttentionGradients, AttentionOptions, Binary,
    Blocks, Convolution, DeltaHeads, DeltaInputs, DropoutMask, MemoryStats, Norm, Pooler, Pooling,
    Quantization, Reduction, Residual, SampleBounds, SgdStep, SgdTensors, Target, Unary, View,
};
use crate::{Error, Result};

/// Some accelerator's buffer.
pub type AnyBuffer = Rc<dyn Any>;

pub(crate) fn downcast<B: 'static>(buffer: &AnyBuffer) -> Result<&B> {
    buffer.downcast_ref().ok_or_else(|| match buffer.is::<NoValues>() {
        true => Error::invalid(
            "Pipeline",
            "a tensor was made in another stage, and has no values here; pass it on as a block's \
             input, or in the `Context`",
        ),
        false => Error::invalid("kernel", "a tensor is on another device"),
    })
}

fn restore<B: 'static>(_: Usage, view: View<'_, AnyBuffer>) -> Result<View<'_, B>> {
    Ok(view.on(downcast(view.buffer)?))
}

macro_rules! forward {
    ($($kernel:ident($($usage:ident $argument:tt: $type:ty),+) => $cost:expr;)+) => {$(
        fn $kernel(&self, $(argument!(name $argument): $type),+) -> Result<()> {
            self.0.$kernel($(argument!(passed $usage $argument, &mut restore)),+)
        }
    )+};
}

pub(super) struct Erased<A>(pub A);

impl<A: Accelerator> Accelerator for Erased<A> {
    type Buffer = AnyBuffer;

    fn name(&self) -> String {
        self.0.name()
    }

    fn arithmetic(&self) -> String {
        self.0.arithmetic()
    }

    fn capacity(&self) -> Option<usize> {
        self.0.capacity()
    }

    fn decodes(&self, format: Quantization) -> bool {
        self.0.decodes(format)
    }

    fn prefers_large_calls(&self) -> bool {
        self.0.prefers_large_calls()
    }

    fn allocate(&self, bytes: usize) -> Result<AnyBuffer> {
        Ok(Rc::new(self.0.allocate(bytes)?))
    }

    fn write(&self, buffer: &AnyBuffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write(downcast(buffer)?, offset, bytes)
    }

    fn read(&self, buffer: &AnyBuffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.read(downcast(buffer)?, offset, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    fn memory(&self) -> MemoryStats {
        self.0.memory()
    }

    fn reset_peak_memory(&self) {
        self.0.reset_peak_memory();
    }

    with_kernels!(forward, AnyBuffer);
}
