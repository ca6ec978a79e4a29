//! Rank 0's side of the rendezvous.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::patience::{Limits, patiently};
use super::{Applicant, REPLY_TIMEOUT, Roster, message_limit, probe, unless_failure};
use crate::beats::ticks;
use crate::control::Control;
use crate::gate::{Gate, Pass};
use crate::job::variables::LONGEST_WAIT;
use crate::message::Message;
use crate::{Job, Result};

/// How long a job that cannot start still waits, so that late ranks hear why.
const LINGER: Duration = Duration::from_secs(1);
/// How often the ranks that wait hear who is missing, and so that the coordinator lives.
const BEAT: Duration = Duration::from_millis(500);
const MOST_RANKS_NAMED: usize = 16;

/// Admits ranks that hold `pass`, and then tells them all the roster, or why there is none.
pub(super) async fn run(
    listener: std::net::TcpListener,
    pass: Pass,
    applicant: &Applicant,
    deadline: Instant,
) -> Result<()> {
    let mut lobby = Lobby {
        port: listener.local_addr().map_or(0, |address| address.port()),
        size: applicant.job.size,
        terms: applicant.terms(),
        deadline,
        addresses: BTreeMap::new(),
        waiting: Vec::new(),
        failure: None,
        wrong_tokens: 0,
    };
    // The gate is closed before anyone is answered, so a rank that goes straight on to another
    // rendezvous cannot land in this one.
    if let Err(cause) = lobby.admit(listener, pass).await {
        let reason = format!("rank 0 cannot accept a rank's connection: {cause}");
        lobby.failure = Some(Message::Refusal(reason));
    }
    let mut verdict = lobby.verdict(&applicant.job);
    let ranks = tell(lobby.waiting, &verdict).await;
    if let Message::Roster { addresses, .. } = &verdict
        && !probe::plan(addresses).is_empty()
    {
        let (finding, ranks) = hear_of_ports(&applicant.job, addresses, ranks).await;
        tell(ranks, &finding).await;
        verdict = finding;
    }
    unless_failure(verdict).map(drop)
}

type Ranks = Vec<(usize, Control)>;

/// A rank that has died since it joined is named by the next step that needs it.
async fn tell(ranks: Ranks, message: &Message) -> Ranks {
    let message = Arc::new(message.clone());
    let tell_one = |(rank, mut stream): (usize, Control)| {
        let message = message.clone();
        async move {
            let _ = timeout(REPLY_TIMEOUT, message.write(&mut stream)).await;
            (rank, stream)
        }
    };
    JoinSet::from_iter(ranks.into_iter().map(tell_one)).join_all().await
}

/// Collects what each rank found at the others' ports, and gives the verdict on all of it.
async fn hear_of_ports(job: &Job, addresses: &[SocketAddr], ranks: Ranks) -> (Message, Ranks) {
    let (patience, limit) = (Limits::of(job).report, message_limit(job));
    let hear_one = |(rank, mut stream): (usize, Control)| async move {
        let report = patiently(patience, Message::read(&mut stream, limit)).await;
        ((rank, report), (rank, stream))
    };
    let heard = JoinSet::from_iter(ranks.into_iter().map(hear_one)).join_all().await;
    let (reports, ranks): (BTreeMap<_, _>, Ranks) = heard.into_iter().unzip();
    let mut misses = Vec::new();
    for (rank, report) in reports {
        let reason = match report {
            Some(Ok(Message::Misses(found))) => {
                misses.extend(found);
                continue;
            }
            Some(_) => "it left before all had met".into(),
            None => format!(
                "it is frozen or cut off: before all had met, rank 0 heard nothing from it, at \
                 {}, for {patience:?}",
                addresses[rank].ip()
            ),
        };
        // The port of a rank that is gone is closed too, and no firewall is to blame.
        return (Message::RankLost { rank, reason }, ranks);
    }
    let closed = probe::explain(addresses, &misses, &job.master_host, job.port.is_some());
    (closed.map_or(Message::Accepted, Message::Refusal), ranks)
}

struct Lobby {
    port: u16,
    size: usize,
    terms: String,
    /// The earliest of the ranks' deadlines, so that each hears who is missing.
    deadline: Instant,
    addresses: BTreeMap<usize, SocketAddr>,
    waiting: Ranks,
    /// Why the job cannot start, whoever else arrives.
    failure: Option<Message>,
    wrong_tokens: usize,
}

