//! Turns a call into NCCL's operations.

use std::ffi::c_int;

use super::api::{Address, Collectives};
use super::device::Device;
use crate::nvidia::CudaMemory;
use crate::nvidia::stream::Handle;
use crate::ring::announce::Kind;
use crate::{ElementType, Error, ReduceOp, Result, Sharded, Span};

/// Ranks and reductions are in NCCL's numbers.
#[derive(Clone, Copy)]
enum Function {
    AllReduce { op: c_int },
    AllGather,
    ReduceScatter { op: c_int },
    Broadcast { root: c_int },
    Reduce { op: c_int, root: c_int },
    Send { to: c_int },
    Receive { from: c_int },
}

/// One call of an NCCL function. Only a greeting's count is zero.
pub(super) struct Operation {
    function: Function,
    source: Address,
    target: Address,
    count: usize,
    element: ElementType,
}

impl Operation {
    /// The other rank of a send or a receive.
    pub fn peer(&self) -> Option<c_int> {
        match self.function {
            Function::Send { to: peer } | Function::Receive { from: peer } => Some(peer),
            _ => None,
        }
    }

    /// A send to `peer` and a receive from it, of nothing. NCCL drops an empty collective, but
    /// connects for these as for any others.
    pub fn greetings(peer: c_int) -> [Self; 2] {
        let element = ElementType::U32;
        [Function::Send { to: peer }, Function::Receive { from: peer }].map(|function| Self {
            function,
            source: 0,
            target: 0,
            count: 0,
            element,
        })
    }

    /// Whether the order of two sends or receives matters to their memory.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let end = |operation: &Self| operation.source + bytes(operation.element, operation.count);
        let writes = |operation: &Self| matches!(operation.function, Function::Receive { .. });
        (writes(self) || writes(other)) && self.source < end(other) && other.source < end(self)
    }

    /// Does it for a group of one rank, whose every result is its own input.
    ///
    /// # Safety
    ///
    /// The memory is alive, and only the compute stream uses it.
    pub unsafe fn run_alone(&self, device: &Device) -> Result<()> {
        if self.source == self.target {
            return Ok(());
        }
        // SAFETY: the addresses and the count lie within the buffers, and the caller has the rest.
        unsafe { device.copy(self.source, self.target, self.count * self.element.size()) }
    }

    /// # Safety
    ///
    /// The communicator and the stream are alive, and so is the memory until the stream has run this.
    pub unsafe fn enqueue(&self, nccl: &Collectives, comm: Handle, stream: Handle) -> c_int {
        let Self { source, target, count, .. } = *self;
        let element = match self.element {
            ElementType::U32 => 3,
            ElementType::F32 => 7,
            ElementType::BF16 => 9,
        };
        // SAFETY: the addresses and counts lie within the buffers, and the caller has the rest.
        unsafe {
            match self.function {
                Function::AllReduce { op } => {
                    (nccl.ncclAllReduce)(source, target, count, element, op, comm, stream)
                }
                Function::AllGather => {
                    (nccl.ncclAllGather)(source, target, count, element, comm, stream)
                }
                Function::ReduceScatter { op } => {
                    (nccl.ncclReduceScatter)(source, target, count, element, op, comm, stream)
                }
                Function::Broadcast { root } => {
                    (nccl.ncclBroadcast)(source, target, count, element, root, comm, stream)
                }
                Function::Reduce { op, root } => {
                    (nccl.ncclReduce)(source, target, count, element, op, root, comm, stream)
                }
                Function::Send { to } => (nccl.ncclSend)(source, count, element, to, comm, stream),
                Function::Receive { from } => {
                    (nccl.ncclRecv)(target, count, element, from, comm, stream)
                }
            }
        }
    }
}

/// The operations of a call that works in place.
pub(super) fn spans<B: CudaMemory>(
    kind: Kind,
    spans: &[Span<B>],
    size: usize,
) -> Result<Vec<Operation>> {
    let function = match kind {
        Kind::AllReduce(op) => Function::AllReduce { op: reduction(op, size) },
        Kind::Broadcast { root } => Function::Broadcast { root: root as c_int },
        Kind::Send { to } => Function::Send { to: to as c_int },
        Kind::Receive { from } => Function::Receive { from: from as c_int },
        _ => unreachable!("{kind:?} takes no spans"),
    };
    let operation = |span: &Span<B>| {
        let source = start(span)?;
        Ok(Operation { function, source, target: source, count: span.len, element: span.element })
    };
    spans.iter().filter(|span| span.len > 0).map(operation).collect()
}

/// The operations of an all-gather or a reduce-scatter. NCCL's own take only equal pieces, so each
/// of unequal ones is broadcast from its rank, or reduced to it.
pub(super) fn sharded<B: CudaMemory>(
    kind: Kind,
    arrays: &[Sharded<B>],
    rank: usize,
    size: usize,
) -> Result<Vec<Operation>> {
    let op = match kind {
        Kind::ReduceScatter(op) => Some(reduction(op, size)),
        _ => None,
    };
    let mut operations = Vec::new();
    for Sharded { whole, shard, counts } in arrays {
        let (element, mut piece, shard) = (whole.element, start(whole)?, start(shard)?);
        let mut add = |(function, source, target), count| {
            if count > 0 {
                operations.push(Operation { function, source, target, count, element });
            }
        };
        if counts.iter().all(|&count| count == counts[0]) {
            let native = match op {
                Some(op) => (Function::ReduceScatter { op }, piece, shard),
                None => (Function::AllGather, shard, piece),
            };
            add(native, counts[0]);
            continue;
        }
        for (owner, &count) in counts.iter().enumerate() {
            // Only the root uses its shard. The others need some address in its place.
            let (root, local_shard) = (owner as c_int, if owner == rank { shard } else { piece });
            let rooted = match op {
                Some(op) => (Function::Reduce { op, root }, piece, local_shard),
                None => (Function::Broadcast { root }, local_shard, piece),
            };
            add(rooted, count);
            piece += bytes(element, count);
        }
    }
    Ok(operations)
}

fn reduction(op: ReduceOp, size: usize) -> c_int {
    match op {
        ReduceOp::Sum => 0,
        // One rank's mean needs no kernel.
        ReduceOp::Mean if size == 1 => 0,
        ReduceOp::Max => 2,
        ReduceOp::Min => 3,
        ReduceOp::Mean => 4,
    }
}

fn bytes(element: ElementType, count: usize) -> u64 {
    (count * element.size()) as u64
}

/// The address of the span's first element, if all of them are in its buffer.
fn start<B: CudaMemory>(span: &Span<B>) -> Result<Address> {
    let (bytes, buffer) = (span.bytes()?, span.buffer.addresses());
    let held = buffer.end.saturating_sub(buffer.start);
    if !bytes.is_empty() && bytes.end as u64 > held {
        return Err(Error::InvalidCall(format!(
            "a buffer of {held} bytes has no {} elements of {:?} from element {}",
            span.len, span.element, span.offset
        )));
    }
    Ok(buffer.start.wrapping_add(bytes.start as u64))
}
