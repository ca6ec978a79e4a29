//! Shows a listener all that a device is asked to do. Graphs, plans and profiles are such listeners.

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::rc::Rc;

use gradmesh_comms::Pending;

use super::cost::{Cost, Kind, filter_len, size};
use super::kernels::{argument, with_kernels};
pub(crate) use super::operands::Usage;
use super::operands::Views;
use super::{
    Accelerator, AdamStep, AdamTensors, AnyBuffer, Attention, AttentionGradients, AttentionOptions,
    Binary, Blocks, Convolution, DType, DeltaHeads, DeltaInputs, DropoutMask, MemoryStats, Norm,
    Pooler, Pooling, Quantization, Reduction, Residual, SampleBounds, SgdStep, SgdTensors, Target,
    Unary, View,
};
use crate::{Error, Result};

pub(crate) type Kernels = dyn Accelerator<Buffer = AnyBuffer>;

/// Makes a call again, on other views in the order of its operands.
pub(crate) type Replay = Box<dyn Fn(&Kernels, &[View<AnyBuffer>]) -> Result<Option<Pending>>>;

pub(crate) struct Operand<'a> {
    pub view: View<'a, AnyBuffer>,
    pub usage: Usage,
}

/// A kernel, or the start of a collective.
pub(crate) struct Call<'a> {
    pub name: &'static str,
    pub settings: String,
    pub operands: Vec<Operand<'a>>,
    pub cost: Cost,
    pub traffic: Option<Traffic<'a>>,
    pub replay: &'a dyn Fn() -> Result<Replay>,
}

pub(crate) struct Traffic<'a> {
    pub axis: &'a str,
    /// What this rank sends if the transport is a ring, and in how many steps.
    pub sent_bytes: u64,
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
    /// The back end lacks the kernel that began last, so the call did nothing.
    Unsupported,
    /// Something that a graph cannot hold, in words.
    Break(&'static str, &'static Location<'static>),
    /// A new mask of dropout.
    Drawn(&'static Location<'static>),
    /// Its ids must be below the count, or ignored where the flag allows.
    IdsChecked(&'a AnyBuffer, usize, bool),
    /// It is this rank's piece of this dimension, along this axis, when it has this shape.
    Cut(&'a AnyBuffer, usize, &'a str, &'a [usize]),
    BatchStarted,
    /// A trainer starts the backward pass of its oldest micro-batch.
    BackwardStarted,
}

pub(crate) trait Tap {
    fn note(&self, event: Event);

    /// Whether the calls will be made again on other values, so that none may depend on a value.
    fn replays(&self) -> bool {
        false
    }
}

/// A device's kernels, with the place for its listener.
pub(super) struct Tapped {
    pub inner: Rc<Kernels>,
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
    ($($kernel:ident($($usage:ident $argument:tt: $type:ty),+) => $cost:expr;)+) => {$(
        fn $kernel(&self, $(argument!(name $argument): $type),+) -> Result<()> {
            let (name, mut operands) = (stringify!($kernel), Vec::new());
            let mut list = |usage: Usage, view| {
                operands.push(Operand { view, usage });
                Ok(BLANK)
            };
            $(let _ = argument!(mapped $usage $argument, &mut list);)+
            let replay = || -> Result<Replay> {
                $(let argument!(name $argument) = argument!(mapped $usage $argument, &mut |_, _| Ok(BLANK));)+
                Ok(Box::new(move |kernels, views| {
                    let mut views = views.iter().copied();
                    let mut next = |_, _| views.next().ok_or_else(|| Error::invalid(name, "an operand is missing"));
                    kernels.$kernel($(argument!(passed $usage $argument, &mut next)),+).map(|()| None)
                }))
            };
            let settings: &[Option<String>] = &[$(setting!($argument)),+];
            let settings = Vec::from_iter(settings.iter().flatten().cloned()).join(", ");
            let cost = $cost;
            self.note(Event::Began(&Call { name, settings, operands, cost, traffic: None, replay: &replay }));
            self.inner.$kernel($(argument!(name $argument)),+).inspect_err(|error| {
                if let Error::Unsupported { .. } = error {
                    self.note(Event::Unsupported);
                }
            })?;
            self.note(Event::Ended);
            Ok(())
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

    fn decodes(&self, format: Quantization) -> bool {
        self.inner.decodes(format)
    }

    fn prefers_large_calls(&self) -> bool {
        self.inner.prefers_large_calls()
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
