//! Shows a listener all that a device is asked to do. Graphs, plans and profiles are such listeners.

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::rc::Rc;

use gradmesh_comms::Pending;

use super::operands::{Role, Views, argument, with_kernels};
use super::{
    Accelerator, AdamStep, AdamTensors, AnyBuffer, Attention, AttentionGradients, Binary,
    Convolution, DType, DropoutMask, MemoryStats, Norm, Pooler, Pooling, Reduction, SgdStep,
    SgdTensors, Target, Unary, View,
};
use crate::{Error, Result};

pub(crate) type Kernels = dyn Accelerator<Buffer = AnyBuffer>;

/// Makes a call again, on other views in the order of its operands.
pub(crate) type Replay = Box<dyn Fn(&Kernels, &[View<AnyBuffer>]) -> Result<Option<Pending>>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    Read,
    Write,
    Update,
}

pub(crate) struct Operand<'a> {
    pub role: &'static str,
    pub view: View<'a, AnyBuffer>,
    pub usage: Usage,
}

/// A kernel, or the start of a collective.
pub(crate) struct Call<'a> {
    pub name: &'static str,
    pub settings: String,
    pub operands: Vec<Operand<'a>>,
    pub traffic: Option<Traffic<'a>>,
    pub replay: &'a dyn Fn() -> Result<Replay>,
}

pub(crate) struct Traffic<'a> {
    pub axis: &'a str,
    /// What this rank sends if the transport is a ring, and in how many steps.
    pub sent_bytes: u64,
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub hops: usize,
    /// Present if it is waited for later.
    pub ticket: Option<u64>,
}

