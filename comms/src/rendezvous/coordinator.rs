//! Rank 0's side of the rendezvous.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::{REPLY_TIMEOUT, Roster};
use crate::job::LONGEST_JOIN_TIMEOUT;
use crate::link::tcp;
use crate::message::{GREETING_LIMIT, Message};
use crate::{Error, Result};

/// How long a job that cannot start still waits, so that late ranks hear why.
const LINGER: Duration = Duration::from_secs(1);
const MOST_RANKS_NAMED: usize = 16;

/// Admits ranks that hold `ticket`, and then tells them all the roster, or why there is none.
pub(super) async fn run(
    listener: std::net::TcpListener,
    ticket: u64,
    size: usize,
    deadline: Instant,
) -> Result<()> {
    let mut lobby =
        Lobby { size, deadline, addresses: BTreeMap::new(), waiting: Vec::new(), conflict: None };
    // The listener is closed before anyone is answered, so a rank that goes straight on to another
    // rendezvous cannot land in this one.
    let admitted = lobby.admit(listener, ticket).await;
    admitted.map_err(|cause| Error::system("accept a rank's connection", cause))?;
    let verdict = lobby.verdict();
    let mut replies = JoinSet::new();
    let verdict = std::sync::Arc::new(verdict);
    for mut stream in lobby.waiting {
        let verdict = verdict.clone();
        replies.spawn(timeout(REPLY_TIMEOUT, async move { verdict.write(&mut stream).await }));
    }
    // A rank that has died since it joined is named by the first call that needs it.
    replies.join_all().await;
    match &*verdict {
        Message::Refusal(reason) => Err(Error::Rendezvous(reason.clone())),
        _ => Ok(()),
    }
}

struct Lobby {
    size: usize,
    /// The earliest of the ranks' deadlines, so that each hears who is missing.
    deadline: Instant,
    addresses: BTreeMap<usize, SocketAddr>,
    waiting: Vec<TcpStream>,
    conflict: Option<String>,
}

impl Lobby {
    async fn admit(&mut self, listener: std::net::TcpListener, ticket: u64) -> io::Result<()> {
        let listener = TcpListener::from_std(listener)?;
        let mut greetings = JoinSet::new();
        while self.addresses.len() < self.size || self.conflict.is_some() {
            tokio::select! {
                stream = tcp::accept(&listener) => {
                    let mut stream = stream?;
                    greetings.spawn(timeout(REPLY_TIMEOUT, async move {
                        (Message::read(&mut stream, GREETING_LIMIT).await, stream)
                    }));
                }
                Some(greeting) = greetings.join_next() => {
                    if let Ok(Ok((Ok(message), stream))) = greeting {
                        self.consider(message, stream, ticket).await;
                    }
                }
                () = sleep_until(self.deadline) => break,
            }
        }
        Ok(())
    }

    async fn consider(&mut self, request: Message, mut stream: TcpStream, expected: u64) {
        let Message::Join { ticket, rank, size, address, patience_ms } = request else { return };
        if ticket != expected || rank >= size || Message::Accepted.write(&mut stream).await.is_err()
        {
            return;
        }
        self.waiting.push(stream);
        self.give_up_within(Duration::from_millis(patience_ms).min(LONGEST_JOIN_TIMEOUT));
        let conflict = if size != self.size {
            format!("rank {rank} has WORLD_SIZE={size}, but rank 0 has WORLD_SIZE={}", self.size)
        } else if let Some(first) = self.addresses.insert(rank, address) {
            format!(
                "two processes claim to be rank {rank}, on {} and {}; give each its own RANK, and \
                 each job its own MASTER_PORT",
                first.ip(),
                address.ip()
            )
        } else {
            return;
        };
        self.conflict.get_or_insert(conflict);
        self.give_up_within(LINGER);
    }

    fn give_up_within(&mut self, patience: Duration) {
        self.deadline = self.deadline.min(Instant::now() + patience);
    }

    fn verdict(&self) -> Message {
        if let Some(conflict) = &self.conflict {
            return Message::Refusal(conflict.clone());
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
        Message::Refusal(format!(
            "rank{plural} {}{more} of {} did not arrive in time; GRADMESH_JOIN_TIMEOUT sets the \
             seconds to wait",
            named.join(", "),
            self.size
        ))
    }
}
