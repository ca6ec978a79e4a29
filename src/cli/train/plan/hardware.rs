//! The devices of a job and the links between them, as far as they decide a step's time and fit.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::accel::Footprint;

/// With no speeds known, layouts are ranked as if these were: 1,000 FLOPs take as long as a byte.
const ASSUMED_FLOPS: f64 = 100e12;
const ASSUMED_LINK: Link = Link { bytes_per_second: 100e9, latency_seconds: 0.0 };

#[derive(Clone, Debug)]
pub(in crate::cli::train) struct Hardware {
    /// By each rank's number in the job.
    pub ranks: Vec<RankHardware>,
    pub links: Links,
    /// Whether a pipeline may hide its transfers behind extra micro-batches. Not so on NCCL.
    pub allows_extra_in_flight: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::cli::train) struct RankHardware {
    pub machine: usize,
    /// The rank's usable bytes. Ranks that share a host's or a card's memory each have a part of it.
    pub memory: u64,
    pub footprint: Footprint,
    pub speed: Speed,
}

impl RankHardware {
    /// Whether it differs at most in its machine.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        *self == Self { machine: self.machine, ..*other }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::cli::train) enum Speed {
    /// In matrix products, a second.
    Flops(f64),
    Measured(MeasuredSpeed),
}

impl Speed {
    /// A measured speed sets no bound on arithmetic.
    pub(super) fn stated_flops(self) -> f64 {
        match self {
            Self::Flops(rate) => rate,
            Self::Measured(_) => f64::INFINITY,
        }
    }
}

/// Times of the run's own model, objective and precision, on one rank with no recomputation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(in crate::cli::train) struct MeasuredSpeed {
    /// Of an average block. Other blocks are scaled from it by their FLOPs.
    pub block: PartSeconds,
    /// Of all that is outside the blocks, which is mostly the output layer with its loss.
    pub output: PartSeconds,
    /// For clipping and updating one element of a parameter that trains.
    pub optimizer_seconds_per_parameter: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(in crate::cli::train) struct PartSeconds {
    pub forward: PassSeconds,
    pub backward: PassSeconds,
}

/// The time of one micro-batch. An image counts as one token, and a pair for DPO as the tokens of
/// one of its two answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(in crate::cli::train) struct PassSeconds {
    pub fixed: f64,
    pub per_token: f64,
}

impl PassSeconds {
    pub fn for_tokens(self, tokens: f64) -> f64 {
        self.fixed + self.per_token * tokens
    }
}

/// One direction between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::cli::train) struct Link {
    pub bytes_per_second: f64,
    /// One way.
    pub latency_seconds: f64,
}

impl Link {
    pub const INSTANT: Self = Self { bytes_per_second: f64::INFINITY, latency_seconds: 0.0 };

    pub fn seconds_for(self, bytes: f64) -> f64 {
        bytes / self.bytes_per_second
    }

    /// The worse of the two in each respect.
    pub fn and(self, other: Self) -> Self {
        Self {
            bytes_per_second: self.bytes_per_second.min(other.bytes_per_second),
            latency_seconds: self.latency_seconds.max(other.latency_seconds),
        }
    }
}

#[derive(Clone, Debug)]
pub(in crate::cli::train) enum Links {
    /// What each rank has for itself. `tensor_parallel` holds among the ranks of a `tp` group.
    Stated { within_machine: Link, between_machines: Link, tensor_parallel: Option<Link> },
    /// From each machine to each, itself included. The ranks of a machine share its links to others.
    Measured(Vec<Vec<Link>>),
}

impl Hardware {
    /// Ranks of one speed on one machine, each with its `memory`.
    pub fn assumed(footprint: Footprint, memory: impl Iterator<Item = u64>) -> Self {
        let speed = Speed::Flops(ASSUMED_FLOPS);
        Self {
            ranks: memory
                .map(|memory| RankHardware { machine: 0, memory, footprint, speed })
                .collect(),
            links: Links::Stated {
                within_machine: ASSUMED_LINK,
                between_machines: ASSUMED_LINK,
                tensor_parallel: None,
            },
            allows_extra_in_flight: false,
        }
    }

    /// Of a job that has only these `ranks`, in this order.
    pub fn of_ranks(&self, ranks: &[usize]) -> Self {
        Self {
            ranks: ranks.iter().map(|&rank| self.ranks[rank]).collect(),
            links: self.links.clone(),
            allows_extra_in_flight: self.allows_extra_in_flight,
        }
    }

    pub(super) fn has_like_ranks(&self) -> bool {
        self.ranks.iter().all(|rank| rank.is_like(&self.ranks[0]))
    }

    /// The worst that any of these pairs of a sender and a receiver gets, when all send at once.
    pub(super) fn slowest_link(
        &self,
        axis: &str,
        pairs: impl Iterator<Item = (usize, usize)>,
    ) -> Link {
        let machines = pairs.map(|(from, to)| (self.ranks[from].machine, self.ranks[to].machine));
        match &self.links {
            Links::Stated { tensor_parallel: Some(link), .. } if axis == "tp" => *link,
            Links::Stated { within_machine, between_machines, .. } => {
                let mut machines = machines;
                if within_machine == between_machines || machines.any(|(from, to)| from != to) {
                    between_machines.and(*within_machine)
                } else {
                    *within_machine
                }
            }
            Links::Measured(table) => {
                let mut senders = BTreeMap::new();
                machines.for_each(|pair| *senders.entry(pair).or_insert(0.0) += 1.0);
                senders.into_iter().fold(Link::INSTANT, |slowest, ((from, to), senders)| {
                    let (link, sharers) = (table[from][to], if from == to { 1.0 } else { senders });
                    slowest.and(Link { bytes_per_second: link.bytes_per_second / sharers, ..link })
                })
            }
        }
    }
}
