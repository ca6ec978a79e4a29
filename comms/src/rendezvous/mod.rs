//! How ranks that know one address come to know each other's.
//!
//! Rank 0 runs a coordinator, and every rank joins it, rank 0 too. It listens at the master's
//! port, unless torchrun's store does; then the store says where it listens. Once all have
//! the roster, a job on several machines tries its ports.

mod coordinator;
mod join;
mod master;
mod patience;
pub(crate) mod ports;
pub(crate) mod probe;
pub(crate) mod store;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use self::master::Master;
use self::store::Store;
use crate::gate::{Pass, is_wrong_token};
use crate::link::{Protocol, Sockets, tcp};
use crate::message::{GREETING_LIMIT, Message};
use crate::token::Token;
use crate::{Error, Job, Result, open_files};

/// Raised whenever ranks change what they send each other, since builds of one version may differ.
pub(crate) const WIRE_FORMAT: u32 = 3;

/// Holds the ticket and the address of the latest coordinator. One that an earlier start left
/// behind is harmless, since nothing accepts its ticket any more.
const COORDINATOR_KEY: &str = "gradmesh/coordinator";
/// The ticket of a coordinator that listens at the master's port.
const TICKET_AT_MASTER: u64 = 0;
/// How long whatever has taken a connection gets to show that it is the coordinator.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a rank 0 that has failed lets its coordinator tell the others.
const LAST_WORDS: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(2);
const LONGEST_RETRY: Duration = Duration::from_millis(250);
/// No address is longer as text, and nor are the misses that concern one rank.
const BYTES_PER_RANK: usize = 64;

/// Where each rank listens.
#[derive(Clone, Debug)]
pub(crate) struct Roster {
    /// Tells this job's connections from those of a job that had the same ports before.
    pub job: u64,
    pub addresses: Vec<SocketAddr>,
}

impl Roster {
    pub fn new(addresses: Vec<SocketAddr>) -> Self {
        Self { job: fresh_id(), addresses }
    }
}

/// One process's part in a rendezvous.
pub(crate) struct Applicant {
    pub job: Job,
    pub token: Token,
    pub protocol: Protocol,
}

impl Applicant {
    /// Waits for all ranks, and gives their addresses and this rank's sockets.
    pub async fn meet(&self) -> Result<(Roster, Sockets)> {
        ports::check(&self.job)?;
        open_files::raise_limit();
        let deadline = Instant::now() + self.job.join_timeout;
        if self.job.rank != 0 {
            return self.join(deadline, None).await;
        }
        let (sockets, ticket) = self.open_coordinator(deadline).await?;
        let (listener, sockets) = if self.shares_master_port() {
            let listener = sockets.tcp.try_clone().map_err(open_files::explain);
            (listener.map_err(|cause| Error::system("share a socket", cause))?, Some(sockets))
        } else {
            (sockets.tcp, None)
        };
        let mut coordinating = pin!(coordinator::run(listener, self.pass(ticket), self, deadline));
        let mut joining = pin!(self.join(deadline, sockets));
        tokio::select! {
            coordinated = &mut coordinating => { coordinated?; joining.await }
            joined = &mut joining => {
                // Rank 0 may hear the verdict before it has gone out to all.
                let told = timeout(LAST_WORDS, &mut coordinating).await;
                let joined = joined?;
                if told.is_err() { coordinating.await?; }
                Ok(joined)
            }
        }
    }

    /// Whether rank 0 has one listener, first for the rendezvous and then for its links.
    fn shares_master_port(&self) -> bool {
        !self.job.agent_store && ports::of_rank(&self.job) == self.job.master_port
    }

    fn master_place(&self) -> String {
        format!("port {} of {}", self.job.master_port, self.job.master_host)
    }

    /// What all must have in common.
    fn terms(&self) -> String {
        let (version, protocol) = (env!("CARGO_PKG_VERSION"), self.protocol.name());
        format!(
            "gradmesh {version} with wire format {WIRE_FORMAT}\n--comms {protocol}\n--liveness-seconds {}",
            self.job.liveness.as_secs_f64()
        )
    }

    fn pass(&self, ticket: u64) -> Pass {
        Pass { token: self.token.clone(), ticket }
    }

