//! What a run that is short of memory could change. Only what can help is named.

use super::batches::Batches;
use super::layout::Layout;
use crate::Error;
use crate::accel::HostUse;
use crate::console::bytes;

#[derive(Clone, Copy)]
pub(super) struct MemoryAdvice([Option<&'static str>; 3]);

impl MemoryAdvice {
    /// Until there are `batches`, their size is not what takes the memory.
    pub fn new(layout: Layout, host_use: HostUse, batches: Option<&Batches>) -> Self {
        let [(_, replicas), ..] = layout.axes();
        Self([
            batches.filter(|own| own.largest_micro_batch() > 1).map(|_| "lower --micro-batch-size"),
            batches.filter(|own| own.samples.dataset.longest() > 1).map(|_| "lower --seq-len"),
            Some(match replicas {
                1 => more_devices(host_use),
                _ => "shard with --fsdp in place of --dp",
            }),
        ])
    }

    /// Leaves an error that is not of memory as it is.
    pub fn add_to(self, error: Error) -> Error {
        let Error::OutOfMemory { device, requested, in_use } = error else { return error };
        Error::Device(format!(
            "{device} is out of memory: {} more is needed, with {} in use; {}",
            bytes(requested as u64),
            bytes(in_use as u64),
            Vec::from_iter(self.0.into_iter().flatten()).join(", or ")
        ))
    }
}

/// How to get more memory in all. More ranks on one memory would only divide it further.
pub(super) fn more_devices(host_use: HostUse) -> &'static str {
    match host_use {
        HostUse::Nothing => "shard over more GPUs with --fsdp",
        _ => "add machines with --nnodes",
    }
}
