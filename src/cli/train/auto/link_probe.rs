//! Times the links between machines, and one within each, with messages that grow.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::cli::train::plan::hardware::Link;
use crate::parallel::{Axis, DeviceMesh};
use crate::{DType, Device, Result, Tensor};

/// Messages are counted in pieces of this many bytes, and the first message is one piece.
const PIECE_BYTES: usize = 16 << 10;
const GROWTH: usize = 4;
/// A longer message sends the same buffer again, so that the probe takes little memory.
const MOST_PIECES_AT_ONCE: usize = 256;
const MOST_PINGS: usize = 7;
/// Other work can only delay a message, so on a fast link the best of a few counts.
const MOST_REPEATS: usize = 3;

/// How far a link's messages grow.
#[derive(Clone, Copy)]
pub(super) struct LinkBudget {
    /// A message that takes this long, apart from the latency, is the last.
    pub long_enough: Duration,
    pub most_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct TimedLink {
    pub ranks: [usize; 2],
    pub link: Link,
}

/// The pairs of ranks to time, in rounds whose pairs share no machine. `machines` has each one's
/// ranks. Each is timed against the next alone, so any count of them takes four rounds at most.
fn rounds(machines: &[Vec<usize>]) -> Vec<Vec<[usize; 2]>> {
    let count = machines.len();
    let to_next = |machine: usize| [machines[machine][0], machines[(machine + 1) % count][0]];
    let every_other = |first: usize| (first..count.saturating_sub(1)).step_by(2).map(to_next);
    vec![
        machines.iter().filter_map(|ranks| ranks.first_chunk().copied()).collect(),
        every_other(0).collect(),
        every_other(1).collect(),
        Vec::from_iter((count > 2).then(|| to_next(count - 1))),
    ]
}

/// The links that this rank has sent on. Every rank calls it.
pub(super) fn time_links(
    mesh: &DeviceMesh,
    machines: &[Vec<usize>],
    budget: LinkBudget,
) -> Result<Vec<TimedLink>> {
    let mut timed = Vec::new();
    for round in rounds(machines).iter().filter(|round| !round.is_empty()) {
        mesh.world().barrier()?;
        let Some(&[first, second]) = round.iter().find(|pair| pair.contains(&mesh.rank())) else {
            continue;
        };
        let peer = first + second - mesh.rank();
        let buffer = Tensor::zeros(mesh.device(), &[MOST_PIECES_AT_ONCE, PIECE_BYTES / 4])?;
        let end = LinkEnd { world: mesh.world(), device: mesh.device(), peer, buffer };
        for sender in [first, second] {
            match sender == peer {
                true => end.answer()?,
                false => timed.push(end.time(budget)?),
            }
        }
    }
    Ok(timed)
}

/// One end of a link. A message starts with its count of pieces, and gets a short answer.
struct LinkEnd<'a> {
    world: &'a Axis,
    device: &'a Device,
    peer: usize,
    /// A row is a piece.
    buffer: Tensor,
}

