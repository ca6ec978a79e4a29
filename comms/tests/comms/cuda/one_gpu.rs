//! Two processes on one GPU, which NCCL allows if it takes them for different machines.

use std::cell::Cell;
use std::fs;
use std::process::{Command, exit};
use std::thread::sleep;
use std::time::Duration;

use gradmesh_comms::ElementType::F32;
use gradmesh_comms::ReduceOp::Sum;
use gradmesh_comms::nvidia::Nccl;
use gradmesh_comms::{Cluster, Collective, Error, Result, Ring, Span};
use tempfile::{TempDir, tempdir};

use super::gpu::{Buffer, counted, has_gpus, on_gpu, on_stand_ins};
use super::{OnNccl, shielded, take_gpus};
use crate::conformance::results::{a_world_and_its_groups_give_the_right_values, all_reduce};
use crate::conformance::{read, span};
use crate::failures::assert_lost;
use crate::processes::{folder, join, signal, this_test};

/// Keep the traffic on loopback sockets, whatever network and fabric the machine has.
const LOOPBACK: [(&str, &str); 3] =
    [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_NET", "Socket"), ("NCCL_MNNVL_ENABLE", "0")];

/// NCCL does not always report a lost peer, and never a deadlock.
const SILENT: (&str, &str) = ("CUDA_STANDIN_SILENT_LOSS", "1");

/// The running test as two processes.
pub struct TwoHosts<'a> {
    command: fn(&TempDir) -> Command,
    /// Those that must reach the end of the test.
    survivors: &'a [usize],
    variables: &'a [(&'a str, &'a str)],
}

impl<'a> TwoHosts<'a> {
    pub fn with(variables: &'a [(&'a str, &'a str)]) -> Self {
        Self { command: this_test, survivors: &[0, 1], variables }
    }

    fn of_which_the_second_dies() -> Self {
        Self { command: shielded, survivors: &[0], variables: &[SILENT] }
    }

    pub fn run(&self, body: impl FnOnce(Ring)) {
        self.run_in(&Cluster::default(), body);
    }

    pub fn run_in(&self, cluster: &Cluster, body: impl FnOnce(Ring)) {
        if let Some(ring) = join() {
            let finished = folder().unwrap().join(ring.rank().to_string());
            body(ring);
            fs::write(finished, "").unwrap();
            exit(0);
        }
        if !has_gpus(1) {
            return;
        }
        let (_gpus, folder, started) = (take_gpus(), tempdir().unwrap(), Cell::new(0));
        let next_rank = || {
            let mut command = (self.command)(&folder);
            let host = format!("host{}", started.replace(started.get() + 1));
            command.env("NCCL_HOSTID", host).envs(LOOPBACK).envs(self.variables.iter().copied());
            command
        };
        assert_eq!(cluster.launch(2, next_rank).unwrap(), 0);
        let has_finished = |rank: &usize| folder.path().join(rank.to_string()).exists();
        assert_eq!(Vec::from_iter((0..2).filter(has_finished)), self.survivors);
    }

    fn run_on_nccl(&self, body: impl FnOnce(Nccl)) {
        self.run(|ring| on_gpu(0, |stream| body(Nccl::connect(ring, stream).unwrap())));
    }
}

fn ones(len: usize) -> Span<Buffer> {
    span(F32, vec![1.0; len])
}

/// Sums, waits for the GPU, and then asks whether the result is good.
fn checked_sum(group: &Nccl) -> Result<()> {
    let values = ones(1);
    group.all_reduce(vec![values.clone()], Sum)?.wait()?;
    values.buffer.synchronise();
    Collective::<Buffer>::barrier(group)
}

/// Once the other rank has had time to start waiting.
fn die() {
    sleep(Duration::from_millis(300));
    signal(std::process::id() as i32, libc::SIGKILL);
}

#[test]
fn two_hosts_give_the_right_values() {
    TwoHosts::with(&[])
        .run_on_nccl(|world| a_world_and_its_groups_give_the_right_values::<OnNccl>(&world));
}

#[test]
fn a_killed_host_wakes_the_other_and_is_named() {
    TwoHosts::of_which_the_second_dies().run_on_nccl(|world| {
        assert_eq!(all_reduce(&world, ones(1), Sum), [2.0]);
        if world.rank() == 0 { assert_lost(checked_sum(&world), 1) } else { die() }
    });
}

#[test]
fn a_host_killed_before_its_first_call_is_named() {
    TwoHosts::of_which_the_second_dies().run_on_nccl(|world| {
        if world.rank() == 0 { assert_lost(checked_sum(&world), 1) } else { die() }
    });
}

