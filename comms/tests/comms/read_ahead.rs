//! What a ring reads between one receive and the next.

use std::sync::Mutex;
use std::sync::mpsc::channel;
use std::time::Duration;

use gradmesh_comms::{Collective, ElementType, Protocol, ReduceOp, Ring, Span, run_local_over};

use crate::PROTOCOLS;
use crate::buffer::{Buffer, zeros};
use crate::conformance::{Memory, read, span};
use crate::failures::assert_lost;

const MIB: usize = 1 << 20;

/// Its period divides no block, so bytes that are out of place show.
fn message(index: usize, bytes: usize) -> Span<Buffer> {
    let period: Vec<u8> = (0..251).map(|place| (place + index) as u8).collect();
    let buffer = Buffer::upload(period.repeat(bytes.div_ceil(period.len()))[..bytes].to_vec());
    Span { buffer, element: ElementType::F32, offset: 0, len: bytes / 4 }
}

fn send(world: &Ring, index: usize, bytes: usize) {
    world.send(vec![message(index, bytes)], 1).unwrap().wait().unwrap();
}

fn receive(world: &Ring, index: usize, bytes: usize) {
    let inbox = zeros(bytes / 4);
    world.receive(vec![inbox.clone()], 0).unwrap().wait().unwrap();
    assert!(inbox.buffer.download() == message(index, bytes).buffer.download());
}

/// Whether rank 0 sends messages of all `sizes` within `patience`, while rank 1 has received only
/// the first.
fn sends_finish_early(protocol: Protocol, sizes: &[usize], patience: Duration) -> bool {
    let (report, finished) = channel();
    let finished = Mutex::new(finished);
    let outcomes = run_local_over(protocol, 2, |world| {
        if world.rank() == 0 {
            sizes.iter().enumerate().for_each(|(index, &bytes)| send(&world, index, bytes));
            return report.send(()).is_ok();
        }
        receive(&world, 0, sizes[0]);
        let is_early = finished.lock().unwrap().recv_timeout(patience).is_ok();
        (1..sizes.len()).for_each(|index| receive(&world, index, sizes[index]));
        is_early
    });
    outcomes.unwrap()[1]
}

#[test]
fn four_messages_like_the_last_arrive_before_their_receives() {
    for &protocol in PROTOCOLS {
        // Four of them are more than any link holds.
        let sizes = [12 * MIB; 5];
        assert!(sends_finish_early(protocol, &sizes, Duration::from_secs(60)), "{protocol:?}");
    }
}

#[test]
fn a_much_larger_message_waits_for_its_receive() {
    // A link through shared memory holds 2 MiB, whatever the system's settings.
    let protocol = if cfg!(unix) { Protocol::SharedMemory } else { Protocol::Tcp };
    assert!(!sends_finish_early(protocol, &[MIB, 8 * MIB], Duration::from_millis(200)));
}

#[test]
fn a_collective_and_a_departure_keep_their_places_after_a_receive() {
    for &protocol in PROTOCOLS {
        run_local_over(protocol, 2, |world| {
            let len = 300_001;
            let values = span::<Buffer>(ElementType::U32, (0..len).map(f64::from));
            let pause = || std::thread::sleep(Duration::from_millis(20));
            let reduce = || world.all_reduce(vec![values.clone()], ReduceOp::Sum).unwrap().wait();
            if world.rank() == 0 {
                send(&world, 0, 4);
                reduce().unwrap();
                (1..3).for_each(|index| send(&world, index, 400));
                return;
            }
            receive(&world, 0, 4);
            pause();
            reduce().unwrap();
            assert!(read(&values).into_iter().eq((0..len).map(|value| f64::from(2 * value))));
            receive(&world, 1, 400);
            pause();
            receive(&world, 2, 400);
            assert_lost(world.receive(vec![zeros(1)], 0).and_then(|call| call.wait()), 0);
        })
        .unwrap();
    }
}
