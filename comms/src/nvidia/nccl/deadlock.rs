//! Finds ranks that wait for each other, where NCCL would hang.
//!
//! A rank whose oldest launch is long in flight tells a rank that it needs for it. If that one is
//! held up too, and makes the needed call only later, it passes the word on in the same way. Word
//! that comes back to a launch has found calls that fit no common order.
//!
//! A send counts as needing its receive, even where NCCL might buffer it, and time behind the
//! compute stream counts as held up. A host that waits in the ring is not seen.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::communicator::{Communicator, Flight, Series};
use super::fate::Fate;
use crate::Error;
use crate::ring::announce::mix;

/// How long a launch is in flight before it counts as held up.
const SUSPICION: Duration = Duration::from_secs(3);
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
/// It keeps a message within the limit on its size.
const LONGEST_PATH: usize = 256;

/// The series of a call in a message, as its receiver sees it.
const COLLECTIVE: u64 = 0;
const SEND: u64 = 1;
const RECEIVE: u64 = 2;

/// A world rank, and the number of its launch.
type Stop = [u64; 2];

pub(super) struct DeadlockSearch {
    next_search: Instant,
    messages_sent: u64,
}

impl DeadlockSearch {
    pub fn new() -> Self {
        Self { next_search: Instant::now(), messages_sent: 0 }
    }

    /// Called often. Fails the job if this rank is in a cycle.
    pub fn step(&mut self, communicators: &[Arc<Communicator>], fate: &Fate) {
        let messages = fate.messages();
        let flights = communicators.iter().filter_map(|each| Some((each, each.oldest_flight()?)));
        let oldest = flights.min_by_key(|(_, flight)| flight.number);
        let Some((owner, flight)) = oldest.filter(|(_, flight)| flight.since.elapsed() > SUSPICION)
        else {
            return;
        };
        let here = [fate.rank() as u64, flight.number];
        for (sender, message) in messages {
            let Some((&[group, series, place], path)) = message.split_first_chunk() else {
                continue;
            };
            let series = match series {
                SEND => Series::SendsTo(sender),
                RECEIVE => Series::ReceivesFrom(sender),
                _ => Series::Collectives,
            };
            let needed = communicators.iter().find(|each| each.group == group);
            if !needed.is_some_and(|each| each.makes_after((series, place), flight.number)) {
                continue;
            }
            let (path, _) = path.as_chunks();
            match path.iter().position(|stop| *stop == here) {
                Some(start) => return drop(fate.fail(deadlock(&path[start..]))),
                None => self.pass_on(&[path, &[here]].concat(), owner, &flight, fate),
            }
        }
        if Instant::now() >= self.next_search {
            self.pass_on(&[here], owner, &flight, fate);
            self.next_search = Instant::now() + SEARCH_INTERVAL;
        }
    }

    /// Tells one rank that `flight` needs, at random, so a large job makes no more traffic at each
    /// rank than a small one.
    fn pass_on(&mut self, path: &[Stop], owner: &Communicator, flight: &Flight, fate: &Fate) {
        if owner.others.is_empty() || path.len() > LONGEST_PATH {
            return;
        }
        self.messages_sent += 1;
        let chance = (mix(fate.rank() as u64, self.messages_sent) >> 32) as usize;
        let (series, place) = flight.calls[chance % flight.calls.len()];
        let (peer, series) = match series {
            Series::Collectives => (owner.others[chance % owner.others.len()], COLLECTIVE),
            Series::SendsTo(peer) => (peer, RECEIVE),
            Series::ReceivesFrom(peer) => (peer, SEND),
        };
        fate.tell(peer, &[&[owner.group, series, place], path.as_flattened()].concat());
    }
}

fn deadlock(cycle: &[Stop]) -> Error {
    let mut ranks: Vec<_> = cycle.iter().map(|[rank, _]| rank).collect();
    ranks.sort();
    Error::Mismatch(format!(
        "ranks {ranks:?} each wait for a call that another makes only later. On NCCL, make the calls \
         of all groups in one order on every rank, and start a receive before waiting for a send"
    ))
}
