//! Finds a link that has failed while both its ends live, and its likely cause.
//!
//! A link is dead if its sender has put bytes on it, its receiver waits for them, heartbeats pass,
//! and none of the bytes arrives. So neither a slow link nor a receiver that does not read counts,
//! on any protocol. `TCP_USER_TIMEOUT` would end a connection whose window merely stays full.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use tokio::time::timeout;

use super::ledger::End;
use super::questions::Question;
use super::watch::{Contact, sign_of_life, until};
use super::{Node, State};
use crate::beats::ticks;
use crate::link::tcp::{self, Keepalive};
use crate::{Error, Protocol};

/// The share of the liveness limit for which a link may stand still while heartbeats pass.
const STILL_SHARE: f64 = 0.6;
/// The same, for finding out whether large packets pass.
const PROBE_SHARE: f64 = 0.1;

/// A link, as this rank sees it.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub group: u64,
    /// The one that is here.
    pub end: End,
    /// By world rank.
    pub peer: usize,
}

/// Whether the peer has stopped answering heartbeats. Its links are then not to blame.
fn is_doubtful(contact: &Contact) -> bool {
    let signs = contact.borrow();
    signs.is_expected() && !signs.is_heard()
}

fn missed(rank: usize) -> Error {
    Error::RankLost { rank, reason: "it died or left while other ranks still needed it".into() }
}

impl Node {
    /// What it means that `link` has given `error`. It may wait for the job to fail otherwise.
    pub async fn diagnose(&self, link: Link, error: io::Error) -> Error {
        self.state.diagnose(link, error).await
    }

    /// Runs beside the dialling of `link`, and fails the job if that takes too long.
    pub async fn limit_dialling(&self, link: Link) -> Error {
        let (state, contact) = (&self.state, self.state.watch(link.peer));
        let (mut beats, mut waited) = (ticks(state.beat()), 0);
        while waited < state.beats_in(STILL_SHARE) {
            beats.tick().await;
            waited += u64::from(!is_doubtful(&contact));
        }
        let error = match contact.borrow().is_expected() {
            true => state.broken(link, "dialling gets no answer", &state.closed_port(link)),
            false => missed(link.peer),
        };
        state.fail_without(error.clone(), link.peer);
        error
    }

    /// Has the system probe an idle `connection` to another machine.
    pub fn keep_alive(&self, to: usize, connection: &tokio::net::TcpStream) -> Option<Keepalive> {
        let is_remote = !self.state.share_a_machine(to, self.rank());
        // Without it, a dead link is still found when it is next used.
        is_remote.then(|| Keepalive::start(connection, self.state.liveness).ok())?
    }
}

impl State {
    async fn diagnose(self: &Arc<Self>, link: Link, error: io::Error) -> Error {
        let Link { group, peer, .. } = link;
        // A firewall on this machine may refuse with `PermissionDenied`.
        if !tcp::is_remote(&error) && error.kind() != ErrorKind::PermissionDenied {
            return Error::system(&format!("use a link to rank {peer}"), error);
        }
        let contact = self.watch(peer);
        let asking = async {
            match self.ask(peer, Question::InGroup(group)).await {
                Ok(is_member) => is_member,
                Err(refusal) if tcp::is_departure(&refusal) => {
                    until(&contact, |signs| signs.connections == 0).await;
                    let was_never_heard = !contact.borrow().owes_a_goodbye;
                    was_never_heard && self.is_witnessed(peer).await
                }
                Err(_) => {
                    // The watch finds a peer that is silent, if it expects to hear it.
                    until(&contact, |signs| !signs.is_expected()).await;
                    false
                }
            }
        };
        let is_member = tokio::select! {
            is_member = asking => is_member,
            () = sign_of_life(&contact) => true,
            () = until(&contact, |signs| signs.has_left) => false,
        };
        if !is_member {
            return missed(peer);
        }
        let was_open = self.gauges(link.end, peer).iter().any(|(each, _)| *each == group);
        match error.kind() {
            _ if !was_open => {
                self.broken(link, &format!("dialling failed ({error})"), &self.closed_port(link))
            }
            _ if tcp::is_departure(&error) => self.broken(
                link,
                "it was reset or closed",
                "a firewall, a NAT or a proxy has ended the connection",
            ),
            _ => self.broken(link, &format!("it gets no answer ({error})"), self.dropper()),
        }
    }

