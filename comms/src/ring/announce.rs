//! A ring that carries only the headers of calls, for a transport that moves the data itself.
//!
//! The calls get the ring's checks and numbers, and ranks that differ or leave get its errors.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};

use super::array::byte_range;
use super::header::Header;
pub(crate) use super::header::{Kind, mix};
use super::queue::Ticket;
use super::{Ring, check};
use crate::node::{Mailbox, Node};
use crate::{Result, Sharded, Span};

/// A call that has its number, and whose arguments fit each other.
pub(crate) struct Checked(Header);

pub(crate) struct Announcer {
    /// Calls run in order, so dropping this waits for all of them, with a ticket's patience.
    latest: Mutex<Option<Ticket>>,
    pub ring: Ring,
}

impl Announcer {
    /// Takes a new group, whose calls so far only set it up and so do not count.
    pub fn new(ring: Ring) -> Self {
        ring.collectives_called.store(0, Ordering::Relaxed);
        Self { latest: Mutex::new(None), ring }
    }

    pub fn check_spans<B>(&self, kind: Kind, spans: &[Span<B>]) -> Result<Checked> {
        let Ring { rank, size, .. } = self.ring;
        let mut header = self.ring.begin(kind)?;
        match kind {
            Kind::Broadcast { root } => check::member(root, size)?,
            Kind::Send { to: peer } | Kind::Receive { from: peer } => {
                check::peer(peer, rank, size)?
            }
            _ => {}
        }
        check::spans(spans)?;
        spans.iter().for_each(|span| header.shape.add_buffer(span.element, &[span.len]));
        Ok(Checked(header))
    }

    pub fn check_sharded<B>(&self, kind: Kind, arrays: &[Sharded<B>]) -> Result<Checked> {
        let mut header = self.ring.begin(kind)?;
        check::sharded(arrays, self.ring.rank, self.ring.size)?;
        for Sharded { whole, counts, .. } in arrays {
            header.shape.add_buffer(whole.element, counts);
        }
        Ok(Checked(header))
    }

    /// Returns at once. If the peers' calls prove different, the job fails.
    pub fn announce(&self, Checked(header): Checked) {
        let Some(queue) = &self.ring.queue else { return };
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(earlier) = latest.replace(queue.submit(header, Vec::new())) {
            earlier.abandon();
        }
    }
}

/// A way for a group's ranks to leave each other notes, apart from its calls.
pub(crate) struct SideChannel {
    pub node: Arc<Node>,
    pub address: u64,
    pub mailbox: Mailbox,
}

impl Ring {
    /// The world ranks of the group's other members, starting with the next.
    pub(crate) fn others(&self) -> Vec<usize> {
        let Some(queue) = &self.queue else { return Vec::new() };
        [&queue.members[self.rank + 1..], &queue.members[..self.rank]].concat()
    }

    /// The number by which all members know the group, and their world ranks. Empty if it is one.
    pub(crate) fn membership(&self) -> (u64, Vec<usize>) {
        self.queue.as_ref().map(|queue| (queue.group, queue.members.to_vec())).unwrap_or_default()
    }

    /// `None` in a group of one.
    pub(crate) fn side_channel(&self) -> Option<SideChannel> {
        let queue = self.queue.as_ref()?;
        // No split has this number.
        let address = mix(queue.group, u64::MAX);
        let mailbox = queue.node.open_mailbox(address);
        Some(SideChannel { node: queue.node.clone(), address, mailbox })
    }
}

impl<B> Span<B> {
    pub(crate) fn bytes(&self) -> Result<Range<usize>> {
        byte_range(self)
    }
}
