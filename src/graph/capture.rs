//! Records what a device does while a model runs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::Location;
use std::rc::Rc;

use super::naming::{Names, Recorded, module_names};
use super::replay::{Instruction, Program};
use super::values::{Origin, Values, Window};
use super::{Break, Graph, Operation, Phase};
use crate::accel::cost::Kind;
use crate::accel::tap::{Call, Event, Tap, Usage};
use crate::error::ensure;
use crate::nn::{Layer, Module};
use crate::parallel::DTensor;
use crate::tensor::Scope;
use crate::{Device, Error, Result, Tensor, no_grad};

struct Recording {
    modules: HashMap<*const (), String>,
    values: Values,
    calls: Vec<Recorded>,
    breaks: Vec<Break>,
    passes_begun: usize,
    /// The call that each ticket is for.
    tickets: HashMap<u64, usize>,
    /// Present if the graph is to be replayed.
    instructions: Option<Result<Vec<Instruction>>>,
    site: &'static Location<'static>,
}

impl Graph {
    /// Captures `forward`, with no gradients, by running it once on copies of `inputs`. Names come
    /// from `model`. If it is spread over ranks, every rank calls this.
    #[track_caller]
    pub fn of_forward<M: Module + ?Sized>(
        model: &Layer<M>,
        inputs: &[&Tensor],
        forward: impl FnOnce(&[Tensor]) -> Result<Tensor>,
    ) -> Result<Self> {
        let device = device_of(model, inputs)?;
        ensure!(
            inputs.iter().all(|input| *input.device() == device),
            "capture",
            "an input is not on the model's device"
        );
        // A buffer of its own tells each from the others, and from any parameter.
        let inputs: Vec<Tensor> = inputs.iter().map(|input| input.twin()).collect::<Result<_>>()?;
        let mut recording = Recording::new(&model.erased(), device.holds_values())?;
        let windows = Vec::from_iter(inputs.iter().enumerate().map(|(index, input)| {
            recording.values.add(input.view().buffer, Origin::Input(index), String::new());
            recording.values.window(input.view())
        }));
        let (mut recording, output) = recording.run(&device, || no_grad(|| forward(&inputs)))?;
        ensure!(*output.device() == device, "capture", "the output is not on the model's device");
        let output = recording.values.window(output.view());
        recording.into_graph(&device, windows, Some(output))
    }

    /// Captures all that `step` does, such as a forward pass, a backward pass and an update, by
    /// running it once. Names come from `model`. Such a graph is only to be looked at.
    #[track_caller]
    pub fn of_step<M: Module + ?Sized>(
        model: &Layer<M>,
        step: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let device = device_of(model, &[])?;
        let (recording, ()) = Recording::new(&model.erased(), false)?.run(&device, step)?;
        recording.into_graph(&device, Vec::new(), None)
    }
}

fn device_of<M: Module + ?Sized>(model: &Layer<M>, inputs: &[&Tensor]) -> Result<Device> {
    let of_model = model.parameters().first().map(|param| param.device().clone());
    let device = of_model.or_else(|| Some(inputs.first()?.device().clone()));
    device.ok_or_else(|| {
        Error::invalid("capture", "there is no parameter or input to find a device by")
    })
}

impl Recording {
    #[track_caller]
    fn new(model: &Layer, replays: bool) -> Result<Self> {
        let mut values = Values::new(replays);
        for (name, param) in model.named_parameters() {
            if replays {
                // A graph must go on running after any f32 values are assigned.
                param.widen_by_default();
            }
            let stored = DTensor::laid_out_like(&param, param.stored_value()?);
            let storage = param.storage();
            values.add(
                stored.to_local().view().buffer,
                Origin::Parameter(name, param, storage),
                stored.placements(),
            );
        }
        Ok(Self {
            modules: module_names(model),
            values,
            calls: Vec::new(),
            breaks: Vec::new(),
            passes_begun: 0,
            tickets: HashMap::new(),
            instructions: replays.then(|| Ok(Vec::new())),
            site: Location::caller(),
        })
    }

    fn run<T>(self, device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let shared = Rc::new(RefCell::new(Some(self)));
        let result = device.tapped(shared.clone(), work)?;
        let recording =
            shared.take().ok_or_else(|| Error::invalid("capture", "it has ended already"))?;
        Ok((recording, result))
    }

    fn into_graph(
        self,
        device: &Device,
        inputs: Vec<Window>,
        output: Option<Window>,
    ) -> Result<Graph> {
        let Self { values, calls, breaks, instructions, .. } = self;
        let mut names = Names::new(&values.list, &calls);
        let (named_inputs, operations) = (
            inputs.iter().map(|input| names.operand(input)).collect(),
            calls.into_iter().map(|call| names.operation(call)).collect(),
        );
        let named_output = output.as_ref().map(|output| names.operand(output));
        let program = instructions.transpose()?.zip(output).map(|(instructions, output)| {
            let origins = values.list.into_iter().map(|value| value.origin).collect();
            Program { device: device.clone(), origins, inputs, instructions, output }
        });
        Ok(Graph { inputs: named_inputs, operations, output: named_output, breaks, program })
    }

