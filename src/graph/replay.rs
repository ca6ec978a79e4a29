//! Runs a captured forward pass again.

use std::collections::HashMap;
use std::rc::Rc;

use super::Graph;
use super::values::{Origin, Window};
use crate::accel::AnyBuffer;
use crate::accel::tap::Replay;
use crate::error::ensure;
use crate::{Device, Error, Result, Tensor};

pub(super) enum Instruction {
    Write { value: usize, offset: usize, bytes: Vec<u8> },
    Call { replay: Replay, windows: Vec<Window>, ticket: Option<u64> },
    Wait(u64),
    CheckIds { value: usize, count: usize, may_ignore: bool },
}

pub(super) struct Program {
    pub device: Device,
    pub origins: Vec<Origin>,
    pub inputs: Vec<Window>,
    pub instructions: Vec<Instruction>,
    pub output: Window,
}

impl Graph {
    /// Gives what the captured forward pass would for `inputs`, which have the types and shapes of
    /// its own, and the model's present parameters. There is no gradient. If the graph has
    /// collectives, every rank runs its own.
    ///
    /// A graph with a [break](Self::breaks) cannot run, since what came after may depend on it.
    pub fn run(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let problem = "only a forward pass that was captured on a real device can run";
        let program = self.program.as_ref().ok_or_else(|| Error::invalid("graph", problem))?;
        if let Some(first) = self.breaks.first() {
            return Err(Error::invalid("graph", format!("it cannot run past the {first}")));
        }
        program.check(inputs)?;
        program.run(inputs)
    }
}

impl Instruction {
    fn values(&self) -> Vec<usize> {
        match self {
            Self::Write { value, .. } => vec![*value],
            Self::Call { windows, .. } => windows.iter().map(|window| window.value).collect(),
            Self::Wait(_) | Self::CheckIds { .. } => Vec::new(),
        }
    }
}

impl Program {
    /// All before the first collective, so that a refusal leaves this rank's calls in step.
    fn check(&self, inputs: &[&Tensor]) -> Result<()> {
        let (given, taken) = (inputs.len(), self.inputs.len());
        ensure!(given == taken, "graph", "it takes {taken} inputs, not {given}");
        for (input, Window { dtype, shape, .. }) in inputs.iter().zip(&self.inputs) {
            let fits =
                (input.dtype(), input.shape(), input.device()) == (*dtype, shape, &self.device);
            ensure!(
                fits,
                "graph",
                "it takes {dtype} of shape {shape:?} on its own device, not {input:?}"
            );
        }
        for origin in &self.origins {
            if let Origin::Parameter(name, param, storage) = origin {
                let is_alike = param.storage() == *storage;
                ensure!(
                    is_alike,
                    "graph",
                    "`{name}` is stored in another dtype now; capture again"
                );
            }
        }
        for instruction in &self.instructions {
            if let Instruction::CheckIds { value, count, may_ignore } = *instruction
                && let Origin::Input(index) = self.origins[value]
            {
                inputs[index].check_ids("graph", count, may_ignore)?;
            }
        }
        Ok(())
    }

    fn buffer(&self, value: usize, inputs: &[&Tensor]) -> Result<AnyBuffer> {
        let tensor = match &self.origins[value] {
            Origin::Made(bytes) => return self.device.kernels().allocate(*bytes),
            Origin::Earlier(buffer) => {
                return buffer
                    .clone()
                    .ok_or_else(|| Error::invalid("graph", "a buffer was not kept"));
            }
            Origin::Input(index) => inputs[*index].detach(),
            Origin::Parameter(_, param, _) => param.stored_value()?,
        };
        let is_plain = tensor.view().offset == 0 && tensor.view().is_contiguous();
        Ok(Rc::clone(if is_plain { tensor } else { tensor.copied()? }.view().buffer))
    }

    fn run(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let uses = self.instructions.iter().enumerate();
        let uses = uses.flat_map(|(index, instruction)| {
            instruction.values().into_iter().map(move |value| (value, index))
        });
        let last_uses: HashMap<usize, usize> =
            uses.chain([(self.output.value, usize::MAX)]).collect();
        let (mut buffers, mut in_flight, kernels) =
            (HashMap::new(), HashMap::new(), self.device.kernels());
        for (index, instruction) in self.instructions.iter().enumerate() {
            let values = instruction.values();
            for &value in &values {
                if let std::collections::hash_map::Entry::Vacant(place) = buffers.entry(value) {
                    place.insert(self.buffer(value, inputs)?);
                }
            }
            match instruction {
                Instruction::Write { value, offset, bytes } => {
                    kernels.write(&buffers[value], *offset, bytes)?
                }
                Instruction::Call { replay, windows, ticket } => {
                    let views = Vec::from_iter(
                        windows.iter().map(|window| window.on(&buffers[&window.value])),
                    );
                    in_flight.extend(ticket.zip(replay(kernels, &views)?));
                }
                Instruction::Wait(ticket) => {
                    in_flight.remove(ticket).map_or(Ok(()), |pending| pending.wait())?
                }
                Instruction::CheckIds { .. } => {}
            }
            // A collective holds its own buffers.
            values
                .iter()
                .filter(|value| last_uses[value] == index)
                .for_each(|value| drop(buffers.remove(value)));
        }
        in_flight.into_values().try_for_each(|pending| pending.wait())?;
        let buffer = buffers
            .remove(&self.output.value)
            .map_or_else(|| self.buffer(self.output.value, inputs), Ok)?;
        Ok(Tensor::from_view(&self.device, self.output.on(&buffer)))
    }
}
