//! Finds a receive whose send will never come.
//!
//! Comparing headers cannot, since a receive sends nothing. So one that has waited a while tells
//! its peer, which knows whether its own call is stuck behind that receive.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;

use super::header::{Header, Kind};
use crate::Error;
use crate::node::Node;
use crate::node::ledger::{Ledger, Tally};

const RECEIVE_PATIENCE: Duration = Duration::from_millis(500);

/// Peers are named by world rank.
pub(super) struct Stalls {
    node: Arc<Node>,
    ledger: Arc<Ledger>,
    notes: UnboundedReceiver<(usize, Vec<u64>)>,
    /// Each peer's latest slow receive from this rank, with its tally at the time.
    reported: BTreeMap<usize, (Header, Tally)>,
}

impl Stalls {
    pub fn new(
        node: Arc<Node>,
        ledger: Arc<Ledger>,
        notes: UnboundedReceiver<(usize, Vec<u64>)>,
    ) -> Self {
        Self { node, ledger, notes, reported: BTreeMap::new() }
    }

    /// Runs beside `call`, and ends only if that call and a peer's receive wait for each other.
    pub async fn watch(&mut self, call: Header, from: Option<usize>) -> Error {
        let (node, group) = (self.node.clone(), self.ledger.group);
        let source = from.filter(|_| matches!(call.kind, Kind::Receive { .. }));
        let source = source.map(|peer| (peer, self.ledger.tally(peer)));
        let report = async {
            if let Some((peer, Tally { sends, receives })) = source {
                tokio::time::sleep(RECEIVE_PATIENCE).await;
                let words = [&[sends, receives][..], &call.to_words()].concat();
                // If the peer is gone, the receive itself finds out.
                let _ = node.send_note(group, peer, words).await;
            }
            pending().await
        };
        tokio::select! {
            never = report => never,
            mismatch = self.await_deadlock(call, from) => mismatch,
        }
    }

    async fn await_deadlock(&mut self, call: Header, from: Option<usize>) -> Error {
        loop {
            for (&peer, &(receive, theirs)) in &self.reported {
                let ours = self.ledger.tally(peer);
                let needs_peer = match call.kind {
                    Kind::Send { .. } => false,
                    Kind::Receive { .. } => from == Some(peer) && ours.receives > theirs.sends,
                    _ => call.sequence >= receive.sequence,
                };
                if needs_peer && theirs.receives > ours.sends {
                    return Header::mismatch([(self.node.rank(), call), (peer, receive)]);
                }
            }
            let Some((peer, words)) = self.notes.recv().await else { return pending().await };
            if let Some((&[sends, receives], header)) = words.split_first_chunk()
                && let Some(receive) = header.try_into().ok().and_then(Header::from_words)
            {
                self.reported.insert(peer, (receive, Tally { sends, receives }));
            }
        }
    }
}
