//! What the groups of one rank share: its listener, the others' addresses and the job's fate.
//!
//! A rank that dies or falls silent fails the job at once. One that leaves is missed only when a
//! call needs it, so one that has finished disturbs nobody.

mod chain;
mod diagnosis;
mod exit;
mod failure;
mod heartbeats;
pub(crate) mod ledger;
mod links;
mod questions;
mod waits;
mod watch;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{RwLock, SetOnce, mpsc};

pub(crate) use self::chain::Awaited;
pub(crate) use self::diagnosis::Link;
use self::failure::{Finding, Listener};
#[cfg(feature = "nvidia")]
pub(crate) use self::waits::Wait;
use crate::control::Control;
use crate::gate::{Gate, Pass};
#[cfg(feature = "quic")]
use crate::link::quic::Quic;
use crate::link::{Arrival, Protocol, Sockets};
use crate::locking::lock;
use crate::message::Message;
use crate::rendezvous::Roster;
use crate::token::Token;
use crate::worker::Worker;
use crate::{Error, Result};

/// The group of all ranks.
pub(crate) const WORLD: u64 = 0;

/// What other ranks address to one group, each item with its sender's world rank.
pub(crate) struct Mailbox {
    pub links: mpsc::UnboundedReceiver<(usize, Arrival)>,
    pub notes: mpsc::UnboundedReceiver<(usize, Vec<u64>)>,
}

/// The other side of a [`Mailbox`].
#[derive(Clone)]
struct Slot {
    links: mpsc::UnboundedSender<(usize, Arrival)>,
    notes: mpsc::UnboundedSender<(usize, Vec<u64>)>,
}

fn mailbox() -> (Slot, Mailbox) {
    let (links, notes) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    (Slot { links: links.0, notes: notes.0 }, Mailbox { links: links.1, notes: notes.1 })
}

/// All that a node needs besides its sockets.
pub(crate) struct Membership {
    pub rank: usize,
    pub roster: Roster,
    pub token: Token,
    pub liveness: Duration,
    pub launcher: Option<SocketAddr>,
    pub protocol: Protocol,
}

/// Dropping it leaves the job.
pub(crate) struct Node {
    /// Of callers' buffers, by all groups.
    pub bytes_sent: AtomicU64,
    /// What carries the job's data.
    pub protocol: Protocol,
    sharing: links::Sharing,
    state: Arc<State>,
    _worker: Worker,
}

struct State {
    rank: usize,
    roster: Roster,
    pass: Pass,
    liveness: Duration,
    launcher: Option<SocketAddr>,
    /// Of the node's own thread.
    runtime: Handle,
    #[cfg(feature = "quic")]
    quic: Option<Arc<Quic>>,
    mailboxes: Mutex<HashMap<u64, Slot>>,
    ledgers: Mutex<Vec<Weak<ledger::Ledger>>>,
    waits: Mutex<waits::Waits>,
    watched: Mutex<HashMap<usize, watch::Contact>>,
    pulse: Mutex<watch::Pulse>,
    findings: mpsc::UnboundedSender<Finding>,
    /// The first failure that this rank met or was told of.
    cause: OnceLock<Error>,
    /// Whether that is a peer's silence, which may prove to be this rank's own isolation.
    is_guessing: AtomicBool,
    /// The failure, once every rank knows of one.
    failure: SetOnce<Error>,
    listeners: Mutex<Vec<Listener>>,
    leaving: SetOnce<()>,
    /// Each task that must end before the node does holds it for reading.
    duties: Arc<RwLock<()>>,
    /// Held by the node's thread for as long as it works.
    at_work: Mutex<()>,
}

impl Node {
    /// Starts answering on `sockets`, and gives the mailbox of the [`WORLD`] group.
    pub fn start(membership: Membership, sockets: Sockets) -> Result<(Arc<Self>, Mailbox)> {
        let ((world, mailbox), (report, started)) = (mailbox(), std::sync::mpsc::sync_channel(1));
        let protocol = membership.protocol;
        crate::open_files::raise_limit();
        #[expect(clippy::await_holding_lock, reason = "only other threads wait for it")]
        let _worker = Worker::spawn("gradmesh-node", async move || {
            match State::new(membership, sockets, world) {
                Ok((state, gate, findings)) => {
                    let _at_work = lock(&state.at_work);
                    let _ = report.send(Ok(state.clone()));
                    state.work(gate, findings).await;
                }
                Err(cause) => drop(report.send(Err(cause))),
            }
        })?;
        let state = started.recv().map_err(io::Error::other).flatten();
        let state = state.map_err(|cause| Error::system("open this rank's sockets", cause))?;
        exit::leave_at_exit(&state);
        let (bytes_sent, sharing) = Default::default();
        Ok((Arc::new(Self { bytes_sent, protocol, sharing, state, _worker }), mailbox))
    }

    /// This rank's number in the whole job.
    pub fn rank(&self) -> usize {
        self.state.rank
    }

