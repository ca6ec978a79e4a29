//! A collective is ordered against the compute stream in both directions.

use gradmesh_comms::ElementType::F32;
use gradmesh_comms::ReduceOp::Sum;
use gradmesh_comms::nvidia::Nccl;
use gradmesh_comms::{Collective, Error, Span};

use super::OnNccl;
use super::gpu::{Buffer, has_gpus};
use crate::conformance::results::all_reduce;
use crate::conformance::{Transport, read, span};

fn filled(value: f64) -> Span<Buffer> {
    span(F32, [value; 1000])
}

fn on_ranks(counts: &[usize], body: impl Fn(Nccl) + Sync) {
    for &ranks in counts.iter().filter(|&&ranks| has_gpus(ranks)) {
        OnNccl::run(ranks, &body);
    }
}

#[test]
fn a_seven_written_late_is_reduced() {
    on_ranks(&[1, 2, 3], |world| {
        let (values, sevens) = (filled(0.0), filled(7.0));
        values.buffer.synchronise();
        values.buffer.copy_from(&sevens.buffer);
        assert_eq!(all_reduce(&world, values, Sum), [7.0 * world.size() as f64; 1000]);
    });
}

#[test]
fn a_buffer_is_not_reused_under_a_dropped_call() {
    on_ranks(&[2], |world| {
        let (values, zeros) = (filled(7.0), filled(0.0));
        let pending = world.all_reduce(vec![values.clone()], Sum).unwrap();
        if world.rank() == 0 {
            drop(pending);
            values.buffer.copy_from(&zeros.buffer);
        } else {
            pending.wait().unwrap();
        }
        assert_eq!(read(&values), [[0.0, 14.0][world.rank()]; 1000]);
    });
}

#[test]
fn a_buffer_is_passed_on_only_once_it_has_arrived() {
    on_ranks(&[3], |world| {
        let (rank, values) = (world.rank(), filled(world.rank() as f64 + 7.0));
        let received = (rank > 0).then(|| world.receive(vec![values.clone()], rank - 1));
        let sent = (rank < 2).then(|| world.send(vec![values.clone()], rank + 1));
        sent.into_iter().chain(received).for_each(|call| call.unwrap().wait().unwrap());
        assert_eq!(read(&values), [7.0; 1000]);
    });
}

#[test]
fn a_span_beyond_its_buffer_is_refused() {
    on_ranks(&[1], |world| {
        let error = world.all_reduce(vec![Span { offset: 3, ..filled(1.0) }], Sum).err();
        assert!(matches!(&error, Some(Error::InvalidCall(text)) if text.contains("4008 bytes")));
        assert_eq!(all_reduce(&world, filled(1.0), Sum), [1.0; 1000]);
    });
}
