//! The connections on which launchers get each other's reports, on a thread of their own.
//!
//! Each launcher dials every other, which then sends its report whenever that changes, and beats in
//! between. It never hangs up, so a connection that ends in good order tells of its exit.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::lookup_host;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::contacts::{Contact, Contacts};
use super::report::{Machine, Report};
use crate::Result;
use crate::beats::ticks;
use crate::control::Control;
use crate::gate::{GREETING_TIMEOUT, Gate, Pass, is_wrong_token};
use crate::launch::POLL_INTERVAL;
use crate::locking::lock;
use crate::message::{Message, nonsense};
use crate::worker::Worker;

const REPORT_LIMIT: usize = 16 << 20;
/// An address that swallows packets is tried afresh after this.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_millis(500);
/// How long the last report may take to leave.
const PARTING: Duration = Duration::from_secs(1);

/// Dropping it sends the last report, and hangs up.
pub(super) struct Gossip {
    pub contacts: Arc<Mutex<Contacts>>,
    /// Where the others dial this launcher.
    pub port: u16,
    report: watch::Sender<String>,
    _stop: oneshot::Sender<()>,
    _worker: Worker,
}

/// What the thread's tasks share.
struct Exchange {
    pass: Pass,
    /// Where this launcher tells the others to dial it.
    port: u16,
    /// Its [`Machine`], for those that it dials.
    introduction: String,
    beat: Duration,
    contacts: Arc<Mutex<Contacts>>,
}

impl Gossip {
    /// The others are told the port of the first of the `listeners`.
    pub fn start(
        listeners: Vec<TcpListener>,
        pass: Pass,
        machine: &Machine,
        contacts: Contacts,
    ) -> Result<Self> {
        let port = listeners[0].local_addr().map_or(0, |address| address.port());
        let (beat, contacts) = (contacts.beat, Arc::new(Mutex::new(contacts)));
        let introduction = serde_json::to_string(machine).unwrap_or_default();
        let exchange =
            Arc::new(Exchange { pass, port, introduction, beat, contacts: contacts.clone() });
        let ((report, reports), (_stop, stopped)) =
            (watch::channel(String::new()), oneshot::channel());
        let _worker = Worker::spawn("gradmesh-gossip", async move || {
            let serve = |listener| exchange.clone().serve(listener, reports.clone());
            let servers = JoinSet::from_iter(listeners.into_iter().map(serve));
            tokio::select! {
                () = exchange.follow_all() => {}
                _ = stopped => {}
            }
            let _ = timeout(PARTING, servers.join_all()).await;
        })?;
        Ok(Self { contacts, port, report, _stop, _worker })
    }

    pub fn publish(&self, report: &Report) {
        self.report.send_replace(serde_json::to_string(report).unwrap_or_default());
    }
}

impl Exchange {
    /// Ends once the last report has been sent to all.
    async fn serve(self: Arc<Self>, listener: TcpListener, mut reports: watch::Receiver<String>) {
        let Ok(mut gate) = Gate::new(listener, self.pass.clone()) else { return };
        let mut senders = JoinSet::new();
        loop {
            tokio::select! {
                admitted = gate.admit() => match admitted {
                    Ok((Message::Launcher { port }, stream)) => {
                        senders.spawn(self.clone().send(stream, port, reports.clone()));
                    }
                    Ok(_) => {}
                    // Whoever is not answered says so.
                    Err(_) => sleep(LONGEST_RETRY).await,
                },
                Some(_) = senders.join_next() => {}
                () = sleep(self.beat) => {}
                changed = reports.changed() => if changed.is_err() { break },
            }
            lock(&self.contacts).has_turned_token_away |= gate.wrong_tokens > 0;
        }
        senders.join_all().await;
    }

