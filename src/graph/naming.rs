//! Gives a capture's views the names and shapes that a reader knows them by.

use std::collections::HashMap;

use super::values::{Origin, Value, Window};
use super::{Operand, Operation};
use crate::accel::cost::Kind;
use crate::accel::is_contiguous;
use crate::accel::tap::Usage;
use crate::nn::{Entry, Layer};

/// An operation whose operands have no names yet.
pub(super) struct Recorded {
    pub operation: Operation,
    pub kind: Kind,
    pub operands: Vec<(Window, Usage)>,
}

/// By each layer's id, the first of its names.
pub(super) fn module_names(model: &Layer) -> HashMap<*const (), String> {
    let mut names = HashMap::new();
    model.walk("", &mut |name, entry| {
        if let Entry::Layer(layer) = entry {
            names.entry(layer.id()).or_insert_with(|| name.to_owned());
        }
    });
    names
}

pub(super) struct Names<'a> {
    values: &'a [Value],
    /// Each with whether it is a weight.
    names: HashMap<usize, (String, bool)>,
    /// The shape of each whole value, in the order of its memory, as far as any kernel shows it.
    shapes: HashMap<usize, Vec<usize>>,
    numbered: usize,
}

fn numel(shape: &[usize]) -> usize {
    shape.iter().product()
}

impl<'a> Names<'a> {
    pub fn new(values: &'a [Value], calls: &[Recorded]) -> Self {
        let mut shapes: HashMap<usize, Vec<usize>> = HashMap::new();
        for call in calls {
            for (window, _) in &call.operands {
                let is_plain = is_contiguous(&window.shape, &window.strides);
                let dims = window.strides.iter().zip(&window.shape);
                let mut dims = Vec::from_iter(
                    dims.filter(|(step, size)| is_plain || **step > 0 && **size > 1),
                );
                dims.sort_by_key(|(step, _)| std::cmp::Reverse(**step));
                let shape =
                    without_batch(call.kind, dims.into_iter().map(|(_, &size)| size).collect());
                let known = shapes.entry(window.value).or_insert_with(|| shape.clone());
                // A collective sees any tensor as flat.
                if numel(&shape) > numel(known) || numel(&shape) == numel(known) && known.len() == 1
                {
                    *known = shape;
                }
            }
        }
        for (number, value) in values.iter().enumerate() {
            if let Origin::Parameter(_, param, storage) = &value.origin {
                shapes.insert(number, storage.shape(&param.region()).to_vec());
            }
        }
        Self { values, names: HashMap::new(), shapes, numbered: 0 }
    }

    fn name(&mut self, value: usize) -> (String, bool) {
        let name = self.names.entry(value).or_insert_with(|| match &self.values[value].origin {
            Origin::Parameter(name, ..) => (name.clone(), true),
            Origin::Input(index) => (format!("input{index}"), false),
            Origin::Made(_) | Origin::Earlier(_) => {
                self.numbered += 1;
                (format!("t{}", self.numbered), false)
            }
        });
        name.clone()
    }

    pub fn operand(&mut self, Window { value, dtype, offset, shape, strides }: &Window) -> Operand {
        let (mut name, is_weight) = self.name(*value);
        let span: usize =
            shape.iter().zip(strides).map(|(size, step)| size.saturating_sub(1) * step).sum();
        let whole = self.shapes.get(value).map_or(0, |shape| numel(shape));
        if numel(shape) > 0 && (*offset > 0 || span + 1 < whole) {
            name += &format!("[{offset}:{}]", offset + span + 1);
        }
        if let ([.., rows, columns], [.., 1, step]) = (&shape[..], &strides[..])
            && *rows > 1
            && *columns > 1
            && step >= rows
            && !is_contiguous(shape, strides)
        {
            name += ".T";
        }
        let placement = self.values[*value].placement.clone();
        Operand { name, dtype: *dtype, shape: shape.clone(), placement, value: *value, is_weight }
    }

    pub fn operation(&mut self, Recorded { mut operation, kind, operands }: Recorded) -> Operation {
        match &operands[..] {
            _ if kind == Kind::Conversion => {
                let (sources, results) = operands.split_at(operands.len() / 2);
                for ((from, _), (to, _)) in sources.iter().zip(results) {
                    if from.dtype != to.dtype {
                        self.name_after(to, from, &to.dtype.to_string());
                    }
                }
            }
            _ if operation.name == "all_gather" => {
                operands
                    .as_chunks()
                    .0
                    .iter()
                    .for_each(|[(to, _), (from, _)]| self.name_after(to, from, "full"));
            }
            _ => {}
        }
        let is_flat = operation.axis.is_some() || operation.name == "wait";
        for wanted in [Usage::Read, Usage::Write] {
            for (window, _) in
                operands.iter().filter(|(_, usage)| [wanted, Usage::Update].contains(usage))
            {
                let mut operand = self.operand(window);
                let whole = self
                    .shapes
                    .get(&window.value)
                    .filter(|shape| is_flat && numel(shape) == numel(&window.shape));
                operand.shape =
                    whole.cloned().unwrap_or_else(|| without_batch(kind, operand.shape));
                if wanted == Usage::Read { &mut operation.inputs } else { &mut operation.outputs }
                    .push(operand);
            }
        }
        operation
    }

    /// Calls what is made of a weight alone by that weight's name.
    fn name_after(&mut self, made: &Window, source: &Window, ending: &str) {
        if let (name, true) = self.name(source.value) {
            self.names.entry(made.value).or_insert((format!("{name}.{ending}"), true));
        }
    }
}

/// The kernel takes a plain product as a batch of one.
fn without_batch(kind: Kind, mut shape: Vec<usize>) -> Vec<usize> {
    if let (Kind::BatchedProduct, [1, _, _]) = (kind, &shape[..]) {
        shape.remove(0);
    }
    shape
}
