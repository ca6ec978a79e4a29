//! Each rank's side of the rendezvous.

use std::io;
use std::net::{IpAddr, SocketAddr};

use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout};

use super::master::{self, Master};
use super::patience::{Limits, Reminder, patiently};
use super::probe::{self, Prober};
use super::store::{Store, parse_entry};
use super::{Applicant, COORDINATOR_KEY, REPLY_TIMEOUT, Roster, TICKET_AT_MASTER};
use super::{message_limit, ports, retry};
use crate::control::Control;
use crate::link::Sockets;
use crate::message::{Message, nonsense};
use crate::{Error, Job, Result, open_files};

/// A rank whose request to join has been accepted.
struct Admitted {
    coordinator: Control,
    master: Master,
    master_ip: IpAddr,
    /// Unless it had them already, or could not open them.
    sockets: Option<Sockets>,
}

impl Applicant {
    /// `sockets` are this rank's, if they are open already since the coordinator shares them.
    pub(super) async fn join(
        &self,
        deadline: Instant,
        sockets: Option<Sockets>,
    ) -> Result<(Roster, Sockets)> {
        let mut reminder = Reminder::new(&self.job);
        let (mut place, is_listening) = (self.master_place(), sockets.is_some());
        let applying = async || {
            let outcome = self.apply(deadline, is_listening, &mut place).await;
            if let Err(cause) = &outcome {
                reminder.waiting_for(format_args!("rank 0 at {place} ({cause})"));
            }
            outcome
        };
        let admitted = retry(deadline, applying).await;
        let Admitted { mut coordinator, master, master_ip, sockets: opened } =
            admitted.map_err(|cause| self.unreached("rank 0", &place, &cause))??;
        let (job, advertised) = loop {
            match self.hear(&mut coordinator).await? {
                Message::Waiting(absent) => reminder.waiting_for(absent),
                Message::Roster { job, addresses } if addresses.len() == self.job.size => {
                    break (job, addresses);
                }
                _ => return Err(coordinator_left(nonsense())),
            }
        };
        let sockets = sockets.or(opened).ok_or_else(|| coordinator_left(nonsense()))?;
        let addresses = advertised.iter().map(|&at| master.locate(master_ip, at)).collect();
        let roster = Roster { job, addresses };
        self.try_ports(&mut coordinator, &advertised, &roster, &sockets).await?;
        Ok((roster, sockets))
    }

    /// One attempt to join. The outer error is worth another, and `place` is where it arose.
    async fn apply(
        &self,
        deadline: Instant,
        is_listening: bool,
        place: &mut String,
    ) -> io::Result<Result<Admitted>> {
        let Job { rank, size, agent_store, master_port, .. } = self.job;
        let master = Master::resolve(&self.job).await?;
        let at_master = master.dial().await.inspect_err(|_| *place = self.master_place())?;
        let master_ip = at_master.peer_addr()?.ip();
        let (bound, mut address) = master.beside(&at_master, ports::of_rank(&self.job))?;
        if is_listening && self.job.is_local() {
            // The shared listener has only the master's address, which need not be 127.0.0.1.
            address.set_ip(master_ip);
        }
        let (coordinator, ticket) = if agent_store {
            let entry = Store::open(at_master).await?.get(COORDINATOR_KEY).await?;
            let entry =
                entry.ok_or_else(|| io::Error::other("it has not reached torchrun's store"))?;
            let (ticket, at) = parse_entry(&entry).ok_or_else(nonsense)?;
            let at = master.locate(master_ip, at);
            *place = format!("port {} of {}", at.port(), at.ip());
            (master::dial(at).await?, ticket)
        } else {
            (at_master, TICKET_AT_MASTER)
        };
        let opened = (!is_listening).then(|| Sockets::open(bound, self.protocol)).transpose();
        let (request, sockets) = match opened {
            Ok(sockets) => {
                let port = |sockets: &Sockets| sockets.tcp.local_addr().map(|at| at.port());
                address.set_port(sockets.as_ref().map_or(Ok(master_port), port)?);
                let patience = deadline.saturating_duration_since(Instant::now());
                let (patience_ms, terms) = (patience.as_millis() as u64, self.terms());
                (Message::Join { rank, size, address, patience_ms, terms }, sockets)
            }
            Err(cause) if bound.port() == 0 || open_files::are_used_up(&cause) => {
                return Err(cause);
            }
            // Through the coordinator, so that no rank goes on waiting for this one.
            Err(cause) => (Message::Refusal(ports::unusable(&self.job, address, &cause)), None),
        };
        let asking = async {
            let mut coordinator = self.pass(ticket).enter(coordinator, &request).await?;
            request.deliver(&mut coordinator).await.map(|()| coordinator)
        };
        match (timeout(REPLY_TIMEOUT, asking).await.unwrap_or(Err(master::no_answer())), request) {
            (Ok(coordinator), _) => Ok(Ok(Admitted { coordinator, master, master_ip, sockets })),
            (Err(_), Message::Refusal(reason)) => Ok(Err(Error::Rendezvous(reason))),
            (Err(cause), _) => Err(cause),
        }
    }

    /// The coordinator's next message, unless that ends the job.
    async fn hear(&self, coordinator: &mut Control) -> Result<Message> {
        let (silence, reading) =
            (Limits::of(&self.job).silence, Message::read(coordinator, message_limit(&self.job)));
        let heard = patiently(silence, reading).await.ok_or_else(|| {
            let reason = format!(
                "it is frozen or cut off: before all had met, rank {} heard nothing from it, at \
                 {}, for {silence:?}",
                self.job.rank, self.job.master_host
            );
            Error::RankLost { rank: 0, reason }
        })?;
        super::unless_failure(heard.map_err(coordinator_left)?)
    }

    /// Returns once the coordinator has heard from all that no port is closed.
    async fn try_ports(
        &self,
        coordinator: &mut Control,
        advertised: &[SocketAddr],
        roster: &Roster,
        sockets: &Sockets,
    ) -> Result<()> {
        let plan = probe::plan(advertised);
        if plan.is_empty() {
            return Ok(());
        }
        let unable = |cause| Error::system("try the others' ports", open_files::explain(cause));
        let share = |udp: &std::net::UdpSocket| {
            udp.set_nonblocking(true).and_then(|()| UdpSocket::from_std(udp.try_clone()?))
        };
        let prober = Prober {
            rank: self.job.rank,
            plan: &plan,
            addresses: &roster.addresses,
            pass: self.pass(roster.job),
            udp: sockets.udp.as_ref().map(share).transpose().map_err(unable)?,
        };
        let reporting = async {
            let misses = prober.find_misses(Limits::of(&self.job).probe).await.map_err(unable)?;
            // If this fails, the coordinator has left, perhaps with a verdict that says why.
            let _ = Message::Misses(misses).write(coordinator).await;
            match self.hear(coordinator).await? {
                Message::Accepted => Ok(()),
                _ => Err(coordinator_left(nonsense())),
            }
        };
        tokio::select! {
            biased;
            never = prober.keep_sending_datagrams() => match never {},
            verdict = reporting => verdict,
        }
    }
}

fn coordinator_left(cause: io::Error) -> Error {
    Error::RankLost { rank: 0, reason: format!("it left before all had met ({cause})") }
}
