//! What a rehearsed step takes of memory, traffic and arithmetic.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use super::rehearsal::Rehearsal;
use crate::Result;
use crate::accel::cost::Kind;
use crate::accel::tap::{Call, Event, Tap, Usage};
use crate::accel::{Accelerator, Footprint, Trace, View};
use crate::cli::train::position::Position;
use crate::tensor::{Phase, Scope};

/// What a buffer is for. Of two, the earlier wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Parameter,
    Gradient,
    Optimizer,
    Buffer,
    Activation,
}

/// In the order of [`Forecast::parts`].
pub(super) const PART_NAMES: [&str; 5] =
    ["parameters", "gradients", "optimizer_state", "buffers", "activations"];

#[derive(Clone, Copy, Default)]
pub(super) struct AxisTraffic {
    pub sent_bytes: u64,
    pub calls: u64,
    /// The steps of all those calls around their ring.
    pub hops: u64,
}

#[derive(Clone, Default)]
pub(super) struct Forecast {
    pub parameters: usize,
    pub peak_bytes: u64,
    /// What is in use at the peak, by purpose.
    pub parts: [u64; 5],
    /// The peak of each [`Phase`].
    pub phase_peaks: [u64; 3],
    pub traffic: BTreeMap<String, AxisTraffic>,
    pub flops: f64,
    pub micro_batches: u64,
}

impl Forecast {
    pub fn sent_bytes(&self) -> u64 {
        self.traffic.values().map(|own| own.sent_bytes).sum()
    }

    /// For a model with `more` layers than this one's, where `smaller` is for one with a layer fewer.
    /// It has no parts.
    pub fn extended(mut self, smaller: &Self, more: usize) -> Self {
        let grow = |own: &mut u64, before: u64| *own += own.saturating_sub(before) * more as u64;
        self.phase_peaks
            .iter_mut()
            .zip(smaller.phase_peaks)
            .for_each(|(own, before)| grow(own, before));
        self.peak_bytes = self.phase_peaks.into_iter().max().unwrap_or_default();
        self.flops += (self.flops - smaller.flops) * more as f64;
        for (axis, own) in &mut self.traffic {
            let before = smaller.traffic.get(axis).copied().unwrap_or_default();
            grow(&mut own.sent_bytes, before.sent_bytes);
            grow(&mut own.hops, before.hops);
        }
        self
    }
}

struct Accountant {
    trace: Trace,
    footprint: Footprint,
    /// How many micro-batches each that is run stands for.
    repeats: Vec<u64>,
    books: RefCell<Books>,
}

#[derive(Default)]
struct Books {
    forecast: Forecast,
    purposes: HashMap<usize, Purpose>,
    batches_started: usize,
}

impl Rehearsal {
    pub fn forecast(&self) -> Result<Forecast> {
        self.run(true, |stepper, trace, repeats| {
            let (device, micro_batches) = (stepper.mesh.device().clone(), repeats.iter().sum());
            let accountant = Rc::new(Accountant {
                trace: trace.clone(),
                footprint: self.footprint,
                repeats,
                books: RefCell::default(),
            });
            let scratch = device.kernels().allocate(self.footprint.lasting_bytes())?;
            for param in stepper.model.layer.parameters() {
                accountant.mark(param.stored_value()?.view(), Purpose::Parameter);
            }
            // Only the second has the optimizer's state from its start.
            for _ in 0..2 {
                accountant.books.borrow_mut().forecast = Forecast::default();
                device.tapped(accountant.clone(), || stepper.take(Position::default(), false))?;
            }
            let Books { mut forecast, mut purposes, .. } = accountant.books.take();
            purposes.extend(Trace::number_of(&scratch).map(|own| (own, Purpose::Buffer)));
            for (number, bytes) in trace.buffers_at_peak() {
                let purpose = purposes.get(&number).copied().unwrap_or(Purpose::Activation);
                forecast.parts[purpose as usize] += bytes as u64;
            }
            let (parameters, peak_bytes) =
                (stepper.model.layer.parameter_count(), trace.memory().peak_bytes as u64);
            Ok(Forecast { parameters, peak_bytes, micro_batches, ..forecast })
        })
    }
}

impl Accountant {
    fn mark(&self, view: View<crate::accel::AnyBuffer>, purpose: Purpose) {
        if let Some(number) = Trace::number_of(view.buffer) {
            let purposes = &mut self.books.borrow_mut().purposes;
            purposes.entry(number).and_modify(|own| *own = purpose.min(*own)).or_insert(purpose);
        }
    }

    fn note_memory(&self) {
        let peak =
            &mut self.books.borrow_mut().forecast.phase_peaks[Scope::current().phase as usize];
        *peak = (self.trace.memory().current_bytes as u64).max(*peak);
    }

    fn note_purposes(&self, call: &Call) {
        let is_weight = |view: View<_>| {
            let number = Trace::number_of(view.buffer);
            number.is_some_and(|own| {
                self.books.borrow().purposes.get(&own) == Some(&Purpose::Parameter)
            })
        };
        let moves_weights = call.traffic.as_ref().is_some_and(|own| own.axis != "tp")
            || call.cost.kind == Kind::Conversion && is_weight(call.operands[0].view);
        for operand in &call.operands {
            match (call.cost.kind, operand.usage) {
                (Kind::Optimizer, Usage::Read) => self.mark(operand.view, Purpose::Gradient),
                (Kind::Optimizer, _) => self.mark(operand.view, Purpose::Optimizer),
                _ if moves_weights => self.mark(operand.view, Purpose::Buffer),
                _ => {}
            }
        }
    }

    fn note_call(&self, call: &Call) {
        self.note_purposes(call);
        if let bytes @ 1.. = self.footprint.passing_bytes(call)
            && let Ok(scratch) = self.trace.allocate(bytes)
        {
            self.note_memory();
            let number = Trace::number_of(&(Rc::new(scratch) as _));
            self.books.borrow_mut().purposes.extend(number.map(|own| (own, Purpose::Buffer)));
        }
        let Books { forecast, batches_started, .. } = &mut *self.books.borrow_mut();
        let repeats = match Scope::current().phase {
            Phase::Update => 1,
            _ => self.repeats[batches_started.saturating_sub(1) % self.repeats.len()],
        };
        forecast.flops += call.cost.flops * repeats as f64;
        if let Some(traffic) = call.traffic.as_ref().filter(|own| own.ticket.is_some()) {
            let axis = forecast.traffic.entry(traffic.axis.into()).or_default();
            axis.sent_bytes += traffic.sent_bytes * repeats;
            (axis.calls, axis.hops) =
                (axis.calls + repeats, axis.hops + traffic.hops as u64 * repeats);
        }
    }
}

impl Tap for Accountant {
    fn note(&self, event: Event) {
        match event {
            Event::Allocated(..) => self.note_memory(),
            Event::Began(call) => self.note_call(call),
            Event::BatchStarted => self.books.borrow_mut().batches_started += 1,
            _ => {}
        }
    }
}
