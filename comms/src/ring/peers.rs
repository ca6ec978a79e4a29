//! One group's links, each opened when a call first needs it.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::sync::mpsc::UnboundedReceiver;

use super::backlog::Backlogged;
use crate::link::{Arrival, Inlet, Outlet, tcp};
use crate::node::Node;
use crate::{Error, Result};

/// Peers are named by world rank.
pub(super) struct Peers {
    node: Arc<Node>,
    group: u64,
    mailbox: UnboundedReceiver<(usize, Arrival)>,
    outlets: BTreeMap<usize, Box<dyn Outlet>>,
    inlets: BTreeMap<usize, Backlogged>,
}

impl Peers {
    pub fn new(node: Arc<Node>, group: u64, mailbox: UnboundedReceiver<(usize, Arrival)>) -> Self {
        Self { node, group, mailbox, outlets: BTreeMap::new(), inlets: BTreeMap::new() }
    }

    pub async fn open_outlet(&mut self, to: usize) -> Result<()> {
        if !self.outlets.contains_key(&to) {
            let outlet = self
                .node
                .dial(self.group, to, self.node.protocol)
                .await
                .map_err(|error| broken(to, error))?;
            self.outlets.insert(to, outlet);
        }
        Ok(())
    }

    /// Waits for `from` to open its link. A link the other way shows whether it still can.
    pub async fn await_inlet(&mut self, from: usize) -> Result<()> {
        if self.inlets.contains_key(&from) {
            return Ok(());
        }
        let dialled = self.open_outlet(from).await;
        let departure = poll_fn(|cx| {
            self.poll_mailbox(cx)?;
            match self.outlets.get_mut(&from) {
                _ if self.inlets.contains_key(&from) => Poll::Ready(Ok(())),
                Some(outlet) => outlet.poll_closed(cx).map(|error| Err(broken(from, error))),
                None => Poll::Ready(dialled.clone()),
            }
        });
        let outcome = departure.await;
        // It may have sent all that it had to, just before it left.
        while let Ok((sender, arrival)) = self.mailbox.try_recv() {
            self.admit(sender, arrival)?;
        }
        if self.inlets.contains_key(&from) { Ok(()) } else { outcome }
    }

    pub fn links(
        &mut self,
        to: Option<usize>,
        from: Option<usize>,
    ) -> (Option<&mut (dyn Outlet + 'static)>, Option<&mut (dyn Inlet + 'static)>) {
        let outlet = to.and_then(|to| self.outlets.get_mut(&to)).map(|outlet| &mut **outlet);
        let inlet = from.and_then(|from| self.inlets.get_mut(&from));
        (outlet, inlet.map(|inlet| inlet as &mut dyn Inlet))
    }

    /// Keeps whatever any peer has sent for the calls to come, which frees peers that are
    /// themselves stuck in a send.
    pub fn absorb(&mut self, cx: &mut Context) -> Result<()> {
        self.poll_mailbox(cx)?;
        for inlet in self.inlets.values_mut() {
            while inlet.read_ahead(cx, usize::MAX)? {}
        }
        Ok(())
    }

    /// Reads a little more of what `from` has sent for the calls to come, up to `limit` bytes in
    /// all. False if there is nothing to read now, or no room.
    pub fn read_ahead(&mut self, cx: &mut Context, from: usize, limit: usize) -> bool {
        // Without memory for a backlog, the bytes wait in the link.
        self.inlets.get_mut(&from).is_some_and(|inlet| inlet.read_ahead(cx, limit).unwrap_or(false))
    }

    fn poll_mailbox(&mut self, cx: &mut Context) -> Result<()> {
        while let Poll::Ready(Some((from, arrival))) = self.mailbox.poll_recv(cx) {
            self.admit(from, arrival)?;
        }
        Ok(())
    }

    fn admit(&mut self, from: usize, arrival: Arrival) -> Result<()> {
        let link = arrival().map_err(|cause| Error::system("take a link", cause))?;
        self.inlets.entry(from).or_insert(Backlogged::new(link));
        Ok(())
    }
}

/// The error for a link to `rank` that failed.
pub(super) fn broken(rank: usize, error: io::Error) -> Error {
    if tcp::is_departure(&error) {
        Error::RankLost { rank, reason: "it died or left while other ranks still needed it".into() }
    } else if tcp::is_remote(&error) {
        Error::RankLost { rank, reason: format!("the link to it failed: {error}") }
    } else {
        Error::system(&format!("use a link to rank {rank}"), error)
    }
}
