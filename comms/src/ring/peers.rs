//! One group's links, each opened when a call first needs it.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::sync::mpsc::UnboundedReceiver;

use super::backlog::Backlogged;
use crate::link::{Arrival, Inlet, Outlet, Protocol};
use crate::node::ledger::{End, Gauge, Ledger};
use crate::node::{Link, Node};
use crate::{Error, Result};

/// Peers are named by world rank.
pub(super) struct Peers {
    node: Arc<Node>,
    protocol: Protocol,
    /// Dropped before the links, so a peer that sees one end is told that this rank has left.
    mailbox: UnboundedReceiver<(usize, Arrival)>,
    pub ledger: Arc<Ledger>,
    outlets: BTreeMap<usize, Gauged>,
    inlets: BTreeMap<usize, Backlogged>,
}

/// An outlet that counts what it takes.
struct Gauged {
    link: Box<dyn Outlet>,
    gauge: Arc<Gauge>,
}

impl Outlet for Gauged {
    fn poll_write(&mut self, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        let written = self.link.poll_write(cx, parts);
        if let Poll::Ready(Ok(count)) = written {
            self.gauge.add(count);
        }
        written
    }

    fn poll_closed(&mut self, cx: &mut Context) -> Poll<io::Error> {
        self.link.poll_closed(cx)
    }
}

impl Peers {
    pub fn new(
        node: Arc<Node>,
        protocol: Protocol,
        ledger: Arc<Ledger>,
        mailbox: UnboundedReceiver<(usize, Arrival)>,
    ) -> Self {
        Self { node, protocol, mailbox, ledger, outlets: BTreeMap::new(), inlets: BTreeMap::new() }
    }

    pub async fn open_outlet(&mut self, to: usize) -> Result<()> {
        match self.dial(to).await? {
            Some(error) => Err(self.diagnose(End::Outlet, to, error).await),
            None => Ok(()),
        }
    }

    /// Opens the link to `to` if there is none. Gives the network's error, which may be harmless.
    async fn dial(&mut self, to: usize) -> Result<Option<io::Error>> {
        if self.outlets.contains_key(&to) {
            return Ok(None);
        }
        let (node, group) = (&self.node, self.ledger.group);
        let link = tokio::select! {
            biased;
            dialled = node.dial(group, to, self.protocol) => match dialled {
                Ok(link) => link,
                Err(error) => return Ok(Some(error)),
            },
            error = node.limit_dialling(Link { group, end: End::Outlet, peer: to }) => return Err(error),
        };
        let source = link.connection().and_then(|connection| connection.local_addr().ok());
        let keepalive = link.connection().and_then(|connection| node.keep_alive(to, connection));
        let gauge = Gauge::new(source, keepalive);
        self.ledger.add_gauge(End::Outlet, to, gauge.clone());
        self.outlets.insert(to, Gauged { link, gauge });
        Ok(None)
    }

    /// Waits for `from` to open its link. A link the other way shows whether it still can.
    pub async fn await_inlet(&mut self, from: usize) -> Result<()> {
        if self.inlets.contains_key(&from) {
            return Ok(());
        }
        let mut refusal = self.dial(from).await?;
        let departure = poll_fn(|cx| {
            self.poll_mailbox(cx)?;
            match self.outlets.get_mut(&from) {
                _ if self.inlets.contains_key(&from) => Poll::Ready(Result::Ok(None)),
                Some(outlet) => outlet.poll_closed(cx).map(|error| Ok(Some(error))),
                None => Poll::Ready(Ok(refusal.take())),
            }
        });
        let departure = departure.await?;
        // It may have sent all that it had to, just before it left.
        while let Ok((sender, arrival)) = self.mailbox.try_recv() {
            self.admit(sender, arrival)?;
        }
        match departure.filter(|_| !self.inlets.contains_key(&from)) {
            Some(error) => Err(self.diagnose(End::Outlet, from, error).await),
            None => Ok(()),
        }
    }

    /// The job's error for a link with `peer` whose `end` here has failed.
    pub async fn diagnose(&self, end: End, peer: usize, error: io::Error) -> Error {
        self.node.diagnose(Link { group: self.ledger.group, end, peer }, error).await
    }

    pub fn links(
        &mut self,
        to: Option<usize>,
        from: Option<usize>,
    ) -> (Option<&mut (dyn Outlet + 'static)>, Option<&mut (dyn Inlet + 'static)>) {
        let outlet = to.and_then(|to| self.outlets.get_mut(&to));
        let inlet = from.and_then(|from| self.inlets.get_mut(&from));
        (outlet.map(|outlet| outlet as &mut dyn Outlet), inlet.map(|inlet| inlet as &mut dyn Inlet))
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
        self.inlets.entry(from).or_insert_with(|| {
            let source = link.connection().and_then(|connection| connection.peer_addr().ok());
            let gauge = Gauge::new(source, None);
            self.ledger.add_gauge(End::Inlet, from, gauge.clone());
            Backlogged::new(link, gauge)
        });
        Ok(())
    }
}
