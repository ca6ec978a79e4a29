//! How ranks that know one address come to know each other's.
//!
//! Rank 0 runs a coordinator, and every rank joins it, rank 0 too. It listens at the master's
//! port, unless torchrun's store does; then the store says where it listens.

mod coordinator;
mod master;
mod store;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use self::master::Master;
use self::store::Store;
use crate::link::tcp;
use crate::message::{GREETING_LIMIT, Message, nonsense};
use crate::{Error, Job, Result};

/// Holds the ticket and the address of the latest coordinator. One that an earlier start left
/// behind is harmless, since nothing accepts its ticket any more.
const COORDINATOR_KEY: &str = "gradmesh/coordinator";
/// The ticket of a coordinator at the master's port.
const NO_TICKET: u64 = 0;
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

/// Waits for all ranks, and gives their addresses and this rank's listener.
pub(crate) async fn meet(job: &Job) -> Result<(Roster, TcpListener)> {
    let deadline = Instant::now() + job.join_timeout;
    if job.rank != 0 {
        return join(job, deadline).await;
    }
    let (listener, ticket) = open_coordinator(job, deadline).await?;
    let coordinating = coordinator::run(listener, ticket, job.size, deadline);
    Ok(tokio::try_join!(coordinating, join(job, deadline))?.1)
}

async fn open_coordinator(job: &Job, deadline: Instant) -> Result<(TcpListener, u64)> {
    if job.agent_store {
        let opened = retry(deadline, async || {
            let master = Master::resolve(job).await?;
            let mut store = Store::open(master.dial().await?).await?;
            let (listener, address) = master.listen_beside(store.connection())?;
            let ticket = fresh_id();
            store.set(COORDINATOR_KEY, &format!("{ticket} {address}")).await?;
            Ok((listener, ticket))
        });
        return opened.await.map_err(|cause| unreached(job, "torchrun's store", &cause));
    }
    let master = retry(deadline, async || Master::resolve(job).await).await;
    let master = master.map_err(|cause| unreached(job, "its own machine", &cause))?;
    let listener = master.listen().map_err(|cause| {
        Error::Rendezvous(format!(
            "rank 0 cannot listen on port {} of {}: {cause}; if no other process has RANK=0, \
             choose another MASTER_PORT",
            job.master_port, job.master_host
        ))
    })?;
    Ok((listener, NO_TICKET))
}

async fn join(job: &Job, deadline: Instant) -> Result<(Roster, TcpListener)> {
    let admitted = retry(deadline, async || apply(job, deadline).await).await;
    let (mut coordinator, listener, master_ip) =
        admitted.map_err(|cause| unreached(job, "rank 0", &cause))?;
    let limit = job.size.saturating_mul(ADDRESS_LIMIT).saturating_add(GREETING_LIMIT);
    let reply = timeout_at(deadline + REPLY_TIMEOUT, Message::read(&mut coordinator, limit)).await;
    let cause = match reply.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(Message::Roster { job: id, addresses }) if addresses.len() == job.size => {
            let addresses = addresses.into_iter().map(|at| master::seen_from(master_ip, at));
            return Ok((Roster { job: id, addresses: addresses.collect() }, listener));
        }
        Ok(Message::Refusal(reason)) => return Err(Error::Rendezvous(reason)),
        Ok(_) => nonsense(),
        Err(cause) => cause,
    };
    Err(Error::RankLost { rank: 0, reason: format!("it left before all ranks had met ({cause})") })
}

/// One attempt to join. Gives the coordinator, this rank's listener and the master's address.
async fn apply(job: &Job, deadline: Instant) -> io::Result<(TcpStream, TcpListener, IpAddr)> {
    let master = Master::resolve(job).await?;
    let at_master = master.dial().await?;
    let master_ip = at_master.peer_addr()?.ip();
    let (listener, address) = master.listen_beside(&at_master)?;
    let (mut coordinator, ticket) = if job.agent_store {
        let entry = Store::open(at_master).await?.get(COORDINATOR_KEY).await?;
        let entry = entry.ok_or_else(|| io::Error::other("it has not reached torchrun's store"))?;
        let (ticket, at) = parse_entry(&entry).ok_or_else(nonsense)?;
        (master::dial(master::seen_from(master_ip, at)).await?, ticket)
    } else {
        (at_master, NO_TICKET)
    };
    let patience_ms = deadline.saturating_duration_since(Instant::now()).as_millis() as u64;
    let request = Message::Join { ticket, rank: job.rank, size: job.size, address, patience_ms };
    timeout(REPLY_TIMEOUT, request.deliver(&mut coordinator)).await??;
    Ok((coordinator, listener, master_ip))
}

fn parse_entry(entry: &str) -> Option<(u64, SocketAddr)> {
    let (ticket, address) = entry.split_once(' ')?;
    Some((ticket.parse().ok()?, address.parse().ok()?))
}

/// Tries until `deadline`: neither the master nor even its name need exist yet.
async fn retry<T>(deadline: Instant, attempt: impl AsyncFn() -> io::Result<T>) -> io::Result<T> {
    let mut pause = FIRST_RETRY;
    let mut latest = io::ErrorKind::TimedOut.into();
    while Instant::now() < deadline {
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => latest = error,
            Err(_) => break,
        }
        sleep(pause).await;
        pause = (pause * 3 / 2).min(LONGEST_RETRY);
    }
    Err(latest)
}

fn unreached(job: &Job, whom: &str, cause: &io::Error) -> Error {
    let hint = if tcp::is_remote(cause) { "check that it runs, and " } else { "check " };
    Error::Rendezvous(format!(
        "rank {} did not reach {whom} through port {} of {} within {:?}: {cause}; {hint}\
         MASTER_ADDR and MASTER_PORT, or raise GRADMESH_JOIN_TIMEOUT",
        job.rank, job.master_port, job.master_host, job.join_timeout
    ))
}

/// A number that no other job will draw. It is no secret.
fn fresh_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
