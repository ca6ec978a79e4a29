//! What a launcher learns of the other machines while its generation works, and when that ends.

use std::time::{Duration, Instant};

use super::Council;
use super::report::{Machine, Report, Stage};
use crate::launch::POLL_INTERVAL;
use crate::launch::ranks::LONGEST_LAST_SAVE;
use crate::launch::sequel::{BAD_INPUT, Ending, Joined, Outcome};
use crate::locking::lock;
use crate::notice;

/// How long the other machines get to end after a failure, where every one is needed anyway.
const PATIENCE_AFTER_FAILURE: Duration = Duration::from_secs(6);
/// For a report to leave before this process stops.
const SENDING: Duration = Duration::from_millis(100);
const SILENT_WAITING: Duration = Duration::from_secs(10);

impl Council {
    /// The other machines of this generation.
    fn fellows(&self) -> impl Iterator<Item = &Machine> {
        let machines = self.generation.iter().flat_map(|generation| &generation.machines);
        machines.filter(|machine| machine.id != self.own.id())
    }

    fn report_of(&self, machine: &Machine) -> Option<&Report> {
        self.peers.get(&machine.id).map(|peer| &*peer.report)
    }

    pub(super) fn note_endings(&mut self) {
        let ending_of = |report: &Report| {
            let is_fellow = self.fellows().any(|fellow| fellow.id == report.id());
            let ending = report.ending.filter(|_| report.started == self.own.started && is_fellow);
            Some((report.id(), ending?))
        };
        let endings = Vec::from_iter(self.reports().filter_map(ending_of));
        self.endings.extend(endings);
        let has_no_sequel = |ending: &Ending| {
            ending.stops_job || ending.status == BAD_INPUT && self.joined() == Joined::Nobody
        };
        // The machine with that ending exits long before the ranks here have ended.
        self.own.will_end_job |=
            self.own.stage == Stage::Working && self.endings.values().any(has_no_sequel);
    }

    /// Whether a later generation has been established, which needs this one to be over.
    fn is_superseded(&self) -> bool {
        let is_later = |report: &Report| {
            let established = report.votes.established.as_ref();
            report.lineage() == self.own.lineage()
                && established.map(|generation| generation.number) > self.own.started
        };
        self.reports().any(is_later)
    }

    /// Whether `machine` is missed. One that is left out of the work still has a vote.
    fn is_lost(&self, machine: &Machine) -> bool {
        let has_ended = self.endings.contains_key(&machine.id);
        let may_vote = self.is_elastic() && !self.own.votes.exited.contains(&machine.id);
        self.report_of(machine).is_none() && (!has_ended || may_vote)
    }

    /// In words, why the ranks here cannot go on.
    pub fn news(&self) -> Option<String> {
        let failure = |machine: &Machine| {
            let status = self.endings.get(&machine.id)?.status;
            (status != 0)
                .then(|| format!("the ranks of {} ended with status {status}", self.name(machine)))
        };
        let loss = |machine: &Machine| {
            if self.own.votes.exited.contains(&machine.id) {
                format!("the launcher of {} died", self.name(machine))
            } else if self.peers.is_empty() && self.fellows().count() > 1 {
                "this machine is cut off from the others".into()
            } else {
                format!("{} is frozen or cut off", self.name(machine))
            }
        };
        let lost = || self.fellows().find(|machine| self.is_lost(machine)).map(loss);
        let superseded = || self.is_superseded().then(|| "the job has gone on without them".into());
        superseded().or_else(lost).or_else(|| self.fellows().find_map(failure))
    }

    /// Whether a machine has lately been silent for so long that ranks may have given it up.
    pub fn has_doubted_a_machine(&self) -> bool {
        let doubt = lock(&self.gossip.contacts).last_doubt;
        let is_recent =
            |doubt: Instant| doubt.elapsed() < self.job.liveness + PATIENCE_AFTER_FAILURE;
        doubt.is_some_and(is_recent)
            || self.is_superseded()
            || self.fellows().any(|machine| self.is_lost(machine))
    }

    /// A machine that waits, that the job has room for, and that all of its machines reach.
    pub fn joining_machine(&self) -> Option<String> {
        let generation = self.generation.as_ref()?;
        if !self.is_elastic() || generation.machines.len() == self.range.most {
            return None;
        }
        let may_join = |report: &&Report| {
            let is_linked = |fellow: &Machine| {
                self.report_of(fellow).is_some_and(|fellow| fellow.is_linked_to(report))
            };
            report.stage == Stage::Waiting
                && !generation.has(report.id())
                && self.own.is_compatible_with(report)
                && self.own.is_linked_to(report)
                && self.fellows().all(is_linked)
        };
        let joining = self.peers.values().map(|peer| &*peer.report).find(may_join);
        joining.map(|report| self.name(&report.machine))
    }

    pub fn suspended_machine(&self) -> Option<String> {
        let is_suspended =
            |machine: &&Machine| self.report_of(machine).is_some_and(|report| report.is_suspended);
        self.fellows().find(is_suspended).map(|machine| self.name(machine))
    }

    pub fn announce_suspension(&mut self, is_suspended: bool) {
        self.own.is_suspended = is_suspended;
        self.publish();
        if is_suspended {
            std::thread::sleep(SENDING);
        }
    }

    /// How the generation has ended, given how it has here. With no failure, the other machines get
    /// `patience` to end.
    pub fn conclude(
        &mut self,
        local: Ending,
        patience: Duration,
        mut is_interrupted: impl FnMut() -> bool,
    ) -> Outcome {
        self.own.ending = Some(local);
        let joined = self.joined();
        let is_settled = local.status != 0 && local.stops_job
            || local.status == BAD_INPUT && joined == Joined::Nobody;
        let after_failure = if self.is_elastic() { LONGEST_LAST_SAVE } else { Duration::ZERO }
            + PATIENCE_AFTER_FAILURE;
        let (started, mut first_failure, mut has_told) = (Instant::now(), None, false);
        loop {
            self.refresh();
            let is_working = |machine: &&Machine| {
                self.report_of(machine).is_some() && !self.endings.contains_key(&machine.id)
            };
            let Some(working) = self.fellows().find(is_working) else { break };
            if local.status != 0 || self.news().is_some() {
                first_failure.get_or_insert_with(Instant::now);
            }
            let since_failure = first_failure.map(|failure| failure.elapsed());
            let is_late =
                since_failure.map_or(started.elapsed() >= patience, |since| since > after_failure);
            if is_settled || is_late || self.is_superseded() || is_interrupted() {
                break;
            }
            if since_failure > Some(SILENT_WAITING) && !std::mem::replace(&mut has_told, true) {
                notice::note(&format!("waiting for the ranks of {} to end", self.name(working)));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        let is_lost =
            |machine: &Machine| self.is_lost(machine) && !self.endings.contains_key(&machine.id);
        Outcome {
            local,
            others: self.endings.values().copied().collect(),
            has_lost_machine: self.fellows().any(is_lost) || self.is_superseded(),
            joined,
            ..Outcome::default()
        }
    }

    fn joined(&self) -> Joined {
        let Some(generation) = self.generation.as_ref() else { return Joined::Nobody };
        let veterans = generation.machines.len().saturating_sub(generation.newcomers.len());
        if generation.newcomers.is_empty() || veterans < self.range.fewest() {
            Joined::Nobody
        } else if generation.newcomers.contains(&self.own.id()) {
            Joined::ThisMachine
        } else {
            Joined::Others
        }
    }
}
