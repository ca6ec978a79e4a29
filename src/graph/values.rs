//! The buffers that a capture meets, each by a number, and views of them that outlive it.

use std::any::Any;
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use crate::DType;
use crate::accel::{AnyBuffer, View};
use crate::nn::{Param, Storage};

pub(super) enum Origin {
    /// Made during the capture, with this many bytes.
    Made(usize),
    Input(usize),
    /// With its name, and its storage during the capture.
    Parameter(String, Param, Storage),
    /// Anything else that was there before. It is kept only for a replay.
    Earlier(Option<AnyBuffer>),
}

pub(super) struct Value {
    pub origin: Origin,
    pub placement: String,
}

/// A view of a [`Value`].
#[derive(Clone)]
pub(super) struct Window {
    pub value: usize,
    pub dtype: DType,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl Window {
    pub fn on<'a>(&'a self, buffer: &'a AnyBuffer) -> View<'a, AnyBuffer> {
        let Self { dtype, offset, shape, strides, .. } = self;
        View { buffer, dtype: *dtype, offset: *offset, shape, strides }
    }
}

pub(super) struct Values {
    pub list: Vec<Value>,
    /// A strong reference would keep a buffer from being freed or reused, and so change the step.
    /// A weak one still keeps its address from being taken.
    numbers: HashMap<*const (), (usize, Weak<dyn Any>)>,
    keeps_earlier: bool,
}

impl Values {
    pub fn new(keeps_earlier: bool) -> Self {
        Self { list: Vec::new(), numbers: HashMap::new(), keeps_earlier }
    }

    pub fn add(&mut self, buffer: &AnyBuffer, origin: Origin, placement: String) -> usize {
        self.numbers.insert(Rc::as_ptr(buffer).cast(), (self.list.len(), Rc::downgrade(buffer)));
        self.list.push(Value { origin, placement });
        self.list.len() - 1
    }

    pub fn number(&mut self, buffer: &AnyBuffer) -> usize {
        match self.numbers.get(&Rc::as_ptr(buffer).cast()) {
            Some(&(number, _)) => number,
            None => self.add(
                buffer,
                Origin::Earlier(self.keeps_earlier.then(|| Rc::clone(buffer))),
                String::new(),
            ),
        }
    }

    pub fn window(
        &mut self,
        View { buffer, dtype, offset, shape, strides }: View<AnyBuffer>,
    ) -> Window {
        Window {
            value: self.number(buffer),
            dtype,
            offset,
            shape: shape.into(),
            strides: strides.into(),
        }
    }
}
