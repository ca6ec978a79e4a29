//! A connection that carries what ranks and launchers say to each other outside collectives.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::message::nonsense;

/// A TCP connection, inside TLS 1.3 if the builds at both ends have the feature `quic`.
///
/// Its end looks as TCP's does: a close reads as 0 bytes, and a reset as an error. What is written
/// must be flushed, as [`Message::write`](crate::message::Message::write) does.
#[derive(Debug)]
pub(crate) enum Control {
    Plain(TcpStream),
    #[cfg(feature = "quic")]
    Sealed(Box<tokio_rustls::TlsStream<TcpStream>>),
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

impl Control {
    /// For its addresses and options. Reading or writing it would break the TLS session.
    pub fn tcp(&self) -> &TcpStream {
        match self {
            Self::Plain(stream) => stream,
            #[cfg(feature = "quic")]
            Self::Sealed(stream) => stream.get_ref().0,
        }
    }

    /// The connection of a data link, whose dialler does not offer to seal it.
    pub fn into_plain(self) -> io::Result<TcpStream> {
        match self {
            Self::Plain(stream) => Some(stream),
            #[cfg(feature = "quic")]
            Self::Sealed(_) => None,
        }
        .ok_or_else(nonsense)
    }

    fn stream(&mut self) -> Pin<&mut dyn Stream> {
        match self {
            Self::Plain(stream) => Pin::new(stream),
            #[cfg(feature = "quic")]
            Self::Sealed(stream) => Pin::new(&mut **stream),
        }
    }
}

#[cfg(feature = "quic")]
impl Control {
    /// The dialler's side of TLS, which only a holder of `pass` can complete.
    pub async fn seal_dialled(stream: TcpStream, pass: &crate::gate::Pass) -> io::Result<Self> {
        let (config, _) = crate::link::quic::tls::configs(pass).map_err(io::Error::other)?;
        let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config));
        // The key says who the peer is. An address, unlike a name, is not sent.
        let anyone = std::net::IpAddr::from([0; 4]).into();
        Ok(Self::Sealed(Box::new(connector.connect(anyone, stream).await?.into())))
    }

    /// The listener's side of the same.
    pub async fn seal_accepted(stream: TcpStream, pass: &crate::gate::Pass) -> io::Result<Self> {
        let (_, config) = crate::link::quic::tls::configs(pass).map_err(io::Error::other)?;
        let acceptor = tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(config));
        Ok(Self::Sealed(Box::new(acceptor.accept(stream).await?.into())))
    }
}

impl AsyncRead for Control {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream().poll_read(cx, buffer).map(|outcome| match outcome {
            // TLS misses its own farewell. Frames and goodbyes show whether anything was cut off.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            other => other,
        })
    }
}

impl AsyncWrite for Control {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream().poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::AsyncReadExt;
    use tokio::time::timeout;

    use super::*;
    use crate::gate::{Gate, Pass};
    use crate::link::tcp;
    use crate::message::Message;
    use crate::token::Token;

    /// The dialler's end and the listener's.
    async fn pair(greeting: Message) -> (Control, Control) {
        let pass = Pass { token: Token::fresh().unwrap(), ticket: 1 };
        let listener = tcp::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let mut gate = Gate::new(listener, pass.clone()).unwrap();
        let admitting = async {
            let (heard, mut stream) = gate.admit().await?;
            assert_eq!(heard, greeting);
            Message::Accepted.write(&mut stream).await.map(|()| stream)
        };
        let both = async { tokio::try_join!(pass.greet(address, &greeting), admitting) };
        timeout(Duration::from_secs(30), both).await.unwrap().unwrap()
    }

    #[tokio::test]
    async fn only_data_links_stay_plain() {
        let link = |protocol| Message::Link { group: 0, from: 1, protocol };
        for (greeting, is_data) in [
            (link(crate::Protocol::Tcp), true),
            (Message::SharedLink { group: 0, from: 1, name: 2 }, true),
            (link(crate::Protocol::Quic), false),
            (Message::Watch { from: 1 }, false),
            (Message::Launcher { port: 7 }, false),
        ] {
            let ends: [Control; 2] = pair(greeting).await.into();
            let is_plain = is_data || cfg!(not(feature = "quic"));
            assert_eq!(ends.map(|end| end.into_plain().is_ok()), [is_plain; 2]);
        }
    }

    #[tokio::test]
    async fn a_close_differs_from_a_reset() {
        for is_reset in [false, true] {
            let (leaver, mut stayer) = pair(Message::Watch { from: 1 }).await;
            let linger = is_reset.then_some(Duration::ZERO);
            socket2::SockRef::from(leaver.tcp()).set_linger(linger).unwrap();
            drop(leaver);
            let end = timeout(Duration::from_secs(30), stayer.read(&mut [0])).await.unwrap();
            let expected = if is_reset { Err(io::ErrorKind::ConnectionReset) } else { Ok(0) };
            assert_eq!(end.map_err(|error| error.kind()), expected);
        }
    }
}