    /// Runs for as long as `peer` is watched.
    pub(super) async fn await_dead_link(self: &Arc<Self>, peer: usize, contact: &Contact) -> Error {
        // For each group's link from the peer: what had arrived, and the beats since.
        let mut standstills: HashMap<u64, (u64, u64)> = HashMap::new();
        let mut beats = ticks(self.beat());
        loop {
            beats.tick().await;
            if is_doubtful(contact) {
                continue;
            }
            // A peer that has left has sent the end of each link, whatever its last beat said.
            let has_left = contact.borrow().has_left;
            if let Some(error) = self.failed_keepalive(peer).await {
                return error;
            }
            for (group, gauge) in self.gauges(End::Inlet, peer) {
                let sent = contact.borrow().sent.get(&group).copied().unwrap_or(0);
                let (arrived, beats) = standstills.entry(group).or_default();
                let has_moved = std::mem::replace(arrived, gauge.bytes()) != *arrived;
                let is_still = !has_moved && gauge.is_starved() && (has_left || sent > *arrived);
                *beats = if is_still { *beats + 1 } else { 0 };
                if *beats + 1 >= self.beats_in(STILL_SHARE) {
                    if has_left {
                        return missed(peer);
                    }
                    let symptom = format!("{} bytes that were sent do not arrive", sent - *arrived);
                    let link = Link { group, end: End::Inlet, peer };
                    return self.broken(link, &symptom, self.cause_of_loss(peer).await);
                }
            }
        }
    }

    /// The error for a link to `peer` that the system has given up, even if no call uses it now.
    async fn failed_keepalive(self: &Arc<Self>, peer: usize) -> Option<Error> {
        let (group, error) = (self.gauges(End::Outlet, peer).into_iter())
            .find_map(|(group, gauge)| Some((group, gauge.keepalive.as_ref()?.take_error()?)))?;
        let error = self.diagnose(Link { group, end: End::Outlet, peer }, error).await;
        // A peer that has left the group is missed only when a call needs it.
        matches!(error, Error::BrokenLink(_)).then_some(error)
    }

    /// Why bytes from `peer` are lost, going by a short answer and a long one on new connections.
    async fn cause_of_loss(&self, peer: usize) -> &'static str {
        let limit = self.liveness.mul_f64(PROBE_SHARE);
        let short = timeout(limit, self.ask::<bool>(peer, Question::Alive));
        let long = timeout(limit, self.ask::<String>(peer, Question::Bulk));
        match tokio::join!(short, long) {
            (Ok(Ok(_)), Err(_)) => {
                "an MTU on the way is smaller than the machines' own, since small packets pass and \
                 large ones do not; lower the MTU of their interfaces, or let ICMP through"
            }
            (Ok(Ok(_)), _) => self.dropper(),
            _ => "a firewall drops its packets, or an MTU on the way is too small for them",
        }
    }

    /// Fails the job for a QUIC link to `peer` on which no datagram comes.
    #[cfg(feature = "quic")]
    pub(super) async fn fail_for_lack_of_udp(self: &Arc<Self>, group: u64, peer: usize) {
        if timeout(self.liveness.mul_f64(PROBE_SHARE), self.hears(peer)).await != Ok(true) {
            return self.fail_without(self.lost_in_silence(peer), peer);
        }
        let link = Link { group, end: End::Outlet, peer };
        self.fail(self.broken(link, "no UDP passes", self.dropper()));
    }

    /// The error for a `peer` that this rank cannot reach at all, though a third rank hears it.
    pub(super) fn parted_from(&self, peer: usize) -> Error {
        let (rank, here, there) =
            (self.rank, self.roster.addresses[self.rank].ip(), self.roster.addresses[peer]);
        Error::BrokenLink(format!(
            "the link from rank {rank} ({here}) to rank {peer} ({there}) failed, though both ranks \
             live: no heartbeat passes between them. Likely cause: a firewall or a bad route parts \
             the two machines, or closes TCP port {} of {}",
            there.port(),
            there.ip()
        ))
    }

    fn link_protocol(&self) -> Protocol {
        #[cfg(feature = "quic")]
        if self.quic.is_some() {
            return Protocol::Quic;
        }
        Protocol::Tcp
    }

    fn dropper(&self) -> &'static str {
        match self.link_protocol() {
            Protocol::Quic => {
                "a firewall or a NAT drops its packets; allow UDP, or use --comms tcp"
            }
            _ => {
                "a firewall or a NAT drops this connection's packets, or one of several routes is bad"
            }
        }
    }

    fn closed_port(&self, link: Link) -> String {
        let address = self.roster.addresses[link.peer];
        let mend = match self.link_protocol() {
            Protocol::Quic => "allow UDP and TCP to it, or use --comms tcp",
            _ => "allow TCP to it",
        };
        let (port, host) = (address.port(), address.ip());
        format!("a firewall closes port {port} of {host}; {mend}. --port makes the ports known")
    }

    fn broken(&self, Link { group, end, peer }: Link, symptom: &str, cause: &str) -> Error {
        let (from, to) = if end == End::Outlet { (self.rank, peer) } else { (peer, self.rank) };
        let gauge = self.gauges(end, peer).into_iter().find(|(each, _)| *each == group);
        let source = match (gauge.and_then(|(_, gauge)| gauge.source), self.link_protocol()) {
            (Some(source), _) => source.to_string(),
            (None, Protocol::Quic) => self.roster.addresses[from].to_string(),
            (None, _) => self.roster.addresses[from].ip().to_string(),
        };
        Error::BrokenLink(format!(
            "the link from rank {from} ({source}) to rank {to} ({}) failed, though both ranks \
             live: {symptom}. Likely cause: {cause}",
            self.roster.addresses[to]
        ))
    }
}
