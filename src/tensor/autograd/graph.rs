//! The record of how a tensor was computed.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{Gradients, Scope, is_grad_enabled};
use crate::Result;
use crate::accel::DType;
use crate::tensor::{Dims, Tensor};

/// Where a tensor's gradient goes.
#[derive(Clone)]
pub(in crate::tensor) enum Edge {
    Node(Rc<Node>),
    Leaf(Rc<dyn Leaf>),
}

impl Edge {
    pub(in crate::tensor) fn address(&self) -> *const () {
        match self {
            Self::Node(node) => Rc::as_ptr(node).cast(),
            Self::Leaf(leaf) => Rc::as_ptr(leaf).cast(),
        }
    }
}

/// A parameter, as backward sees it.
pub(crate) trait Leaf {
    /// Takes out the f32 gradient that new ones are to be added to.
    fn take_gradient(&self) -> Result<Option<Tensor>>;

    fn put_gradient(&self, gradient: Tensor) -> Result<()>;

    /// The backward pass that is starting will reach it. Returns who else must know of the pass.
    fn expect_gradient(&self) -> Option<Rc<dyn BackwardObserver>>;

    /// The pass has added all that it will.
    fn gradient_complete(&self) -> Result<()>;
}

/// Takes part in each backward pass that reaches its marks or its leaves.
pub(crate) trait BackwardObserver {
    /// Comes before any observer's [`begin`](Self::begin), which may take the stored gradients.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// The pass will cross this many of its marks, the newest first.
    fn begin(&self, marks: usize) -> Result<()>;

    fn cross_mark(&self) -> Result<()>;

    fn finish(&self) -> Result<()>;

    /// The pass failed, and will not finish.
    fn abandon(&self);
}

pub(super) struct Input {
    pub edge: Option<Edge>,
    pub shape: Dims,
    pub dtype: DType,
}

type BackwardFn = Box<dyn FnOnce(Tensor, &mut Gradients) -> Result<()>>;

pub(super) struct Step {
    pub inputs: Vec<Input>,
    pub backward: BackwardFn,
}

pub(in crate::tensor) struct Node {
    /// Larger than that of every node it was computed from.
    pub(super) sequence: u64,
    pub(super) name: &'static str,
    /// The id of the layer that made it.
    pub(super) layer: *const (),
    /// Backward takes it, which frees what it saved.
    pub(super) step: RefCell<Option<Step>>,
    pub(super) mark_of: Option<Rc<dyn BackwardObserver>>,
}

impl Drop for Node {
    /// Unlinks the chain in a loop, since a long one would overflow the stack.
    fn drop(&mut self) {
        let mut steps: Vec<Step> = self.step.take().into_iter().collect();
        while let Some(Step { inputs, backward }) = steps.pop() {
            // It goes first, since a custom one may hold its inputs, and with them the chain.
            drop(backward);
            for input in inputs {
                if let Some(Edge::Node(node)) = input.edge
                    && let Ok(node) = Rc::try_unwrap(node)
                {
                    steps.extend(node.step.take());
                }
            }
        }
    }
}

thread_local! {
    static NODES_MADE: Cell<u64> = const { Cell::new(0) };
}

impl Tensor {
    /// Makes this tensor the result of an operation called `name` on `inputs`, with `backward` as
    /// its gradient. This is how every operation is defined, and how to add one.
    ///
    /// `backward` gets the result's gradient, and must [`add`](Gradients::add) to every input's.
    /// It keeps the tensors that it needs with [`save`](Self::save).
    ///
    /// ```
    /// # use gradmesh::{Result, Tensor, no_grad};
    /// fn softplus(x: &Tensor) -> Result<Tensor> {
    ///     let y = no_grad(|| x.exp()?.affine(1.0, 1.0)?.log())?;
    ///     let saved = x.save();
    ///     Ok(y.with_gradient("softplus", &[x], move |dy, inputs| {
    ///         inputs.add(0, || dy.mul(&saved.get()?.sigmoid()?))
    ///     }))
    /// }
    /// ```
    #[must_use]
    pub fn with_gradient(
        mut self,
        name: &'static str,
        inputs: &[&Self],
        backward: impl FnOnce(Self, &mut Gradients) -> Result<()> + 'static,
    ) -> Self {
        let recorded = is_grad_enabled() && inputs.iter().any(|input| input.requires_grad());
        self.edge = recorded.then(|| node(name, inputs, Box::new(backward), None));
        self
    }

    /// The same tensor, behind a mark that tells `observer` when backward crosses it.
    pub(crate) fn marked(&self, observer: Rc<dyn BackwardObserver>) -> Self {
        let crossed = Rc::clone(&observer);
        let backward: BackwardFn = Box::new(move |gradient, inputs| {
            crossed.cross_mark()?;
            inputs.add(0, || Ok(gradient))
        });
        Self { edge: Some(node("mark", &[self], backward, Some(observer))), ..self.detach() }
    }

    /// The same tensor, requiring a gradient that goes nowhere.
    pub(super) fn with_dead_end(self) -> Self {
        Self { edge: Some(node("input", &[], Box::new(|_, _| Ok(())), None)), ..self }
    }

    /// The same tensor, with its gradient going to `leaf`.
    pub(crate) fn with_leaf(self, leaf: Rc<dyn Leaf>) -> Self {
        Self { edge: Some(Edge::Leaf(leaf)), ..self }
    }

    pub(super) fn as_input(&self) -> Input {
        let dtype = if let Some(Edge::Leaf(_)) = self.edge { DType::F32 } else { self.dtype };
        Input { edge: self.edge.clone(), shape: self.shape().into(), dtype }
    }
}

fn node(
    name: &'static str,
    inputs: &[&Tensor],
    backward: BackwardFn,
    mark_of: Option<Rc<dyn BackwardObserver>>,
) -> Edge {
    let sequence = NODES_MADE.replace(NODES_MADE.get() + 1);
    let step = Step { inputs: inputs.iter().map(|input| input.as_input()).collect(), backward };
    let layer = Scope::current().layer;
    Edge::Node(Rc::new(Node { sequence, name, layer, step: RefCell::new(Some(step)), mark_of }))
}
