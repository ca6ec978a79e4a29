//! Whether a peer lives, judged on a thread that no computation holds up.
//!
//! A rank watches the next one and each that it has a link to, and they watch it. A connection for
//! heartbeats that breaks or falls silent is dialled again. One that leaves says goodbye, so a peer
//! that has not, and whose port is closed, has died.

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch::Sender;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::questions::Question;
use super::{State, lock};
use crate::Error;
use crate::beats::{LONGEST_BEAT, SILENT_SHARE, beat_for, ticks};
use crate::link::tcp;
use crate::message::Message;

/// The share of the liveness limit after which a silent rank is dialled again, and other ranks are
/// asked whether they hear it.
const SUSPECT_SHARE: f64 = 0.3;
const REDIAL_PAUSE: Duration = Duration::from_millis(20);
/// Each of two connections may have an echo on its way, so only the third is surely new.
const ECHOES_OF_THE_LIVING: u64 = 3;

/// What the heartbeats with one peer have shown, on all their connections.
#[derive(Default)]
pub(super) struct Signs {
    pub connections: usize,
    /// The peer's answers to this rank's beats, each of which shows that both directions work.
    pub echoes: u64,
    /// This rank's beats since the last echo.
    pub missed: u64,
    /// Until its first beat, the peer may have left before it knew of this rank's watch.
    pub owes_a_goodbye: bool,
    pub has_left: bool,
    /// Its port was closed before it owed a goodbye. It is missed if a call needs it.
    pub is_absent: bool,
    /// The bytes that it has sent on its link to this rank, by group.
    pub sent: HashMap<u64, u64>,
}

impl Signs {
    pub fn is_heard(&self) -> bool {
        self.connections > 0 && self.missed <= 2
    }

    pub fn is_expected(&self) -> bool {
        !self.has_left && !self.is_absent
    }
}

pub(super) type Contact = Sender<Signs>;

pub(super) async fn until(contact: &Contact, holds: impl FnMut(&Signs) -> bool) {
    // It fails only without a sender, and `contact` is one.
    let _ = contact.subscribe().wait_for(holds).await;
}

/// Ends once the peer has answered a beat that was sent from now on.
pub(super) async fn sign_of_life(contact: &Contact) {
    let earlier = contact.borrow().echoes;
    until(contact, |signs| signs.echoes >= earlier + ECHOES_OF_THE_LIVING).await;
}

/// When this process was last seen to run, and when it last came back from a long stop.
pub(super) struct Pulse {
    last: Instant,
    woke: Option<Instant>,
}

impl Pulse {
    pub fn new() -> Self {
        Self { last: Instant::now(), woke: None }
    }
}

impl State {
    pub(super) fn beat(&self) -> Duration {
        beat_for(self.liveness)
    }

    /// The beats in a `share` of the liveness limit.
    pub(super) fn beats_in(&self, share: f64) -> u64 {
        (share * self.liveness.div_duration_f64(self.beat())).round() as u64
    }

    /// Whether this process has just been stopped for so long that its peers will have given it up.
    pub(super) fn has_just_woken(&self) -> bool {
        let (mut pulse, now) = (lock(&self.pulse), Instant::now());
        if now - std::mem::replace(&mut pulse.last, now) > self.liveness.mul_f64(SILENT_SHARE) {
            pulse.woke = Some(now);
        }
        pulse.woke.is_some_and(|woke| now - woke < LONGEST_BEAT)
    }

    pub(super) async fn keep_pulse(self: Arc<Self>) {
        let mut beats = ticks(self.beat());
        loop {
            beats.tick().await;
            self.has_just_woken();
        }
    }

    /// Starts watching `peer`, unless it is watched already.
    pub(super) fn watch(self: &Arc<Self>, peer: usize) -> Contact {
        let start = || {
            let (state, contact) = (self.clone(), Contact::default());
            let watched = contact.clone();
            self.spawn_duty(async move { state.judge(peer, &watched).await });
            contact
        };
        lock(&self.watched).entry(peer).or_insert_with(start).clone()
    }

    /// Whether heartbeats with `peer` have stopped, on a connection that has not ended.
    pub(super) fn is_silent(&self, peer: usize) -> bool {
        let contact = lock(&self.watched).get(&peer).cloned();
        contact.is_some_and(|contact| {
            let signs = contact.borrow();
            signs.connections > 0 && signs.missed > self.beats_in(SUSPECT_SHARE)
        })
    }

    async fn judge(self: &Arc<Self>, peer: usize, contact: &Contact) {
        tokio::select! {
            biased;
            _ = self.leaving.wait() => {}
            error = self.stay_connected(peer, contact) => self.fail(error),
            error = self.await_silence(peer, contact) => self.fail_without(error, peer),
            error = self.await_dead_link(peer, contact) => self.fail(error),
        }
    }

