//! How one rank's finding becomes every rank's error.
//!
//! Whoever misses a rank tells every other, and hangs up once all have answered. Only then does any
//! of them report the failure and exit, so no survivor is mistaken for the cause. Each also passes
//! it on with its heartbeats, ahead of its goodbye.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{State, lock};
use crate::control::Control;
use crate::link::tcp;
use crate::message::{GREETING_LIMIT, Message};
use crate::{Error, launch};

/// How long unreachable ranks may hold up the report of a failure, at most.
const LONGEST_ANNOUNCEMENT: Duration = Duration::from_secs(2);
/// The characters of a failure's description that always fit in a greeting.
const DESCRIPTION_LIMIT: usize = GREETING_LIMIT / 8;

pub(super) type Listener = Box<dyn FnOnce(&Error) + Send>;

/// A rank, and the connection on which it has accepted an announcement.
type Told = (usize, io::Result<Control>);

/// A failure that this rank was the first to know of.
pub(super) struct Finding {
    error: Error,
    /// The rank that the failure has shown to be out of reach.
    unreachable: Option<usize>,
}

/// The failure that `notice` tells of, if it is one.
pub(super) fn announced(notice: Message) -> Option<Error> {
    match notice {
        Message::RankLost { rank, reason } => Some(Error::RankLost { rank, reason }),
        Message::Mismatch(calls) => Some(Error::Mismatch(calls)),
        Message::BrokenLink(link) => Some(Error::BrokenLink(link)),
        Message::Stalled(waits) => Some(Error::Stalled(waits)),
        _ => None,
    }
}

impl Finding {
    /// Whether a peer was silent, which may be this rank's own isolation.
    fn is_by_silence(&self) -> bool {
        self.unreachable.is_some() && matches!(self.error, Error::RankLost { .. })
    }
}

impl State {
    pub fn fail(&self, error: Error) {
        self.take(Finding { error, unreachable: None });
    }

    /// Like [`fail`](Self::fail), but does not wait to tell the `unreachable` rank.
    pub(super) fn fail_without(&self, error: Error, unreachable: usize) {
        self.take(Finding { error, unreachable: Some(unreachable) });
    }

    fn take(&self, finding: Finding) {
        if self.cause.set(finding.error.clone()).is_ok() {
            self.is_guessing.store(finding.is_by_silence(), SeqCst);
            if let Err(unsent) = self.findings.send(finding) {
                self.publish(unsent.0.error);
            }
        }
    }

    fn announcement_limit(&self) -> Duration {
        (self.liveness / 5).min(LONGEST_ANNOUNCEMENT)
    }

    /// How other ranks are told of `error`.
    pub(super) fn notice_of(&self, error: &Error) -> Message {
        let clip = |text: &str| text.chars().take(DESCRIPTION_LIMIT).collect();
        match error {
            Error::Mismatch(calls) => Message::Mismatch(clip(calls)),
            Error::BrokenLink(link) => Message::BrokenLink(clip(link)),
            Error::Stalled(waits) => Message::Stalled(clip(waits)),
            Error::RankLost { rank, reason } => {
                Message::RankLost { rank: *rank, reason: clip(reason) }
            }
            local_error => {
                Message::RankLost { rank: self.rank, reason: clip(&local_error.to_string()) }
            }
        }
    }

    pub(super) async fn announce(self: &Arc<Self>, finding: Finding) {
        let (is_by_silence, Finding { mut error, unreachable }) =
            (finding.is_by_silence(), finding);
        if matches!(error, Error::RankLost { .. }) && self.has_just_woken() {
            let reason = "it was frozen or asleep for so long that the others gave it up";
            error = Error::RankLost { rank: self.rank, reason: reason.into() };
        }
        let ranks = 0..self.roster.addresses.len();
        let mut untold =
            Vec::from_iter(ranks.filter(|&rank| rank != self.rank && Some(rank) != unreachable));
        let mut listeners = Vec::new();
        if let Some(silent) = unreachable.filter(|_| is_by_silence) {
            // If a third machine can say which of the two is cut off, this machine's ranks wait.
            let has_arbiter = untold.iter().any(|&rank| self.is_on_third_machine(rank, silent));
            let can_judge =
                |rank: &mut usize| !has_arbiter || !self.share_a_machine(*rank, self.rank);
            listeners = self.tell(untold.extract_if(.., can_judge).collect(), &error).await;
            if !listeners.is_empty() && listeners.iter().all(|told| self.is_unheard(told)) {
                let reason = "it is cut off: the other ranks do not answer it".into();
                error = Error::RankLost { rank: self.rank, reason };
            }
        }
        if let (Some(launcher), Message::RankLost { rank, .. }) =
            (self.launcher, self.notice_of(&error))
        {
            launch::blame(launcher, rank);
        }
        listeners.extend(self.tell(untold, &error).await);
        // Hanging up is the sign that all have been told.
        drop(listeners);
        self.publish(error);
    }

    async fn tell(self: &Arc<Self>, ranks: Vec<usize>, error: &Error) -> Vec<Told> {
        let mut greetings = JoinSet::new();
        for rank in ranks {
            let (state, notice) = (self.clone(), self.notice_of(error));
            greetings.spawn(async move {
                let greeting = timeout(state.announcement_limit(), state.greet(rank, notice));
                (rank, greeting.await.unwrap_or_else(|late| Err(late.into())))
            });
        }
        greetings.join_all().await
    }

    /// A refusal comes from the machine of a rank that has left, or else from a firewall.
    fn is_unheard(&self, (rank, answer): &Told) -> bool {
        answer.as_ref().is_err_and(|error| !tcp::is_departure(error) || self.is_silent(*rank))
    }

    /// Takes another rank's announcement.
    pub(super) async fn hear(&self, error: Error, mut announcer: Control) {
        let cause = self.cause_after(error);
        if Message::Accepted.write(&mut announcer).await.is_ok() {
            let _ = timeout(2 * self.announcement_limit(), announcer.read_u8()).await;
        }
        self.publish(cause);
    }

    /// Takes a failure that has been announced to all who could be reached.
    pub(super) fn overhear(&self, error: Error) {
        self.publish(self.cause_after(error));
    }

    /// What to report, now that another rank has told of `error`.
    fn cause_after(&self, error: Error) -> Error {
        let first = self.cause.get_or_init(|| error.clone());
        if self.is_guessing.load(SeqCst) { error } else { first.clone() }
    }

    fn publish(&self, error: Error) {
        // Held meanwhile, so that a listener runs once, and before any call returns the error.
        let mut listeners = lock(&self.listeners);
        if !self.failure.initialized() {
            if let (Some(launcher), Error::BrokenLink(_)) = (self.launcher, &error) {
                launch::report_broken_link(launcher);
            }
            listeners.drain(..).for_each(|listener| listener(&error));
            let _ = self.failure.set(error);
        }
    }

    pub fn on_failure(&self, listener: Listener) {
        let mut listeners = lock(&self.listeners);
        match self.failure.get() {
            Some(error) => listener(error),
            None => listeners.push(listener),
        }
    }
}