    /// To a caller that listens on `port`.
    async fn send(
        self: Arc<Self>,
        mut stream: Control,
        port: u16,
        mut reports: watch::Receiver<String>,
    ) -> io::Result<()> {
        let mut beats = ticks(self.beat);
        reports.mark_changed();
        Message::Accepted.write(&mut stream).await?;
        let introduction = timeout(GREETING_TIMEOUT, read_text(&mut stream)).await??;
        let caller = Arc::new(serde_json::from_str(&introduction)?);
        lock(&self.contacts).note_caller(with_port(stream.tcp().peer_addr()?, port), &caller);
        loop {
            let text = tokio::select! {
                biased;
                changed = reports.changed() => match changed {
                    Ok(()) => reports.borrow_and_update().clone(),
                    Err(_) => return Ok(()),
                },
                _ = beats.tick() => String::new(),
            };
            Message::Report(text).write(&mut stream).await?;
        }
    }

    async fn follow_all(self: &Arc<Self>) {
        let (mut beats, mut followers) =
            (ticks(self.beat), BTreeMap::<Contact, JoinHandle<()>>::new());
        loop {
            followers.retain(|_, follower| !follower.is_finished());
            let wanted = lock(&self.contacts).wanted();
            for contact in wanted {
                let follow = |contact: &Contact| tokio::spawn(self.clone().follow(contact.clone()));
                followers.entry(contact).or_insert_with_key(follow);
            }
            tokio::select! {
                _ = beats.tick() => lock(&self.contacts).count_beat(),
                () = sleep(POLL_INTERVAL) => {}
            }
        }
    }

    /// Reads the reports of whoever answers at `contact`, for as long as that is wanted.
    async fn follow(self: Arc<Self>, contact: Contact) {
        let mut pause = FIRST_RETRY;
        loop {
            match self.dial(&contact).await {
                Ok((address, stream)) => {
                    let Err(cause) = self.read(&contact, address, stream).await;
                    if cause.kind() == ErrorKind::UnexpectedEof {
                        lock(&self.contacts).note_hangup(&contact);
                    }
                }
                Err(cause) => lock(&self.contacts).note_obstacle(&contact, &cause),
            }
            if !lock(&self.contacts).is_wanted(&contact) {
                return;
            }
            sleep(pause).await;
            pause = (pause * 3 / 2).min(LONGEST_RETRY);
        }
    }

    async fn dial(&self, contact: &Contact) -> io::Result<(SocketAddr, Control)> {
        let addresses = match contact {
            Contact::Master(host, port) => lookup_host((&**host, *port)).await?.collect(),
            Contact::At(address) => vec![*address],
        };
        let greeting = Message::Launcher { port: self.port };
        let mut outcome = Err(io::Error::other("the name has no address"));
        for address in addresses {
            let greeted = timeout(DIAL_TIMEOUT, self.pass.greet(address, &greeting)).await;
            outcome = greeted
                .unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()))
                .map(|stream| (address, stream));
            if outcome.as_ref().map_or_else(is_wrong_token, |_| true) {
                break;
            }
        }
        outcome
    }

    async fn read(
        &self,
        contact: &Contact,
        address: SocketAddr,
        mut stream: Control,
    ) -> io::Result<Infallible> {
        lock(&self.contacts).note_connection(contact);
        Message::Report(self.introduction.clone()).write(&mut stream).await?;
        loop {
            let silence = async {
                while !lock(&self.contacts).is_silent(contact) {
                    sleep(self.beat).await;
                }
            };
            let text = tokio::select! {
                biased;
                text = read_text(&mut stream) => text?,
                () = silence => return Err(ErrorKind::TimedOut.into()),
            };
            let report = (!text.is_empty()).then(|| serde_json::from_str(&text)).transpose()?;
            lock(&self.contacts).note_report(contact, address, report);
        }
    }
}

async fn read_text(stream: &mut Control) -> io::Result<String> {
    match Message::read(stream, REPORT_LIMIT).await? {
        Message::Report(text) => Ok(text),
        _ => Err(nonsense()),
    }
}

/// An IPv6 listener sees those that dial by IPv4 at mapped addresses.
fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address.set_port(port);
    address
}