    /// Starts taking links for `group`. Until then, and once the mailbox is dropped, they are
    /// turned away.
    pub fn open_mailbox(&self, group: u64) -> Mailbox {
        let (slot, mailbox) = mailbox();
        let mut mailboxes = lock(&self.state.mailboxes);
        mailboxes.retain(|_, slot| !slot.links.is_closed());
        mailboxes.insert(group, slot);
        mailbox
    }

    /// Puts `words` in the mailbox of world rank `to`.
    pub async fn send_note(&self, group: u64, to: usize, words: Vec<u64>) -> io::Result<()> {
        self.state.greet(to, Message::Note { group, from: self.rank(), words }).await.map(drop)
    }

    /// Fails every group of every rank, unless the job has failed already.
    pub fn fail(&self, error: Error) {
        self.state.fail(error);
    }

    /// Whether the job has failed, even if that may not be reported yet.
    pub fn is_failing(&self) -> bool {
        self.state.cause.get().is_some()
    }

    /// Why the job has failed, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.state.failure.get().cloned()
    }

    /// Waits for the job to fail.
    pub async fn failed(&self) -> Error {
        self.state.failure.wait().await.clone()
    }

    pub fn on_failure(&self, listener: impl FnOnce(&Error) + Send + 'static) {
        self.state.on_failure(Box::new(listener));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.state.leave();
    }
}

impl State {
    /// On the node's thread.
    fn new(
        Membership { rank, roster, token, liveness, launcher, .. }: Membership,
        sockets: Sockets,
        world: Slot,
    ) -> io::Result<(Arc<Self>, Gate, mpsc::UnboundedReceiver<Finding>)> {
        let (pass, (findings, found)) =
            (Pass { token, ticket: roster.job }, mpsc::unbounded_channel());
        let gate = Gate::new(sockets.tcp, pass.clone())?;
        let state = Self {
            #[cfg(feature = "quic")]
            quic: sockets.udp.map(|socket| Quic::start(socket, &pass, liveness)).transpose()?,
            rank,
            roster,
            pass,
            liveness,
            launcher,
            runtime: Handle::current(),
            mailboxes: Mutex::new(HashMap::from([(WORLD, world)])),
            ledgers: Mutex::default(),
            waits: Mutex::default(),
            watched: Mutex::default(),
            pulse: Mutex::new(watch::Pulse::new()),
            findings,
            cause: OnceLock::new(),
            is_guessing: AtomicBool::new(false),
            failure: SetOnce::new(),
            listeners: Mutex::default(),
            leaving: SetOnce::new(),
            duties: Arc::default(),
            at_work: Mutex::default(),
        };
        Ok((Arc::new(state), gate, found))
    }

    async fn work(self: &Arc<Self>, gate: Gate, mut findings: mpsc::UnboundedReceiver<Finding>) {
        tokio::spawn(self.clone().serve(gate));
        tokio::spawn(self.clone().keep_pulse());
        self.watch((self.rank + 1) % self.roster.addresses.len());
        loop {
            tokio::select! {
                biased;
                Some(finding) = findings.recv() => self.announce(finding).await,
                _ = async { self.leaving.wait().await; self.duties.write().await } => return,
            }
        }
    }

    /// Returns once the peers have heard, and have all that was sent to them.
    fn leave(&self) {
        let _ = self.leaving.set(());
        drop(lock(&self.at_work));
    }

    /// Runs `task` on the node's thread, unless the node is leaving. The task must end soon after that.
    fn spawn_duty(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Ok(duty) = self.duties.clone().try_read_owned() {
            self.runtime.spawn(async move {
                task.await;
                drop(duty);
            });
        }
    }

    async fn greet(&self, rank: usize, greeting: Message) -> io::Result<Control> {
        self.pass.greet(self.roster.addresses[rank], &greeting).await
    }

    async fn serve(self: Arc<Self>, mut gate: Gate) {
        loop {
            match gate.admit().await {
                // Whoever gets no answer reports it.
                Ok((greeting, stream)) => drop(tokio::spawn(self.clone().answer(greeting, stream))),
                Err(cause) => return self.fail(Error::system("accept a connection", cause)),
            }
        }
    }

    async fn answer(self: Arc<Self>, greeting: Message, mut stream: Control) -> io::Result<()> {
        match greeting {
            Message::Link { group, from, protocol } => {
                self.post(stream, (group, from), protocol).await?
            }
            #[cfg(unix)]
            Message::SharedLink { group, from, name } => {
                self.post_shared(stream, (group, from), name).await?
            }
            Message::Note { group, from, words } => {
                if let Some(slot) = lock(&self.mailboxes).get(&group) {
                    let _ = slot.notes.send((from, words));
                }
                Message::Accepted.write(&mut stream).await?;
            }
            Message::Watch { from } if from < self.roster.addresses.len() => {
                Message::Accepted.write(&mut stream).await?;
                self.keep_heartbeats(from, stream);
            }
            Message::Question(question) => self.reply(&question, stream).await?,
            other => {
                if let Some(error) = failure::announced(other) {
                    self.hear(error, stream).await;
                }
            }
        }
        Ok(())
    }
}
