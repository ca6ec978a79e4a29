//! Which piece a rank sends and receives at each step of a call. There is no I/O here.
//!
//! A call's arrays are all cut into the same number of pieces, and a step moves one piece of every
//! array. A rank sends a piece of its own first, and then passes on what it has received.

/// What becomes of a piece that arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// It replaces this rank's piece.
    Store,
    /// It is combined into this rank's piece, and other ranks have yet to contribute.
    Accumulate,
    /// It is combined into this rank's piece, which completes the reduction.
    Complete,
    /// As `Complete`, but the result goes to the shard.
    CompleteIntoShard,
}

/// One rank's part in a call.
#[derive(Clone, Debug, Default)]
pub(super) struct Schedule {
    /// The pieces to send. Each after the first is what the receive of the step before left, so
    /// every byte may leave as soon as it has arrived.
    pub sends: Vec<usize>,
    pub receives: Vec<(usize, Action)>,
    /// Whether the first piece sent is read from the shard, and copied to its place in the whole.
    pub starts_from_shard: bool,
}

impl Schedule {
    pub fn all_gather(rank: usize, size: usize) -> Self {
        let ring = Self::circulate(rank, size, size - 1, |_| Action::Store);
        Self { starts_from_shard: true, ..ring }
    }

    pub fn reduce_scatter(rank: usize, size: usize) -> Self {
        Self::circulate(rank + size - 1, size, size - 1, |step| {
            if step + 2 < size { Action::Accumulate } else { Action::CompleteIntoShard }
        })
    }

    /// Each piece is completed on one rank and copied to the rest, so all get the same bits.
    pub fn all_reduce(rank: usize, size: usize) -> Self {
        Self::circulate(rank + size - 1, size, 2 * (size - 1), |step| match (step + 2).cmp(&size) {
            std::cmp::Ordering::Less => Action::Accumulate,
            std::cmp::Ordering::Equal => Action::Complete,
            std::cmp::Ordering::Greater => Action::Store,
        })
    }

    /// The arrays are one piece, which flows from `root` to the rank before it.
    pub fn broadcast(rank: usize, size: usize, root: usize) -> Self {
        let is_last = (rank + 1) % size == root;
        if rank == root {
            Self::send()
        } else if is_last {
            Self::receive()
        } else {
            Self { sends: vec![NOTHING, 0], ..Self::receive() }
        }
    }

    pub fn send() -> Self {
        Self { sends: vec![0], ..Self::default() }
    }

    pub fn receive() -> Self {
        Self { receives: vec![(0, Action::Store)], ..Self::default() }
    }

    /// Sends piece `first`, and at each step receives the piece before the one that it sends.
    fn circulate(
        first: usize,
        size: usize,
        steps: usize,
        action: impl Fn(usize) -> Action,
    ) -> Self {
        let piece = |step: usize| (first + 2 * size - step) % size;
        Self {
            sends: (0..steps).map(piece).collect(),
            receives: (0..steps).map(|step| (piece(step + 1), action(step))).collect(),
            starts_from_shard: false,
        }
    }
}

/// A piece that is empty in every array: the first send of a rank that only passes data on.
pub(super) const NOTHING: usize = usize::MAX;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The ranks whose values a piece holds, in the order added, and whether it was completed.
    type Piece = (Vec<usize>, bool);

    struct Rank {
        whole: Vec<Piece>,
        shard: Piece,
    }

    /// Plays the schedules step by step, checking that neighbours agree on every piece.
    fn play(size: usize, pieces: usize, schedule: impl Fn(usize) -> Schedule) -> Vec<Rank> {
        let schedules: Vec<_> = (0..size).map(schedule).collect();
        let values_of = |rank| (vec![rank], false);
        let mut ranks: Vec<_> = (0..size)
            .map(|rank| Rank { whole: vec![values_of(rank); pieces], shard: values_of(rank) })
            .collect();
        let mut wires = vec![std::collections::VecDeque::new(); size];
        let (mut sent, mut received) = (vec![0; size], vec![0; size]);
        for rank in (0..size).cycle().take(4 * size * size) {
            let (schedule, state) = (&schedules[rank], &mut ranks[rank]);
            if let Some(&piece) = schedule.sends.get(sent[rank])
                && sent[rank] <= received[rank]
            {
                assert!(sent[rank] == 0 || schedule.receives[sent[rank] - 1].0 == piece);
                if sent[rank] == 0 && schedule.starts_from_shard {
                    state.whole[piece] = state.shard.clone();
                }
                if piece != NOTHING {
                    wires[(rank + 1) % size].push_back((piece, state.whole[piece].clone()));
                }
                sent[rank] += 1;
            }
            let Some((piece, mut value)) = wires[rank].pop_front() else { continue };
            let (expected, action) = schedule.receives[received[rank]];
            assert_eq!(piece, expected);
            if action != Action::Store {
                assert!(!value.1, "a completed piece was reduced again");
                value.0.extend(&state.whole[piece].0);
                value.1 = action != Action::Accumulate;
            }
            let into_shard = action == Action::CompleteIntoShard;
            *(if into_shard { &mut state.shard } else { &mut state.whole[piece] }) = value;
            received[rank] += 1;
        }
        for (rank, schedule) in schedules.iter().enumerate() {
            assert_eq!(
                (sent[rank], received[rank]),
                (schedule.sends.len(), schedule.receives.len())
            );
            assert!(wires[rank].is_empty());
        }
        ranks
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn reductions_add_each_rank_once_in_ring_order(size in 2..24usize) {
            let sum = |piece| ((1..=size).map(|hop| (piece + hop) % size).collect(), true);
            let sums: Vec<Piece> = (0..size).map(sum).collect();
            for rank in play(size, size, |rank| Schedule::all_reduce(rank, size)) {
                prop_assert_eq!(&rank.whole, &sums);
            }
            let ranks = play(size, size, |rank| Schedule::reduce_scatter(rank, size));
            prop_assert_eq!(ranks.into_iter().map(|rank| rank.shard).collect::<Vec<_>>(), sums);
        }

        #[test]
        fn all_gather_puts_each_shard_in_its_place(size in 2..24usize) {
            let shards: Vec<Piece> = (0..size).map(|rank| (vec![rank], false)).collect();
            for rank in play(size, size, |rank| Schedule::all_gather(rank, size)) {
                prop_assert_eq!(&rank.whole, &shards);
            }
        }

        #[test]
        fn broadcast_reaches_every_rank(size in 2..24usize, root in 0..24usize) {
            for rank in play(size, 1, |rank| Schedule::broadcast(rank, size, root % size)) {
                prop_assert_eq!(&rank.whole[0].0, &[root % size]);
            }
        }
    }
}