#[test]
fn a_host_killed_while_nccl_starts_is_named() {
    TwoHosts::of_which_the_second_dies().run(|ring| {
        on_gpu(0, |stream| {
            if ring.rank() == 1 {
                // All that `connect` does on the ring before it calls NCCL.
                type Host = crate::buffer::Buffer;
                assert_eq!(Nccl::obstacle(&ring, Some(&stream)).unwrap(), None);
                let group = Collective::<Host>::split(&ring, &[vec![0, 1]]).unwrap();
                Collective::<Host>::exchange(&group, &[0; 128]).unwrap();
                return die();
            }
            assert_lost(Nccl::connect(ring, stream).map(drop), 1);
            assert!(!on_stand_ins() || counted(c"aborts") == 1);
        })
    });
}

fn assert_deadlock(outcome: Result<()>) {
    let is_named = |text: &str| text.starts_with("ranks [0, 1] each wait for a call");
    assert!(matches!(&outcome, Err(Error::Mismatch(text)) if is_named(text)), "{outcome:?}");
}

#[test]
fn groups_in_different_orders_are_an_error() {
    TwoHosts::with(&[]).run_on_nccl(|world| {
        let other = Collective::<Buffer>::split(&world, &[vec![1, 0]]).unwrap();
        assert_deadlock(checked_sum([&world, &other][world.rank()]));
    });
}

/// As two stages of a pipeline do.
#[test]
fn first_sends_and_receives_need_not_be_grouped_alike() {
    TwoHosts::with(&[]).run_on_nccl(|world| {
        let (outbox, inbox) = (span::<Buffer>(F32, [world.rank() as f64 + 7.0]), ones(1));
        if world.rank() == 0 {
            let sent = world.send(vec![outbox], 1).unwrap();
            world.receive(vec![inbox.clone()], 1).unwrap().wait().and(sent.wait()).unwrap();
        } else {
            world.receive(vec![inbox.clone()], 0).unwrap().wait().unwrap();
            world.send(vec![outbox], 0).unwrap().wait().unwrap();
        }
        assert_eq!(read(&inbox), [8.0 - world.rank() as f64]);
    });
}

#[test]
fn waiting_for_sends_before_any_receive_is_an_error() {
    TwoHosts::with(&[SILENT]).run_on_nccl(|world| {
        // More than NCCL buffers.
        let (values, peer) = (ones(8 << 20), 1 - world.rank());
        let sent = world.send(vec![values.clone()], peer).and_then(|call| call.wait());
        values.buffer.synchronise();
        assert_deadlock(sent.and_then(|()| world.receive(vec![values], peer)?.wait()));
    });
}

/// The path of a file for `NCCL_CONF_FILE`. A rank makes none, as it would leave it behind.
pub fn settings_file(line: &str) -> (String, Option<TempDir>) {
    if folder().is_some() {
        return Default::default();
    }
    let folder = tempdir().unwrap();
    let path = folder.path().join("nccl.conf");
    fs::write(&path, format!("{line}\n")).unwrap();
    (path.display().to_string(), Some(folder))
}

#[test]
fn blocking_in_a_file_of_nccls_is_named() {
    let (path, _folder) = settings_file("NCCL_COMM_BLOCKING=1");
    TwoHosts::with(&[("NCCL_CONF_FILE", &path)]).run(|ring| {
        let error = on_gpu(0, |stream| Nccl::connect(ring, stream).map(drop)).unwrap_err();
        assert!(error.to_string().contains("has NCCL_COMM_BLOCKING=1"), "{error}");
    });
}

#[test]
fn variables_that_nccl_cannot_work_under_are_named() {
    let problems = [
        (("NCCL_HOSTID", "same"), "ranks 0 and 1 are on the same GPU"),
        (("NCCL_COMM_BLOCKING", "1"), "rank 0 has NCCL_COMM_BLOCKING=1"),
    ];
    for (variable, _) in problems {
        TwoHosts::with(&[variable]).run(|ring| {
            let is_set = |name, value| std::env::var(name).is_ok_and(|found| found == value);
            let (_, problem) =
                problems.iter().find(|((name, value), _)| is_set(name, *value)).unwrap();
            let obstacle =
                on_gpu(0, |stream| Nccl::obstacle(&ring, Some(&stream))).unwrap().unwrap();
            assert!(obstacle.starts_with(problem), "{obstacle}");
        });
    }
}
