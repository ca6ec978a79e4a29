//! One-way byte streams between two ranks: all that the ring needs of a network.

#[cfg(test)]
pub(crate) mod memory;
#[cfg(feature = "quic")]
pub(crate) mod quic;
#[cfg(unix)]
pub(crate) mod shared;
pub(crate) mod tcp;

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::task::{Context, Poll};

use socket2::Type;
use tokio::net::TcpStream;

/// What carries a [`Ring`](crate::Ring)'s data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// Ranks prove that they have the job's token, but nothing is encrypted.
    Tcp,
    /// Encrypted, with keys that only the holders of the token have. It needs the feature `quic`.
    Quic,
    /// Shared memory between the ranks of one machine, on Unix, and else TCP.
    SharedMemory,
}

impl Protocol {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Quic => "quic",
            Self::SharedMemory => "auto",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        [Self::Tcp, Self::Quic].into_iter().find(|protocol| protocol.name() == name)
    }

    pub(crate) fn check_is_built(self) -> crate::Result<()> {
        if self == Self::Quic && cfg!(not(feature = "quic")) {
            let problem = "gradmesh was built without QUIC; build it with the feature `quic`";
            return Err(crate::Error::Config(problem.into()));
        }
        Ok(())
    }
}

/// Where a rank listens: one port, for TCP and for QUIC.
pub(crate) struct Sockets {
    pub tcp: TcpListener,
    pub udp: Option<UdpSocket>,
}

impl Sockets {
    /// On a free port of `address`.
    pub fn open(address: SocketAddr, protocol: Protocol) -> io::Result<Self> {
        let mut attempts = 1..32;
        loop {
            let tcp = tcp::listen(address)?;
            let beside = || tcp::bound(tcp.local_addr()?, Type::DGRAM).map(UdpSocket::from);
            match (protocol == Protocol::Quic).then(beside).transpose() {
                Err(error)
                    if error.kind() == io::ErrorKind::AddrInUse && attempts.next().is_some() => {}
                udp => return Ok(Self { udp: udp?, tcp }),
            }
        }
    }
}

/// The sending end of a link. What it has taken is delivered even if it is then dropped.
pub(crate) trait Outlet {
    /// Takes at least one byte from the front of `parts`, and says how many.
    fn poll_write(&mut self, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>>;

    /// Ready once the receiving end is gone.
    fn poll_closed(&mut self, cx: &mut Context) -> Poll<io::Error>;

    /// The connection that carries its bytes, if that is TCP.
    fn connection(&self) -> Option<&TcpStream> {
        None
    }
}

/// The receiving end of a link.
pub(crate) trait Inlet {
    /// Fills at least one byte at the front of `parts`. The end of the stream is an error.
    fn poll_read(&mut self, cx: &mut Context, parts: &mut [IoSliceMut]) -> Poll<io::Result<usize>>;

    /// Whether it can tell, without asking to be woken, that nothing has come.
    fn is_dry(&self) -> bool {
        false
    }

    /// The next bytes, if they can be used where they are.
    fn peek(&self) -> &[u8] {
        &[]
    }

    /// Passes over `count` of those.
    fn skip(&mut self, _count: usize) {}

    /// The connection that carries its bytes, if that is TCP.
    fn connection(&self) -> Option<&TcpStream> {
        None
    }
}

/// A receiving end that has yet to join the runtime of the thread that will read it.
pub(crate) type Arrival = Box<dyn FnOnce() -> io::Result<Box<dyn Inlet>> + Send>;
