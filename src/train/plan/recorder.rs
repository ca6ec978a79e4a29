//! Listens to a step on a traced device, and adds up its [`Forecast`].

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::forecast::{Forecast, MemoryCategory};
use crate::accel::cost::Kind;
use crate::accel::tap::{Call, Event, Tap, Usage};
use crate::accel::{Accelerator, AnyBuffer, Footprint, Trace};
use crate::tensor::{Phase, Scope};

pub(super) struct StepRecorder {
    trace: Trace,
    footprint: Footprint,
    /// How many micro-batches each that is run stands for.
    repeats: Vec<u64>,
    recorded: RefCell<Recorded>,
}

#[derive(Default)]
struct Recorded {
    forecast: Forecast,
    /// By the buffer's number.
    categories: HashMap<usize, MemoryCategory>,
    /// The counts of forward and of backward passes begun. A pipeline interleaves them.
    forwards: usize,
    backwards: usize,
    /// The count of passes like the present one that began before it.
    present_pass: usize,
}

impl StepRecorder {
    pub fn new(trace: Trace, footprint: Footprint, repeats: Vec<u64>) -> Self {
        Self { trace, footprint, repeats, recorded: RefCell::default() }
    }

    pub fn start_step(&self) {
        self.recorded.borrow_mut().forecast = Forecast::default();
    }

    /// The forecast of the latest step, for a model of so many `parameters`.
    pub fn finish(&self, parameters: usize) -> Forecast {
        let Recorded { mut forecast, categories, .. } = self.recorded.take();
        for (number, bytes) in self.trace.buffers_at_peak() {
            let category = categories.get(&number).copied().unwrap_or(MemoryCategory::Activation);
            forecast.bytes_by_category[category as usize] += bytes as u64;
        }
        Forecast {
            parameters,
            peak_bytes: self.trace.memory().peak_bytes as u64,
            micro_batches: self.repeats.iter().sum(),
            ..forecast
        }
    }

    pub fn mark(&self, buffer: &AnyBuffer, category: MemoryCategory) {
        if let Some(number) = Trace::number_of(buffer) {
            let categories = &mut self.recorded.borrow_mut().categories;
            let known = categories.entry(number).or_insert(category);
            *known = category.min(*known);
        }
    }

    fn is_parameter(&self, buffer: &AnyBuffer) -> bool {
        let categories = &self.recorded.borrow().categories;
        Trace::number_of(buffer).and_then(|number| categories.get(&number))
            == Some(&MemoryCategory::Parameter)
    }

    fn note_categories(&self, call: &Call) {
        let moves_weights =
            call.traffic.as_ref().is_some_and(|traffic| !["tp", "pp"].contains(&traffic.axis))
                || call.cost.kind == Kind::Conversion
                    && self.is_parameter(call.operands[0].view.buffer);
        for operand in &call.operands {
            let category = match (call.cost.kind, operand.usage) {
                (Kind::Optimizer, Usage::Read) => MemoryCategory::Gradient,
                (Kind::Optimizer, _) => MemoryCategory::Optimizer,
                _ if moves_weights => MemoryCategory::Buffer,
                _ => continue,
            };
            self.mark(operand.view.buffer, category);
        }
    }

    fn note_call(&self, call: &Call) {
        self.note_categories(call);
        if let bytes @ 1.. = self.footprint.passing_bytes(call)
            && let Ok(scratch) = self.trace.allocate(bytes)
        {
            self.mark(&(Rc::new(scratch) as _), MemoryCategory::Buffer);
        }
        let Recorded { forecast, present_pass, .. } = &mut *self.recorded.borrow_mut();
        let repeats = match Scope::current().phase {
            Phase::Update => 1,
            _ => self.repeats[*present_pass % self.repeats.len()],
        };
        forecast.flops += call.cost.flops * repeats as f64;
        if let Some(traffic) = call.traffic.as_ref().filter(|traffic| traffic.ticket.is_some()) {
            let axis = forecast.traffic.entry(traffic.axis.into()).or_default();
            axis.sent_bytes += traffic.sent_bytes * repeats;
            axis.calls += repeats;
            axis.hops += traffic.hops as u64 * repeats;
        }
    }
}

impl Tap for StepRecorder {
    fn note(&self, event: Event) {
        match event {
            Event::Began(call) => self.note_call(call),
            Event::BatchStarted | Event::BackwardStarted => {
                let Recorded { forwards, backwards, present_pass, .. } =
                    &mut *self.recorded.borrow_mut();
                let begun = if matches!(event, Event::BatchStarted) { forwards } else { backwards };
                *present_pass = std::mem::replace(begun, *begun + 1);
            }
            _ => {}
        }
    }
}
