//! The backward pass.
//!
//! Nodes run in the reverse of the order that made them, so a parameter's gradient is complete,
//! and can be sent, as early as possible.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use super::gradients::{Gradients, Waiting};
use super::graph::{BackwardObserver, Edge, Input, Leaf, Node};
use super::{Phase, Scope, no_grad};
use crate::error::ensure;
use crate::tensor::Tensor;
use crate::{Error, Result};

impl Tensor {
    /// Adds the gradient of this one-element tensor to every parameter that it depends on, and
    /// frees what its operations saved.
    pub fn backward(&self) -> Result<()> {
        ensure!(self.numel() == 1, "backward", "{self:?} is not one number; take its sum or mean");
        let seed = self.sibling(self.shape())?;
        seed.write_constant(1.0)?;
        self.backward_with(&seed)
    }

    /// Like [`backward`](Self::backward) for a tensor of any shape, whose own gradient is given.
    pub fn backward_with(&self, gradient: &Self) -> Result<()> {
        ensure!(
            self.requires_grad(),
            "backward",
            "{self:?} depends on no trainable parameter, or was computed under no_grad"
        );
        let fits = gradient.shape() == self.shape() && gradient.device() == self.device();
        ensure!(fits, "backward", "{gradient:?} does not have the shape and device of {self:?}");
        let root = [self.as_input()];
        let mut pass = Pass::discover(&root)?;
        let observers = pass.announce();
        let result = no_grad(|| {
            let _scope = Scope::outside_layers(Phase::Backward).enter();
            observers.iter().try_for_each(|(observer, _)| observer.prepare())?;
            observers.iter().try_for_each(|(observer, marks)| observer.begin(*marks))?;
            pass.run(&root, self, gradient)?;
            observers.iter().try_for_each(|(observer, _)| observer.finish())
        });
        if result.is_err() {
            observers.iter().for_each(|(observer, _)| observer.abandon());
        }
        result
    }
}

#[derive(Default)]
struct Pass {
    nodes: BTreeMap<u64, Rc<Node>>,
    leaves: Vec<Rc<dyn Leaf>>,
    /// How many edges have yet to bring each leaf a gradient.
    edges_left: HashMap<*const (), usize>,
}

fn already_freed(node: &Node) -> Error {
    let problem =
        format!("an earlier backward freed this graph at `{}`; run forward again", node.name);
    Error::invalid("backward", problem)
}

impl Pass {
    fn discover(root: &[Input]) -> Result<Self> {
        let mut pass = Self::default();
        let mut unvisited = Vec::new();
        pass.follow(root, &mut unvisited);
        while let Some(node) = unvisited.pop() {
            let step = node.step.borrow();
            pass.follow(&step.as_ref().ok_or_else(|| already_freed(&node))?.inputs, &mut unvisited);
        }
        Ok(pass)
    }

    fn follow(&mut self, inputs: &[Input], unvisited: &mut Vec<Rc<Node>>) {
        for edge in inputs.iter().filter_map(|input| input.edge.as_ref()) {
            match edge {
                Edge::Node(node) => {
                    if self.nodes.insert(node.sequence, Rc::clone(node)).is_none() {
                        unvisited.push(Rc::clone(node));
                    }
                }
                Edge::Leaf(leaf) => {
                    let edges = self.edges_left.entry(Rc::as_ptr(leaf).cast()).or_default();
                    *edges += 1;
                    if *edges == 1 {
                        self.leaves.push(Rc::clone(leaf));
                    }
                }
            }
        }
    }

    /// Tells the leaves of the pass, and returns its observers with their counts of marks.
    fn announce(&self) -> Vec<(Rc<dyn BackwardObserver>, usize)> {
        let of_marks =
            self.nodes.values().rev().filter_map(|node| Some((node.mark_of.clone()?, 1)));
        let of_leaves = self.leaves.iter().filter_map(|leaf| Some((leaf.expect_gradient()?, 0)));
        let mut observers: Vec<(Rc<dyn BackwardObserver>, usize)> = Vec::new();
        for (observer, marks) in of_marks.chain(of_leaves) {
            match observers.iter_mut().find(|(known, _)| Rc::ptr_eq(known, &observer)) {
                Some((_, total)) => *total += marks,
                None => observers.push((observer, marks)),
            }
        }
        observers
    }

    fn run(&mut self, root: &[Input], output: &Tensor, gradient: &Tensor) -> Result<()> {
        let mut waiting = Waiting::new();
        Gradients::new("backward", output.device(), root, &mut waiting)
            .add(0, || Ok(gradient.clone()))?;
        self.complete_leaves(root)?;
        while let Some((sequence, node)) = self.nodes.pop_last() {
            let _scope = Scope { layer: node.layer, phase: Phase::Backward }.enter();
            let taken = node.step.take().zip(waiting.remove(&sequence));
            let (step, gradient) = taken.ok_or_else(|| already_freed(&node))?;
            let mut gradients =
                Gradients::new(node.name, output.device(), &step.inputs, &mut waiting);
            (step.backward)(gradient, &mut gradients)?;
            gradients.check_all_given()?;
            self.complete_leaves(&step.inputs)?;
        }
        Ok(())
    }

    fn complete_leaves(&mut self, inputs: &[Input]) -> Result<()> {
        for input in inputs {
            if let Some(Edge::Leaf(leaf)) = &input.edge
                && let Some(edges) = self.edges_left.get_mut(&Rc::as_ptr(leaf).cast())
            {
                *edges -= 1;
                if *edges == 0 {
                    leaf.gradient_complete()?;
                }
            }
        }
        Ok(())
    }
}
