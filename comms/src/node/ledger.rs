//! How far a group's calls and links have come, for the node's thread to read and tell.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::{Node, State, lock};
use crate::link::tcp::Keepalive;
use crate::ring::header::{Header, Kind};

/// The sends and receives that a rank has begun with one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub sends: u64,
    pub receives: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Call {
    pub header: [u64; 7],
    /// The other side of a send or a receive, or a broadcast's root.
    pub named_rank: Option<usize>,
}

/// One rank's side of a group. Ranks are named by world rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The member before this one in the ring.
    pub previous: usize,
    /// The one that the transfer thread is in.
    pub call: Option<Call>,
    /// How many have begun. Their headers do not tell, as NCCL numbers its own from 0 again.
    pub collectives: u64,
    pub tallies: BTreeMap<usize, Tally>,
    /// Through all its links.
    pub bytes_moved: u64,
}

impl Progress {
    pub fn tally(&self, peer: usize) -> Tally {
        self.tallies.get(&peer).copied().unwrap_or_default()
    }

    pub fn begin(&mut self, header: Header, members: &[usize]) {
        let named_rank = match header.kind {
            Kind::Send { to: rank } | Kind::Receive { from: rank } => Some(members[rank]),
            Kind::Broadcast { root } => Some(members[root]),
            _ => None,
        };
        match (header.kind, named_rank) {
            (Kind::Send { .. }, Some(to)) => self.tallies.entry(to).or_default().sends += 1,
            (Kind::Receive { .. }, Some(from)) => {
                self.tallies.entry(from).or_default().receives += 1;
            }
            _ => self.collectives += 1,
        }
        self.call = Some(Call { header: header.to_words(), named_rank });
    }
}

/// One end of a link. Only the group's transfer thread changes it.
#[derive(Default)]
pub(crate) struct Gauge {
    /// What the link has taken, or given.
    bytes: AtomicU64,
    /// Whether a call waits for the link's next byte.
    is_starved: AtomicBool,
    /// The sender's address, if the link is a TCP connection.
    pub source: Option<SocketAddr>,
    pub keepalive: Option<Keepalive>,
}

impl Gauge {
    pub fn new(source: Option<SocketAddr>, keepalive: Option<Keepalive>) -> Arc<Self> {
        Arc::new(Self { source, keepalive, ..Self::default() })
    }

    pub fn add(&self, bytes: usize) {
        self.bytes.store(self.bytes() + bytes as u64, Relaxed);
    }

    pub fn set_starved(&self, is_starved: bool) {
        self.is_starved.store(is_starved, Relaxed);
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(super) fn is_starved(&self) -> bool {
        self.is_starved.load(Relaxed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum End {
    Outlet,
    Inlet,
}

/// It lives as long as its group's links do.
pub(crate) struct Ledger {
    pub group: u64,
    members: Arc<[usize]>,
    progress: Mutex<Progress>,
    /// By the peer's world rank.
    gauges: Mutex<BTreeMap<(End, usize), Arc<Gauge>>>,
}

impl Ledger {
    pub fn begin_call(&self, header: Header) {
        lock(&self.progress).begin(header, &self.members);
    }

    pub fn end_call(&self) {
        lock(&self.progress).call = None;
    }

    pub fn tally(&self, peer: usize) -> Tally {
        lock(&self.progress).tally(peer)
    }

    pub fn add_gauge(&self, end: End, peer: usize, gauge: Arc<Gauge>) {
        lock(&self.gauges).insert((end, peer), gauge);
    }

    pub(super) fn gauge(&self, end: End, peer: usize) -> Option<Arc<Gauge>> {
        lock(&self.gauges).get(&(end, peer)).cloned()
    }

    pub(super) fn progress(&self) -> Progress {
        let bytes_moved = lock(&self.gauges).values().map(|gauge| gauge.bytes()).sum();
        Progress { bytes_moved, ..lock(&self.progress).clone() }
    }
}

impl Node {
    /// For the group in which this rank is `members[rank]`.
    pub fn open_ledger(&self, group: u64, rank: usize, members: Arc<[usize]>) -> Arc<Ledger> {
        let previous = members[(rank + members.len() - 1) % members.len()];
        let progress = Mutex::new(Progress { previous, ..Progress::default() });
        let ledger = Arc::new(Ledger { group, members, progress, gauges: Mutex::default() });
        let mut ledgers = lock(&self.state.ledgers);
        ledgers.retain(|ledger| ledger.strong_count() > 0);
        ledgers.push(Arc::downgrade(&ledger));
        ledger
    }
}

impl State {
    /// The gauges at this `end` of the links with `peer`, each with its group.
    pub(super) fn gauges(&self, end: End, peer: usize) -> Vec<(u64, Arc<Gauge>)> {
        let of_group = |ledger: &Arc<Ledger>| Some((ledger.group, ledger.gauge(end, peer)?));
        self.open_ledgers().iter().filter_map(of_group).collect()
    }

    pub(super) fn open_ledgers(&self) -> Vec<Arc<Ledger>> {
        lock(&self.ledgers).iter().filter_map(|ledger| ledger.upgrade()).collect()
    }
}
