//! Two processes on one GPU, which NCCL allows if it takes them for different machines.

use std::cell::Cell;
use std::fs;
use std::process::{Command, exit};

use gradmesh_comms::ElementType::F32;
use gradmesh_comms::ReduceOp::Sum;
use gradmesh_comms::nvidia::Nccl;
use gradmesh_comms::{Collective, Ring};
use tempfile::{TempDir, tempdir};

use super::gpu::{Buffer, has_gpus, on_gpu};
use super::{OnNccl, shielded, take_gpus};
use crate::conformance::results::{a_world_and_its_groups_give_the_right_values, all_reduce};
use crate::conformance::span;
use crate::failures::assert_lost;
use crate::processes::{folder, join, launch, signal, this_test};

/// Keep the traffic on loopback sockets, whatever network and fabric the machine has.
const LOOPBACK: [(&str, &str); 3] =
    [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_NET", "Socket"), ("NCCL_MNNVL_ENABLE", "0")];

/// Runs `body` in each of two processes with these host ids. Gives the ranks that finished it.
fn in_two_processes(
    hosts: [&str; 2],
    command: fn(&TempDir) -> Command,
    body: impl FnOnce(Ring),
) -> Option<Vec<usize>> {
    if let Some(ring) = join() {
        let finished = folder().unwrap().join(ring.rank().to_string());
        body(ring);
        fs::write(finished, "").unwrap();
        exit(0);
    }
    if !has_gpus(1) {
        return None;
    }
    let (_gpus, folder, started) = (take_gpus(), tempdir().unwrap(), Cell::new(0));
    let next_rank = || {
        let mut command = command(&folder);
        command.envs(LOOPBACK).env("NCCL_HOSTID", hosts[started.replace(started.get() + 1)]);
        command
    };
    assert_eq!(launch(2, next_rank).unwrap(), 0);
    Some((0..2).filter(|rank| folder.path().join(rank.to_string()).exists()).collect())
}

#[test]
fn two_hosts_give_the_right_values() {
    let finished = in_two_processes(["first", "second"], this_test, |ring| {
        on_gpu(0, |stream| {
            let world = Nccl::connect(ring, stream).unwrap();
            a_world_and_its_groups_give_the_right_values::<OnNccl>(&world);
        })
    });
    finished.inspect(|ranks| assert_eq!(*ranks, [0, 1]));
}

#[test]
fn a_killed_host_wakes_the_other_and_is_named() {
    let finished = in_two_processes(["first", "second"], shielded, |ring| {
        on_gpu(0, |stream| {
            let world = Nccl::connect(ring, stream).unwrap();
            assert_eq!(all_reduce(&world, span::<Buffer>(F32, [1.0]), Sum), [2.0]);
            let values = span::<Buffer>(F32, [1.0]);
            let call = (world.rank() == 0).then(|| world.all_reduce(vec![values.clone()], Sum));
            let Some(call) = call else {
                // Long enough for rank 0's kernel to start waiting.
                std::thread::sleep(std::time::Duration::from_millis(300));
                signal(std::process::id() as i32, libc::SIGKILL);
                return;
            };
            let call = call.and_then(|call| call.wait());
            values.buffer.synchronise();
            assert_lost(call.and_then(|()| Collective::<Buffer>::barrier(&world)), 1);
        })
    });
    finished.inspect(|ranks| assert_eq!(*ranks, [0]));
}

#[test]
fn one_host_id_for_both_is_refused() {
    let finished = in_two_processes(["same"; 2], this_test, |ring| {
        let obstacle = on_gpu(0, |stream| Nccl::obstacle(&ring, Some(&stream))).unwrap().unwrap();
        assert!(obstacle.starts_with("ranks 0 and 1 are on the same GPU"), "{obstacle}");
    });
    finished.inspect(|ranks| assert_eq!(*ranks, [0, 1]));
}
