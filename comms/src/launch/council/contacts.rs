//! The addresses at which a launcher looks for others, and what it has last heard at each.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::report::{Id, Machine, Report};
use crate::Job;
use crate::beats::{SILENT_SHARE, beat_for};
use crate::gate::is_wrong_token;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Contact {
    /// A port of `--master-addr`. It is tried for as long as the launcher lives.
    Master(String, u16),
    At(SocketAddr),
}

/// A launcher that is heard.
#[derive(Clone)]
pub(super) struct Peer {
    pub address: SocketAddr,
    pub report: Arc<Report>,
}

/// Why the latest attempt to reach a contact failed.
#[derive(Clone)]
pub(super) struct Obstacle {
    pub cause: String,
    pub is_wrong_token: bool,
}

pub(super) struct Unreached {
    pub node_rank: usize,
    pub address: SocketAddr,
    pub cause: String,
}

#[derive(Default)]
struct Entry {
    /// Lives for as long as a launcher that listens here reads this one's reports.
    caller: Weak<Machine>,
    /// Whoever was there last, even if it is no longer heard.
    id: Option<Id>,
    peer: Option<Peer>,
    missed_beats: u64,
    obstacle: Option<Obstacle>,
}

#[cfg_attr(test, derive(Default))]
pub(super) struct Contacts {
    own_id: Id,
    pub beat: Duration,
    /// In beats, how long a launcher may be silent, and one that has said that it is suspended.
    silence_limits: [u64; 2],
    entries: BTreeMap<Contact, Entry>,
    /// The launchers that have hung up. Another at one's address proves less: the old one may have
    /// voted again before it exited.
    pub exited: BTreeSet<Id>,
    /// Of those that have hung up, until they are taken.
    pub last_reports: Vec<Arc<Report>>,
    /// When a launcher was last silent for half of the limit.
    pub last_doubt: Option<Instant>,
    pub has_turned_token_away: bool,
}

impl Contacts {
    /// `known` has the launchers that were there when this machine was last in the job.
    pub fn new(own_id: Id, job: &Job, known: &BTreeMap<Id, SocketAddr>) -> Self {
        let beat = beat_for(job.liveness);
        let limits = [job.liveness.mul_f64(SILENT_SHARE), job.join_timeout.max(job.liveness)];
        // With --port on every machine, the master's port need not be open.
        let ports = std::iter::once(job.master_port).chain(job.port);
        let masters =
            ports.map(|port| (Contact::Master(job.master_host.clone(), port), Entry::default()));
        let known = known.iter().map(|(&id, &address)| {
            (Contact::At(address), Entry { id: Some(id), ..Entry::default() })
        });
        Self {
            own_id,
            beat,
            silence_limits: limits.map(|limit| limit.div_duration_f64(beat) as u64),
            entries: masters.chain(known).collect(),
            exited: BTreeSet::new(),
            last_reports: Vec::new(),
            last_doubt: None,
            has_turned_token_away: false,
        }
    }

    pub fn note_caller(&mut self, address: SocketAddr, caller: &Arc<Machine>) {
        if caller.id != self.own_id {
            self.entries.entry(Contact::At(address)).or_default().caller = Arc::downgrade(caller);
        }
    }

    pub fn wanted(&self) -> BTreeSet<Contact> {
        self.entries.keys().cloned().collect()
    }

    pub fn is_wanted(&self, contact: &Contact) -> bool {
        self.entries.contains_key(contact)
    }

    /// The other launchers that are heard.
    pub fn peers(&self) -> BTreeMap<Id, Peer> {
        let heard = self.entries.values().filter_map(|entry| entry.peer.clone());
        let others = heard.filter(|peer| {
            peer.report.id() != self.own_id && !self.exited.contains(&peer.report.id())
        });
        // Of two ways to one launcher, the master's name is the one that the user chose.
        others.rev().map(|peer| (peer.report.id(), peer)).collect()
    }

    /// Whoever is heard at the master's address.
    pub fn master(&self) -> Option<Id> {
        let at_master =
            self.entries.iter().filter(|(contact, _)| matches!(contact, Contact::Master(..)));
        at_master.filter_map(|(_, entry)| entry.peer.as_ref()).map(|peer| peer.report.id()).next()
    }

    pub fn obstacle(&self, contact: &Contact) -> Option<Obstacle> {
        self.entries.get(contact)?.obstacle.clone()
    }

    /// The launchers that reach this one, and that it cannot reach.
    pub fn unreached(&self) -> Vec<Unreached> {
        let peers = self.peers();
        let unreached = |(contact, entry): (&Contact, &Entry)| {
            let (Contact::At(address), caller) = (contact, entry.caller.upgrade()?) else {
                return None;
            };
            let cause = entry.obstacle.as_ref().map_or("no answer", |obstacle| &obstacle.cause);
            let is_unheard = caller.id != self.own_id && !peers.contains_key(&caller.id);
            is_unheard.then(|| Unreached {
                node_rank: caller.node_rank,
                address: *address,
                cause: cause.into(),
            })
        };
        self.entries.iter().filter_map(unreached).collect()
    }

