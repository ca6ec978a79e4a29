//! How the ring treats the buffers that it borrows.

use std::thread;

use gradmesh_comms::Access::{Read, Scratch, Write};
use gradmesh_comms::{Collective, Error, ReduceOp, Sharded, Span, run_local};

use crate::buffer::{Buffer, barrier, zeros};
use crate::failures::assert_lost;

#[track_caller]
fn assert_returned_here(span: &Span<Buffer>) {
    assert_eq!(span.buffer.state().returned_on.clone(), [thread::current().id()]);
}

#[test]
fn calls_ask_for_the_weakest_access() {
    for size in 1..=3 {
        run_local(size, |world| {
            let array = Sharded { whole: zeros(size), shard: zeros(1), counts: vec![1; size] };
            world.all_gather(vec![array.clone()]).unwrap().wait().unwrap();
            world.reduce_scatter(vec![array.clone()], ReduceOp::Sum).unwrap().wait().unwrap();
            let accesses =
                [array.whole, array.shard].map(|span| span.buffer.state().accesses.clone());
            assert_eq!(accesses, [[Write, if size > 2 { Scratch } else { Read }], [Read, Write]]);
        })
        .unwrap();
    }
}

#[test]
fn loans_come_back_when_waited_for_and_when_dropped() {
    run_local(2, |world| {
        let span = zeros(100_000);
        let pending = world.all_reduce(vec![span.clone()], ReduceOp::Sum).unwrap();
        if world.rank() == 0 {
            drop(pending)
        } else {
            pending.wait().unwrap()
        }
        assert_returned_here(&span);
        barrier(&world).unwrap();
    })
    .unwrap();
}

#[test]
fn a_call_outlives_its_ring() {
    run_local(2, |world| {
        let pending = world.all_reduce(vec![zeros(100_000)], ReduceOp::Sum).unwrap();
        drop(world);
        pending.wait().unwrap();
    })
    .unwrap();
}

#[test]
fn a_device_that_fails_is_named_and_loans_come_back() {
    run_local(3, |world| {
        let span = zeros(9);
        span.buffer.state().fails_to_arrive = world.rank() == 1;
        let outcome = world.all_reduce(vec![span.clone()], ReduceOp::Sum).and_then(|call| {
            let outcome = call.wait();
            assert_returned_here(&span);
            outcome
        });
        match world.rank() {
            1 => assert!(matches!(outcome, Err(Error::Staging(_))), "{outcome:?}"),
            _ => assert_lost(outcome, 1),
        }
    })
    .unwrap();
}

#[test]
fn a_span_that_cannot_be_staged_fails_the_job() {
    run_local(2, |world| {
        let span = Span { offset: world.rank(), ..zeros(9) };
        let outcome = world.all_reduce(vec![span], ReduceOp::Sum).and_then(|call| call.wait());
        if world.rank() == 1 {
            assert!(matches!(outcome.and(barrier(&world)), Err(Error::Staging(_))));
            assert!(matches!(barrier(&world), Err(Error::Staging(_))));
        } else {
            assert_lost(outcome, 1);
        }
    })
    .unwrap();
}
