//! Links over QUIC, each a connection with one stream.
//!
//! QUIC lives in the process, so nothing tells of a process that has died. Each link therefore has
//! a lifeline: the TCP connection that asked for it, which carries no data and which the system
//! closes.

mod ends;
pub(crate) mod tls;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    ClientConfig, Connection, ConnectionError, Endpoint, EndpointConfig, Incoming,
    MtuDiscoveryConfig, RecvStream, SendStream, ServerConfig, TokioRuntime, TransportConfig,
};
use socket2::SockRef;
use tokio::io::AsyncReadExt;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::ends::{QuicInlet, QuicOutlet, kind_of};
use super::{Arrival, Inlet};
use crate::control::Control;
use crate::gate::Pass;
use crate::locking::lock;
use crate::message::{GREETING_LIMIT, Message};

/// The bytes in flight on a link. quinn's defaults suit 100 Mbit/s.
const WINDOW_BYTES: u32 = 8 << 20;
/// Datagrams grow to this where the path allows. Ten of them must fit one call to the system.
const LARGEST_DATAGRAM: u16 = 6000;
/// The system lowers it to its own limit.
const SOCKET_BUFFER_BYTES: usize = 8 << 20;
const FIRST_GUESS_OF_ROUND_TRIP: Duration = Duration::from_millis(30);
const MOST_HANDSHAKES: usize = 256;

/// A link's group, and its sender's world rank.
pub(crate) type Label = (u64, usize);

/// A rank's endpoint. Its methods run on the node's thread.
pub(crate) struct Quic {
    endpoint: Endpoint,
    liveness: Duration,
    /// The links that have been asked for.
    awaited: Mutex<HashMap<Label, oneshot::Sender<(Connection, RecvStream)>>>,
}

