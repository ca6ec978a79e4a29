//! Whether the job has failed, and which of its ranks have gone.
//!
//! The ring misses a rank that never makes a call. It cannot miss one that announced its call and
//! died before its GPU ran it. So a rank says farewell when its GPU has done its part, and one
//! that is gone without that is lost to whoever still waits.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::timeout;

use super::lock;
use crate::link::tcp;
use crate::node::{Awaited, Mailbox, Node, Wait};
use crate::ring::announce::SideChannel;
use crate::{Error, Result, Ring, worker};

/// How long a wait lasts before the ranks that it needs are probed.
const SUSPICION: Duration = Duration::from_millis(500);
const PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// How long a wait may outlast a rank that did its part, and then exited without a farewell.
const GRACE: Duration = Duration::from_secs(2);
const NOTE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a dying process may still answer on one socket when another has closed.
const LAST_BREATH: Duration = Duration::from_millis(200);

/// A note's first word. Only a message has more.
const PROBE: u64 = 0;
const FAREWELL: u64 = 1;
const MESSAGE: u64 = 2;

/// Ranks are named by world rank.
pub(super) enum Fate {
    Alone(OnceLock<Error>),
    Shared { node: Arc<Node>, address: u64, others: Vec<usize>, notes: Mutex<Notes> },
}

pub(super) struct Notes {
    mailbox: Mailbox,
    farewells: HashSet<usize>,
    /// Unread, each with its sender.
    messages: Vec<(usize, Vec<u64>)>,
}

impl Notes {
    fn collect(&mut self) {
        while let Ok((rank, words)) = self.mailbox.notes.try_recv() {
            match words.split_first() {
                Some((&FAREWELL, _)) => _ = self.farewells.insert(rank),
                Some((&MESSAGE, message)) => self.messages.push((rank, message.to_vec())),
                _ => {}
            }
        }
    }
}

impl Fate {
    pub fn of(world: &Ring) -> Self {
        let Some(SideChannel { node, address, mailbox }) = world.side_channel() else {
            return Self::Alone(OnceLock::new());
        };
        let notes = Mutex::new(Notes { mailbox, farewells: HashSet::new(), messages: Vec::new() });
        Self::Shared { node, address, others: world.others(), notes }
    }

    pub fn rank(&self) -> usize {
        match self {
            Self::Alone(_) => 0,
            Self::Shared { node, .. } => node.rank(),
        }
    }

    pub fn check(&self) -> Result<()> {
        let failure = match self {
            Self::Alone(failure) => failure.get().cloned(),
            Self::Shared { node, .. } => node.failure(),
        };
        failure.map_or(Ok(()), Err)
    }

    /// Fails the job, and gives its first failure once all ranks know of one.
    pub fn fail(&self, error: Error) -> Error {
        match self {
            Self::Alone(failure) => drop(failure.set(error)),
            Self::Shared { node, .. } => node.fail(error),
        }
        loop {
            match self.check() {
                Ok(()) => sleep(Duration::from_millis(1)),
                Err(failure) => return failure,
            }
        }
    }

    /// Fails the job for an error of NCCL's, which never says that a rank's death caused it.
    pub fn explain(&self, error: Error) -> Error {
        let Self::Shared { others, .. } = self else { return self.fail(error) };
        if let Err(failure) = self.check() {
            return failure;
        }
        sleep(LAST_BREATH);
        self.fail(self.vanished(others).map_or(error, lost))
    }

    /// Fails the job because this rank will wait no longer.
    pub fn give_up(&self) {
        let reason = "it gave up on a collective in flight".into();
        self.fail(Error::RankLost { rank: self.rank(), reason });
    }

    /// Lets the job know that this rank is held up by others in `work`, if there are others.
    pub fn begin_wait(&self, work: String) -> Option<Wait> {
        let Self::Shared { node, .. } = self else { return None };
        Some(node.begin_wait(Awaited::Nccl(work)))
    }

    pub fn say_farewell(&self) {
        if let Self::Shared { others, .. } = self {
            self.send(others, &[FAREWELL]);
        }
    }

    /// It may never arrive.
    pub fn tell(&self, rank: usize, message: &[u64]) {
        self.send(&[rank], &[&[MESSAGE], message].concat());
    }

    /// What other ranks have told this one since the last call.
    pub fn messages(&self) -> Vec<(usize, Vec<u64>)> {
        let Self::Shared { notes, .. } = self else { return Vec::new() };
        let mut notes = lock(notes);
        notes.collect();
        std::mem::take(&mut notes.messages)
    }

    /// One of `ranks` that is gone without a farewell.
    fn vanished(&self, ranks: &[usize]) -> Option<usize> {
        let Self::Shared { notes, .. } = self else { return None };
        let gone = self.send(ranks, &[PROBE]);
        let mut notes = lock(notes);
        notes.collect();
        gone.into_iter().find(|rank| !notes.farewells.contains(rank))
    }

    /// Sends each of `ranks` a note, and gives those that are gone. A slow or unreachable one
    /// is not, and is left to the heartbeats.
    fn send(&self, ranks: &[usize], words: &[u64]) -> Vec<usize> {
        let Self::Shared { node, address, .. } = self else { return Vec::new() };
        let (node, address, ranks, words) =
            (node.clone(), *address, ranks.to_vec(), words.to_vec());
        let gone = worker::block_on("gradmesh-notes", async move || {
            let mut notes = JoinSet::new();
            for rank in ranks {
                let (node, words) = (node.clone(), words.clone());
                notes.spawn(async move {
                    let sent = timeout(NOTE_TIMEOUT, node.send_note(address, rank, words));
                    matches!(sent.await, Ok(Err(error)) if tcp::is_departure(&error))
                        .then_some(rank)
                });
            }
            Ok(notes.join_all().await.into_iter().flatten().collect())
        });
        gone.unwrap_or_default()
    }
}

fn lost(rank: usize) -> Error {
    Error::RankLost { rank, reason: "it died while other ranks still needed it".into() }
}

/// The watch over one wait. It probes the ranks in turn, so a large job makes no more traffic at
/// each rank than a small one.
pub(super) struct Vigil {
    pub since: Instant,
    probes: usize,
    next_step: Instant,
    vanished: Option<usize>,
}

impl Vigil {
    pub fn new(since: Instant) -> Self {
        Self { since, probes: 0, next_step: since + SUSPICION, vanished: None }
    }

    /// Called often for as long as the wait lasts. Fails the job if it will never end.
    pub fn keep(&mut self, fate: &Fate, needed: &[usize]) {
        if needed.is_empty() || Instant::now() < self.next_step {
            return;
        }
        if let Some(rank) = self.vanished {
            fate.fail(lost(rank));
            return;
        }
        self.vanished = fate.vanished(&[needed[self.probes % needed.len()]]);
        self.probes += 1;
        self.next_step =
            Instant::now() + if self.vanished.is_some() { GRACE } else { PROBE_INTERVAL };
    }
}
