//! A forward pass or a whole step, captured as a list of operations.
//!
//! ```
//! use gradmesh::graph::Graph;
//! use gradmesh::nn::Linear;
//! use gradmesh::{Device, Tensor, accel::Cpu};
//!
//! let device = Device::new(Cpu::new()?);
//! let (model, x) = (Linear::new(&device, 4, 2), Tensor::randn(&device, 0, &[3, 4])?);
//! let graph = Graph::of_forward(&model, &[&x], |inputs| model.forward(&inputs[0])?.relu())?;
//! assert!(graph.to_code().contains("matmul(input0, weight.T)"));
//!
//! let other = Tensor::randn(&device, 1, &[3, 4])?;
//! assert_eq!(graph.run(&[&other])?.to_vec()?, model.forward(&other)?.relu()?.to_vec()?);
//! # Ok::<(), gradmesh::Error>(())
//! ```
//!
//! On a [`DeviceMesh::traced`](crate::parallel::DeviceMesh::traced), one process captures any rank
//! of a job of any size, with no memory for its tensors.

mod capture;
mod dot;
mod folding;
mod naming;
mod picture;
mod replay;
mod svg;
mod text;
pub(crate) mod timeline;
mod values;

use std::fmt;
use std::panic::Location;
pub(crate) use svg::escaped;

use crate::DType;
pub use crate::tensor::Phase;

/// The kernels and collectives of one rank, in the order that it started them.
pub struct Graph {
    inputs: Vec<Operand>,
    operations: Vec<Operation>,
    output: Option<Operand>,
    breaks: Vec<Break>,
    /// Only a forward pass on a real device has one.
    program: Option<replay::Program>,
}

/// A kernel, a collective, or the `wait` for one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Operation {
    /// The method of [`Accelerator`](crate::accel::Accelerator) or
    /// [`Collective`](crate::comms::Collective).
    pub name: &'static str,
    /// Its other arguments, for people.
    pub settings: String,
    /// The dotted name of the innermost layer that it is part of. That of the model is empty.
    pub module: String,
    /// Its part of the step.
    pub phase: Phase,
    /// The count of a trainer's passes that had begun. A pipeline runs several of one phase in a row.
    pass: usize,
    /// What it reads.
    pub inputs: Vec<Operand>,
    /// What it writes. One that it adds to is an input too.
    pub outputs: Vec<Operand>,
    /// For a collective, its mesh axis.
    pub axis: Option<String>,
    /// For a collective, what this rank sends on a ring.
    pub sent_bytes: u64,
    /// The multiplications and additions of its matrix products.
    pub flops: f64,
}

/// A tensor, or a view of one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Operand {
    /// A parameter's name, or a number such as `t7`. A transposed view ends in `.T`, and a part in
    /// the range of its elements.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its shape on this rank.
    pub shape: Vec<usize>,
    /// Such as `tp: Shard(0)`. It is empty if that is not known, or if every axis replicates it.
    pub placement: String,
    /// The same for all views of one buffer.
    value: usize,
    /// It is a parameter, or made of one alone.
    is_weight: bool,
}

/// Something that happened during a capture and that a graph cannot repeat.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Break {
    /// What happened.
    pub reason: &'static str,
    /// Where in the source.
    pub location: &'static Location<'static>,
    /// The count of operations before it.
    pub position: usize,
}

impl Graph {
    /// In order.
    pub fn operations(&self) -> &[Operation] {
        &self.operations
    }

    /// In order.
    pub fn breaks(&self) -> &[Break] {
        &self.breaks
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} operations, {} breaks)", self.operations.len(), self.breaks.len())
    }
}

impl fmt::Display for Break {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "graph break at {}: {}", self.location, self.reason)
    }
}