    async fn stay_connected(self: &Arc<Self>, peer: usize, contact: &Contact) -> Error {
        let suspect = self.beats_in(SUSPECT_SHARE);
        let is_cut = |signs: &Signs| signs.is_expected() && signs.connections == 0;
        loop {
            until(contact, |signs| is_cut(signs) || signs.missed > suspect).await;
            match self.greet(peer, Message::Watch { from: self.rank }).await {
                Ok(stream) => self.keep_heartbeats(peer, stream),
                Err(_) if !is_cut(&contact.borrow()) => sleep(self.beat()).await,
                Err(error) if tcp::is_departure(&error) => {
                    // Where a process cannot act as it exits, an exit looks like a death.
                    if contact.borrow().owes_a_goodbye && cfg!(unix) {
                        return Error::RankLost { rank: peer, reason: "it died".into() };
                    }
                    contact.send_modify(|signs| signs.is_absent = true);
                }
                // A route that is gone may come back within the limit.
                Err(error) if tcp::is_remote(&error) => sleep(self.beat()).await,
                Err(error) => return Error::system(&format!("watch rank {peer}"), error),
            }
            sleep(REDIAL_PAUSE).await;
        }
    }

    async fn await_silence(self: &Arc<Self>, peer: usize, contact: &Contact) -> Error {
        let (suspect, limit) = (self.beats_in(SUSPECT_SHARE), self.beats_in(SILENT_SHARE));
        let counting = async {
            let mut beats = ticks(self.beat());
            while contact.borrow().missed < limit {
                beats.tick().await;
                contact.send_modify(|signs| {
                    signs.missed = if signs.is_expected() { signs.missed + 1 } else { 0 };
                });
            }
        };
        let mut is_witnessed = false;
        let inquiring = async {
            loop {
                until(contact, |signs| signs.missed > suspect).await;
                let asking = async {
                    is_witnessed = self.is_witnessed(peer).await;
                    pending().await
                };
                tokio::select! {
                    () = asking => {}
                    () = until(contact, |signs| signs.missed <= suspect) => {}
                }
                is_witnessed = false;
            }
        };
        tokio::select! { () = counting => {}, () = inquiring => {} }
        if is_witnessed { self.parted_from(peer) } else { self.lost_in_silence(peer) }
    }

    pub(super) fn lost_in_silence(&self, peer: usize) -> Error {
        let (rank, address) = (self.rank, self.roster.addresses[peer].ip());
        let reason = format!(
            "it is frozen or cut off: rank {rank} heard nothing from it, at {address}, within the \
             liveness limit of {:?}",
            self.liveness
        );
        Error::RankLost { rank: peer, reason }
    }

    /// Whether another rank hears `peer`: its next, or one on a third machine.
    pub(super) async fn is_witnessed(self: &Arc<Self>, peer: usize) -> bool {
        let ranks = self.roster.addresses.len();
        let elsewhere = (0..ranks).find(|&rank| self.is_on_third_machine(rank, peer));
        let mut answers = JoinSet::new();
        for witness in elsewhere.into_iter().chain([(peer + 1) % ranks]) {
            if witness != self.rank {
                let state = self.clone();
                let asking = async move { state.ask(witness, Question::Hears(peer)).await };
                answers.spawn(timeout(self.liveness.mul_f64(SUSPECT_SHARE), asking));
            }
        }
        while let Some(answer) = answers.join_next().await {
            if matches!(answer, Ok(Ok(Ok(true)))) {
                return true;
            }
        }
        false
    }

    /// Whether `rank` is neither on this rank's machine nor on `peer`'s.
    pub(super) fn is_on_third_machine(&self, rank: usize, peer: usize) -> bool {
        !self.share_a_machine(rank, self.rank) && !self.share_a_machine(rank, peer)
    }

    pub(super) fn share_a_machine(&self, one: usize, other: usize) -> bool {
        self.roster.addresses[one].ip() == self.roster.addresses[other].ip()
    }

    /// A witness's answer. A firewall may let `peer` dial though it cannot be dialled.
    pub(super) async fn hears(self: &Arc<Self>, peer: usize) -> bool {
        let contact = lock(&self.watched).get(&peer).cloned().unwrap_or_default();
        let asking = async {
            let is_alive = self.ask::<bool>(peer, Question::Alive).await.is_ok();
            until(&contact, |signs| is_alive || signs.connections == 0).await;
            is_alive
        };
        tokio::select! { is_alive = asking => is_alive, () = sign_of_life(&contact) => true }
    }
}