    async fn open_coordinator(&self, deadline: Instant) -> Result<(Sockets, u64)> {
        let (job, place) = (&self.job, self.master_place());
        if job.agent_store {
            let opened = retry(deadline, async || self.open_beside_store().await).await;
            return opened.map_err(|cause| self.unreached("torchrun's store", &place, &cause))?;
        }
        let master = retry(deadline, async || Master::resolve(job).await).await;
        let master = master.map_err(|cause| self.unreached("its own machine", &place, &cause))?;
        let is_shared = self.shares_master_port();
        let sockets = master.listen(if is_shared { self.protocol } else { Protocol::Tcp });
        let sockets = sockets.map_err(open_files::explain).map_err(|cause| {
            Error::Rendezvous(if is_shared {
                ports::unusable(job, ([127, 0, 0, 1], job.master_port).into(), &cause)
            } else {
                format!(
                    "rank 0 cannot listen on {place}: {cause}; if no other process has \
                     RANK=0, choose another with --master-port or MASTER_PORT"
                )
            })
        })?;
        Ok((sockets, TICKET_AT_MASTER))
    }

    /// The outer error is worth another attempt.
    async fn open_beside_store(&self) -> io::Result<Result<(Sockets, u64)>> {
        let master = Master::resolve(&self.job).await?;
        let connection = master.dial().await?;
        let (bound, mut address) = master.beside(&connection, self.job.port.unwrap_or(0))?;
        let sockets = match Sockets::open(bound, Protocol::Tcp).map_err(open_files::explain) {
            Err(cause) if bound.port() != 0 => {
                return Ok(Err(Error::Rendezvous(ports::unusable(&self.job, address, &cause))));
            }
            opened => opened?,
        };
        address.set_port(sockets.tcp.local_addr()?.port());
        let (mut store, ticket) = (Store::open(connection).await?, fresh_id());
        store.set(COORDINATOR_KEY, &format!("{ticket} {address}")).await?;
        Ok(Ok((sockets, ticket)))
    }

    fn unreached(&self, whom: &str, place: &str, cause: &io::Error) -> Error {
        let Job { rank, join_timeout, .. } = self.job;
        if open_files::are_used_up(cause) {
            return Error::system(&format!("reach {whom}"), cause);
        }
        if is_wrong_token(cause) {
            return Error::Config(format!(
                "{whom}, at {place}, has another token than rank {rank}; give every machine \
                 the same, and each job its own port"
            ));
        }
        let hint = match (tcp::is_remote(cause), self.job.is_local()) {
            (true, false) => {
                "that it runs, that no firewall there blocks the port (--port fixes the ports to \
                 open), and "
            }
            (true, true) => "that it runs, and ",
            (false, _) => "",
        };
        Error::Rendezvous(format!(
            "rank {rank} did not reach {whom} through {place} within {join_timeout:?}: \
             {cause}; check {hint}MASTER_ADDR and MASTER_PORT, or raise GRADMESH_JOIN_TIMEOUT"
        ))
    }
}

/// The longest message between a rank and the coordinator.
fn message_limit(job: &Job) -> usize {
    job.size.saturating_mul(BYTES_PER_RANK).saturating_add(GREETING_LIMIT)
}

/// The error that a coordinator's `verdict` stands for, if any.
fn unless_failure(verdict: Message) -> Result<Message> {
    match verdict {
        Message::Refusal(reason) => Err(Error::Rendezvous(reason)),
        Message::Conflict(reason) => Err(Error::Config(reason)),
        Message::RankLost { rank, reason } => Err(Error::RankLost { rank, reason }),
        other => Ok(other),
    }
}

/// Tries until `deadline`: neither the master nor even its name need exist yet.
async fn retry<T>(
    deadline: Instant,
    mut attempt: impl AsyncFnMut() -> io::Result<T>,
) -> io::Result<T> {
    let (mut pause, mut latest) = (FIRST_RETRY, master::no_answer());
    while Instant::now() < deadline {
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) if is_wrong_token(&error) || open_files::are_used_up(&error) => {
                return Err(open_files::explain(error));
            }
            Ok(Err(error)) => latest = error,
            Err(_) => break,
        }
        sleep(pause).await;
        pause = (pause * 3 / 2).min(LONGEST_RETRY);
    }
    Err(latest)
}

/// A number that no other job will draw. It is no secret.
pub(crate) fn fresh_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
