//! How one rank's finding becomes every rank's error.
//!
//! Whoever misses a rank tells every other, and hangs up once all have answered. Only then does any
//! of them report the failure and exit, so no survivor is mistaken for the cause.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{State, lock};
use crate::control::Control;
use crate::message::{GREETING_LIMIT, Message};
use crate::{Error, launch};

/// How long unreachable ranks may hold up the report of a failure, at most.
const LONGEST_ANNOUNCEMENT: Duration = Duration::from_secs(2);
/// The characters of a failure's description that always fit in a greeting.
const DESCRIPTION_LIMIT: usize = GREETING_LIMIT / 8;

pub(super) type Listener = Box<dyn FnOnce(&Error) + Send>;

/// A failure that this rank was the first to know of.
pub(super) struct Finding {
    error: Error,
    /// A peer was silent, which may be this rank's own isolation.
    by_silence: bool,
}

impl State {
    pub fn fail(&self, error: Error) {
        self.fail_for(error, false);
    }

    pub(super) fn fail_for(&self, error: Error, by_silence: bool) {
        let is_first = self.cause.set(error.clone()).is_ok();
        if is_first && self.findings.send(Finding { error: error.clone(), by_silence }).is_err() {
            self.publish(error);
        }
    }

    fn announcement_limit(&self) -> Duration {
        (self.liveness / 5).min(LONGEST_ANNOUNCEMENT)
    }

    pub(super) async fn announce(self: &Arc<Self>, Finding { error, by_silence }: Finding) {
        let error = match error {
            Error::RankLost { .. } if self.has_just_woken() => {
                let reason = "it was frozen or asleep for so long that the others gave it up";
                Error::RankLost { rank: self.rank, reason: reason.into() }
            }
            other => other,
        };
        let clip = |text: &str| text.chars().take(DESCRIPTION_LIMIT).collect();
        let notice = match &error {
            Error::Mismatch(calls) => Message::Mismatch(clip(calls)),
            Error::RankLost { rank, reason } => {
                Message::RankLost { rank: *rank, reason: clip(reason) }
            }
            local_error => {
                Message::RankLost { rank: self.rank, reason: clip(&local_error.to_string()) }
            }
        };
        let lost = if let Message::RankLost { rank, .. } = notice { Some(rank) } else { None };
        if let Some((launcher, rank)) = self.launcher.zip(lost) {
            launch::blame(launcher, rank);
        }
        // One that has fallen silent would not answer either.
        let is_told = |&rank: &usize| rank != self.rank && !(by_silence && Some(rank) == lost);
        let mut greetings = JoinSet::new();
        for rank in (0..self.roster.addresses.len()).filter(is_told) {
            let (state, notice) = (self.clone(), notice.clone());
            let greeting = async move { state.greet(rank, notice).await };
            greetings.spawn(timeout(self.announcement_limit(), greeting));
        }
        let answers = greetings.join_all().await;
        let is_unheard = |answer: &Result<std::io::Result<_>, _>| match answer {
            Ok(answer) => {
                answer.as_ref().is_err_and(|error| !crate::link::tcp::is_departure(error))
            }
            Err(_) => true,
        };
        let is_alone = by_silence && !answers.is_empty() && answers.iter().all(is_unheard);
        // Hanging up is the sign that all have been told.
        drop(answers);
        let reason = "it is cut off: none of the other ranks answers it".into();
        self.publish(if is_alone { Error::RankLost { rank: self.rank, reason } } else { error });
    }

    /// Takes another rank's announcement.
    pub(super) async fn hear(&self, error: Error, mut announcer: Control) {
        let cause = self.cause.get_or_init(|| error).clone();
        if Message::Accepted.write(&mut announcer).await.is_ok() {
            let _ = timeout(2 * self.announcement_limit(), announcer.read_u8()).await;
        }
        self.publish(cause);
    }

    fn publish(&self, error: Error) {
        // Held meanwhile, so that a listener runs once, and before any call returns the error.
        let mut listeners = lock(&self.listeners);
        if !self.failure.initialized() {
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
