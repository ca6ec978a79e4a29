//! Correct calls give correct values.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use gradmesh_comms::ElementType::{self, BF16, F32, U32};
use gradmesh_comms::ReduceOp::{self, Max, Mean, Min, Sum};
use gradmesh_comms::{Collective, Pending, Sharded, Span};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

use super::{Memory, Transport, read, span};

pub const MOST_RANKS: usize = 5;
const OPS: [ReduceOp; 4] = [Sum, Mean, Max, Min];

/// Ranks are taken modulo the size of the group.
#[derive(Clone, Copy, Debug)]
enum Kind {
    AllReduce(ReduceOp),
    AllGather,
    ReduceScatter(ReduceOp),
    Broadcast(usize),
    Pass { from: usize, to: usize },
}

/// A group uses as many of each array's counts as it has ranks.
#[derive(Clone, Debug)]
struct Call(Kind, Vec<(ElementType, Vec<usize>)>);

fn calls() -> impl Strategy<Value = Vec<Call>> {
    let kind = prop_oneof![
        select(&OPS[..]).prop_map(Kind::AllReduce),
        Just(Kind::AllGather),
        select(&OPS[..]).prop_map(Kind::ReduceScatter),
        (0..MOST_RANKS).prop_map(Kind::Broadcast),
        (0..MOST_RANKS, 0..MOST_RANKS).prop_map(|(from, to)| Kind::Pass { from, to }),
    ];
    let counts = vec(prop_oneof![Just(0), 0..4usize, 0..300usize], MOST_RANKS);
    let arrays = vec((select(&[F32, BF16, U32][..]), counts), 0..4);
    vec((kind, arrays).prop_map(|(kind, arrays)| Call(kind, arrays)), 1..8)
}

fn for_all<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let rng_seed = RngSeed::Fixed(1);
    let config =
        ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() };
    let outcome = TestRunner::new(config).run(&strategy, |case| {
        test(case);
        Ok(())
    });
    outcome.unwrap();
}

/// Small enough that sums are exact in bf16.
fn value(rank: usize, array: usize, index: usize) -> f64 {
    ((7 * rank + 11 * array + index * (rank + 2)) % 47) as f64
}

fn reduced(op: ReduceOp, size: usize, array: usize, index: usize) -> f64 {
    let values = (0..size).map(|rank| value(rank, array, index));
    match op {
        Max => values.fold(f64::MIN, f64::max),
        Min => values.fold(f64::MAX, f64::min),
        Mean => values.sum::<f64>() / size as f64,
        _ => values.sum(),
    }
}

/// Each span that a call writes, with a span of what it should then hold.
type Expected<B> = Vec<(Span<B>, Span<B>)>;

fn start<B: Memory>(
    group: &impl Collective<B>,
    Call(kind, layouts): &Call,
) -> (Pending, Expected<B>) {
    let (rank, size) = (group.rank(), group.size());
    let (mut arrays, mut expected) = (Vec::new(), Vec::new());
    for (array, (element, counts)) in layouts.iter().enumerate() {
        let counts = counts[..size].to_vec();
        let piece = |rank| counts[..rank].iter().sum()..counts[..=rank].iter().sum::<usize>();
        let all = 0..piece(size - 1).end;
        let held = |rank, indices: std::ops::Range<_>| indices.map(move |i| value(rank, array, i));
        let whole: Span<B> = span(*element, held(rank, all.clone()));
        let shard: Span<B> = span(*element, held(rank, piece(rank)));
        let (target, values): (_, Vec<_>) = match *kind {
            Kind::AllReduce(op) => (&whole, all.map(|i| reduced(op, size, array, i)).collect()),
            Kind::AllGather => {
                (&whole, (0..size).flat_map(|rank| held(rank, piece(rank))).collect())
            }
            Kind::ReduceScatter(op) => {
                (&shard, piece(rank).map(|i| reduced(op, size, array, i)).collect())
            }
            Kind::Broadcast(root) => (&whole, held(root % size, all).collect()),
            Kind::Pass { from, to } if rank == to % size => {
                (&whole, held(from % size, all).collect())
            }
            Kind::Pass { .. } => (&whole, held(rank, all).collect()),
        };
        expected.push((target.clone(), span(*element, values)));
        arrays.push(Sharded { whole, shard, counts });
    }
    let wholes = arrays.iter().map(|array| array.whole.clone()).collect();
    let pending = match *kind {
        Kind::AllReduce(op) => group.all_reduce(wholes, op),
        Kind::AllGather => group.all_gather(arrays),
        Kind::ReduceScatter(op) => group.reduce_scatter(arrays, op),
        Kind::Broadcast(root) => group.broadcast(wholes, root % size),
        Kind::Pass { from, to } => match (rank == from % size, rank == to % size) {
            (true, false) => group.send(wholes, to % size),
            (false, true) => group.receive(wholes, from % size),
            _ => Ok(Pending::done()),
        },
    };
    (pending.unwrap(), expected)
}

