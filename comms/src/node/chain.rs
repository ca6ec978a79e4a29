//! Follows who waits for whom, through what all ranks say of themselves.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ledger::Progress;
use crate::ring::header::{Header, Kind};

/// What holds up a rank's own thread.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Awaited {
    /// The calls of this group.
    Ring(u64),
    /// Other ranks, in the work of NCCL's that this describes.
    Nccl(String),
    /// The GPU of this name.
    Device(String),
}

/// What a rank says of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Standing {
    pub awaited: Option<Awaited>,
    pub groups: BTreeMap<u64, Progress>,
}

impl Standing {
    fn call_in(&self, group: u64) -> Option<Header> {
        Header::from_words(self.groups.get(&group)?.call?.header)
    }

    pub fn waits_for_ranks(&self) -> bool {
        matches!(self.awaited, Some(Awaited::Ring(_) | Awaited::Nccl(_)))
    }

    /// Whether both wait in the same collective, so that one can speak for both.
    pub fn waits_like(&self, other: &Self) -> bool {
        match (&self.awaited, &other.awaited) {
            (Some(Awaited::Nccl(_)), Some(Awaited::Nccl(_))) => true,
            (&Some(Awaited::Ring(group)), &Some(Awaited::Ring(theirs))) if group == theirs => {
                let call = self.call_in(group);
                call == other.call_in(group) && call.is_some_and(|call| call.kind.is_collective())
            }
            _ => false,
        }
    }
}

/// The standings of the ranks that have not left, by world rank.
pub(super) type Survey = BTreeMap<usize, Standing>;

