//! Opening a link to another rank, and taking one from it, over each protocol.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::net::TcpStream;

use super::{Node, State, lock};
use crate::control::Control;
#[cfg(unix)]
use crate::link::shared::{Offer, Taken};
use crate::link::{Arrival, Inlet, Outlet, Protocol};
use crate::message::Message;
use crate::{Error, open_files};

/// How this rank's links through shared memory have fared.
#[derive(Default)]
pub(super) struct Sharing {
    has_worked: AtomicBool,
    has_failed: AtomicBool,
    is_over: AtomicBool,
}

impl Node {
    /// Later links are TCP. NCCL needs the shared memory, and leaves its rings little to carry.
    #[cfg(feature = "nvidia")]
    pub fn stop_sharing_memory(&self) {
        self.sharing.is_over.store(true, Relaxed);
    }

    /// What carries this rank's data, for people.
    pub fn transport(&self) -> &'static str {
        let ranks = self.state.roster.addresses.len();
        let [worked, failed] =
            [&self.sharing.has_worked, &self.sharing.has_failed].map(|flag| flag.load(Relaxed));
        match (self.protocol, (0..ranks).filter(|&rank| self.is_beside(rank)).count()) {
            (Protocol::SharedMemory, here) if here == 1 || failed && !worked => {
                Protocol::Tcp.name()
            }
            (Protocol::SharedMemory, here) if here == ranks && !failed => "shared memory",
            (Protocol::SharedMemory, _) => "shared memory and tcp",
            (other, _) => other.name(),
        }
    }

    /// Whether the two could share memory, going by their addresses.
    fn is_beside(&self, rank: usize) -> bool {
        rank == self.rank() || cfg!(unix) && self.state.share_a_machine(rank, self.rank())
    }

    /// Opens a link to world rank `to`. When this returns, the link is in that rank's mailbox.
    pub async fn dial(
        &self,
        group: u64,
        to: usize,
        protocol: Protocol,
    ) -> io::Result<Box<dyn Outlet>> {
        let (state, from) = (&self.state, self.rank());
        state.watch(to);
        #[cfg(unix)]
        if protocol == Protocol::SharedMemory
            && self.is_beside(to)
            && !self.sharing.is_over.load(Relaxed)
            && let Some(outlet) = self.dial_shared(group, to).await?
        {
            tracing::debug!(group, to, "opened a link through shared memory");
            return Ok(outlet);
        }
        let protocol = if protocol == Protocol::Quic { protocol } else { Protocol::Tcp };
        tracing::debug!(group, to, protocol = protocol.name(), "opening a link");
        let greeting = Message::Link { group, from, protocol };
        #[cfg(feature = "quic")]
        if let Some(quic) = state.quic.clone().filter(|_| protocol == Protocol::Quic) {
            let (report, opened) = tokio::sync::oneshot::channel();
            let shared = state.clone();
            state.spawn_duty(async move {
                let lifeline = shared.greet(to, greeting).await;
                let (label, address) = ((group, from), shared.roster.addresses[to]);
                let leaving = async { _ = shared.leaving.wait().await };
                let on_silence = async {
                    shared.fail_for_lack_of_udp(group, to).await;
                    std::future::pending().await
                };
                tokio::select! {
                    () = quic.send(label, address, lifeline, report, leaving, on_silence) => {}
                    _ = shared.failure.wait() => {}
                }
            });
            let outlet = opened.await.map_err(|_| io::ErrorKind::ConnectionAborted)??;
            return Ok(Box::new(outlet));
        }
        Ok(Box::new(state.greet(to, greeting).await?.into_plain()?))
    }

    /// `None`, after a warning, if the two cannot share memory after all.
    #[cfg(unix)]
    async fn dial_shared(&self, group: u64, to: usize) -> io::Result<Option<Box<dyn Outlet>>> {
        static WARNING: std::sync::Once = std::sync::Once::new();
        let from = self.rank();
        let cause = match Offer::new() {
            Err(cause) => open_files::explain(cause).to_string(),
            Ok(offer) => {
                let greeting = Message::SharedLink { group, from, name: offer.name };
                let asking = async { self.state.greet(to, greeting).await?.into_plain() };
                match offer.hand_over(asking).await {
                    Ok(outlet) => {
                        self.sharing.has_worked.store(true, Relaxed);
                        return Ok(Some(outlet));
                    }
                    Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(error),
                    Err(_) => "it cannot open this one's".into(),
                }
            }
        };
        self.sharing.has_failed.store(true, Relaxed);
        WARNING.call_once(|| {
            crate::notice::warning(&format!(
                "rank {from} uses TCP to rank {to}, and not shared memory: {cause}"
            ));
        });
        Ok(None)
    }
}

/// A link's group, and the rank that sends on it.
type Label = (u64, usize);

impl State {
    pub(super) async fn post(
        &self,
        stream: Control,
        label: Label,
        protocol: Protocol,
    ) -> io::Result<()> {
        if protocol == Protocol::Tcp {
            let inlet = |socket| Ok(Box::new(TcpStream::from_std(socket)?) as Box<dyn Inlet>);
            let arrival = |socket| Ok(Box::new(move || inlet(socket)) as Arrival);
            return self.accept(stream, label, arrival).await;
        }
        #[cfg(feature = "quic")]
        if let Some(quic) = &self.quic {
            quic.receive(label, stream, |arrival| self.deliver(label, arrival)).await?;
        }
        Ok(())
    }

    #[cfg(unix)]
    pub(super) async fn post_shared(
        &self,
        stream: Control,
        label: Label,
        name: u64,
    ) -> io::Result<()> {
        let taken = Taken::from_offer(name).await;
        self.accept(stream, label, |bell| Ok(taken?.into_arrival(bell))).await
    }

    /// Posts a link before accepting it: its sender may then finish and exit at any moment.
    async fn accept(
        &self,
        stream: Control,
        label: Label,
        arrival: impl FnOnce(std::net::TcpStream) -> io::Result<Arrival>,
    ) -> io::Result<()> {
        let stream = stream.into_plain()?.into_std()?;
        // Hanging up would make this rank look dead.
        let unable = |cause| self.fail(Error::system("take a link", open_files::explain(cause)));
        let Ok(reply) = stream.try_clone().map_err(unable) else {
            self.failure.wait().await;
            return Ok(());
        };
        let mut reply = TcpStream::from_std(reply)?;
        match arrival(stream).map(|arrived| self.deliver(label, arrived)) {
            Ok(true) => Message::Accepted.write(&mut reply).await,
            Ok(false) => Ok(()),
            Err(cause) => Message::Refusal(cause.to_string()).write(&mut reply).await,
        }
    }

    /// False if the group takes no links.
    fn deliver(&self, (group, from): Label, arrival: Arrival) -> bool {
        let slot = lock(&self.mailboxes).get(&group).cloned();
        slot.is_some_and(|slot| slot.links.send((from, arrival)).is_ok())
    }
}
