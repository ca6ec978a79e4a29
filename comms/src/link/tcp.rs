//! Links over TCP.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::{Inlet, Outlet};
use crate::beats::SILENT_SHARE;

/// Every rank of a large job may dial at once. The system lowers this to its own limit.
const BACKLOG: i32 = 4096;

pub(super) fn bound(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    // On Windows, and for UDP, this option would let two jobs share a port.
    socket.set_reuse_address(cfg!(unix) && kind == Type::STREAM)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into()).map(|()| socket)
}

/// A listener that is ready to join a runtime.
pub(crate) fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = bound(address, Type::STREAM)?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}

/// The next connection. A failed one is its dialler's to report.
pub(crate) async fn accept(listener: &TcpListener) -> io::Result<TcpStream> {
    loop {
        match listener.accept().await {
            Ok((stream, _)) if configure(SockRef::from(&stream)).is_ok() => return Ok(stream),
            Ok(_) => {}
            Err(error) if is_remote(&error) => {}
            Err(error) => return Err(error),
        }
    }
}

pub(crate) async fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    configure(SockRef::from(&socket))?;
    let stream = socket.connect(address).await?;
    // Dialling a free local port can pick that very port as the source, and connect to itself.
    if stream.local_addr()? == address {
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

/// Whether `error` tells of the peer or the way to it, and not of this process.
pub(crate) fn is_remote(error: &io::Error) -> bool {
    use ErrorKind::*;
    is_departure(error)
        || matches!(
            error.kind(),
            TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown | InvalidData
        )
}

/// Whether `error` is what a peer's exit looks like.
pub(crate) fn is_departure(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        UnexpectedEof | ConnectionRefused | ConnectionReset | ConnectionAborted | BrokenPipe
    )
}

/// Buffer sizes are left to the system: setting one turns off its tuning, and caps it far lower.
fn configure(socket: SockRef) -> io::Result<()> {
    socket.set_tcp_nodelay(true)
}

/// The system's probes of an idle connection, which also keep a NAT from forgetting it.
///
/// It holds the connection open. Only a sender has one: probing a sender that has left draws a
/// reset, at which some systems discard what is still unread.
pub(crate) struct Keepalive(Socket);

impl Keepalive {
    /// The system ends the connection if it is unanswered for 70% of `liveness`, or 2 s at least.
    pub fn start(connection: &TcpStream, liveness: Duration) -> io::Result<Self> {
        // Whole seconds, and Linux's upper limits.
        let interval = Duration::from_secs((liveness.as_secs() / 15).clamp(1, 32_767));
        let probes = ((SILENT_SHARE * liveness.div_duration_f64(interval)) as u32).clamp(2, 127);
        let terms = TcpKeepalive::new().with_time(interval).with_interval(interval);
        let socket = SockRef::from(connection).try_clone()?;
        socket.set_tcp_keepalive(&terms.with_retries(probes)).map(|()| Self(socket))
    }

    /// Why the connection has ended, once. An open one may hold an error that it will outlive.
    pub fn take_error(&self) -> Option<io::Error> {
        self.0.peer_addr().err().and_then(|_| self.0.take_error().ok()?)
    }
}

impl Outlet for TcpStream {
    fn connection(&self) -> Option<&TcpStream> {
        Some(self)
    }

    fn poll_write(&mut self, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        Pin::new(self).poll_write_vectored(cx, parts)
    }

    fn poll_closed(&mut self, cx: &mut Context) -> Poll<io::Error> {
        // Nothing travels this way, so the socket becomes readable only at its end.
        let outcome = ready!(AsyncRead::poll_read(Pin::new(self), cx, &mut ReadBuf::new(&mut [0])));
        Poll::Ready(outcome.err().unwrap_or(ErrorKind::UnexpectedEof.into()))
    }
}

impl Inlet for TcpStream {
    fn connection(&self) -> Option<&TcpStream> {
        Some(self)
    }

    fn poll_read(&mut self, cx: &mut Context, parts: &mut [IoSliceMut]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.poll_read_ready(cx))?;
            match self.try_read_vectored(parts) {
                Ok(0) => return Poll::Ready(Err(ErrorKind::UnexpectedEof.into())),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
        }
    }
}
