//! The launchers of a job's machines, which agree on who takes part in each start of the ranks.
//!
//! None of them is in charge, so any may be lost. Each tells all the others its [`Report`], and
//! decides from the reports that it hears.

mod contacts;
mod election;
mod gossip;
mod listeners;
mod meeting;
mod record;
mod report;
#[cfg(test)]
mod tests;
mod wait;
mod working;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::contacts::{Contacts, Peer};
use self::election::Range;
use self::gossip::Gossip;
pub(super) use self::meeting::Met;
use self::record::{Memory, Record};
use self::report::{Generation, Id, Machine, Report, Stage};
use super::POLL_INTERVAL;
use super::sequel::Ending;
use crate::gate::Pass;
use crate::locking::lock;
use crate::rendezvous::{WIRE_FORMAT, fresh_id};
use crate::token::Token;
use crate::{Cluster, Error, Job, Result, notice};

/// Tells a launcher's port from a rank's.
const TICKET: u64 = 1;
/// How long a launcher that exits waits for those that it hears to have reached it, and to end.
const LINGER: Duration = Duration::from_secs(1);

/// One launcher's seat among the others.
pub(super) struct Council {
    /// Its ranks are the machines.
    job: Job,
    range: Range,
    token: Token,
    own: Report,
    published: Option<Report>,
    peers: BTreeMap<Id, Peer>,
    /// Of the launchers that have exited since this one's ranks last started.
    last_reports: Vec<Arc<Report>>,
    /// Where the launchers of the known generations were last reached.
    addresses: BTreeMap<Id, SocketAddr>,
    /// The generation whose ranks run here, or ran last.
    generation: Option<Generation>,
    /// How its other machines have ended.
    endings: BTreeMap<Id, Ending>,
    /// Present if the job has a range of machines.
    record: Option<Record>,
    gossip: Gossip,
}

impl Council {
    /// Starts listening, and looking for the other machines.
    pub fn join(cluster: &Cluster, ranks: usize) -> Result<Self> {
        let job = cluster.job_of_launchers()?;
        let token = job.token.resolve()?;
        let listeners = listeners::open_listeners(&job)?;
        let machine = Machine { id: fresh_id(), node_rank: job.rank, ranks, ..Machine::default() };
        let mut own = Report { machine, terms: terms(cluster, &job), ..Report::default() };
        let (mut record, mut addresses) = (None, BTreeMap::new());
        if job.is_elastic {
            let (opened, memory) = Record::open(&job_name(&job, &token))?;
            record = Some(opened);
            if let Some(memory) = memory {
                memory.pass_on(&mut own);
                addresses = memory.addresses;
            }
        }
        let contacts = Contacts::new(own.id(), &job, &addresses);
        let pass = Pass { token: token.clone(), ticket: TICKET };
        let gossip = Gossip::start(listeners, pass, &own.machine, contacts)?;
        Ok(Self {
            range: Range { fewest: cluster.min_nodes, most: cluster.nodes },
            published: None,
            peers: BTreeMap::new(),
            last_reports: Vec::new(),
            generation: None,
            endings: BTreeMap::new(),
            job,
            token,
            own,
            addresses,
            record,
            gossip,
        })
    }

    pub fn is_elastic(&self) -> bool {
        self.job.is_elastic
    }

    /// Takes in what has been heard, and tells the others of any change here.
    pub fn refresh(&mut self) {
        let mut contacts = lock(&self.gossip.contacts);
        self.peers = contacts.peers();
        self.last_reports.append(&mut contacts.last_reports);
        self.own.machine.is_master |= contacts.master() == Some(self.own.id());
        self.own.votes.exited.extend(&contacts.exited);
        drop(contacts);
        self.own.hears = self.peers.iter().map(|(&id, peer)| (id, peer.address)).collect();
        self.addresses.extend(&self.own.hears);
        self.note_endings();
        self.publish();
    }

    /// A vote is on disk before anyone hears of it.
    fn publish(&mut self) {
        let votes = &mut self.own.votes;
        let known = Vec::from_iter(votes.generations().flat_map(Generation::ids));
        votes.exited.retain(|id| known.contains(id));
        if self.published.as_ref() == Some(&self.own) {
            return;
        }
        self.addresses.retain(|id, _| known.contains(id) || self.peers.contains_key(id));
        if let Some(record) = &mut self.record {
            record.write(Memory::of(&self.own, self.addresses.clone())).unwrap_or_else(warn);
        }
        self.gossip.publish(self.published.insert(self.own.clone()));
    }

    /// Every report that is heard, and the last of each launcher that has just exited.
    fn reports(&self) -> impl Iterator<Item = &Report> {
        let heard = self.peers.values().map(|peer| &peer.report);
        heard.chain(&self.last_reports).map(|report| &**report)
    }

    fn compatible_peers(&self) -> Vec<Arc<Report>> {
        let heard = self.peers.values().map(|peer| peer.report.clone());
        heard.filter(|report| self.own.is_compatible_with(report)).collect()
    }

    /// With a range, machines need no numbers.
    fn name(&self, machine: &Machine) -> String {
        match self.addresses.get(&machine.id).filter(|_| self.is_elastic()) {
            Some(address) if address.ip().is_loopback() => format!("the machine at {address}"),
            Some(address) => format!("the machine at {}", address.ip()),
            None if self.is_elastic() && machine.id == self.own.id() => "this machine".into(),
            None => format!("machine {}", machine.node_rank),
        }
    }

    /// Tells the others that the job has ended with `status`.
    pub fn end_job(&mut self, status: u8) {
        self.part(Stage::JobOver(status));
        let has_ended = self.has_job_ended();
        if let Some(record) = self.record.as_mut().filter(|_| has_ended) {
            record.write(Memory::of_end(&self.own)).unwrap_or_else(warn);
        }
    }

    fn has_job_ended(&self) -> bool {
        self.range.has_ended(&self.own, &Vec::from_iter(self.reports()))
    }

    /// Tells the others that this machine exits.
    pub fn leave(&mut self) {
        self.part(Stage::Left);
    }

    fn part(&mut self, stage: Stage) {
        let (start, id) = (Instant::now(), self.own.id());
        self.own.stage = stage;
        loop {
            self.refresh();
            let is_heard = self.peers.values().all(|peer| peer.report.hears.contains_key(&id));
            let awaits_others =
                matches!(self.own.stage, Stage::JobOver(_)) && !self.has_job_ended();
            if is_heard && !awaits_others || start.elapsed() > LINGER {
                return;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

fn warn(error: Error) {
    notice::warning(&error.to_string());
}

fn terms(cluster: &Cluster, job: &Job) -> Vec<String> {
    let fewest = cluster.min_nodes.map(|fewest| format!("{fewest}:")).unwrap_or_default();
    vec![
        format!("gradmesh {} with wire format {WIRE_FORMAT}", env!("CARGO_PKG_VERSION")),
        format!("--nnodes {fewest}{}", cluster.nodes),
        format!("--max-restarts {}", cluster.max_restarts),
        format!("--liveness-seconds {}", job.liveness.as_secs_f64()),
    ]
}

/// The same for every launch with this token and master, and it gives neither away.
fn job_name(job: &Job, token: &Token) -> String {
    let name = token.derived(&format!("job at {} {}", job.master_host, job.master_port));
    name.reveal()[..16].into()
}
