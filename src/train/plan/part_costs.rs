//! Divides a traced step among the parts of a model, from which any pipeline's stages are made.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::ops::Add;
use std::rc::Rc;

use crate::accel::tap::{Event, Tap};
use crate::nn::{CallHook, Entry, Layer, Param};
use crate::tensor::{Context, Phase, Scope, is_grad_enabled};
use crate::{Result, Tensor};

/// What one pass takes of a part.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PassCost {
    pub flops: f64,
    pub tp_bytes: f64,
    /// The steps of its tensor-parallel collectives around their ring.
    pub tp_hops: f64,
}

/// One rank's share of some parameters.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weights {
    pub stored_bytes: f64,
    /// Their size in the form that FSDP sends.
    pub gathered_bytes: f64,
    /// The count of elements that train.
    pub trained: f64,
}

/// What the traced step takes of one part, or of several together.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PartCost {
    pub forward: PassCost,
    pub backward: PassCost,
    pub weights: Weights,
    /// The activations that a block keeps for backward.
    pub kept_bytes: f64,
}

/// What passes between a block and the next part.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Boundary {
    pub forward_bytes: f64,
    pub backward_bytes: f64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct PartCosts {
    /// The parameters that are listed before the blocks.
    pub input: PartCost,
    pub blocks: Vec<PartCost>,
    /// The parameters that are listed after the blocks, and all work outside the blocks.
    pub output: PartCost,
    /// The parameters that are counted in both `input` and `output`.
    pub tied: Weights,
    /// What enters each block, and lastly what leaves the last one.
    pub boundaries: Vec<Boundary>,
}

impl Add for PassCost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            flops: self.flops + other.flops,
            tp_bytes: self.tp_bytes + other.tp_bytes,
            tp_hops: self.tp_hops + other.tp_hops,
        }
    }
}

impl Add for Weights {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            stored_bytes: self.stored_bytes + other.stored_bytes,
            gathered_bytes: self.gathered_bytes + other.gathered_bytes,
            trained: self.trained + other.trained,
        }
    }
}

impl Add for PartCost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            forward: self.forward + other.forward,
            backward: self.backward + other.backward,
            weights: self.weights + other.weights,
            kept_bytes: self.kept_bytes + other.kept_bytes,
        }
    }
}

impl Weights {
    fn of(param: &Param) -> Result<Self> {
        let stored = param.stored_value()?;
        Ok(Self {
            stored_bytes: bytes_of(&stored),
            gathered_bytes: bytes_of(&param.value_to_send()?),
            trained: if param.is_trainable() { stored.numel() as f64 } else { 0.0 },
        })
    }
}

fn bytes_of(tensor: &Tensor) -> f64 {
    tensor.numel() as f64 * tensor.dtype().size() as f64
}

/// Listens to a step of models that have their layout, and no pipeline.
pub(super) struct PartRecorder {
    /// The number of the block that each layer is in, by the layer's id.
    block_of_layer: HashMap<*const (), usize>,
    costs: Rc<RefCell<PartCosts>>,
}

impl PartRecorder {
    /// `models` have their blocks under the same names, `block_names`.
    pub fn attach(models: &[Layer], block_names: &[String]) -> Result<Self> {
        let costs = Rc::new(RefCell::new(PartCosts {
            blocks: vec![PartCost::default(); block_names.len()],
            boundaries: vec![Boundary::default(); block_names.len() + 1],
            ..PartCosts::default()
        }));
        let mut recorder = Self { block_of_layer: HashMap::new(), costs };
        for model in models {
            recorder.add_model(model, block_names)?;
        }
        Ok(recorder)
    }

    fn add_model(&mut self, model: &Layer, block_names: &[String]) -> Result<()> {
        let mut entries = Vec::new();
        model.walk("", &mut |name, entry| {
            entries.push(match entry {
                Entry::Param(param) => (name.to_owned(), Entry::Param(param.clone())),
                Entry::Layer(layer) => (name.to_owned(), Entry::Layer(layer.clone())),
            });
        });
        let costs = &mut *self.costs.borrow_mut();
        let (mut blocks_begun, mut input_params) = (0usize, HashSet::new());
        for (name, entry) in entries {
            let begins_block = block_names.get(blocks_begun) == Some(&name);
            blocks_begun += usize::from(begins_block);
            let block = blocks_begun.checked_sub(1).filter(|&block| {
                begins_block || name.starts_with(&format!("{}.", block_names[block]))
            });
            match (entry, block) {
                (Entry::Layer(layer), Some(block)) => {
                    self.block_of_layer.insert(layer.id(), block);
                    if begins_block {
                        let (costs, bytes_before) = (self.costs.clone(), Cell::new(0));
                        layer.add_hook(Rc::new(BlockWatch { block, costs, bytes_before }));
                    }
                }
                (Entry::Layer(_), None) => {}
                (Entry::Param(param), block) => {
                    let weights = Weights::of(&param)?;
                    let part = match block {
                        Some(block) => &mut costs.blocks[block],
                        None if blocks_begun == 0 => {
                            input_params.insert(param.id());
                            &mut costs.input
                        }
                        None => {
                            if input_params.contains(&param.id()) {
                                costs.tied = costs.tied + weights;
                            }
                            &mut costs.output
                        }
                    };
                    part.weights = part.weights + weights;
                }
            }
        }
        Ok(())
    }

    pub fn finish(&self) -> PartCosts {
        self.costs.take()
    }
}

impl Tap for PartRecorder {
    fn note(&self, event: Event) {
        let Event::Began(call) = event else { return };
        let (scope, costs) = (Scope::current(), &mut *self.costs.borrow_mut());
        let part = match self.block_of_layer.get(&scope.layer) {
            Some(&block) => &mut costs.blocks[block],
            None => &mut costs.output,
        };
        let pass = match scope.phase {
            Phase::Forward => &mut part.forward,
            Phase::Backward => &mut part.backward,
            Phase::Update => return,
        };
        pass.flops += call.cost.flops;
        if let Some(traffic) = call.traffic.as_ref().filter(|traffic| traffic.axis == "tp") {
            pass.tp_bytes += traffic.sent_bytes as f64;
            pass.tp_hops += traffic.hops as f64;
        }
    }
}

/// Notes what enters a block, what leaves it, and what it keeps.
struct BlockWatch {
    block: usize,
    costs: Rc<RefCell<PartCosts>>,
    bytes_before: Cell<usize>,
}

impl Boundary {
    fn count<'a>(&mut self, tensors: impl IntoIterator<Item = &'a Tensor>) {
        for tensor in tensors {
            self.forward_bytes += bytes_of(tensor);
            if tensor.requires_grad() {
                self.backward_bytes += bytes_of(tensor);
            }
        }
    }
}

impl CallHook for BlockWatch {
    fn before(self: Rc<Self>, input: Tensor) -> Result<Tensor> {
        self.bytes_before.set(input.device().memory().current_bytes);
        let context = Context::current();
        self.costs.borrow_mut().boundaries[self.block].count(context.inputs().chain([&input]));
        Ok(input)
    }

    fn after(self: Rc<Self>, output: Result<Tensor>) -> Result<Tensor> {
        let (output, costs) = (output?, &mut *self.costs.borrow_mut());
        if is_grad_enabled() {
            let in_use = output.device().memory().current_bytes;
            costs.blocks[self.block].kept_bytes +=
                in_use.saturating_sub(self.bytes_before.get()) as f64;
        }
        if self.block + 1 == costs.blocks.len() {
            costs.boundaries[self.block + 1].count([&output]);
        }
        Ok(output)
    }
}
