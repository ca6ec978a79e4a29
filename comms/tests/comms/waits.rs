//! Long waits among processes: those that end, and those that cannot.

use std::fs::{self, File};
use std::process::exit;
use std::thread::{sleep, spawn};
use std::time::Duration;

use gradmesh_comms::device_watch::{DeviceWatch, limit_waits};
use gradmesh_comms::{Cluster, Collective, Result, Ring};
use tempfile::tempdir;

use crate::buffer::{barrier, split, zeros};
use crate::processes::{join, this_test};

pub const PAST_THE_LIMIT: Duration = Duration::from_millis(1200);

pub fn with_a_short_time_out() -> Cluster {
    let mut cluster = Cluster::default();
    cluster.collective_timeout = Some(Duration::from_millis(500));
    cluster
}

/// Ends a rank that would otherwise wait for ever.
pub fn start_deadline() {
    spawn(|| {
        sleep(Duration::from_secs(60));
        eprintln!("the wait never ended");
        std::process::abort();
    });
}

fn run(body: impl FnOnce(&Ring) -> Result<()>) -> (u8, String) {
    run_in(&with_a_short_time_out(), body)
}

/// Runs `body` on three ranks, and gives their status and all that they wrote, failures included.
fn run_in(cluster: &Cluster, body: impl FnOnce(&Ring) -> Result<()>) -> (u8, String) {
    if let Some(world) = join() {
        start_deadline();
        let rank = world.rank();
        world.on_failure(move |error| {
            gradmesh_comms::notice::failure(&format!("error on rank {rank}: {error}"));
        });
        exit(body(&world).is_err().into());
    }
    let folder = tempdir().unwrap();
    let log = folder.path().join("log");
    let command = || {
        let mut command = this_test(&folder);
        command.stderr(File::options().create(true).append(true).open(&log).unwrap());
        command
    };
    (cluster.launch(3, command).unwrap(), fs::read_to_string(&log).unwrap())
}

#[track_caller]
fn assert_all_fail_with((status, log): (u8, String), words: &[&str]) {
    assert_eq!(status, 1, "{log}");
    for rank in 0..3 {
        let error = log.lines().find(|line| line.starts_with(&format!("error on rank {rank}:")));
        assert!(error.is_some_and(|error| words.iter().all(|word| error.contains(word))), "{log}");
    }
}

#[test]
fn a_cycle_through_a_receive_and_two_groups_is_named() {
    let outcome = run(|world| {
        let low = split(world, &[vec![0, 1], vec![2]]);
        let high = split(world, &[vec![0], vec![1, 2]]);
        match world.rank() {
            0 => barrier(&low),
            1 => barrier(&high),
            _ => world.receive(vec![zeros(5)], 0)?.wait(),
        }
    });
    let cycle = "rank 0 waits in barrier as the group's collective 1, for rank 1, which waits in \
                 barrier as the group's collective 1, for rank 2, which waits in receive(from 0) on \
                 5 f32 in 1 buffer before the group's collective 3, for rank 0.";
    assert_all_fail_with(outcome, &["in a cycle", cycle]);
}

#[test]
fn a_cycle_of_sends_that_fill_their_links_is_named() {
    let outcome = run(|world| {
        let groups = [(); 3].map(|()| split(world, &[vec![0, 1, 2]]));
        groups[world.rank()].send(vec![zeros(8 << 20)], (world.rank() + 1) % 3)?.wait()
    });
    assert_all_fail_with(outcome, &["in a cycle", "for rank 2, which waits in send(to 0)"]);
}

#[test]
fn a_wait_for_a_rank_that_computes_explains_itself_and_goes_on() {
    let (status, log) = run(|world| {
        let other = split(world, &[vec![0, 1, 2]]);
        if world.rank() == 2 {
            sleep(PAST_THE_LIMIT);
            other.send(vec![zeros(1)], 1)?.wait()?;
        } else if world.rank() == 1 {
            other.receive(vec![zeros(1)], 2)?.wait()?;
        }
        barrier(world)
    });
    assert_eq!(status, 0, "{log}");
    let note = "rank 1 waits in receive(from 2) on 1 f32 in 1 buffer before the group's collective \
                1, for rank 2, which is in no call";
    assert!(
        log.lines().any(|line| line.starts_with("note: after") && line.contains(note)),
        "{log}"
    );
}

/// Its sender's bytes stand still for longer than the liveness limit, but it is not reading.
#[test]
fn a_receiver_that_computes_with_a_full_window_has_no_dead_link() {
    let mut cluster = Cluster::default();
    cluster.liveness = Some(Duration::from_millis(1500));
    let (status, log) = run_in(&cluster, |world| {
        barrier(world)?;
        match world.rank() {
            0 => world.send(vec![zeros(4 << 20)], 1)?.wait(),
            1 => {
                sleep(Duration::from_millis(1500));
                world.receive(vec![zeros(4 << 20)], 0)?.wait()
            }
            _ => Ok(()),
        }
    });
    assert_eq!(status, 0, "{log}");
}

#[test]
fn a_device_that_hangs_is_named_by_all_and_ends_its_rank() {
    let outcome = run(|world| {
        limit_waits(&Cluster::default(), world)?;
        let device = DeviceWatch::new(format!("GPU {}", world.rank()))?;
        barrier(world)?;
        if world.rank() == 1 {
            device.time(|| sleep(Duration::MAX));
        }
        barrier(world)
    });
    assert_all_fail_with(outcome, &["lost rank 1: GPU 1 has made no progress"]);
}