fn transport_config(liveness: Duration) -> Arc<TransportConfig> {
    let (mut config, mut discovery) = (TransportConfig::default(), MtuDiscoveryConfig::default());
    discovery.upper_bound(LARGEST_DATAGRAM);
    config
        .max_concurrent_bidi_streams(0u8.into())
        .max_concurrent_uni_streams(1u8.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(WINDOW_BYTES.into())
        .send_window(WINDOW_BYTES.into())
        .initial_rtt(FIRST_GUESS_OF_ROUND_TRIP)
        .mtu_discovery_config(Some(discovery))
        // Its clock would run on while a whole job is suspended.
        .max_idle_timeout(None)
        .keep_alive_interval(Some(liveness / 20));
    Arc::new(config)
}

impl Quic {
    pub fn start(socket: UdpSocket, pass: &Pass, liveness: Duration) -> io::Result<Arc<Self>> {
        let (client, server) = tls::configs(pass).map_err(io::Error::other)?;
        let client = QuicClientConfig::try_from(client).map_err(io::Error::other)?;
        let server = QuicServerConfig::try_from(server).map_err(io::Error::other)?;
        let mut client = ClientConfig::new(Arc::new(client));
        let mut server = ServerConfig::with_crypto(Arc::new(server));
        client.transport_config(transport_config(liveness));
        server.transport_config(transport_config(liveness)).max_incoming(MOST_HANDSHAKES);
        server.incoming_buffer_size_total(1 << 20);
        let mut config = EndpointConfig::default();
        config.max_udp_payload_size(LARGEST_DATAGRAM).map_err(io::Error::other)?;
        // A system that refuses the size, as macOS may, keeps its own.
        let _ = SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER_BYTES);
        let _ = SockRef::from(&socket).set_send_buffer_size(SOCKET_BUFFER_BYTES);
        let mut endpoint = Endpoint::new(config, Some(server), socket, Arc::new(TokioRuntime))?;
        endpoint.set_default_client_config(client);
        let quic = Arc::new(Self { endpoint, liveness, awaited: Mutex::default() });
        tokio::spawn(quic.clone().serve());
        Ok(quic)
    }

    async fn serve(self: Arc<Self>) {
        let mut handshakes = JoinSet::new();
        while let Some(incoming) = self.endpoint.accept().await {
            while handshakes.try_join_next().is_some() {}
            // A rank asks over TCP before it connects, so at other times this is a stranger.
            if lock(&self.awaited).is_empty() || handshakes.len() == MOST_HANDSHAKES {
                incoming.ignore();
            } else {
                handshakes.spawn(timeout(self.liveness, self.clone().admit(incoming)));
            }
        }
    }

    async fn admit(self: Arc<Self>, incoming: Incoming) -> io::Result<()> {
        let connection = incoming.await?;
        let mut stream = connection.accept_uni().await?;
        let label = (stream.read_u64_le().await?, stream.read_u64_le().await? as usize);
        if let Some(receiver) = lock(&self.awaited).remove(&label) {
            let _ = receiver.send((connection, stream));
        }
        Ok(())
    }

    async fn connect(
        &self,
        (group, from): Label,
        to: SocketAddr,
    ) -> io::Result<(Connection, SendStream)> {
        let connecting = self.endpoint.connect(to, "gradmesh").map_err(io::Error::other)?;
        let connection =
            timeout(self.liveness, connecting).await.unwrap_or(Err(ConnectionError::TimedOut));
        let connection = connection.map_err(|error| {
            let problem = format!("QUIC to {to} failed ({error}); allow UDP, or use --comms tcp");
            io::Error::new(kind_of(&error), problem)
        })?;
        let mut stream = connection.open_uni().await?;
        stream.write_all(&[group.to_le_bytes(), (from as u64).to_le_bytes()].concat()).await?;
        Ok((connection, stream))
    }

    /// Heartbeats find a silent rank sooner. This finds a path that has come to pass only TCP.
    async fn fallen_silent(&self, connection: &Connection) {
        let (mut received, mut silent_tenths) = (0, 0);
        while silent_tenths < 8 {
            tokio::time::sleep(self.liveness / 10).await;
            let now = connection.stats().udp_rx.datagrams;
            silent_tenths =
                if std::mem::replace(&mut received, now) == now { silent_tenths + 1 } else { 0 };
        }
    }

    /// The life of a link's sending end, which goes to `report`. After that is dropped, or
    /// `leaving` ends, it lasts until the peer has every byte.
    pub async fn send(
        &self,
        label: Label,
        to: SocketAddr,
        lifeline: io::Result<Control>,
        report: oneshot::Sender<io::Result<QuicOutlet>>,
        leaving: impl Future<Output = ()>,
        on_silence: impl Future<Output = ()>,
    ) {
        let opened = async {
            let mut lifeline = lifeline?;
            let posted = Message::read(&mut lifeline, GREETING_LIMIT);
            let (opened, _) = tokio::try_join!(self.connect(label, to), posted)?;
            Ok((lifeline, opened))
        };
        let (mut lifeline, (connection, stream)) = match opened.await {
            Ok(opened) => opened,
            Err(error) => return drop(report.send(Err(error))),
        };
        let (stream, (mut tell, fate)) = (Arc::new(Mutex::new(stream)), oneshot::channel());
        let _ = report.send(Ok(QuicOutlet { stream: stream.clone(), fate: Ok(fate) }));
        let delivered = async {
            tokio::select! { () = tell.closed() => {}, () = leaving => {} }
            let _ = lock(&stream).finish();
            let acknowledged = lock(&stream).stopped();
            acknowledged.await
        };
        let kind = tokio::select! {
            _ = lifeline.read_u8() => ErrorKind::UnexpectedEof,
            error = connection.closed() => kind_of(&error),
            () = self.fallen_silent(&connection) => ErrorKind::TimedOut,
            _ = delivered => ErrorKind::BrokenPipe,
        };
        if kind == ErrorKind::TimedOut {
            // With the lifeline closed first, the peer would take this rank for dead.
            on_silence.await;
        }
        let _ = tell.send(kind);
        connection.close(0u8.into(), &[]);
    }

    /// The life of a link's receiving end, which goes to `post`. That is false if no group wants it.
    pub async fn receive(
        &self,
        label: Label,
        mut lifeline: Control,
        post: impl FnOnce(Arrival) -> bool,
    ) -> io::Result<()> {
        let (receiver, arrived) = oneshot::channel();
        lock(&self.awaited).insert(label, receiver);
        Message::Accepted.write(&mut lifeline).await?;
        let (connection, stream) = tokio::select! {
            arrived = arrived => arrived.map_err(io::Error::other)?,
            _ = lifeline.read_u8() => {
                lock(&self.awaited).remove(&label);
                return Ok(());
            }
        };
        let (mut wanted, _presence) = oneshot::channel();
        if post(Box::new(|| Ok(Box::new(QuicInlet { stream, _presence }) as Box<dyn Inlet>))) {
            Message::Accepted.write(&mut lifeline).await?;
            tokio::select! { _ = lifeline.read_u8() => {}, () = wanted.closed() => {} }
        }
        // What has arrived can still be read.
        connection.close(0u8.into(), &[]);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::token::Token;

    #[tokio::test]
    async fn only_an_endpoint_with_the_same_token_and_job_is_admitted() {
        let start = |pass: &Pass| {
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            (
                socket.local_addr().unwrap(),
                Quic::start(socket, pass, Duration::from_secs(9)).unwrap(),
            )
        };
        let ours = Pass { token: Token::fresh().unwrap(), ticket: 1 };
        let ((address, server), (receiver, mut arrived)) = (start(&ours), oneshot::channel());
        lock(&server.awaited).insert((7, 1), receiver);
        let strangers = [
            Pass { token: Token::fresh().unwrap(), ticket: 1 },
            Pass { ticket: 2, ..ours.clone() },
        ];
        for stranger in &strangers {
            assert!(start(stranger).1.connect((7, 1), address).await.is_err());

            // One that trusts the server, but has only its own key to show.
            let (mut client, _) = tls::configs(&ours).unwrap();
            client.client_auth_cert_resolver =
                tls::configs(stranger).unwrap().0.client_auth_cert_resolver;
            let client = ClientConfig::new(Arc::new(QuicClientConfig::try_from(client).unwrap()));
            let connecting = start(stranger).1.endpoint.connect_with(client, address, "gradmesh");
            let refusal = connecting.unwrap().await.unwrap().closed().await;
            assert!(matches!(refusal, quinn::ConnectionError::ConnectionClosed(_)), "{refusal}");
        }
        assert!(arrived.try_recv().is_err());
        let _link = start(&ours).1.connect((7, 1), address).await.unwrap();
        arrived.await.unwrap();
    }
}
