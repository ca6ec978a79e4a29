//! Drawn models, batches and layouts train as one rank does.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::layout::{Layout, Units};
use super::net::NetShape;
use super::training::{Accumulation, MicroBatch, Training};

fn layouts() -> impl Strategy<Value = Layout> {
    let ddp = (2..=5usize, select(vec![0, 50, 200, usize::MAX]))
        .prop_map(|(replicas, bucket_bytes)| Layout::ddp(replicas, bucket_bytes));
    let meshes = select(vec![(1, 2), (1, 3), (1, 4), (1, 6), (2, 1), (2, 2), (2, 3), (3, 2)]);
    let units = select(vec![Units::Root, Units::Children, Units::Nested, Units::Linears]);
    let fsdp = (meshes, units, any::<bool>()).prop_map(|((replicas, shards), units, reshard)| {
        Layout::hsdp(replicas, shards, units, reshard)
    });
    (prop_oneof![1 => ddp, 4 => fsdp], any::<bool>())
        .prop_map(|(layout, average)| Layout { average, ..layout })
}

fn trainings() -> impl Strategy<Value = Training> {
    let net = (2..8usize, 1..6usize, vec(1..6usize, 1..5), any::<bool>())
        .prop_map(|(vocabulary, width, hidden, tied)| NetShape { vocabulary, width, hidden, tied });
    let micro_batch = (0..5usize, prop::bool::weighted(0.15), prop_oneof![Just(0), 0..16u32])
        .prop_map(|(tokens, masked, skipped)| MicroBatch { tokens, masked, skipped });
    let accumulation = select(vec![
        Accumulation::EachInTurn,
        Accumulation::Deferred,
        Accumulation::OneBackward,
        Accumulation::ForwardsFirst,
    ]);
    // The output layer is never frozen, so that the reference always has something to train.
    let frozen = subsequence(vec!["0.", "1.", "1.shift", "2.up", "2.gain", "3.down"], 0..3);
    let steps = vec(vec(micro_batch, 1..9), 2..4);
    (net, steps, accumulation, select(vec![0.2, f32::INFINITY]), frozen, any::<bool>()).prop_map(
        |(net, steps, accumulation, clip, mut frozen, adam)| {
            frozen.retain(|&start| !(net.tied && start == "0."));
            Training { net, steps, accumulation, clip, frozen, adam }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        max_shrink_iters: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_layout_trains_as_one_rank(layout in layouts(), training in trainings()) {
        training.check(&[layout]);
    }
}