/// Starts every call in every group, and then waits for the last first.
fn check<T: Transport>(groups: &[&T::Group], calls: &[Call]) {
    let each_group = |call| groups.iter().map(move |group| start(*group, call));
    let started: Vec<_> = calls.iter().flat_map(each_group).collect();
    for (index, (pending, expected)) in started.into_iter().enumerate().rev() {
        pending.wait().unwrap();
        let (call, size) = (index / groups.len(), groups[index % groups.len()].size());
        let is_mean = matches!(calls[call].0, Kind::AllReduce(Mean) | Kind::ReduceScatter(Mean));
        // Scaling by a power of two is exact. Otherwise each rank's term is rounded.
        let is_exact = T::DIVIDES_LAST || !is_mean || size.is_power_of_two();
        for (actual, expected) in expected {
            let epsilon = match actual.element {
                F32 if !is_exact => f32::EPSILON.into(),
                BF16 if !is_exact => half::bf16::EPSILON.into(),
                _ => 0.0,
            };
            let close = |(a, b): (f64, f64)| (a - b).abs() <= size as f64 * epsilon * b;
            let mut pairs = read(&actual).into_iter().zip(read(&expected));
            assert!(pairs.all(close), "call {call} is wrong");
        }
    }
}

pub fn calls_in_flight_give_the_right_values<T: Transport>() {
    for_all(150, (1..=MOST_RANKS, calls()), |(ranks, calls)| {
        T::run(ranks, |world| check::<T>(&[&world], &calls));
    });
}

#[cfg(all(feature = "nvidia", target_os = "linux"))]
pub fn one_rank_gives_the_right_values<T: Transport>() {
    for_all(10, calls(), |calls| {
        T::run(1, |world| check::<T>(&[&world, &world.split(&[vec![0]]).unwrap()], &calls));
    });
}

/// For ranks that are processes, which join a job only once.
#[cfg(all(feature = "nvidia", target_os = "linux"))]
pub fn a_world_and_its_groups_give_the_right_values<T: Transport>(world: &T::Group) {
    let reversed = world.split(&[(0..world.size()).rev().collect()]).unwrap();
    let each_alone: Vec<_> = (0..world.size()).map(|rank| vec![rank]).collect();
    let alone = world.split(&each_alone).unwrap();
    for_all(20, calls(), |calls| check::<T>(&[world, &reversed, &alone], &calls));
    check::<T>(&[world], &large_calls()[..4]);
}

fn large_calls() -> Vec<Call> {
    let arrays = vec![(BF16, vec![100_001, 3, 70_001]), (F32, vec![900_000, 200_003, 0])];
    let kinds =
        [Kind::AllReduce(Mean), Kind::AllGather, Kind::ReduceScatter(Sum), Kind::Broadcast(1)];
    let mut calls = kinds.map(|kind| Call(kind, arrays.clone())).to_vec();
    // More buffers than one vectored write takes.
    calls.extend(kinds.map(|kind| Call(kind, vec![(F32, vec![1, 2, 1]); 1500])));
    calls
}

pub fn large_calls_give_the_right_values<T: Transport>() {
    let calls = large_calls();
    for ranks in [2, 3] {
        T::run(ranks, |world| check::<T>(&[&world], &calls));
    }
}

pub fn sub_groups_give_the_right_values<T: Transport>() {
    let order = |ranks| Just((0..ranks).collect::<Vec<usize>>()).prop_shuffle();
    let case = ((1..=MOST_RANKS).prop_flat_map(order), 1..=MOST_RANKS, calls());
    for_all(40, case, |(order, group_size, calls)| {
        let lists: Vec<_> = order.chunks(group_size).map(<[usize]>::to_vec).collect();
        T::run(order.len(), |world| {
            let group = world.split(&lists).unwrap();
            let members = group.exchange(&[world.rank() as u8]).unwrap().concat();
            let members: Vec<_> = members.into_iter().map(usize::from).collect();
            assert!(lists.contains(&members) && members[group.rank()] == world.rank());
            let reversed = group.split(&[(0..group.size()).rev().collect()]).unwrap();
            assert_eq!(reversed.rank(), group.size() - 1 - group.rank());
            check::<T>(&[&world, &group, &reversed], &calls);
            drop(world);
            check::<T>(&[&group], &calls);
        });
    });
}

