//! What a run that is short of memory could change. Only what can help is named.

use super::layout::Layout;
use crate::Error;
use crate::accel::HostUse;
use crate::units::bytes;

#[derive(Clone, Copy)]
pub(super) struct MemoryAdvice {
    smaller_batches: Option<&'static str>,
    shorter_samples: Option<&'static str>,
    other_stages: Option<&'static str>,
    more_memory: &'static str,
}

impl MemoryAdvice {
    /// Until there are batches, their size is not what takes the memory.
    pub fn new(layout: &Layout, host_use: HostUse) -> Self {
        let more_memory = if layout.dp == 1 {
            more_memory(host_use)
        } else {
            "shard with --fsdp in place of --dp"
        };
        let other_stages = match (layout.pp, layout.extra_in_flight) {
            (1, _) => None,
            (_, 0) => Some("give this stage fewer layers with --stages"),
            _ => Some("lower --extra-in-flight, or give this stage fewer layers with --stages"),
        };
        Self { smaller_batches: None, shorter_samples: None, other_stages, more_memory }
    }

    pub fn with_batches(self, micro_batch_size: usize, seq_len: Option<usize>) -> Self {
        Self {
            smaller_batches: (micro_batch_size > 1).then_some("lower --micro-batch-size"),
            shorter_samples: (seq_len > Some(1)).then_some("lower --seq-len"),
            ..self
        }
    }

    /// Leaves an error that is not of memory as it is.
    pub fn add_to(self, error: Error) -> Error {
        let Error::OutOfMemory { device, requested, in_use } = error else { return error };
        let fixes =
            [self.smaller_batches, self.shorter_samples, self.other_stages, Some(self.more_memory)];
        Error::Device(format!(
            "{device} is out of memory: {} more is needed, with {} in use; {}",
            bytes(requested as u64),
            bytes(in_use as u64),
            Vec::from_iter(fixes.into_iter().flatten()).join(", or ")
        ))
    }
}

/// How to get more memory in all. More ranks on one memory would only divide it further.
pub(super) fn more_memory(host_use: HostUse) -> &'static str {
    more_memory_given(host_use, HostUse::is_memory_capped())
}

fn more_memory_given(host_use: HostUse, is_capped: bool) -> &'static str {
    match host_use {
        HostUse::Nothing => "shard over more GPUs with --fsdp or --pp",
        _ if is_capped => {
            "raise the memory limit of this container or job, or add machines with --nnodes"
        }
        _ => "add machines with --nnodes",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroups_limit_is_named_first_and_only_where_it_binds() {
        let cpu = HostUse::CoresAndMemory { threads: 1 };
        let capped = more_memory_given(cpu, true);
        assert!(capped.starts_with("raise the memory limit") && capped.ends_with("--nnodes"));
        assert_eq!(more_memory_given(cpu, false), "add machines with --nnodes");
        assert_eq!(
            more_memory_given(HostUse::Nothing, true),
            "shard over more GPUs with --fsdp or --pp"
        );
    }
}
