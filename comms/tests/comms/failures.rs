//! Ranks that leave, panic or give up, as threads.

use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use gradmesh_comms::{Collective, Error, ReduceOp, Result, Ring, run_local, run_local_over};

use crate::buffer::{barrier, split, zeros};

#[track_caller]
pub fn assert_lost(outcome: Result<()>, expected: usize) {
    assert!(
        matches!(outcome, Err(Error::RankLost { rank, .. }) if rank == expected),
        "{outcome:?}"
    );
}

fn on_each_protocol(ranks: usize, body: impl Fn(Ring) + Sync) {
    crate::PROTOCOLS
        .iter()
        .for_each(|&protocol| drop(run_local_over(protocol, ranks, &body).unwrap()));
}

#[test]
fn every_survivor_names_the_rank_that_left() {
    for (leaver, links_are_open) in (0..5).flat_map(|rank| [(rank, false), (rank, true)]) {
        on_each_protocol(5, |world| {
            let warm_up = if links_are_open { barrier(&world) } else { Ok(()) };
            if world.rank() != leaver {
                assert_lost(warm_up.and_then(|()| barrier(&world)), leaver);
                assert_lost(barrier(&world), leaver);
            }
        });
    }
}

#[test]
fn a_loss_reaches_groups_that_never_held_the_rank() {
    let (all_split, done) = (Barrier::new(4), Barrier::new(3));
    on_each_protocol(4, |world| {
        let pair = split(&world, &[vec![0, 1], vec![3, 2]]);
        all_split.wait();
        match world.rank() {
            3 => return,
            // Rank 0 waits for this one, which stays out of every call.
            1 => {}
            _ => assert_lost(barrier(&pair), 3),
        }
        done.wait();
    });
}

#[test]
fn leaving_only_a_sub_group_is_noticed() {
    on_each_protocol(3, |world| {
        let group = split(&world, &[vec![2, 0, 1]]);
        if world.rank() == 2 {
            drop(group);
            assert_lost(barrier(&world), 2);
        } else {
            assert_lost(barrier(&group), 2);
        }
    });
}

#[test]
fn a_receive_from_a_rank_that_left_fails() {
    on_each_protocol(4, |world| match world.rank() {
        0 => assert_lost(world.receive(vec![zeros(1)], 2).unwrap().wait(), 2),
        _ => sleep(Duration::from_millis(50)),
    });
}

#[test]
fn ranks_that_finish_early_disturb_nobody() {
    on_each_protocol(4, |world| {
        let rest = split(&world, &[vec![0], vec![1, 2, 3]]);
        if world.rank() == 0 {
            return world.send(vec![zeros(1)], 2).unwrap().wait().unwrap();
        }
        sleep(Duration::from_millis(100));
        if world.rank() == 2 {
            world.receive(vec![zeros(1)], 0).unwrap().wait().unwrap();
        }
        barrier(&rest).unwrap();
    });
}

#[test]
#[should_panic = "the first panic"]
fn the_first_panic_is_resumed() {
    struct SlowToUnwind;
    impl Drop for SlowToUnwind {
        fn drop(&mut self) {
            sleep(Duration::from_millis(100));
        }
    }
    let _ = run_local(3, |world| {
        let _slow = (world.rank() == 2).then(|| SlowToUnwind);
        let dropped_first = world;
        assert!(dropped_first.rank() != 2, "the first panic");
        barrier(&dropped_first).unwrap();
    });
}

#[test]
#[should_panic = "with a call in flight"]
fn a_call_that_no_peer_makes_is_given_up() {
    let _ = run_local(2, |world| {
        let other = split(&world, &[vec![0, 1]]);
        if world.rank() == 0 {
            let _pending = world.all_reduce(vec![zeros(1)], ReduceOp::Sum).unwrap();
            panic!("with a call in flight");
        }
        barrier(&other).unwrap();
    });
}

#[test]
fn a_job_of_no_ranks_is_an_error() {
    assert!(matches!(run_local(0, drop), Err(Error::Config(_))));
}
