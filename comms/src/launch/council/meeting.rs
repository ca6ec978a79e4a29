//! A launcher's wait for the next generation, and what it says while there is none.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use super::contacts::{Contact, Unreached};
use super::election::Election;
use super::record::Record;
use super::report::{Generation, Report, Stage};
use super::{Council, job_name};
use crate::launch::sequel::Restarts;
use crate::launch::{POLL_INTERVAL, Start};
use crate::locking::lock;
use crate::{Error, Result, notice};

/// How long a wait's reason must hold before it is told, at most.
const SILENT_WAITING: Duration = Duration::from_secs(5);
const MOST_MACHINES_NAMED: usize = 16;
const OPEN_PORTS: &str = "a firewall there is the likely cause: with --port P, a machine needs only \
                          port P open, and one more for each of its ranks";

/// Why there is no generation yet.
#[derive(Clone, PartialEq)]
enum Wait {
    /// The job runs with all the machines that it may have. This wait has no time limit.
    Spare,
    /// For a note, and for the error if the time runs out.
    For { note: String, failure: String },
    /// A machine can be reached only one way, which no wait is likely to mend.
    Blocked(String),
}

pub(in crate::launch) enum Met {
    Start(Start),
    /// The job has ended without this machine, with that status.
    JobOver(u8),
}

impl Council {
    /// Waits until this machine is in a generation. Its ranks would meet at `ranks_port`.
    pub fn meet(&mut self, ranks_port: u16, restarts: Restarts) -> Result<Met> {
        (self.own.machine.ranks_port, self.own.restarts) = (ranks_port, restarts);
        self.own.stage = Stage::Waiting;
        let met = self.await_generation();
        match &met {
            Ok(Met::Start(_)) => {}
            Ok(Met::JobOver(status)) => self.end_job(*status),
            Err(error) => {
                let is_bad_input = matches!(error, Error::Config(_));
                self.part(Stage::GaveUp { reason: error.to_string(), is_bad_input });
            }
        }
        met
    }

