//! The engine over in-process links that cut its streams at every odd place.

use std::future::poll_fn;

use half::bf16;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::task::{JoinSet, LocalSet};

use super::engine::Engine;
use super::transfer::schedule_for;
use super::*;
use crate::link::memory;

/// An array's element type, and the elements in each rank's piece.
type Layout = (ElementType, Vec<usize>);

fn encode(element: ElementType, values: impl Iterator<Item = usize>) -> Vec<u8> {
    let bytes = |value: usize| match element {
        ElementType::F32 => (value as f32).to_ne_bytes().to_vec(),
        ElementType::BF16 => bf16::from_f32(value as f32).to_ne_bytes().to_vec(),
        ElementType::U32 => (value as u32).to_ne_bytes().to_vec(),
    };
    values.flat_map(bytes).collect()
}

/// Small enough that sums are exact in bf16.
fn value(rank: usize, index: usize) -> usize {
    (7 * rank + 3 * index) % 41
}

fn piece_of(counts: &[usize], rank: usize) -> std::ops::Range<usize> {
    let cuts = cuts(counts, 1);
    cuts[rank]..cuts[rank + 1]
}

/// Gives each rank's arrays after the call.
fn run(kind: Kind, layouts: &[Layout], capacity: usize, chunk: usize) -> Vec<Vec<Array<Loan>>> {
    let size = layouts[0].1.len();
    let (outlets, mut inlets): (Vec<_>, Vec<_>) = (0..size).map(|_| memory::link(capacity)).unzip();
    inlets.rotate_right(1);
    let (local, mut ranks) = (LocalSet::new(), JoinSet::new());
    for (rank, (mut outlet, mut inlet)) in outlets.into_iter().zip(inlets).enumerate() {
        let array = |(element, counts): &Layout| {
            let fill =
                |at: std::ops::Range<_>| Loan::Owned(encode(*element, at.map(|i| value(rank, i))));
            let (whole, shard) = (fill(0..counts.iter().sum()), fill(piece_of(counts, rank)));
            Array { element: *element, cuts: cuts(counts, element.size()), whole, shard }
        };
        let mut arrays: Vec<_> = layouts.iter().map(array).collect();
        let work = async move {
            let header = Header { sequence: 0, kind, shape: Shape::default() };
            let (schedule, mut scratch) = (schedule_for(kind, rank, size), vec![0; chunk]);
            let views = arrays.iter_mut().map(|array| array.view().unwrap()).collect();
            let mut engine = Engine::new(header, &schedule, size, views, &mut scratch);
            poll_fn(|cx| engine.poll(cx, Some(&mut *outlet), Some(&mut *inlet))).await.unwrap();
            (rank, arrays)
        };
        ranks.spawn_local_on(work, &local);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let mut outcomes = local.block_on(&runtime, ranks.join_all());
    outcomes.sort_by_key(|outcome| outcome.0);
    outcomes.into_iter().map(|outcome| outcome.1).collect()
}

fn layouts() -> impl Strategy<Value = Vec<Layout>> {
    let element =
        prop::sample::select(&[ElementType::F32, ElementType::BF16, ElementType::U32][..]);
    (2..=5usize).prop_flat_map(move |size| {
        vec((element.clone(), vec(prop_oneof![Just(0), 0..20usize], size)), 1..4)
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn results_do_not_depend_on_where_streams_are_cut(
        layouts in layouts(), capacity in 1..150usize, chunk in 4..50usize,
    ) {
        let size = layouts[0].1.len();
        let sum = |index| (0..size).map(|rank| value(rank, index)).sum();
        for kind in [Kind::AllReduce(ReduceOp::Sum), Kind::ReduceScatter(ReduceOp::Sum), Kind::AllGather] {
            for (rank, arrays) in run(kind, &layouts, capacity, chunk).into_iter().enumerate() {
                for (array, (element, counts)) in arrays.into_iter().zip(&layouts) {
                    let shard = |rank| piece_of(counts, rank).map(move |index| value(rank, index));
                    let (actual, expected) = match kind {
                        Kind::AllGather => (array.whole, encode(*element, (0..size).flat_map(shard))),
                        Kind::AllReduce(_) => (array.whole, encode(*element, (0..counts.iter().sum()).map(sum))),
                        _ => (array.shard, encode(*element, piece_of(counts, rank).map(sum))),
                    };
                    prop_assert_eq!(actual.into_owned(), expected, "{:?} on rank {}", kind, rank);
                }
            }
        }
    }
}