    pub fn count_beat(&mut self) {
        for entry in self.entries.values_mut() {
            entry.missed_beats += 1;
            let Some(peer) = &entry.peer else { continue };
            let limit = self.silence_limits[usize::from(peer.report.is_suspended)];
            if entry.missed_beats > limit / 2 {
                self.last_doubt = Some(Instant::now());
            }
            if entry.missed_beats > limit {
                // Its own call is likely dead too, though the system takes long to find that out.
                (entry.peer, entry.caller) = (None, Weak::new());
            }
        }
    }

    pub fn is_silent(&self, contact: &Contact) -> bool {
        let is_heard =
            |entry: &Entry| entry.peer.is_some() || entry.missed_beats <= self.silence_limits[0];
        !self.entries.get(contact).is_some_and(is_heard)
    }

    pub fn note_connection(&mut self, contact: &Contact) {
        if let Some(entry) = self.entries.get_mut(contact) {
            (entry.missed_beats, entry.obstacle) = (0, None);
        }
    }

    pub fn note_obstacle(&mut self, contact: &Contact, cause: &io::Error) {
        let obstacle = Obstacle { cause: cause.to_string(), is_wrong_token: is_wrong_token(cause) };
        self.entries.entry(contact.clone()).and_modify(|entry| entry.obstacle = Some(obstacle));
        // Anywhere else, a refusal may be a firewall's.
        let is_here = matches!(contact, Contact::At(address) if address.ip().is_loopback());
        if is_here && cause.kind() == io::ErrorKind::ConnectionRefused {
            self.note_exit(contact);
        }
    }

    /// With no `report`, it was a beat.
    pub fn note_report(&mut self, contact: &Contact, address: SocketAddr, report: Option<Report>) {
        let Some(entry) = self.entries.get_mut(contact) else { return };
        entry.missed_beats = 0;
        let Some(report) = report.map(Arc::new) else { return };
        entry.id = Some(report.id());
        let peer = entry.peer.insert(Peer { address, report }).clone();
        self.look_for_those_heard_by(&peer);
    }

    fn look_for_those_heard_by(&mut self, Peer { address, report }: &Peer) {
        let known: BTreeSet<Id> = self.entries.values().filter_map(|entry| entry.id).collect();
        for (id, &(mut heard_at)) in &report.hears {
            if *id == self.own_id || known.contains(id) || self.exited.contains(id) {
                continue;
            }
            // Loopback is the reporter's own machine.
            if heard_at.ip().is_loopback() && !address.ip().is_loopback() {
                heard_at.set_ip(address.ip());
            }
            self.entries.entry(Contact::At(heard_at)).or_default();
        }
    }

    /// Whoever was heard at `contact` has hung up.
    pub fn note_hangup(&mut self, contact: &Contact) {
        if self.entries.get(contact).is_some_and(|entry| entry.peer.is_some()) {
            self.note_exit(contact);
        }
    }

    fn note_exit(&mut self, contact: &Contact) {
        let Some(entry) = self.entries.get_mut(contact) else { return };
        let Some(id) = entry.id else { return };
        self.last_reports.extend(entry.peer.take().map(|peer| peer.report));
        self.exited.insert(id);
        // After a quick reboot, news of the next launcher at that address may have come first.
        self.entries.retain(|contact, entry| {
            if entry.id != Some(id) {
                return true;
            }
            let successor = entry.caller.upgrade().filter(|caller| caller.id != id);
            let caller = successor.as_ref().map(Arc::downgrade).unwrap_or_default();
            *entry = Entry { caller, ..Entry::default() };
            successor.is_some() || matches!(contact, Contact::Master(..))
        });
        self.peers().values().for_each(|peer| self.look_for_those_heard_by(peer));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Id = 1;
    const NEW: Id = 2;

    fn address(host: u8) -> SocketAddr {
        ([10, 0, 0, host], 29500).into()
    }

    fn machine(id: Id) -> Machine {
        Machine { id, ..Machine::default() }
    }

    fn hear(contacts: &mut Contacts, host: u8, report: Report) {
        contacts.entries.entry(Contact::At(address(host))).or_default();
        contacts.note_report(&Contact::At(address(host)), address(host), Some(report));
    }

    /// Whether host 1 is still dialled, if its launcher's hang-up arrives after the `news`.
    fn is_dialled_after(news: impl FnOnce(&mut Contacts)) -> bool {
        let mut contacts = Contacts::default();
        hear(&mut contacts, 1, Report { machine: machine(OLD), ..Report::default() });
        news(&mut contacts);
        contacts.note_hangup(&Contact::At(address(1)));
        contacts.is_wanted(&Contact::At(address(1)))
    }

    #[test]
    fn a_late_hang_up_does_not_hide_the_next_launcher_at_that_address() {
        let caller = Arc::new(machine(NEW));
        assert!(is_dialled_after(|contacts| contacts.note_caller(address(1), &caller)));
        for (heard, is_dialled) in [(NEW, true), (OLD, false)] {
            let hears = [(heard, address(1))].into();
            let third = Report { machine: machine(3), hears, ..Report::default() };
            assert_eq!(is_dialled_after(|contacts| hear(contacts, 3, third)), is_dialled);
        }
    }
}
