//! A whole job inside one process.

use std::net::{Ipv4Addr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use crate::job::{DEFAULT_COLLECTIVE_TIMEOUT, DEFAULT_LIVENESS};
use crate::link::{Protocol, Sockets};
use crate::node::{Membership, Node};
use crate::rendezvous::Roster;
use crate::token::Token;
use crate::{Error, Result, Ring};

/// Runs `body` as `ranks` threads joined over loopback TCP, and gives the results in rank order.
///
/// A rank that returns or panics leaves the job, so calls that need it fail and do not hang.
///
/// # Panics
///
/// Resumes the panic of the first rank that panicked, once all ranks have ended.
pub fn run_local<T: Send>(ranks: usize, body: impl Fn(Ring) -> T + Sync) -> Result<Vec<T>> {
    run_local_over(Protocol::Tcp, ranks, body)
}

/// [`run_local`] over another protocol.
pub fn run_local_over<T: Send>(
    protocol: Protocol,
    ranks: usize,
    body: impl Fn(Ring) -> T + Sync,
) -> Result<Vec<T>> {
    protocol.check_is_built()?;
    let (nodes, rings) = match ranks {
        0 => return Err(Error::Config("a job needs at least one rank".into())),
        1 => (Vec::new(), vec![Ring::single()]),
        _ => connect(protocol, ranks)?,
    };
    let (report, outcomes) = mpsc::channel();
    let started = thread::scope(|scope| {
        rings.into_iter().enumerate().try_for_each(|(rank, ring)| {
            let (body, report) = (&body, report.clone());
            let run =
                move || drop(report.send((rank, catch_unwind(AssertUnwindSafe(|| body(ring))))));
            thread::Builder::new().name(format!("rank {rank}")).spawn_scoped(scope, run).map(drop)
        })
    });
    started.map_err(|cause| Error::system("start a thread", cause))?;

    // A rank that is still unwinding can be overtaken by the panics that its absence causes.
    let lost = nodes.iter().find_map(|node| match node.failure() {
        Some(Error::RankLost { rank, .. }) => Some(rank),
        _ => None,
    });
    let mut outcomes: Vec<_> = outcomes.try_iter().collect();
    outcomes.sort_by_key(|(rank, _)| Some(*rank) != lost);
    let mut results = Vec::with_capacity(ranks);
    for (rank, outcome) in outcomes {
        results.push((rank, outcome.unwrap_or_else(|panic| resume_unwind(panic))));
    }
    results.sort_by_key(|(rank, _)| *rank);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

fn connect(protocol: Protocol, ranks: usize) -> Result<(Vec<Arc<Node>>, Vec<Ring>)> {
    let listen = |_| {
        let sockets = Sockets::open(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), protocol)?;
        Ok((sockets.tcp.local_addr()?, sockets))
    };
    let bound: io::Result<(Vec<_>, Vec<_>)> = (0..ranks).map(listen).collect();
    let (addresses, listeners) =
        bound.map_err(|cause| Error::system("listen on loopback", cause))?;
    let (roster, token) = (Roster::new(addresses), Token::fresh()?);
    let start = |(rank, sockets)| {
        let (roster, token) = (roster.clone(), token.clone());
        let membership = Membership {
            rank,
            roster,
            token,
            liveness: DEFAULT_LIVENESS,
            launcher: None,
            protocol,
        };
        let (node, mailbox) = Node::start(membership, sockets)?;
        node.limit_waits(DEFAULT_COLLECTIVE_TIMEOUT);
        Ok((node.clone(), Ring::world(node, mailbox, ranks)?))
    };
    listeners.into_iter().enumerate().map(start).collect()
}