impl Lobby {
    async fn admit(&mut self, listener: std::net::TcpListener, pass: Pass) -> io::Result<()> {
        let mut gate = Gate::new(listener, pass)?;
        let mut beats = ticks(BEAT);
        while self.addresses.len() < self.size || self.failure.is_some() {
            tokio::select! {
                admitted = gate.admit() => self.consider(admitted?).await,
                // After a failure the wait is short, and an older gradmesh may be among the ranks.
                _ = beats.tick(), if self.failure.is_none() => self.beat().await,
                () = sleep_until(self.deadline) => break,
            }
        }
        self.wrong_tokens = gate.wrong_tokens;
        Ok(())
    }

    async fn consider(&mut self, (request, mut stream): (Message, Control)) {
        let Message::Join { rank, size, address, patience_ms, terms } = request else {
            // A rank that cannot listen says why, and waits for the verdict like any other.
            if let Message::Refusal(_) = request
                && Message::Accepted.write(&mut stream).await.is_ok()
            {
                self.waiting.push((usize::MAX, stream));
                self.fail(request);
            }
            return;
        };
        if rank >= size || Message::Accepted.write(&mut stream).await.is_err() {
            return;
        }
        self.waiting.push((rank, stream));
        self.give_up_within(Duration::from_millis(patience_ms).min(LONGEST_WAIT));
        let conflict = if size != self.size {
            format!("rank {rank} has WORLD_SIZE={size}, but rank 0 has WORLD_SIZE={}", self.size)
        } else if let Some((theirs, ours)) =
            terms.lines().zip(self.terms.lines()).find(|(a, b)| a != b)
        {
            format!("rank {rank} has {theirs}, but rank 0 has {ours}; give each the same")
        } else if let Some(first) = self.addresses.insert(rank, address) {
            format!(
                "two processes claim to be rank {rank}, on {} and {}; give each its own \
                 RANK, and each job its own port",
                first.ip(),
                address.ip()
            )
        } else {
            return;
        };
        self.fail(Message::Conflict(conflict));
    }

    fn fail(&mut self, failure: Message) {
        self.failure.get_or_insert(failure);
        self.give_up_within(LINGER);
    }

    fn give_up_within(&mut self, patience: Duration) {
        self.deadline = self.deadline.min(Instant::now() + patience);
    }

    async fn beat(&mut self) {
        let beat = Message::Waiting(self.absent());
        for (_, stream) in &mut self.waiting {
            // A rank that is gone is named later. Beats are too short to fill a connection soon.
            let _ = timeout(BEAT, beat.write(stream)).await;
        }
    }

    /// In words: `ranks 1, 3 of 4`.
    fn absent(&self) -> String {
        let missing = self.size - self.addresses.len();
        let absent = (0..self.size).filter(|rank| !self.addresses.contains_key(rank));
        let named: Vec<_> = absent.take(MOST_RANKS_NAMED).map(|rank| rank.to_string()).collect();
        let plural = if missing == 1 { "" } else { "s" };
        let more = match missing - named.len() {
            0 => String::new(),
            unnamed => format!(" and {unnamed} more"),
        };
        format!("rank{plural} {}{more} of {}", named.join(", "), self.size)
    }

    fn verdict(&self, job: &Job) -> Message {
        if let Some(failure) = &self.failure {
            return failure.clone();
        }
        if self.addresses.len() == self.size {
            let Roster { job, addresses } = Roster::new(self.addresses.values().copied().collect());
            return Message::Roster { job, addresses };
        }
        let machines = BTreeSet::from_iter(self.addresses.values().map(SocketAddr::ip));
        let hint = if self.wrong_tokens > 0 {
            ", and a process with another token was turned away".into()
        } else if machines.len() <= 1 && !job.is_local() {
            format!(
                ". No other machine reached port {} of {}, so if they run, the likely cause is a \
                 firewall there (--port fixes the ports to open)",
                self.port, job.master_host
            )
        } else {
            String::new()
        };
        Message::Refusal(format!(
            "{} did not arrive in time{hint}; GRADMESH_JOIN_TIMEOUT sets the seconds to wait",
            self.absent()
        ))
    }
}
