//! What a model's layers know of a batch besides their one input.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::Tensor;
use crate::accel::SampleBounds;
use crate::{Error, Result};

/// The bounds of a batch's samples, their tokens' positions, and any other inputs, for every layer
/// that is called within [`scope`](Self::scope). A recomputed layer finds the same context again.
///
/// ```
/// use gradmesh::nn::{Activation, Context};
/// use gradmesh::{Device, Tensor, accel::Cpu};
///
/// let device = Device::new(Cpu::new()?);
/// let masked = Activation::new("mask", |x| x.mul(Context::current().input("mask")?));
/// let context = Context::new().with_input("mask", Tensor::from_slice(&device, &[1.0, 0.0], &[2])?);
/// let output = context.scope(|| masked.forward(&Tensor::full(&device, 3.0, &[2])?))?;
/// assert_eq!(output.to_vec()?, [3.0, 0.0]);
/// # Ok::<(), gradmesh::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Context {
    samples: Option<SampleBounds>,
    inputs: Rc<BTreeMap<String, Tensor>>,
    /// These two also hold in inner scopes, which a model may open with a context of its own.
    is_dropout_off: bool,
    are_adapters_off: bool,
}

thread_local! {
    static CURRENT: RefCell<Context> = RefCell::default();
}

impl Context {
    /// An empty context, as outside any scope.
    pub fn new() -> Self {
        Self::default()
    }

    /// The context of the innermost [`scope`](Self::scope).
    pub fn current() -> Self {
        CURRENT.with_borrow(Self::clone)
    }

    /// Says that the batch is one row, `[1, tokens, …]`, in which `samples` lie end to end.
    ///
    /// The language models then give each sample the results that it would have alone, and dropout
    /// gives it the masks that it would have in a padded batch.
    #[must_use]
    pub fn with_samples(self, samples: SampleBounds) -> Self {
        Self { samples: Some(samples), ..self }
    }

    /// Adds an input, such as a mask. Gradients flow through it as through any tensor.
    #[must_use]
    pub fn with_input(mut self, name: &str, input: Tensor) -> Self {
        Rc::make_mut(&mut self.inputs).insert(name.to_owned(), input);
        self
    }

    /// Turns dropout off. Unlike evaluation mode, this also holds for a recomputation afterwards.
    pub(crate) fn without_dropout(self) -> Self {
        Self { is_dropout_off: true, ..self }
    }

    /// Makes adapted layers compute with their frozen weights alone.
    pub(crate) fn without_adapters(self) -> Self {
        Self { are_adapters_off: true, ..self }
    }

    pub(crate) fn uses_dropout() -> bool {
        CURRENT.with_borrow(|context| !context.is_dropout_off)
    }

    pub(crate) fn uses_adapters() -> bool {
        CURRENT.with_borrow(|context| !context.are_adapters_off)
    }

    /// Runs `body` with this as the current context.
    pub fn scope<T>(&self, body: impl FnOnce() -> T) -> T {
        struct Restore(Context);
        impl Drop for Restore {
            fn drop(&mut self) {
                drop(CURRENT.replace(self.0.clone()));
            }
        }
        let mut inner = self.clone();
        inner.is_dropout_off |= !Self::uses_dropout();
        inner.are_adapters_off |= !Self::uses_adapters();
        let _restore = Restore(CURRENT.replace(inner));
        body()
    }

    /// `None` if each row of the batch is one sample.
    pub fn samples(&self) -> Option<&SampleBounds> {
        self.samples.as_ref()
    }

    /// Each token's position within its sample, if it has [`samples`](Self::samples).
    pub fn positions(&self) -> Option<Vec<u32>> {
        Some(self.samples()?.ranges().flat_map(|tokens| 0..tokens.len() as u32).collect())
    }

    /// All inputs, in the order of their names.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.values()
    }

    pub(crate) fn map_inputs(mut self, map: impl Fn(&Tensor) -> Tensor) -> Self {
        if !self.inputs.is_empty() {
            Rc::make_mut(&mut self.inputs).values_mut().for_each(|input| *input = map(input));
        }
        self
    }

    /// Makes this the current context, for a hook that cannot open a scope. Returns the earlier one.
    pub(crate) fn replace_current(self) -> Self {
        CURRENT.replace(self)
    }

    /// The input that was given `name`.
    pub fn input(&self, name: &str) -> Result<&Tensor> {
        self.inputs.get(name).ok_or_else(|| {
            let names = Vec::from_iter(self.inputs.keys());
            Error::invalid("Context", format!("it has no input {name:?}, only {names:?}"))
        })
    }
}
