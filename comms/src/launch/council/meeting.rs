//! A launcher's wait for the next generation, and what it says while there is none.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use super::contacts::{Contact, Peer};
use super::election::{Election, inherit_votes};
use super::record::Record;
use super::report::{Generation, Stage};
use super::wait::Wait;
use super::{Council, job_name};
use crate::launch::POLL_INTERVAL;
use crate::launch::generation::Start;
use crate::launch::sequel::Restarts;
use crate::locking::lock;
use crate::{Error, Result, notice};

/// How long a wait's reason must hold before it is told, at most.
const SILENT_WAITING: Duration = Duration::from_secs(5);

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
        self.own.needs_newcomer = self.own.ending.is_some_and(|ending| ending.needs_machine);
        // Whoever gave up while the ranks ran was no part of the job.
        self.last_reports.retain(|report| !matches!(report.stage, Stage::GaveUp { .. }));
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
            for last in &self.last_reports {
                if self.own.is_compatible_with(last) {
                    inherit_votes(&mut self.own, last);
                }
            }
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
                Wait::Blocked(failure) if is_late || is_hopeless => {
                    return Err(Error::Rendezvous(failure));
                }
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
            is_restart: generation.is_restart,
            restarts: *restarts,
        };
        if self.is_elastic() {
            let names = Vec::from_iter(machines.iter().map(|machine| self.name(machine)));
            let (count, most) = (names.len(), self.range.most);
            notice::note(&format!(
                "starting on {count} of {most} machines; the first is {}",
                names[0]
            ));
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
        // Where every machine is needed, one that works is ending an earlier job.
        let is_meeting = |peer: &&Peer| self.is_elastic() || peer.report.stage == Stage::Waiting;
        for peer in
            self.peers.values().filter(is_meeting).filter(|peer| !own.has_outlived(&peer.report))
        {
            let (theirs, names) = (
                &peer.report,
                [&peer.report.machine, &own.machine].map(|machine| self.name(machine)),
            );
            let difference =
                theirs.terms.iter().zip(&own.terms).find(|(theirs, ours)| theirs != ours);
            // With a range, the others need not fail because one machine is wrong.
            let is_ours_to_mend =
                !self.is_elastic() || theirs.started.is_some() || theirs.machine.is_master;
            if let Some((theirs, ours)) = difference.filter(|_| is_ours_to_mend) {
                let [other, this] = names;
                return Err(Error::Config(format!(
                    "{other} has {theirs}, but {this} has {ours}; give each the same"
                )));
            }
            if !self.is_elastic()
                && theirs.machine.node_rank == job.rank
                && own.is_linked_to(theirs)
            {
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
        let last = self.own.votes.established.as_ref();
        for report in self.reports() {
            let is_of_this_job = report.lineage().is_some()
                && last.is_some_and(|last| report.knows_generation(last));
            match &report.stage {
                Stage::JobOver(status) if is_of_this_job && self.own.started.is_some() => {
                    match status {
                        0 => notice::note("the job has ended on the other machines"),
                        _ => notice::failure("the job has failed on the other machines"),
                    }
                    return Ok(Some(*status));
                }
                // This command may have been meant for another job, so it has not succeeded.
                Stage::JobOver(_) if is_of_this_job && self.is_elastic() => {
                    notice::failure(
                        "the job at this port has ended, and this machine took no part in it",
                    );
                    return Ok(Some(1));
                }
                _ if report.has_outlived(&self.own) => {
                    notice::failure("the job has ended without this machine");
                    return Ok(Some(1));
                }
                Stage::GaveUp { reason, is_bad_input } if !self.is_elastic() => {
                    match is_bad_input {
                        true if self.own.started.is_some() => {}
                        true => return Err(Error::Config(reason.clone())),
                        false => return Err(Error::Rendezvous(reason.clone())),
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }
}
