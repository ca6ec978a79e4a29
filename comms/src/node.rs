//! What the groups of one rank share: its listener, the others' addresses and the job's fate.
//!
//! A rank is missed when a call needs it, so one that has finished disturbs nobody. Whoever misses
//! it tells every rank, and hangs up once all have answered. Only then does any of them report the
//! failure and exit, so no survivor is mistaken for the cause.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{SetOnce, mpsc};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::link::{Arrival, Inlet, Outlet, tcp};
use crate::message::{GREETING_LIMIT, Message};
use crate::rendezvous::Roster;
use crate::worker::Worker;
use crate::{Error, Result, launch};

/// The group of all ranks.
pub(crate) const WORLD: u64 = 0;
/// How long a connection may stay silent before it is taken for a stray.
const GREETING_TIMEOUT: Duration = Duration::from_secs(60);
/// How long unreachable ranks may hold up the report of a failure.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(2);
/// The characters of a failure's description that always fit in a greeting.
const DESCRIPTION_LIMIT: usize = GREETING_LIMIT / 8;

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

pub(crate) struct Node {
    state: Arc<State>,
    /// Closing it ends the worker, so it is dropped first.
    announcements: mpsc::UnboundedSender<Error>,
    _worker: Worker,
}

struct State {
    rank: usize,
    roster: Roster,
    mailboxes: Mutex<HashMap<u64, Slot>>,
    /// The first failure that this rank met or was told of.
    cause: OnceLock<Error>,
    /// The cause, once every rank knows of one.
    failure: SetOnce<Error>,
}

impl Node {
    /// Starts answering `listener`, and gives the mailbox of the [`WORLD`] group.
    pub fn start(
        rank: usize,
        roster: Roster,
        listener: std::net::TcpListener,
        launcher: Option<SocketAddr>,
    ) -> Result<(Arc<Self>, Mailbox)> {
        let (world, mailbox) = mailbox();
        let mailboxes = Mutex::new(HashMap::from([(WORLD, world)]));
        let (cause, failure) = (OnceLock::new(), SetOnce::new());
        let state = Arc::new(State { rank, roster, mailboxes, cause, failure });
        let (announcements, mut to_announce) = mpsc::unbounded_channel();
        let shared = state.clone();
        let _worker = Worker::spawn("gradmesh-node", async move || {
            let announcing = async {
                while let Some(error) = to_announce.recv().await {
                    shared.announce(&error, launcher).await;
                }
            };
            tokio::select! {
                () = announcing => {}
                Err(cause) = shared.serve(listener) => {
                    let error = Error::system("accept a connection", cause);
                    shared.announce(shared.cause.get_or_init(|| error), launcher).await;
                }
            }
        })?;
        Ok((Arc::new(Self { state, announcements, _worker }), mailbox))
    }

    /// This rank's number in the whole job.
    pub fn rank(&self) -> usize {
        self.state.rank
    }

    /// Starts taking links for `group`. Until then, and once the mailbox is dropped, they are
    /// turned away.
    pub fn open_mailbox(&self, group: u64) -> Mailbox {
        let (slot, mailbox) = mailbox();
        let mut mailboxes = self.state.mailboxes();
        mailboxes.retain(|_, slot| !slot.links.is_closed());
        mailboxes.insert(group, slot);
        mailbox
    }

    /// Opens a link to world rank `to`. When this returns, the link is in that rank's mailbox.
    pub async fn dial(&self, group: u64, to: usize) -> io::Result<Box<dyn Outlet>> {
        let Roster { job, addresses } = &self.state.roster;
        let greeting = Message::Link { job: *job, group, from: self.rank() };
        Ok(Box::new(greet(addresses[to], greeting).await?))
    }

    /// Puts `words` in the mailbox of world rank `to`.
    pub async fn send_note(&self, group: u64, to: usize, words: Vec<u64>) -> io::Result<()> {
        let Roster { job, addresses } = &self.state.roster;
        greet(addresses[to], Message::Note { job: *job, group, from: self.rank(), words })
            .await
            .map(drop)
    }

