//! One named group of ranks.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::panic::Location;
use std::rc::Rc;

use gradmesh_comms::{Collective, ElementType, Pending, ReduceOp, Span};

use super::observed::Observed;
use crate::accel::tap::Event;
use crate::accel::{AnyBuffer, DType, Device};
use crate::error::ensure;
use crate::tensor::chunk_sizes;
use crate::{Result, Tensor};

pub(super) type Group = Rc<dyn Collective<AnyBuffer>>;

/// The ranks that differ from this one only along one dimension of a [`DeviceMesh`](super::DeviceMesh).
///
/// Its collectives are called by all of them, in the same order.
#[derive(Clone)]
pub struct Axis(Rc<Inner>);

struct Inner {
    group: Observed,
    /// The sizes of even cuts by their totals. Many parameters share one, and a large job's are long.
    even_cuts: RefCell<HashMap<usize, Rc<[usize]>>>,
    /// Each rank's number in the whole job.
    members: Vec<usize>,
    /// Whether any two devices of the whole job round differently.
    has_unlike_devices: bool,
}

impl Axis {
    /// All ranks of the job, which all call it. Those of a fake group can be said to be unlike.
    pub(super) fn of_job(device: &Device, group: Group, are_unlike: bool) -> Result<Self> {
        // The host's own mathematics gives a step's rate and a weight's first value.
        let (processor, system) = (std::env::consts::ARCH, std::env::consts::OS);
        let local_arithmetic =
            format!("{} on {processor}, {system}", device.kernels().arithmetic());
        let has_unlike_devices = group
            .exchange(local_arithmetic.as_bytes())?
            .iter()
            .any(|other| other != local_arithmetic.as_bytes());
        let members = (0..group.size()).collect();
        let group = Observed { axis: "world".into(), device: device.clone(), group };
        let has_unlike_devices = has_unlike_devices || are_unlike;
        Ok(Self(Rc::new(Inner {
            group,
            even_cuts: RefCell::default(),
            members,
            has_unlike_devices,
        })))
    }

    /// Another axis of the same job.
    pub(super) fn sibling(&self, name: &str, group: Group, members: Vec<usize>) -> Self {
        let group = Observed { axis: name.into(), device: self.device().clone(), group };
        Self(Rc::new(Inner { group, even_cuts: RefCell::default(), members, ..*self.0 }))
    }

    pub(crate) fn has_unlike_devices(&self) -> bool {
        self.0.has_unlike_devices
    }

    /// The length of each rank's piece of `len`.
    pub(super) fn even_sizes(&self, len: usize) -> Rc<[usize]> {
        let mut known = self.0.even_cuts.borrow_mut();
        Rc::clone(known.entry(len).or_insert_with(|| chunk_sizes(len, self.size()).into()))
    }

    /// What this rank has sent along all axes, if the transport counts that.
    pub(crate) fn bytes_sent(&self) -> Option<u64> {
        self.group().bytes_sent()
    }

    pub(super) fn is_nccl(&self) -> bool {
        self.group().transport() == "nccl"
    }

    pub(super) fn address(&self) -> *const () {
        Rc::as_ptr(&self.0).cast()
    }

    /// Its name in the mesh.
    pub fn name(&self) -> &str {
        &self.0.group.axis
    }

    /// This rank's place along it, from 0.
    pub fn rank(&self) -> usize {
        self.group().rank()
    }

    /// The count of ranks along it.
    pub fn size(&self) -> usize {
        self.group().size()
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        Ok(self.group().barrier()?)
    }

    /// Gives every rank each rank's `message`, in rank order.
    #[track_caller]
    pub fn exchange(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.device().note(Event::Break("ranks exchange host data", Location::caller()));
        Ok(self.group().exchange(message)?)
    }