    fn await_generation(&mut self) -> Result<Met> {
        let mut deadline = Instant::now() + self.job.join_timeout;
        let mut election = Election::new(self.range, Instant::now());
        let (mut latest, mut since, mut told) = (None, Instant::now(), None);
        loop {
            self.refresh();
            let peers = self.compatible_peers();
            let peers = Vec::from_iter(peers.iter().map(|report| &**report));
            let generation = election.step(&mut self.own, &peers, Instant::now());
            self.publish();
            if let Some(generation) = generation {
                return Ok(Met::Start(self.start(generation)));
            }
            self.check_terms()?;
            if let Some(status) = self.end_of_others()? {
                return Ok(Met::JobOver(status));
            }
            let wait = self.wait(&peers);
            if latest.replace(wait.clone()).as_ref() != Some(&wait) {
                since = Instant::now();
            }
            // A machine that has trained may be cut off for a while, and then come back.
            let is_hopeless = self.own.started.is_none()
                && !self.is_elastic()
                && since.elapsed() > self.job.liveness.max(SILENT_WAITING);
            let is_late = Instant::now() > deadline;
            let note = match wait {
                Wait::Spare => {
                    deadline = Instant::now() + self.job.join_timeout;
                    "the job has all the machines that --nnodes allows; this one is a spare".into()
                }
                Wait::Blocked(failure) if is_late || is_hopeless => return Err(Error::Rendezvous(failure)),
                Wait::For { failure, .. } if is_late => return Err(Error::Rendezvous(failure)),
                Wait::For { note, .. } => format!("waiting for {note}"),
                Wait::Blocked(note) => format!("waiting, since {note}"),
            };
            let is_due = since.elapsed() > SILENT_WAITING.min(self.job.liveness / 2);
            if is_due && told.as_ref() != Some(&note) {
                notice::note(told.insert(note));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn start(&mut self, generation: Generation) -> Start {
        let (id, machines) = (self.own.id(), &generation.machines);
        let before = machines.iter().take_while(|machine| machine.id != id);
        let Generation { number, launch_id, restarts, .. } = &generation;
        let start = Start {
            first_rank: before.map(|machine| machine.ranks).sum(),
            size: machines.iter().map(|machine| machine.ranks).sum(),
            master: (self.host_of_first(&generation), machines[0].ranks_port),
            // Ranks of an earlier generation, as on a machine that wakes, are strangers to these.
            token: self.token.derived(&format!("generation {number} of {launch_id}")),
            launch_id: launch_id.clone(),
            restarts: *restarts,
        };
        if self.is_elastic() {
            let names = Vec::from_iter(machines.iter().map(|machine| self.name(machine)));
            let (count, most) = (names.len(), self.range.most);
            notice::note(&format!("starting on {count} of {most} machines; the first is {}", names[0]));
        } else {
            Record::remove_all(&job_name(&self.job, &self.token));
        }
        (self.own.stage, self.own.started, self.own.ending) = (Stage::Working, Some(*number), None);
        self.generation = Some(generation);
        self.endings.clear();
        self.refresh();
        self.last_reports.clear();
        start
    }

    /// An address of the first machine that every machine can reach.
    fn host_of_first(&self, generation: &Generation) -> String {
        if !self.is_elastic() {
            return self.job.master_host.clone();
        }
        let others = self.reports().filter(|report| generation.has(report.id()));
        let reached = std::iter::once(&self.own).chain(others);
        let reached = reached.filter_map(|report| report.hears.get(&generation.machines[0].id));
        let best = reached.map(|address| address.ip()).min_by_key(IpAddr::is_loopback);
        best.unwrap_or(Ipv4Addr::LOCALHOST.into()).to_string()
    }

    /// Fails if this launcher was started wrongly. One that has trained ignores such a launcher.
    fn check_terms(&self) -> Result<()> {
        if self.own.started.is_some() {
            return Ok(());
        }
        let Self { own, job, .. } = self;
        let at_master = Contact::Master(job.master_host.clone(), job.master_port);
        let obstacle = lock(&self.gossip.contacts).obstacle(&at_master);
        if obstacle.is_some_and(|obstacle| obstacle.is_wrong_token) {
            return Err(Error::Config(format!(
                "machine 0, at port {} of {}, has another token than {}; give every machine the \
                 same, and each job its own port",
                job.master_port,
                job.master_host,
                self.name(&own.machine)
            )));
        }
        for peer in self.peers.values() {
            let (theirs, names) = (&peer.report, [&peer.report.machine, &own.machine].map(|machine| self.name(machine)));
            let difference = theirs.terms.iter().zip(&own.terms).find(|(theirs, ours)| theirs != ours);
            // With a range, the others need not fail because one machine is wrong.
            let is_ours_to_mend = !self.is_elastic() || theirs.started.is_some() || theirs.machine.is_master;
            if let Some((theirs, ours)) = difference.filter(|_| is_ours_to_mend) {
                let [other, this] = names;
                return Err(Error::Config(format!("{other} has {theirs}, but {this} has {ours}; give each the same")));
            }
            if !self.is_elastic() && theirs.machine.node_rank == job.rank && own.is_linked_to(theirs) {
                return Err(Error::Config(format!(
                    "two processes claim to be machine {}, here and on {}; give each its own \
                     --node-rank, and each job its own port",
                    job.rank,
                    peer.address.ip()
                )));
            }
        }
        Ok(())
    }

    /// The job's status, if another launcher has seen it end. Where every machine is needed, one
    /// that gives up ends the wait of all, so that each tells the same cause.
    fn end_of_others(&self) -> Result<Option<u8>> {
        let launch_id = self.own.votes.established.as_ref().map(|last| &*last.launch_id);
        for report in self.reports() {
            match &report.stage {
                Stage::JobOver(status) if report.launch_id().is_some() && report.launch_id() == launch_id => {
                    notice::failure(&format!("the job has ended, with status {status}"));
                    return Ok(Some(*status));
                }
                Stage::GaveUp { reason, is_bad_input } if !self.is_elastic() => match is_bad_input {
                    true if self.own.started.is_some() => {}
                    true => return Err(Error::Config(reason.clone())),
                    false => return Err(Error::Rendezvous(reason.clone())),
                },
                _ => {}
            }
        }
        Ok(None)
    }

    fn wait(&self, peers: &[&Report]) -> Wait {
        let Self { own, job, range, .. } = self;
        let contacts = lock(&self.gossip.contacts);
        let last = own.votes.established.as_ref();
        let waiting_for = |note: String, failure: String| Wait::For { note, failure };
        let limit = "GRADMESH_JOIN_TIMEOUT sets the seconds to wait";
        if let Some(Unreached { node_rank, address, cause }) = contacts.unreached().first() {
            let (ip, port) = (address.ip(), address.port());
            let whom = if self.is_elastic() { "a machine".into() } else { format!("machine {node_rank}") };
            return Wait::Blocked(format!("{whom} cannot be reached at port {port} of {ip} ({cause}); {OPEN_PORTS}"));
        }
        if let Some(peer) = peers.iter().find(|peer| !peer.hears.contains_key(&own.id())) {
            let (other, port) = (self.name(&peer.machine), self.gossip.port);
            let problem = format!("{other} cannot reach this machine at its port {port}; {}", OPEN_PORTS.replace("there", "here"));
            // The other gives up, and tells the cause that it sees.
            return waiting_for(format!("a connection: {problem}"), problem);
        }
        let is_running = peers.iter().any(|peer| peer.stage == Stage::Working);
        if is_running && last.is_some_and(|last| last.machines.len() == range.most && !last.has(own.id())) && self.is_elastic() {
            return Wait::Spare;
        }
        if peers.is_empty() && last.is_none() && !own.machine.is_master {
            let at_master = Contact::Master(job.master_host.clone(), job.master_port);
            let cause = contacts.obstacle(&at_master).map_or("no answer".into(), |obstacle| obstacle.cause);
            let place = format!("port {} of {}", job.master_port, job.master_host);
            let failure = format!(
                "{} did not reach machine 0 through {place} within {:?}: {cause}; check that it runs, \
                 its firewall, and --master-addr, or raise GRADMESH_JOIN_TIMEOUT",
                self.name(&own.machine),
                job.join_timeout
            );
            return waiting_for(format!("machine 0 at {place} ({cause})"), failure);
        }
        let tokens = if contacts.has_turned_token_away { ", and a process with another token was turned away" } else { "" };
        let reach = if job.names_loopback() { ", which only this machine can reach" } else { "" };
        let place = format!("port {} of {}{reach}", job.master_port, job.master_host);
        let is_here = |node_rank: usize| node_rank == job.rank || peers.iter().any(|peer| peer.machine.node_rank == node_rank);
        let absent = Vec::from_iter((0..range.most).filter(|&node_rank| !self.is_elastic() && !is_here(node_rank)));
        if !absent.is_empty() {
            let whom = format!("{} of {}", numbered_machines(&absent), range.most);
            return waiting_for(format!("{whom} at {place}"), format!("{whom} did not arrive in time at {place}{tokens}; {limit}"));
        }
        let count = range.candidates(own, peers).len();
        let is_missed = |id: &_| *id != own.id() && !own.hears.contains_key(id) && !own.votes.exited.contains(id);
        let missed = own.votes.generations().flat_map(|known| &known.machines).filter(|machine| is_missed(&machine.id));
        let mut missed = Vec::from_iter(missed.map(|machine| self.name(machine)));
        missed.sort();
        missed.dedup();
        missed.truncate(MOST_MACHINES_NAMED);
        let missed = missed.join(", ");
        let what = if count >= range.fewest() && missed.is_empty() {
            format!("more machines at {place}, for a moment")
        } else if count >= range.fewest() {
            format!(
                "{missed}: most of the job's machines are out of reach, and may be going on without this one. If they \
                 are gone for good, start the rest again with --nnodes {count}, a --node-rank each, and --resume"
            )
        } else if !missed.is_empty() {
            format!("{missed}, or others: {count} of the {} machines that the job needs are here", range.fewest())
        } else if peers.len() >= count {
            "machines that all reach each other, and whose ranks have ended".into()
        } else {
            format!("{} machines at {place}; {count} {} here{tokens}", range.fewest(), if count == 1 { "is" } else { "are" })
        };
        waiting_for(what.clone(), format!("gave up waiting for {what}; {limit}"))
    }
}

/// Such as `machines 1, 2`.
fn numbered_machines(node_ranks: &[usize]) -> String {
    let named = Vec::from_iter(node_ranks.iter().take(MOST_MACHINES_NAMED).map(usize::to_string));
    let plural = if node_ranks.len() == 1 { "" } else { "s" };
    match node_ranks.len() - named.len() {
        0 => format!("machine{plural} {}", named.join(", ")),
        unnamed => format!("machines {} and {unnamed} more", named.join(", ")),
    }
}
