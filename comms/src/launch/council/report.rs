//! What each launcher tells all the others, whenever it changes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::launch::sequel::{Ending, Restarts};

/// Of one launcher's process. A machine that comes back has a new one.
pub(super) type Id = u64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(super) machine: Machine,
    /// The settings that all machines must share.
    pub(super) terms: Vec<String>,
    /// The launchers whose reports it gets, and where it reaches them.
    pub(super) hears: BTreeMap<Id, SocketAddr>,
    pub(super) votes: Votes,
    pub(super) stage: Stage,
    /// The number of the latest generation in which this process has started ranks.
    pub(super) started: Option<u64>,
    /// How those ranks ended.
    pub(super) ending: Option<Ending>,
    /// Whether it has heard of an ending after which it will not start its ranks again.
    #[serde(default)]
    pub(super) will_end_job: bool,
    pub(super) restarts: Restarts,
    /// Whether its ranks have found that they cannot go on without a further machine.
    pub(super) needs_newcomer: bool,
    /// The lineages of the last jobs that this machine has seen end.
    pub(super) ended: Vec<u64>,
    /// By Ctrl-Z, so that its silence is no loss.
    pub(super) is_suspended: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Machine {
    pub id: Id,
    /// The launchers of the job that ran on this machine before.
    pub predecessors: BTreeSet<Id>,
    pub node_rank: usize,
    /// Whether it answers at the master's address.
    pub is_master: bool,
    pub ranks: usize,
    /// Where the ranks meet if it is the first machine.
    pub ranks_port: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Stage {
    /// It has no ranks, and wants to be in the next generation.
    #[default]
    Waiting,
    /// Its ranks run, or it waits for those of the others to end.
    Working,
    /// It has not met the others, and exits with this error.
    GaveUp { reason: String, is_bad_input: bool },
    /// The job has ended with this status.
    JobOver(u8),
    /// It exits, and the job may go on.
    Left,
}

/// What a launcher knows of the job's generations.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Votes {
    /// The latest that all of its machines have accepted.
    pub established: Option<Generation>,
    /// Later ones that it has accepted, and that may have been established without its knowledge.
    pub pending: Vec<Generation>,
    /// The number of the pending one that it accepts now.
    pub accepted: Option<u64>,
    /// The launchers of all these that are known to have exited.
    pub exited: BTreeSet<Id>,
}

/// The machines of one start of the ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Generation {
    pub number: u64,
    pub proposer: Id,
    /// In the order of their ranks.
    pub machines: Vec<Machine>,
    /// Those that were not in the generation before, if there was one.
    pub newcomers: BTreeSet<Id>,
    /// The same in all generations that follow from each other.
    pub lineage: u64,
    /// The same for as long as any launcher of those lives.
    pub launch_id: String,
    /// Whether ranks have been started in this launch before.
    pub is_restart: bool,
    pub restarts: Restarts,
}

impl Machine {
    /// The lowest comes first in a generation.
    pub fn precedence(&self) -> impl Ord + use<> {
        (self.node_rank, !self.is_master, self.id)
    }
}

impl Generation {
    pub fn ids(&self) -> impl Iterator<Item = Id> {
        self.machines.iter().map(|machine| machine.id)
    }

    pub fn has(&self, id: Id) -> bool {
        self.ids().any(|member| member == id)
    }
}

impl Votes {
    pub fn generations(&self) -> impl Iterator<Item = &Generation> {
        self.established.iter().chain(&self.pending)
    }

    pub fn accepted(&self) -> Option<&Generation> {
        self.pending.iter().find(|generation| Some(generation.number) == self.accepted)
    }
}

impl Report {
    pub(super) fn id(&self) -> Id {
        self.machine.id
    }

    /// Whether each of the two can reach the other.
    pub(super) fn is_linked_to(&self, other: &Self) -> bool {
        self.hears.contains_key(&other.id()) && other.hears.contains_key(&self.id())
    }

    /// That of the generations in which this process has started ranks, if it has.
    pub(super) fn lineage(&self) -> Option<u64> {
        self.started.and(self.votes.established.as_ref()).map(|generation| generation.lineage)
    }

    /// The generation that it proposes.
    pub(super) fn proposal(&self) -> Option<&Generation> {
        let accepted = self.votes.accepted().filter(|_| self.stage == Stage::Waiting);
        accepted.filter(|generation| generation.proposer == self.id())
    }

    /// Whether it is in the job of `generation`, and has not been left behind before that.
    pub(super) fn knows_generation(&self, generation: &Generation) -> bool {
        self.votes.established.as_ref().is_some_and(|latest| {
            latest.lineage == generation.lineage && latest.number >= generation.number
        })
    }

    /// Whether it has seen the end of the job that `other` is still in.
    pub(super) fn has_outlived(&self, other: &Self) -> bool {
        other.lineage().is_some_and(|lineage| self.ended.contains(&lineage))
    }

    /// Whether the two may be in one generation.
    pub(super) fn is_compatible_with(&self, other: &Self) -> bool {
        let lineages = self.lineage().zip(other.lineage());
        self.terms == other.terms
            && !self.has_outlived(other)
            && !other.has_outlived(self)
            && lineages.is_none_or(|(ours, theirs)| ours == theirs)
    }
}