    /// The reduction of every rank's `tensor`, which is detached. For a sum with a gradient,
    /// redistribute a [`Partial`](super::Placement::Partial) tensor.
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let result = self.plain_copy("all_reduce", tensor)?;
        self.group().all_reduce(vec![self.span(&result)?], op)?.wait()?;
        let is_extreme = matches!(op, ReduceOp::Max | ReduceOp::Min) && tensor.dtype().is_float();
        if is_extreme && self.is_nccl() {
            return self.with_nans_of(tensor, &result);
        }
        Ok(result)
    }

    /// `result`, with NaN where any rank's `tensor` has one. NCCL's extremes pass over those.
    fn with_nans_of(&self, tensor: &Tensor, result: &Tensor) -> Result<Tensor> {
        let are_numbers = tensor.equal(tensor)?.into_exclusive()?;
        self.group().all_reduce(vec![self.span(&are_numbers)?], ReduceOp::Min)?.wait()?;
        let nan = Tensor::full(self.device(), f32::NAN, &[])?.to_dtype(result.dtype())?;
        result.select(&are_numbers, &nan)
    }

    /// The `tensor` of rank `root`. Every rank passes a detached one of that shape.
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        let result = self.plain_copy("broadcast", tensor)?;
        self.group().broadcast(vec![self.span(&result)?], root)?.wait()?;
        Ok(result)
    }

    /// Sends a contiguous tensor to the rank `to`, which calls [`receive`](Self::receive).
    pub(crate) fn send(&self, tensor: &Tensor, to: usize) -> Result<()> {
        Ok(self.start_send(std::slice::from_ref(tensor), to)?.wait()?)
    }

    /// Overwrites a new contiguous tensor with what the rank `from` sends.
    pub(crate) fn receive(&self, tensor: &Tensor, from: usize) -> Result<()> {
        Ok(self.start_receive(std::slice::from_ref(tensor), from)?.wait()?)
    }

    /// Starts to [`send`](Self::send) several tensors as one message.
    pub(crate) fn start_send(&self, tensors: &[Tensor], to: usize) -> Result<Pending> {
        Ok(self.group().send(self.spans(tensors)?, to)?)
    }

    pub(crate) fn start_receive(&self, tensors: &[Tensor], from: usize) -> Result<Pending> {
        Ok(self.group().receive(self.spans(tensors)?, from)?)
    }

    fn spans(&self, tensors: &[Tensor]) -> Result<Vec<Span<AnyBuffer>>> {
        tensors.iter().map(|tensor| self.span(tensor)).collect()
    }

    fn plain_copy(&self, operation: &'static str, tensor: &Tensor) -> Result<Tensor> {
        ensure!(!tensor.requires_grad(), operation, "it has no gradient; detach {tensor:?} first");
        tensor.copied()
    }

    /// The number in the whole job of its rank `rank`.
    pub(super) fn member(&self, rank: usize) -> usize {
        self.0.members[rank]
    }

    /// Two axes can be combined only if they meet in this rank alone, as those of a grid do.
    pub(super) fn check_crosses(&self, operation: &'static str, other: &Self) -> Result<()> {
        let common = self.0.members.iter().filter(|rank| other.0.members.contains(rank));
        ensure!(
            common.count() <= 1,
            operation,
            "the axes {} and {} run along the same ranks; use two different axes of the mesh",
            self.name(),
            other.name()
        );
        Ok(())
    }

    pub(super) fn group(&self) -> &dyn Collective<AnyBuffer> {
        &self.0.group
    }

    pub(super) fn shared_group(&self) -> Group {
        Rc::clone(&self.0.group.group)
    }

    pub(super) fn device(&self) -> &Device {
        &self.0.group.device
    }

    /// The elements of a contiguous tensor.
    pub(super) fn span(&self, tensor: &Tensor) -> Result<Span<AnyBuffer>> {
        let at_home = tensor.device() == self.device();
        ensure!(at_home, "collective", "{tensor:?} is not on the mesh's device");
        let (view, len) = (tensor.view(), tensor.numel());
        debug_assert!(view.is_contiguous());
        let element = match view.dtype {
            DType::F32 => ElementType::F32,
            DType::BF16 => ElementType::BF16,
            DType::U32 => ElementType::U32,
        };
        let offset = if len == 0 { 0 } else { view.offset };
        Ok(Span { buffer: Rc::clone(view.buffer), element, offset, len })
    }
}

impl PartialEq for Axis {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Axis({}, rank {} of {})", self.name(), self.rank(), self.size())
    }
}
