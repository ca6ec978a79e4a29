//! Mixed precision.

use std::rc::Rc;

use crate::error::ensure;
use crate::nn::{CallHook, Layer, Module, Precision};
use crate::{DType, Result, Tensor};

/// The dtypes in which a model computes and communicates.
///
/// Stored weights, gradients and optimizer state stay f32, and kernels add in f32, so it works on
/// every back end and with any layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MixedPrecision {
    precision: Precision,
    output: Option<DType>,
}

impl MixedPrecision {
    /// Parameters are gathered and read as `dtype`, and a float input is converted to it, so
    /// activations have it too.
    pub fn new(dtype: DType) -> Self {
        Self { precision: Precision { read: dtype, reduced: DType::F32 }, output: None }
    }

    /// Sets the dtype in which DDP and FSDP reduce gradients. It is f32 by default.
    #[must_use]
    pub fn reduce(mut self, dtype: DType) -> Self {
        self.precision.reduced = dtype;
        self
    }

    /// Converts the model's output, which is otherwise left as it is.
    #[must_use]
    pub fn output(self, dtype: DType) -> Self {
        Self { output: Some(dtype), ..self }
    }

    /// Applies it to `model`, before or after any layout.
    pub fn apply<M: Module + ?Sized>(&self, model: &Layer<M>) -> Result<()> {
        let Precision { read, reduced } = self.precision;
        let floats = [read, reduced].into_iter().chain(self.output).all(DType::is_float);
        ensure!(floats, "MixedPrecision", "each of its dtypes must be f32 or bf16");
        model.parameters().iter().for_each(|param| param.set_precision(self.precision));
        model.add_hook(Rc::new(*self));
        Ok(())
    }
}

fn converted(tensor: Tensor, dtype: Option<DType>) -> Result<Tensor> {
    dtype.filter(|_| tensor.dtype().is_float()).map_or(Ok(tensor.clone()), |to| tensor.to_dtype(to))
}

impl CallHook for MixedPrecision {
    fn before(self: Rc<Self>, input: Tensor) -> Result<Tensor> {
        converted(input, Some(self.precision.read))
    }

    fn after(self: Rc<Self>, output: Result<Tensor>) -> Result<Tensor> {
        converted(output?, self.output)
    }
}
