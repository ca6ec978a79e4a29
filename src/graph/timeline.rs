//! Times one rank's kernels and collectives, as events of Chrome's trace format.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Instant;

use serde_json::{Value, json};

use super::naming::module_names;
use super::text::phase_name;
use crate::Device;
use crate::accel::tap::{Call, Event, Tap};
use crate::nn::Layer;
use crate::tensor::Scope;

pub(crate) struct Timeline {
    device: Device,
    rank: usize,
    started: Instant,
    modules: HashMap<*const (), String>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    events: Vec<Value>,
    /// The slice that has begun, and the ticket that it waits for.
    open: Option<(Value, Option<u64>)>,
    /// By ticket, the first event of each collective in flight.
    in_flight: HashMap<u64, Value>,
}

impl Timeline {
    /// Its clock starts now, so the ranks' are alike if they have just met.
    pub fn new(device: &Device, model: &Layer, rank: usize) -> Self {
        let name = json!({ "name": format!("rank {rank}, {}", device.name()) });
        let events = vec![
            json!({ "ph": "M", "name": "process_name", "pid": rank + 1, "args": name }),
            json!({ "ph": "M", "name": "thread_name", "pid": rank + 1, "tid": rank + 1, "args": { "name": "kernels" } }),
        ];
        let (device, state) = (device.clone(), RefCell::new(State { events, ..State::default() }));
        Self { device, rank, started: Instant::now(), modules: module_names(model), state }
    }

    /// Microseconds.
    fn now(&self) -> f64 {
        self.started.elapsed().as_nanos() as f64 / 1e3
    }

    fn slice(&self, name: &str, category: &str) -> Value {
        let Scope { layer, phase } = Scope::current();
        let args = json!({ "module": self.modules.get(&layer).map_or("", String::as_str), "phase": phase_name(phase) });
        // Perfetto takes the id 0 for the idle process.
        json!({ "ph": "X", "name": name, "cat": category, "pid": self.rank + 1, "tid": self.rank + 1, "ts": self.now(), "args": args })
    }

    fn close(&self, mut slice: Value) -> Value {
        slice["dur"] =
            (((self.now() - slice["ts"].as_f64().unwrap_or_default()) * 1e3).floor() / 1e3).into();
        slice
    }

    /// Shows `work` as one slice, around all that it does.
    pub fn spanning<T>(&self, name: &str, work: impl FnOnce() -> T) -> T {
        let (slice, result) = (self.slice(name, "step"), work());
        self.state.borrow_mut().events.push(self.close(slice));
        result
    }

    /// A line of JSON for each event, with a comma between them.
    pub fn to_lines(&self) -> String {
        Vec::from_iter(self.state.borrow().events.iter().map(Value::to_string)).join(",\n")
    }

    fn begin(&self, state: &mut State, call: &Call) {
        let name = call
            .traffic
            .as_ref()
            .map_or(call.name.into(), |traffic| format!("{} on {}", call.name, traffic.axis));
        let mut slice =
            self.slice(&name, if call.traffic.is_some() { "collective" } else { "kernel" });
        let shapes = call
            .operands
            .iter()
            .take(4)
            .map(|operand| format!("{}{:?}", operand.view.dtype, operand.view.shape));
        slice["args"]["operands"] = Vec::from_iter(shapes).join(", ").into();
        slice["args"]["settings"] = call.settings.as_str().into();
        if let Some((traffic, ticket)) =
            call.traffic.as_ref().and_then(|traffic| Some((traffic, traffic.ticket?)))
        {
            slice["args"]["sent_bytes"] = traffic.sent_bytes.into();
            // Collectives overlap each other and the kernels, so they get tracks of their own.
            (slice["ph"], slice["id2"]) = ("b".into(), json!({ "local": ticket.to_string() }));
            state.in_flight.insert(ticket, slice);
        } else {
            slice["ts"] = self.now().into();
            state.open = Some((slice, None));
        }
    }
}

impl Tap for Timeline {
    fn note(&self, event: Event) {
        let state = &mut *self.state.borrow_mut();
        match event {
            Event::Began(call) => self.begin(state, call),
            Event::Waiting(ticket) => state.open = Some((self.slice("wait", "wait"), Some(ticket))),
            Event::Ended => {
                let Some((slice, ticket)) = state.open.take() else { return };
                // A GPU has only queued the work. A failure shows at the step's next read.
                self.device.synchronize().ok();
                state.events.push(self.close(slice));
                if let Some(first) = ticket.and_then(|ticket| state.in_flight.remove(&ticket)) {
                    let mut last = first.clone();
                    (last["ph"], last["ts"]) = ("e".into(), self.now().into());
                    state.events.extend([first, last]);
                }
            }
            _ => {}
        }
    }
}
