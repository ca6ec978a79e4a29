//! What a piece of a model defines: its parts, and its computation.

use std::any::Any;

use super::{Buffer, Layer, Param};
use crate::{Result, Tensor};

/// A piece of a model. It is used through a [`Layer`].
pub trait Module: Any {
    /// Lists its parameters, buffers and inner layers, in the order that `forward` uses them.
    ///
    /// [`parts!`](crate::parts) writes this method.
    fn parts(&self, parts: &mut Parts);

    /// Computes the module's output.
    fn forward(&self, input: &Tensor) -> Result<Tensor>;

    /// The module's settings, such as `in=4, out=8`, for the printed structure.
    fn settings(&self) -> String {
        String::new()
    }

    /// Called by [`Layer::train`] and [`Layer::eval`]. A layer starts in training mode.
    fn set_training(&self, _training: bool) {}
}

/// Writes [`Module::parts`](crate::nn::Module::parts) from a list of fields, each a
/// [`Part`](crate::nn::Part) that takes its field's name.
#[macro_export]
macro_rules! parts {
    ($($field:ident),* $(,)?) => {
        fn parts(&self, _parts: &mut $crate::nn::Parts) {
            $(_parts.add(stringify!($field), &self.$field);)*
        }
    };
}

#[derive(Clone)]
pub(crate) enum Entry {
    Param(Param),
    Layer(Layer),
}

impl Entry {
    /// An id that a tied entry has under all its names.
    pub fn id(&self) -> *const () {
        match self {
            Self::Param(param) => param.id(),
            Self::Layer(layer) => layer.id(),
        }
    }
}

/// The list that [`Module::parts`] fills.
pub struct Parts {
    pub(super) entries: Vec<(String, Entry)>,
    /// Apart from the entries, since layouts, plans and graphs place only parameters and layers.
    pub(super) buffers: Vec<(String, Buffer)>,
}

impl Parts {
    pub(super) fn of(module: &dyn Module) -> Self {
        let mut parts = Self { entries: Vec::new(), buffers: Vec::new() };
        module.parts(&mut parts);
        parts
    }

    /// Adds `part` under `name`.
    pub fn add(&mut self, name: &str, part: &impl Part) {
        part.add_to(self, name);
    }
}

/// A [`Param`], a [`Buffer`], a [`Layer`], or an `Option` or `Vec` of those. A `Vec`'s items are
/// named `name.0`, `name.1`, ….
pub trait Part {
    /// Adds what it holds to `parts`.
    fn add_to(&self, parts: &mut Parts, name: &str);
}

impl Part for Param {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        parts.entries.push((name.to_owned(), Entry::Param(self.clone())));
    }
}

impl Part for Buffer {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        parts.buffers.push((name.to_owned(), self.clone()));
    }
}

impl<M: Module + ?Sized> Part for Layer<M> {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        parts.entries.push((name.to_owned(), Entry::Layer(self.erased())));
    }
}

impl<P: Part> Part for Option<P> {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        if let Some(part) = self {
            part.add_to(parts, name);
        }
    }
}

impl<P: Part> Part for Vec<P> {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        for (index, part) in self.iter().enumerate() {
            part.add_to(parts, &format!("{name}.{index}"));
        }
    }
}