/// A call that waits for the next stop's rank.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Stop {
    rank: usize,
    group: u64,
    call: Header,
    bytes_moved: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Ending {
    /// The last stop waits for the stop at this place.
    Cycle(usize),
    /// Every rank that the last stop needs has made the call.
    Transfer,
    /// The last stop waits for this rank, which is in no call of the ring.
    Rank(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Chain {
    stops: Vec<Stop>,
    ending: Ending,
}

impl Chain {
    pub fn follow(survey: &Survey, mut rank: usize) -> Self {
        let (mut stops, mut needed_in) = (Vec::<Stop>::new(), None);
        loop {
            let Some(stop) = holdup(survey, rank, needed_in) else {
                return Self { stops, ending: Ending::Rank(rank) };
            };
            if let Some(place) = stops.iter().position(|earlier| *earlier == stop) {
                return Self { stops, ending: Ending::Cycle(place) };
            }
            let late = late_rank(survey, &stop);
            needed_in = Some(stop.group);
            stops.push(stop);
            let Some(late) = late else { return Self { stops, ending: Ending::Transfer } };
            rank = late;
        }
    }

    /// The part that is a cycle, from its lowest rank, so that all ranks tell it alike.
    pub fn cycle(&self) -> Option<Self> {
        let Ending::Cycle(start) = self.ending else { return None };
        let mut stops = self.stops[start..].to_vec();
        let lowest = (0..stops.len()).min_by_key(|&place| stops[place].rank)?;
        stops.rotate_left(lowest);
        Some(Self { stops, ending: Ending::Cycle(0) })
    }

    /// As in "rank 0 waits in … for rank 2, which is in no call".
    pub fn describe(&self, survey: &Survey) -> String {
        let mut text = String::new();
        let subject = |text: &str, rank: usize| match text {
            "" => format!("rank {rank}"),
            _ => format!(", for rank {rank}, which"),
        };
        for Stop { rank, call, .. } in &self.stops {
            text += &format!("{} waits in {call}", subject(&text, *rank));
        }
        text + &match self.ending {
            Ending::Cycle(place) => format!(", for rank {}", self.stops[place].rank),
            Ending::Transfer => {
                ", which all its ranks have begun, so a link or a device is slow".to_owned()
            }
            Ending::Rank(rank) => {
                let subject = subject(if self.stops.is_empty() { "" } else { "…" }, rank);
                format!("{subject} {}", occupation(survey, rank))
            }
        }
    }
}

/// What a rank does that is in no call of the ring.
fn occupation(survey: &Survey, rank: usize) -> String {
    match survey.get(&rank).map(|standing| &standing.awaited) {
        None => "has left".into(),
        Some(Some(Awaited::Device(name))) => format!("waits for {name}"),
        Some(Some(Awaited::Nccl(work))) => {
            let busy = survey.iter().filter(|(_, standing)| !standing.waits_for_ranks());
            match Vec::from_iter(busy.map(|(rank, _)| rank))[..] {
                [] => format!("waits in {work}"),
                [&only] => {
                    format!("waits in {work}, while rank {only} {}", occupation(survey, only))
                }
                ref several => format!("waits in {work}, while ranks {several:?} are in no call"),
            }
        }
        Some(_) => "is in no call: it computes, loads or is stuck outside gradmesh".into(),
    }
}

/// The call that keeps `rank` from making a later one in the group `needed_in`, or from going on.
fn holdup(survey: &Survey, rank: usize, needed_in: Option<u64>) -> Option<Stop> {
    let standing = survey.get(&rank)?;
    let awaited =
        if let Some(Awaited::Ring(group)) = standing.awaited { Some(group) } else { None };
    needed_in.into_iter().chain(awaited).find_map(|group| {
        let call = standing.call_in(group)?;
        Some(Stop { rank, group, call, bytes_moved: standing.groups[&group].bytes_moved })
    })
}

/// A rank that has yet to begin its part of `stop`'s call, and without which that cannot end.
fn late_rank(survey: &Survey, &Stop { rank, group, call, .. }: &Stop) -> Option<usize> {
    let progress = |rank: usize| survey.get(&rank)?.groups.get(&group);
    let own = progress(rank)?;
    let named = own.call?.named_rank;
    if let Some(peer) = named.filter(|_| !call.kind.is_collective()) {
        let (ours, theirs) = (own.tally(peer), progress(peer).map(|theirs| theirs.tally(rank)));
        let has_begun = theirs.is_some_and(|theirs| match call.kind {
            Kind::Send { .. } => theirs.receives >= ours.sends,
            _ => theirs.sends >= ours.receives,
        });
        return (!has_begun).then_some(peer);
    }
    // Backwards round the ring, the way from which the call's bytes come.
    let ring =
        std::iter::successors(Some(own.previous), |&member| Some(progress(member)?.previous));
    let (mut is_past_root, mut late) = (named == Some(rank), None);
    for member in ring.take_while(|&member| member != rank).take(survey.len()) {
        if progress(member).is_none_or(|theirs| theirs.collectives < own.collectives) {
            // Past a broadcast's root, only the first late rank in the other direction holds it up.
            if !is_past_root || member == own.previous {
                return Some(member);
            }
            late = Some(member);
        }
        is_past_root |= named == Some(member);
    }
    late
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ring::header::Shape;

    /// Four ranks, all in the groups 0 and 1. Each waits in its call of `calls`, if it has one.
    fn chain(calls: [Option<(u64, Kind)>; 4], rank: usize) -> (Vec<usize>, Ending) {
        let standing = |(rank, call): (usize, Option<(u64, Kind)>)| {
            let idle = Progress { previous: (rank + 3) % 4, ..Progress::default() };
            let mut groups = BTreeMap::from([(0, idle.clone()), (1, idle)]);
            if let Some((group, kind)) = call {
                let header = Header { sequence: 0, kind, shape: Shape::default() };
                groups.get_mut(&group).unwrap().begin(header, &[0, 1, 2, 3]);
            }
            (rank, Standing { awaited: call.map(|(group, _)| Awaited::Ring(group)), groups })
        };
        let chain = Chain::follow(&calls.into_iter().enumerate().map(standing).collect(), rank);
        (chain.stops.iter().map(|stop| stop.rank).collect(), chain.ending)
    }

    #[test]
    fn a_chain_ends_at_the_rank_that_computes_or_in_a_cycle() {
        let (barrier, receive) =
            (Some((0, Kind::Barrier)), |from| Some((1, Kind::Receive { from })));
        assert_eq!(chain([barrier, None, barrier, barrier], 0), (vec![0], Ending::Rank(1)));
        assert_eq!(chain([barrier; 4], 2), (vec![2], Ending::Transfer));
        assert_eq!(chain([barrier, None, receive(1), barrier], 0), (vec![0, 2], Ending::Rank(1)));
        let calls = [barrier, barrier, receive(1), barrier];
        assert_eq!(chain(calls, 0), (vec![0, 2, 1], Ending::Cycle(1)));
    }

    #[test]
    fn a_send_that_meets_its_receive_is_only_slow() {
        let calls =
            [Some((0, Kind::Send { to: 1 })), Some((0, Kind::Receive { from: 0 })), None, None];
        for rank in [0, 1] {
            assert_eq!(chain(calls, rank), (vec![rank], Ending::Transfer));
        }
    }

    /// Rank 3 waits for rank 1, whose broadcast does not need it yet.
    #[test]
    fn a_broadcast_waits_only_for_the_ranks_that_it_needs() {
        let (broadcast, receive) =
            (Some((0, Kind::Broadcast { root: 0 })), Some((1, Kind::Receive { from: 1 })));
        assert_eq!(chain([None, broadcast, broadcast, receive], 1), (vec![1], Ending::Rank(0)));
        assert_eq!(chain([broadcast, broadcast, None, receive], 1), (vec![1], Ending::Rank(2)));
    }
}
