//! Rank 0's side of the rendezvous.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Applicant, REPLY_TIMEOUT, Roster, Words};
use crate::control::Control;
use crate::gate::{Gate, Pass};
use crate::job::variables::LONGEST_WAIT;
use crate::message::Message;
use crate::{Error, Result};

/// How long a job that cannot start still waits, so that late ranks hear why.
const LINGER: Duration = Duration::from_secs(1);
const MOST_RANKS_NAMED: usize = 16;

/// Admits ranks that hold `pass`, and then tells them all the roster, or why there is none.
pub(super) async fn run(
    listener: std::net::TcpListener,
    pass: Pass,
    applicant: &Applicant,
    deadline: Instant,
) -> Result<()> {
    let mut lobby = Lobby {
        size: applicant.job.size,
        terms: applicant.terms(),
        may_return: applicant.job.of_launchers,
        words: applicant.words(),
        deadline,
        addresses: BTreeMap::new(),
        waiting: Vec::new(),
        conflict: None,
        wrong_tokens: 0,
    };
    // The listener is closed before anyone is answered, so a rank that goes straight on to another
    // rendezvous cannot land in this one.
    let admitted = lobby.admit(listener, pass).await;
    admitted.map_err(|cause| Error::system("accept a rank's connection", cause))?;
    let verdict = lobby.verdict();
    let mut replies = JoinSet::new();
    let verdict = std::sync::Arc::new(verdict);
    for (_, mut stream) in lobby.waiting {
        let verdict = verdict.clone();
        replies.spawn(timeout(REPLY_TIMEOUT, async move { verdict.write(&mut stream).await }));
    }
    // A rank that has died since it joined is named by the first call that needs it.
    replies.join_all().await;
    match &*verdict {
        Message::Refusal(reason) => Err(Error::Rendezvous(reason.clone())),
        Message::Conflict(reason) => Err(Error::Config(reason.clone())),
        _ => Ok(()),
    }
}

struct Lobby {
    size: usize,
    terms: String,
    /// Whether one that leaves while it waits may be started again.
    may_return: bool,
    words: Words,
    /// The earliest of the ranks' deadlines, so that each hears who is missing.
    deadline: Instant,
    addresses: BTreeMap<usize, SocketAddr>,
    waiting: Vec<(usize, Control)>,
    conflict: Option<String>,
    wrong_tokens: usize,
}

impl Lobby {
    async fn admit(&mut self, listener: std::net::TcpListener, pass: Pass) -> io::Result<()> {
        let mut gate = Gate::new(listener, pass)?;
        while self.addresses.len() < self.size || self.conflict.is_some() {
            tokio::select! {
                admitted = gate.admit() => self.consider(admitted?).await,
                () = sleep_until(self.deadline) => break,
            }
        }
        self.wrong_tokens = gate.wrong_tokens;
        Ok(())
    }

    async fn consider(&mut self, (request, mut stream): (Message, Control)) {
        let Message::Join { rank, size, address, patience_ms, terms } = request else { return };
        if rank >= size || Message::Accepted.write(&mut stream).await.is_err() {
            return;
        }
        if self.may_return {
            self.forget_those_gone();
        }
        self.waiting.push((rank, stream));
        self.give_up_within(Duration::from_millis(patience_ms).min(LONGEST_WAIT));
        let Words { member, number, count, .. } = self.words;
        let conflict = if size != self.size {
            format!("{member} {rank} has {count}={size}, but {member} 0 has {count}={}", self.size)
        } else if let Some((theirs, ours)) =
            terms.lines().zip(self.terms.lines()).find(|(a, b)| a != b)
        {
            format!("{member} {rank} has {theirs}, but {member} 0 has {ours}; give each the same")
        } else if let Some(first) = self.addresses.insert(rank, address) {
            format!(
                "two processes claim to be {member} {rank}, on {} and {}; give each its own \
                 {number}, and each job its own port",
                first.ip(),
                address.ip()
            )
        } else {
            return;
        };
        self.conflict.get_or_insert(conflict);
        self.give_up_within(LINGER);
    }

    fn forget_those_gone(&mut self) {
        // One that waits sends nothing, so its connection is readable only at its end.
        let is_gone = |(_, stream): &mut (usize, Control)| {
            !stream
                .tcp()
                .try_read(&mut [0])
                .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        for (rank, _) in self.waiting.extract_if(.., is_gone) {
            self.addresses.remove(&rank);
        }
    }

    fn give_up_within(&mut self, patience: Duration) {
        self.deadline = self.deadline.min(Instant::now() + patience);
    }

    fn verdict(&self) -> Message {
        if let Some(conflict) = &self.conflict {
            return Message::Conflict(conflict.clone());
        }
        let missing = self.size - self.addresses.len();
        if missing == 0 {
            let Roster { job, addresses } = Roster::new(self.addresses.values().copied().collect());
            return Message::Roster { job, addresses };
        }
        let absent = (0..self.size).filter(|rank| !self.addresses.contains_key(rank));
        let named: Vec<_> = absent.take(MOST_RANKS_NAMED).map(|rank| rank.to_string()).collect();
        let plural = if missing == 1 { "" } else { "s" };
        let more = match missing - named.len() {
            0 => String::new(),
            unnamed => format!(" and {unnamed} more"),
        };
        let tokens = if self.wrong_tokens > 0 {
            ", and a process with another token was turned away"
        } else {
            ""
        };
        Message::Refusal(format!(
            "{}{plural} {}{more} of {} did not arrive in time{tokens}; GRADMESH_JOIN_TIMEOUT sets \
             the seconds to wait",
            self.words.member,
            named.join(", "),
            self.size
        ))
    }
}