impl LinkEnd<'_> {
    /// In place of a count of pieces, it says that no message follows.
    const DONE: u32 = u32::MAX;

    fn time(&self, LinkBudget { long_enough, most_bytes }: LinkBudget) -> Result<TimedLink> {
        // The first message also opens the link.
        self.send(0)?;
        let round_trip = self.best_of(MOST_PINGS, 0, long_enough / 2)?;
        let (mut pieces, mut earlier_seconds) = (1, 0.0);
        let seconds = loop {
            let is_largest = GROWTH * pieces * PIECE_BYTES > most_bytes;
            let repeats = if is_largest { MOST_REPEATS } else { 1 };
            let seconds = self.best_of(repeats, pieces, long_enough)?;
            if is_largest || seconds - round_trip >= long_enough.as_secs_f64() {
                break seconds;
            }
            (pieces, earlier_seconds) = (GROWTH * pieces, seconds);
        };
        self.announce(Self::DONE)?;
        let bytes_per_second = rate(pieces * PIECE_BYTES, seconds, earlier_seconds, round_trip);
        let link = Link { bytes_per_second, latency_seconds: round_trip / 2.0 };
        Ok(TimedLink { ranks: [self.world.rank(), self.peer], link })
    }

    /// The least seconds of up to `count` messages, of which none starts after `patience`.
    fn best_of(&self, count: usize, pieces: usize, patience: Duration) -> Result<f64> {
        let (started, mut best) = (Instant::now(), self.send(pieces)?);
        for _ in (1..count).take_while(|_| started.elapsed() < patience) {
            best = best.min(self.send(pieces)?);
        }
        Ok(best)
    }

    /// The seconds until a message of so many `pieces` is answered.
    fn send(&self, pieces: usize) -> Result<f64> {
        let (buffer, count) = self.buffer(pieces)?;
        self.device.synchronize()?;
        let started = Instant::now();
        self.announce(pieces as u32)?;
        (0..count).try_for_each(|_| self.world.send(&buffer, self.peer))?;
        self.hear()?;
        Ok(started.elapsed().as_secs_f64())
    }

    fn answer(&self) -> Result<()> {
        loop {
            let pieces = self.hear()?;
            if pieces == Self::DONE {
                return Ok(());
            }
            let (buffer, count) = self.buffer(pieces as usize)?;
            (0..count).try_for_each(|_| self.world.receive(&buffer, self.peer))?;
            self.announce(0)?;
        }
    }

    /// A buffer for a message of `pieces`, and how often it is sent.
    fn buffer(&self, pieces: usize) -> Result<(Tensor, usize)> {
        let rows = self.buffer.narrow(0, 0, pieces.min(MOST_PIECES_AT_ONCE))?;
        Ok((rows, pieces.div_ceil(MOST_PIECES_AT_ONCE)))
    }

    fn announce(&self, number: u32) -> Result<()> {
        self.world.send(&Tensor::from_ids(self.device, &[number], &[1])?, self.peer)
    }

    fn hear(&self) -> Result<u32> {
        let number = Tensor::uninitialized(self.device, DType::U32, &[1])?;
        self.world.receive(&number, self.peer)?;
        Ok(number.to_ids()?[0])
    }
}

/// The bytes a second of a message that took `seconds`, after one [`GROWTH`] times smaller took
/// `earlier_seconds`. A shaped link lets the first bytes of each through at once, which makes a
/// message seem fast, but not the difference between two.
fn rate(bytes: usize, seconds: f64, earlier_seconds: f64, round_trip: f64) -> f64 {
    let whole = (seconds - round_trip).max(seconds / 2.0);
    let by_difference = (seconds - earlier_seconds.max(round_trip)) / (1.0 - 1.0 / GROWTH as f64);
    bytes as f64 / whole.max(by_difference)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_job_takes_four_rounds_in_which_no_machine_is_timed_twice() {
        let pairs =
            |count: usize| rounds(&Vec::from_iter((0..count).map(|at| vec![2 * at, 2 * at + 1])));
        assert_eq!(pairs(1), [vec![[0, 1]], vec![], vec![], vec![]]);
        assert_eq!(pairs(2)[1..], [vec![[0, 2]], vec![], vec![]]);
        assert_eq!(pairs(3)[1..], [vec![[0, 2]], vec![[2, 4]], vec![[4, 0]]]);
        for count in [4, 7, 1000] {
            let rounds = pairs(count);
            assert_eq!(rounds.iter().flatten().count(), 2 * count);
            for round in rounds {
                let ranks = std::collections::BTreeSet::from_iter(round.iter().flatten());
                assert_eq!(ranks.len(), 2 * round.len());
            }
        }
    }

    #[test]
    fn neither_the_latency_nor_a_burst_changes_the_rate() {
        let (true_rate, round_trip, bytes) = (12.5e6, 0.01, 4 << 20);
        for burst in [0, 1 << 17, 1 << 20] {
            let seconds = |bytes: usize| round_trip + (bytes - burst) as f64 / true_rate;
            let found = rate(bytes, seconds(bytes), seconds(bytes / GROWTH), round_trip);
            assert!((found / true_rate - 1.0).abs() < 1e-9, "{found} with a burst of {burst}");
        }
    }
}