pub fn a_group_does_not_wait_for_another<T: Transport>() {
    T::run(2, |world| {
        let other = world.split(&[vec![0, 1]]).unwrap();
        let reduce = || world.all_reduce(vec![span(F32, [1.0])], Sum).unwrap();
        let early = (world.rank() == 0).then(reduce);
        other.barrier().unwrap();
        early.unwrap_or_else(reduce).wait().unwrap();
    });
}

pub fn all_reduce<B: Memory>(group: &impl Collective<B>, span: Span<B>, op: ReduceOp) -> Vec<f64> {
    group.all_reduce(vec![span.clone()], op).unwrap().wait().unwrap();
    read(&span)
}

pub fn rounding_is_the_same_on_every_rank_and_every_time<T: Transport>() {
    for element in [F32, BF16] {
        let results = T::run(MOST_RANKS, |world| {
            let values = (0..999).map(|index| ((index * 5 + world.rank()) as f64).tan());
            [(); 2].map(|()| all_reduce(&world, span(element, values.clone()), Mean))
        });
        assert!(results.iter().flatten().all(|result| *result == results[0][0]));
    }
}

pub fn a_nan_on_any_rank_gives_nan<T: Transport>() {
    T::run(3, |world| {
        for (element, op) in [F32, BF16].into_iter().flat_map(|element| OPS.map(|op| (element, op)))
        {
            if !T::EXTREMES_KEEP_NAN && matches!(op, Max | Min) {
                continue;
            }
            let values =
                (0..99).map(|index| if index % 3 == world.rank() { f64::NAN } else { 1.0 });
            let result = all_reduce(&world, span(element, values), op);
            assert!(result.iter().all(|value| value.is_nan()), "{op:?} of {element:?}");
        }
    });
}

pub fn integer_sums_wrap<T: Transport>() {
    let sums = T::run(2, |world| all_reduce(&world, span(U32, [u32::MAX.into()]), Sum));
    assert_eq!(sums, [[f64::from(u32::MAX - 1)]; 2]);
}

pub fn messages_of_any_length_are_exchanged<T: Transport>() {
    for ranks in [1, 4] {
        T::run(ranks, |world| {
            // The ring needs a second round from 57 bytes on.
            for longest in [4, 56, 57, 1_000_001] {
                let message = |rank: usize| vec![rank as u8 + 1; [3, 0, longest, 1][rank]];
                let expected: Vec<_> = (0..ranks).map(message).collect();
                assert!(world.exchange(&message(world.rank())).unwrap() == expected);
            }
        });
    }
}

pub fn a_barrier_waits_for_the_last_rank<T: Transport>() {
    let arrived = AtomicUsize::new(0);
    T::run(4, |world| {
        std::thread::sleep(Duration::from_millis(if world.rank() == 3 { 100 } else { 0 }));
        arrived.fetch_add(1, SeqCst);
        world.barrier().unwrap();
        assert_eq!(arrived.load(SeqCst), 4);
    });
}

pub fn all_ranks_send_before_they_receive<T: Transport>() {
    // More than sockets hold.
    const LEN: usize = 3 << 20;
    for (ranks, waits_between) in [(2, false), (3, T::BUFFERS_SENDS)] {
        T::run(ranks, |world| {
            let values = |rank| (0..LEN).map(move |index| (index + rank) as f64);
            let (to, from) = ((world.rank() + ranks - 1) % ranks, (world.rank() + 1) % ranks);
            let inbox = span(U32, values(world.rank()));
            let mut sent = world.send(vec![span(U32, values(world.rank()))], to).unwrap();
            if waits_between {
                std::mem::replace(&mut sent, Pending::done()).wait().unwrap();
            }
            let received = world.receive(vec![inbox.clone()], from).unwrap();
            sent.wait().and(received.wait()).unwrap();
            assert!(read(&inbox).into_iter().eq(values(from)));
        });
    }
}

pub fn a_slow_sender_is_no_mismatch<T: Transport>() {
    let pass = |from, to| Call(Kind::Pass { from, to }, vec![(F32, vec![1; 3])]);
    let reduce = Call(Kind::AllReduce(Sum), vec![(F32, vec![1; 3])]);
    T::run(3, |world| {
        std::thread::sleep(Duration::from_millis(if world.rank() == 0 { 900 } else { 0 }));
        check::<T>(&[&world], &[pass(0, 1), pass(1, 2), pass(2, 1), pass(1, 0), reduce.clone()]);
    });
}