    /// Fails every group of every rank, unless the job has failed already.
    pub fn fail(&self, error: Error) {
        if self.state.cause.set(error.clone()).is_ok() && self.announcements.send(error).is_err() {
            self.state.publish();
        }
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
}

impl State {
    fn mailboxes(&self) -> MutexGuard<'_, HashMap<u64, Slot>> {
        self.mailboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn serve(self: &Arc<Self>, listener: std::net::TcpListener) -> io::Result<()> {
        let listener = TcpListener::from_std(listener)?;
        loop {
            let stream = tcp::accept(&listener).await?;
            // Whoever gets no answer reports it, if it is a rank at all.
            tokio::spawn(timeout(GREETING_TIMEOUT, self.clone().answer(stream)));
        }
    }

    async fn answer(self: Arc<Self>, mut stream: TcpStream) -> io::Result<()> {
        let ours = self.roster.job;
        let cause = match Message::read(&mut stream, GREETING_LIMIT).await? {
            Message::Link { job, group, from } if job == ours => {
                return self.post(stream, group, from).await;
            }
            Message::Note { job, group, from, words } if job == ours => {
                if let Some(slot) = self.mailboxes().get(&group) {
                    let _ = slot.notes.send((from, words));
                }
                return Message::Accepted.write(&mut stream).await;
            }
            Message::RankLost { job, rank, reason } if job == ours => {
                Error::RankLost { rank, reason }
            }
            Message::Mismatch { job, calls } if job == ours => Error::Mismatch(calls),
            _ => return Ok(()),
        };
        let _ = self.cause.set(cause);
        if Message::Accepted.write(&mut stream).await.is_ok() {
            let _ = timeout(2 * ANNOUNCE_TIMEOUT, stream.read_u8()).await;
        }
        self.publish();
        Ok(())
    }

    /// Posts a link before accepting it: its sender may then finish and exit at any moment.
    async fn post(&self, stream: TcpStream, group: u64, from: usize) -> io::Result<()> {
        let stream = stream.into_std()?;
        let mut reply = TcpStream::from_std(stream.try_clone()?)?;
        let arrival = || Ok(Box::new(TcpStream::from_std(stream)?) as Box<dyn Inlet>);
        let slot = self.mailboxes().get(&group).cloned();
        if slot.is_some_and(|slot| slot.links.send((from, Box::new(arrival))).is_ok()) {
            Message::Accepted.write(&mut reply).await?;
        }
        Ok(())
    }

    async fn announce(&self, error: &Error, launcher: Option<SocketAddr>) {
        let job = self.roster.job;
        let clip = |text: &str| text.chars().take(DESCRIPTION_LIMIT).collect();
        let notice = match error {
            Error::Mismatch(calls) => Message::Mismatch { job, calls: clip(calls) },
            Error::RankLost { rank, reason } => {
                Message::RankLost { job, rank: *rank, reason: clip(reason) }
            }
            own => Message::RankLost { job, rank: self.rank, reason: clip(&own.to_string()) },
        };
        if let (Some(launcher), Message::RankLost { rank, .. }) = (launcher, &notice) {
            launch::blame(launcher, *rank);
        }
        let mut greetings = JoinSet::new();
        for (rank, &address) in self.roster.addresses.iter().enumerate() {
            if rank != self.rank {
                greetings.spawn(timeout(ANNOUNCE_TIMEOUT, greet(address, notice.clone())));
            }
        }
        // Hanging up is the sign that all have been told.
        drop(greetings.join_all().await);
        self.publish();
    }

    fn publish(&self) {
        if let Some(cause) = self.cause.get() {
            let _ = self.failure.set(cause.clone());
        }
    }
}

async fn greet(address: SocketAddr, greeting: Message) -> io::Result<TcpStream> {
    let mut stream = tcp::dial(address).await?;
    greeting.deliver(&mut stream).await?;
    Ok(stream)
}
