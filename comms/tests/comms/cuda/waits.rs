//! A host that waits long for its GPU, while the GPU waits for another rank.

use std::thread::sleep;

use gradmesh_comms::ElementType::F32;
use gradmesh_comms::ReduceOp::Sum;
use gradmesh_comms::device_watch::{DeviceWatch, limit_waits};
use gradmesh_comms::nvidia::Nccl;
use gradmesh_comms::{Cluster, Collective, Error, Result};

use super::gpu::{Buffer, on_gpu};
use super::one_gpu::TwoHosts;
use crate::conformance::span;
use crate::waits::{PAST_THE_LIMIT, start_deadline, with_a_short_time_out};

/// `body` also gets a function that sums, and waits for the GPU as a back end does.
fn run(body: impl FnOnce(&Nccl, &dyn Fn() -> Result<()>)) {
    TwoHosts::with(&[("CUDA_STANDIN_SILENT_LOSS", "1")]).run_in(&with_a_short_time_out(), |ring| {
        start_deadline();
        limit_waits(&Cluster::default(), &ring).unwrap();
        let device = DeviceWatch::new(format!("GPU {}", ring.rank())).unwrap();
        on_gpu(0, |stream| {
            let world = Nccl::connect(ring, stream).unwrap();
            let sum = || {
                let values = span::<Buffer>(F32, [1.0]);
                world.all_reduce(vec![values.clone()], Sum)?.wait()?;
                device.time(|| values.buffer.synchronise());
                Collective::<Buffer>::barrier(&world)
            };
            // A first call would wait on the host.
            sum().unwrap();
            body(&world, &sum);
        });
    });
}

#[test]
fn a_gpu_that_waits_for_a_rank_that_computes_does_not_hang() {
    run(|world, sum| {
        if world.rank() == 1 {
            sleep(PAST_THE_LIMIT);
        }
        sum().unwrap();
    });
}

#[test]
fn a_cycle_through_another_groups_barrier_is_named() {
    run(|world, sum| {
        let other = Collective::<Buffer>::split(world, &[vec![0, 1]]).unwrap();
        let outcome = if world.rank() == 0 { sum() } else { Collective::<Buffer>::barrier(&other) };
        let waits = [
            "rank 0 waits in NCCL's launch 2 on GPU 0",
            "rank 1 waits in barrier as the group's collective 1, for rank 0",
        ];
        assert!(
            matches!(&outcome, Err(Error::Stalled(text)) if waits.iter().all(|wait| text.contains(wait))),
            "{outcome:?}"
        );
    });
}
