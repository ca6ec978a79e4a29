//! Why a launcher is in no generation yet, in words.

use std::collections::BTreeSet;
use std::path::Path;

use super::Council;
use super::contacts::{Contact, Unreached};
use super::report::{Machine, Report, Stage};
use crate::locking::lock;

const MOST_MACHINES_NAMED: usize = 16;
const OPEN_PORTS: &str =
    "with --port P, a machine needs only port P open, and one more for each of its ranks";
const LIMIT: &str = "GRADMESH_JOIN_TIMEOUT sets the seconds to wait";

#[derive(Clone, PartialEq)]
pub(super) enum Wait {
    /// The job runs with all the machines that it may have. This wait has no time limit.
    Spare,
    /// For a note, and for the error if the time runs out.
    For { note: String, failure: String },
    /// A machine can be reached only one way, which no wait is likely to mend.
    Blocked(String),
}

impl Council {
    /// Given the compatible `peers` that it hears.
    pub(super) fn wait(&self, peers: &[&Report]) -> Wait {
        let last = self.own.votes.established.as_ref();
        let is_full = last
            .is_some_and(|last| last.machines.len() == self.range.most && !last.has(self.own.id()));
        let is_running = peers.iter().any(|peer| peer.stage == Stage::Working);
        if let Some(wait) = self.wait_for_firewall(peers) {
            wait
        } else if self.is_elastic() && is_full && is_running {
            Wait::Spare
        } else if peers.is_empty() && last.is_none() && !self.own.machine.is_master {
            self.wait_for_master()
        } else if let Some(wait) = self.wait_for_numbered_machines(peers) {
            wait
        } else {
            let note = self.lack(peers);
            Wait::For { failure: format!("gave up waiting for {note}; {LIMIT}"), note }
        }
    }

    fn wait_for_firewall(&self, peers: &[&Report]) -> Option<Wait> {
        if let Some(Unreached { node_rank, address, cause }) =
            lock(&self.gossip.contacts).unreached().first()
        {
            let (ip, port) = (address.ip(), address.port());
            let whom =
                if self.is_elastic() { "a machine".into() } else { format!("machine {node_rank}") };
            return Some(Wait::Blocked(format!(
                "{whom} cannot be reached at port {port} of {ip} ({cause}), though it reaches others; a firewall \
                 there is the likely cause: {OPEN_PORTS}"
            )));
        }
        // It is for the other to give up, since it has the address and the cause.
        let deaf = peers.iter().find(|peer| !peer.hears.contains_key(&self.own.id()))?;
        let failure = format!(
            "{} cannot reach this machine at its port {}; a firewall here is the likely cause: {OPEN_PORTS}",
            self.name(&deaf.machine),
            self.gossip.port
        );
        Some(Wait::For { note: format!("a connection: {failure}"), failure })
    }

    fn wait_for_master(&self) -> Wait {
        let at_master = Contact::Master(self.job.master_host.clone(), self.job.master_port);
        let obstacle = lock(&self.gossip.contacts).obstacle(&at_master);
        let (cause, place) =
            (obstacle.map_or("no answer".into(), |obstacle| obstacle.cause), self.place());
        let failure = format!(
            "{} did not reach machine 0 through {place} within {:?}: {cause}; check that it runs, its \
             firewall, and --master-addr, or raise GRADMESH_JOIN_TIMEOUT",
            self.name(&self.own.machine),
            self.job.join_timeout
        );
        Wait::For { note: format!("machine 0 at {place}"), failure }
    }

    fn wait_for_numbered_machines(&self, peers: &[&Report]) -> Option<Wait> {
        let is_absent = |node_rank: &usize| {
            *node_rank != self.job.rank
                && peers.iter().all(|peer| peer.machine.node_rank != *node_rank)
        };
        let numbers = if self.is_elastic() { 0..0 } else { 0..self.range.most };
        let absent = Vec::from_iter(numbers.filter(is_absent).map(|number| number.to_string()));
        let plural = if absent.len() == 1 { "" } else { "s" };
        let whom = format!("machine{plural} {} of {}", listed(&absent), self.range.most);
        let (place, tokens) = (self.place(), self.strangers());
        (!absent.is_empty()).then(|| Wait::For {
            note: format!("{whom} at {place}"),
            failure: format!("{whom} did not arrive in time at {place}{tokens}; {LIMIT}"),
        })
    }

    /// What keeps the machines that are there from forming a generation.
    fn lack(&self, peers: &[&Report]) -> String {
        let Self { own, range, .. } = self;
        let candidates = range.candidates(own, peers);
        let (count, fewest) = (candidates.len(), range.fewest());
        let is_missed = |machine: &&Machine| {
            !candidates.iter().any(|here| {
                here.id() == machine.id || here.machine.predecessors.contains(&machine.id)
            })
        };
        let missed = own.votes.generations().flat_map(|known| &known.machines).filter(is_missed);
        let missed = BTreeSet::from_iter(missed.map(|machine| self.name(machine)));
        let missed = listed(&Vec::from_iter(missed));
        if let Some(working) = peers.iter().find(|peer| peer.stage == Stage::Working) {
            format!(
                "the ranks of {} to end, or for a link to each of the job's machines",
                self.name(&working.machine)
            )
        } else if range.allows(own, &candidates) {
            format!("more machines at {}, for a moment", self.place())
        } else if own.needs_newcomer {
            "a machine that has the rest of the run's checkpoint".into()
        } else if count <= peers.len() {
            "machines that all reach each other".into()
        } else if missed.is_empty() {
            format!("{fewest} machines at {}, with {count} here{}", self.place(), self.strangers())
        } else if count < fewest {
            format!("{missed}, or any other: the job needs {fewest} machines, and has {count} here")
        } else {
            format!(
                "{missed}, since the job may be going on there. If it is not, start the rest again with \
                 --nnodes {count}, a --node-rank each, and --resume, or remove {}",
                self.record
                    .as_ref()
                    .map_or(Path::new("its record"), |record| &record.path)
                    .display()
            )
        }
    }

    fn place(&self) -> String {
        let reach =
            if self.job.names_loopback() { " (which only this machine can reach)" } else { "" };
        format!("port {} of {}{reach}", self.job.master_port, self.job.master_host)
    }

    fn strangers(&self) -> &'static str {
        match lock(&self.gossip.contacts).has_turned_token_away {
            true => ", and a process with another token was turned away",
            false => "",
        }
    }
}

fn listed(names: &[String]) -> String {
    match names.split_at_checked(MOST_MACHINES_NAMED) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
