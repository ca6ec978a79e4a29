//! How NCCL is used, which only its stand-in can tell.

use std::env;

use gradmesh_comms::ElementType::F32;
use gradmesh_comms::ReduceOp::Sum;
use gradmesh_comms::nvidia::Nccl;
use gradmesh_comms::{Collective, Sharded};

use super::OnNccl;
use super::gpu::{Buffer, counted, on_gpu, on_stand_ins, skip};
use super::one_gpu::{TwoHosts, settings_file};
use crate::conformance::results::all_reduce;
use crate::conformance::{Transport, read, span};

fn can_count() -> bool {
    if !on_stand_ins() {
        skip("it reads the counters of the stand-in for NCCL");
    }
    on_stand_ins()
}

fn split(group: &Nccl, groups: &[Vec<usize>]) -> Nccl {
    Collective::<Buffer>::split(group, groups).unwrap()
}

#[test]
fn a_group_of_one_rank_needs_no_nccl() {
    if !can_count() {
        return;
    }
    OnNccl::run(2, |world| {
        let uses = || [c"communicators", c"urgent_launches", c"plain_launches"].map(counted);
        let before = uses();
        let alone = split(&world, &[vec![0], vec![1]]);
        let (whole, shard) = (span::<Buffer>(F32, [0.0; 2]), span(F32, [3.0, 4.0]));
        let array = Sharded { whole: whole.clone(), shard, counts: vec![2] };
        alone.all_gather(vec![array]).unwrap().wait().unwrap();
        assert_eq!(all_reduce(&alone, whole, Sum), [3.0, 4.0]);
        assert_eq!(uses(), before);
    });
}

/// The stand-in fails a job whose communicators run with no order between them.
#[test]
fn every_version_gets_ordered_urgent_launches_and_a_clean_end() {
    const MAY_OVERLAP: (&str, &str) = ("GRADMESH_TEST_MAY_OVERLAP", "1");
    const IMPLICIT: &str = "NCCL_LAUNCH_ORDER_IMPLICIT";
    let version = |code| ("CUDA_STANDIN_NCCL_VERSION", code);
    let (file, _folder) = settings_file(&format!("{IMPLICIT}=0"));
    let settings: [&[_]; 6] = [
        &[version("21903"), (IMPLICIT, "1")],
        &[version("22707")],
        &[version("22707"), (IMPLICIT, "1"), MAY_OVERLAP],
        &[version("23207"), MAY_OVERLAP],
        &[version("23207"), (IMPLICIT, "0")],
        &[version("23207"), ("NCCL_CONF_FILE", &file)],
    ];
    if !can_count() {
        return;
    }
    for variables in settings {
        TwoHosts::with(variables).run(|ring| {
            on_gpu(0, |stream| {
                let world = Nccl::connect(ring, stream).unwrap();
                sum_in_two_groups_at_once(&world);
                assert_eq!(counted(c"changes_of_stream") > 0, env::var_os(MAY_OVERLAP.0).is_some());
                assert_eq!([c"urgent_launches", c"plain_launches"].map(counted), [20, 0]);
                drop(world);
                assert_eq!([c"clean_ends", c"aborts"].map(counted), [2, 0]);
            })
        });
    }
}

fn sum_in_two_groups_at_once(world: &Nccl) {
    let other = split(world, &[vec![1, 0]]);
    for _ in 0..10 {
        let calls = [world, &other].map(|group| {
            let values = span::<Buffer>(F32, [1.0]);
            (group.all_reduce(vec![values.clone()], Sum).unwrap(), values)
        });
        for (pending, values) in calls.into_iter().rev() {
            pending.wait().unwrap();
            assert_eq!(read(&values), [2.0]);
        }
    }
}
