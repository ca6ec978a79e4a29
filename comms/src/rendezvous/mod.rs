//! How ranks that know one address come to know each other's.
//!
//! Rank 0 runs a coordinator, and every rank joins it, rank 0 too. It listens at the master's
//! port, unless torchrun's store does; then the store says where it listens.

mod coordinator;
mod master;
pub(crate) mod store;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use self::master::Master;
use self::store::{Store, parse_entry};
use crate::control::Control;
use crate::gate::{Pass, is_wrong_token};
use crate::link::{Protocol, Sockets, tcp};
use crate::message::{GREETING_LIMIT, Message, nonsense};
use crate::token::Token;
use crate::{Error, Job, Result};

/// Raised whenever ranks change what they send each other, since builds of one version may differ.
const WIRE_FORMAT: u32 = 3;

/// Holds the ticket and the address of the latest coordinator. One that an earlier start left
/// behind is harmless, since nothing accepts its ticket any more.
const COORDINATOR_KEY: &str = "gradmesh/coordinator";
/// How long whatever has taken a connection gets to show that it is the coordinator.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(2);
const LONGEST_RETRY: Duration = Duration::from_millis(250);
/// No address is longer as text, with the space after it.
const ADDRESS_LIMIT: usize = 64;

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

/// What users call those who meet, and the settings that place them.
#[derive(Clone, Copy)]
struct Words {
    member: &'static str,
    number: &'static str,
    count: &'static str,
    master: &'static str,
}

/// A rank whose request to join has been accepted.
struct Admitted {
    coordinator: Control,
    sockets: Sockets,
    master: Master,
    master_ip: IpAddr,
}

impl Applicant {
    /// Waits for all ranks, and gives their addresses and this rank's sockets.
    pub async fn meet(&self) -> Result<(Roster, Sockets)> {
        crate::open_files::raise_limit();
        let deadline = Instant::now() + self.job.join_timeout;
        if self.job.rank != 0 {
            return self.join(deadline).await;
        }
        let (listener, ticket) = self.open_coordinator(deadline).await?;
        let coordinating = coordinator::run(listener, self.pass(ticket), self, deadline);
        Ok(tokio::try_join!(coordinating, self.join(deadline))?.1)
    }

    fn words(&self) -> Words {
        if self.job.of_launchers {
            Words {
                member: "machine",
                number: "--node-rank",
                count: "--nnodes",
                master: "--master-addr",
            }
        } else {
            Words {
                member: "rank",
                number: "RANK",
                count: "WORLD_SIZE",
                master: "MASTER_ADDR and MASTER_PORT",
            }
        }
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

    /// Launchers and their ranks meet in turn at the master's port, and must not mix.
    fn ticket_at_master(&self) -> u64 {
        self.job.of_launchers.into()
    }

    async fn open_coordinator(&self, deadline: Instant) -> Result<(TcpListener, u64)> {
        let job = &self.job;
        if job.agent_store {
            let opened = retry(deadline, async || {
                let master = Master::resolve(job).await?;
                let connection = master.dial().await?;
                let (sockets, address) = master.listen_beside(&connection, Protocol::Tcp)?;
                let ticket = fresh_id();
                Store::open(connection)
                    .await?
                    .set(COORDINATOR_KEY, &format!("{ticket} {address}"))
                    .await?;
                Ok((sockets.tcp, ticket))
            });
            return opened.await.map_err(|cause| self.unreached("torchrun's store", &cause));
        }
        let master = retry(deadline, async || Master::resolve(job).await).await;
        let master = master.map_err(|cause| self.unreached("its own machine", &cause))?;
        let listener = master.listen().map_err(|cause| {
            let Words { member, number, .. } = self.words();
            Error::Rendezvous(format!(
                "{member} 0 cannot listen on port {} of {}: {cause}; if no other process has \
                 {number}=0, choose another with --master-port or MASTER_PORT",
                job.master_port, job.master_host
            ))
        })?;
        Ok((listener, self.ticket_at_master()))
    }

    async fn join(&self, deadline: Instant) -> Result<(Roster, Sockets)> {
        let (size, first) = (self.job.size, format!("{} 0", self.words().member));
        let admitted = retry(deadline, async || self.apply(deadline).await).await;
        let Admitted { mut coordinator, sockets, master, master_ip } =
            admitted.map_err(|cause| self.unreached(&first, &cause))?;
        let limit = size.saturating_mul(ADDRESS_LIMIT).saturating_add(GREETING_LIMIT);
        let reply =
            timeout_at(deadline + REPLY_TIMEOUT, Message::read(&mut coordinator, limit)).await;
        let cause = match reply.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(Message::Roster { job, addresses }) if addresses.len() == size => {
                let addresses = addresses.into_iter().map(|at| master.locate(master_ip, at));
                return Ok((Roster { job, addresses: addresses.collect() }, sockets));
            }
            Ok(Message::Refusal(reason)) => return Err(Error::Rendezvous(reason)),
            Ok(Message::Conflict(reason)) => return Err(Error::Config(reason)),
            Ok(_) => nonsense(),
            Err(cause) => cause,
        };
        Err(Error::RankLost { rank: 0, reason: format!("it left before all had met ({cause})") })
    }