pub(crate) enum Event<'a> {
    Allocated(&'a AnyBuffer, usize),
    /// The host has given it these bytes, from this one on.
    Written(&'a AnyBuffer, usize, &'a [u8]),
    Began(&'a Call<'a>),
    /// The wait for the collective with this ticket has begun.
    Waiting(u64),
    /// The call or the wait has returned.
    Ended,
    /// Something that a graph cannot hold, in words.
    Break(&'static str, &'static Location<'static>),
    /// A new mask of dropout.
    Drawn(&'static Location<'static>),
    /// Its ids must be below the count, or ignored where the flag allows.
    IdsChecked(&'a AnyBuffer, usize, bool),
    /// It is this rank's piece of this dimension, along this axis, when it has this shape.
    Cut(&'a AnyBuffer, usize, &'a str, &'a [usize]),
    BatchStarted,
}

pub(crate) trait Tap {
    fn note(&self, event: Event);
}

impl Call<'_> {
    pub fn operand(&self, role: &str) -> Option<View<'_, AnyBuffer>> {
        self.operands.iter().find(|own| own.role == role).map(|own| own.view)
    }

    /// Of matrix products, with a multiplication and an addition as two. The backward pass of
    /// attention counts as twice its forward pass, and a causal query sees half of the keys.
    pub fn flops(&self) -> f64 {
        let size = |role: &str| self.operand(role).map_or(0.0, |view| view.numel() as f64);
        let dim =
            |role: &str, dim: usize| self.operand(role).map_or(0.0, |view| view.shape[dim] as f64);
        let window = |role: &str| size(role) / dim(role, 0).max(1.0);
        let attention =
            || size("query") * dim("key", 1) * if self.settings.is_empty() { 2.0 } else { 1.0 };
        2.0 * match self.name {
            "matmul" => size("out") * dim("a", 2),
            "attention" => attention(),
            "attention_backward" => 2.0 * attention(),
            "convolution" => size("out") * window("weight"),
            "convolution_input_gradient" => size("dy") * window("weight"),
            "convolution_weight_gradient" => size("dy") * window("dweight"),
            _ => 0.0,
        }
    }
}

/// What `kernel` does with a view, as [`Accelerator`] describes it.
fn usage(kernel: &str, Role { argument, name, accumulates }: Role) -> Usage {
    match (kernel, argument, name) {
        _ if accumulates => Usage::Update,
        (_, _, "out" | "dx" | "dweight" | "dgate" | "dup" | "statistics")
        | ("attention", _, "output" | "log_sum_exp")
        | (_, "gradients", "query" | "key" | "value")
        | ("pool", _, "winners") => Usage::Write,
        ("scatter_add_rows", _, "table")
        | ("cross_entropy_gradient", _, "logits")
        | (_, "parameters", "value" | "mean" | "mean_square" | "velocity") => Usage::Update,
        _ => Usage::Read,
    }
}

/// A device's kernels, with the place for its listener.
pub(super) struct Tapped {
    pub inner: Box<Kernels>,
    pub tap: RefCell<Option<Rc<dyn Tap>>>,
    pub tickets: Cell<u64>,
}

impl Tapped {
    pub fn note(&self, event: Event) {
        if let Some(tap) = &*self.tap.borrow() {
            tap.note(event);
        }
    }
}

/// Stands for a view in an argument that is kept for a replay.
const BLANK: View<'static, ()> =
    View { buffer: &(), dtype: DType::F32, offset: 0, shape: &[], strides: &[] };

macro_rules! setting {
    ([$name:ident]) => {
        Some(describe(stringify!($name), &$name))
    };
    ({$name:ident}) => {
        None
    };
    ($name:ident) => {
        $name.settings().map(String::from)
    };
}

/// A number or a flag says nothing without its name.
fn describe(name: &str, value: &dyn std::fmt::Debug) -> String {
    let value = format!("{value:?}");
    if value.starts_with(char::is_uppercase) { value } else { format!("{name}={value}") }
}

macro_rules! tapped {
    ($($kernel:ident($($argument:tt: $type:ty),+);)+) => {$(
        fn $kernel(&self, $(argument!(name $argument): $type),+) -> Result<()> {
            let (name, mut operands) = (stringify!($kernel), Vec::new());
            let mut list = |role: Role, view| {
                operands.push(Operand { role: role.name, view, usage: usage(name, role) });
                Ok(BLANK)
            };
            $(let _ = argument!(mapped $argument, &mut list);)+
            let replay = || -> Result<Replay> {
                $(let argument!(name $argument) = argument!(mapped $argument, &mut |_, _| Ok(BLANK));)+
                Ok(Box::new(move |kernels, views| {
                    let mut views = views.iter().copied();
                    let mut next = |_, _| views.next().ok_or_else(|| Error::invalid(name, "an operand is missing"));
                    kernels.$kernel($(argument!(passed $argument, &mut next)),+).map(|()| None)
                }))
            };
            let settings: &[Option<String>] = &[$(setting!($argument)),+];
            let settings = Vec::from_iter(settings.iter().flatten().cloned()).join(", ");
            self.note(Event::Began(&Call { name, settings, operands, traffic: None, replay: &replay }));
            self.inner.$kernel($(argument!(name $argument)),+).inspect(|()| self.note(Event::Ended))
        }
    )+};
}

impl Accelerator for Tapped {
    type Buffer = AnyBuffer;

    fn name(&self) -> String {
        self.inner.name()
    }

    fn arithmetic(&self) -> String {
        self.inner.arithmetic()
    }

    fn capacity(&self) -> Option<usize> {
        self.inner.capacity()
    }

    fn allocate(&self, bytes: usize) -> Result<AnyBuffer> {
        self.inner.allocate(bytes).inspect(|buffer| self.note(Event::Allocated(buffer, bytes)))
    }

    fn write(&self, buffer: &AnyBuffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.note(Event::Written(buffer, offset, bytes));
        self.inner.write(buffer, offset, bytes)
    }

    fn read(&self, buffer: &AnyBuffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.inner.read(buffer, offset, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        self.inner.synchronize()
    }

    fn memory(&self) -> MemoryStats {
        self.inner.memory()
    }

    fn reset_peak_memory(&self) {
        self.inner.reset_peak_memory();
    }

    with_kernels!(tapped, AnyBuffer);
}