    fn instruct(&mut self, instruction: impl FnOnce(&mut Values) -> Result<Instruction>) {
        if let Some(Ok(instructions)) = &mut self.instructions {
            match instruction(&mut self.values) {
                Ok(instruction) => instructions.push(instruction),
                Err(error) => self.instructions = Some(Err(error)),
            }
        }
    }

    fn add_break(&mut self, reason: &'static str, location: &'static Location<'static>) {
        self.breaks.push(Break { reason, location, position: self.calls.len() });
    }

    fn operation(&self, name: &'static str, settings: String) -> Operation {
        let Scope { layer, phase } = Scope::current();
        // What the caller does between passes stays with the pass before.
        let is_loose = layer.is_null() && phase == Phase::Forward;
        let last = self.calls.last().filter(|_| is_loose).map(|last| &last.operation);
        let (phase, pass) = last.map_or((phase, self.passes_begun), |last| (last.phase, last.pass));
        let module = self.modules.get(&layer).cloned().unwrap_or_default();
        let (inputs, outputs) = (Vec::new(), Vec::new());
        Operation {
            name,
            settings,
            module,
            phase,
            pass,
            inputs,
            outputs,
            axis: None,
            sent_bytes: 0,
            flops: 0.0,
        }
    }

    fn add_call(&mut self, call: &Call) {
        let mut operation = Operation {
            flops: call.cost.flops,
            ..self.operation(call.name, call.settings.clone())
        };
        let ticket = call.traffic.as_ref().and_then(|traffic| {
            (operation.axis, operation.sent_bytes) =
                (Some(traffic.axis.into()), traffic.sent_bytes);
            traffic.ticket
        });
        self.tickets.extend(ticket.map(|ticket| (ticket, self.calls.len())));
        let operands = Vec::from_iter(
            call.operands.iter().map(|operand| (self.values.window(operand.view), operand.usage)),
        );
        let outlives = |(window, usage): &(Window, Usage)| {
            *usage != Usage::Read
                && !matches!(self.values.list[window.value].origin, Origin::Made(_))
        };
        if self.instructions.is_some() && operands.iter().any(outlives) {
            self.add_break("a tensor from before the capture is changed", self.site);
        }
        let windows = || operands.iter().map(|(window, _)| window.clone()).collect();
        self.instruct(|_| {
            Ok(Instruction::Call { replay: (call.replay)()?, windows: windows(), ticket })
        });
        self.calls.push(Recorded { operation, kind: call.cost.kind, operands });
    }

    fn forget_last_call(&mut self) {
        self.calls.pop();
        if let Some(Ok(instructions)) = &mut self.instructions {
            instructions.pop();
        }
    }

    fn add_wait(&mut self, ticket: u64) {
        // One that was started before the capture is not in the graph.
        let Some(started) = self.tickets.remove(&ticket) else { return };
        let operands = &self.calls[started].operands;
        let results = operands.iter().filter(|(_, usage)| *usage != Usage::Read);
        let operands = results.map(|(window, _)| (window.clone(), Usage::Read)).collect();
        let operation = self.operation("wait", String::new());
        self.calls.push(Recorded { operation, kind: Kind::Other, operands });
        self.instruct(|_| Ok(Instruction::Wait(ticket)));
    }
}

impl Tap for RefCell<Option<Recording>> {
    fn note(&self, event: Event) {
        let Some(recording) = &mut *self.borrow_mut() else { return };
        match event {
            Event::Allocated(buffer, bytes) => {
                _ = recording.values.add(buffer, Origin::Made(bytes), String::new())
            }
            Event::Written(buffer, offset, bytes) => recording.instruct(|values| {
                Ok(Instruction::Write { value: values.number(buffer), offset, bytes: bytes.into() })
            }),
            Event::Began(call) => recording.add_call(call),
            Event::Unsupported => recording.forget_last_call(),
            Event::Waiting(ticket) => recording.add_wait(ticket),
            Event::Break(reason, location) => recording.add_break(reason, location),
            Event::Drawn(location) if recording.instructions.is_some() => {
                recording
                    .add_break("dropout draws a mask; put the model in evaluation mode", location);
            }
            Event::IdsChecked(buffer, count, may_ignore) => recording.instruct(|values| {
                Ok(Instruction::CheckIds { value: values.number(buffer), count, may_ignore })
            }),
            Event::Cut(buffer, dim, axis, shape) => {
                // Kernels see the leading dimensions as one, so the last is named from the end,
                // and any other with the shape that it is of.
                let number = recording.values.number(buffer);
                recording.values.list[number].placement = match dim + 1 == shape.len() {
                    true => format!("{axis}: Shard(-1)"),
                    false => format!("{axis}: Shard({dim}) of {shape:?}"),
                };
            }
            Event::BatchStarted | Event::BackwardStarted => recording.passes_begun += 1,
            Event::Drawn(_) | Event::Ended => {}
        }
    }

    fn replays(&self) -> bool {
        self.borrow().as_ref().is_some_and(|recording| recording.instructions.is_some())
    }
}