    /// One attempt to join.
    async fn apply(&self, deadline: Instant) -> io::Result<Admitted> {
        let (Job { rank, size, agent_store, .. }, protocol) = (&self.job, self.protocol);
        let master = Master::resolve(&self.job).await?;
        let at_master = master.dial().await?;
        let master_ip = at_master.peer_addr()?.ip();
        let (sockets, address) = master.listen_beside(&at_master, protocol)?;
        let (coordinator, ticket) = if *agent_store {
            let entry = Store::open(at_master).await?.get(COORDINATOR_KEY).await?;
            let entry =
                entry.ok_or_else(|| io::Error::other("it has not reached torchrun's store"))?;
            let (ticket, at) = parse_entry(&entry).ok_or_else(nonsense)?;
            (master::dial(master.locate(master_ip, at)).await?, ticket)
        } else {
            (at_master, self.ticket_at_master())
        };
        let patience_ms = deadline.saturating_duration_since(Instant::now()).as_millis() as u64;
        let request =
            Message::Join { rank: *rank, size: *size, address, patience_ms, terms: self.terms() };
        let asking = async {
            let mut coordinator = self.pass(ticket).enter(coordinator, &request).await?;
            request.deliver(&mut coordinator).await.map(|()| coordinator)
        };
        let coordinator = timeout(REPLY_TIMEOUT, asking).await??;
        Ok(Admitted { coordinator, sockets, master, master_ip })
    }

    fn unreached(&self, whom: &str, cause: &io::Error) -> Error {
        let (Job { rank, master_port, master_host, join_timeout, .. }, words) =
            (&self.job, self.words());
        let (member, place) = (words.member, format!("port {master_port} of {master_host}"));
        if is_wrong_token(cause) {
            return Error::Config(format!(
                "{whom}, at {place}, has another token than {member} {rank}; give every machine \
                 the same, and each job its own port"
            ));
        }
        let hint = if tcp::is_remote(cause) { "check that it runs, and " } else { "check " };
        Error::Rendezvous(format!(
            "{member} {rank} did not reach {whom} through {place} within {join_timeout:?}: \
             {cause}; {hint}{}, or raise GRADMESH_JOIN_TIMEOUT",
            words.master
        ))
    }
}

/// Tries until `deadline`: neither the master nor even its name need exist yet.
async fn retry<T>(deadline: Instant, attempt: impl AsyncFn() -> io::Result<T>) -> io::Result<T> {
    let mut pause = FIRST_RETRY;
    let mut latest = io::ErrorKind::TimedOut.into();
    while Instant::now() < deadline {
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) if is_wrong_token(&error) => return Err(error),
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
