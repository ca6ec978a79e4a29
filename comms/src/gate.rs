//! The handshake that starts every TCP connection, in which each side proves that it has the token.
//!
//! The listener sends a challenge. The dialler answers with its ticket, a challenge of its own and
//! its proof. Only then does the listener give its proof, so dialling teaches a stranger nothing.
//!
//! A side that offers TLS marks its challenge, and if both do, TLS follows. The proofs cover the
//! marks, so nobody on the way can remove one. TLS proves the token again, for its own session. To
//! a build without TLS a mark is just more random bytes, so the two can still tell how they differ.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use crate::control::Control;
use crate::link::tcp;
use crate::message::{GREETING_LIMIT, Message, nonsense};
use crate::open_files::explain;
use crate::token::{Token, random_bytes};

/// Ends in the protocol's version.
pub(crate) const MAGIC: [u8; 8] = *b"gradmsh1";
const TLS_MARK: &[u8] = b"\x16\x03\x04\xa7\x5e\xc1";
const HAS_TLS: bool = cfg!(feature = "quic");
/// How long a connection may take to greet before it is taken for a stray.
pub(crate) const GREETING_TIMEOUT: Duration = Duration::from_secs(60);
/// Strays must not use up the process's files, of which macOS allows 256 by default.
const MOST_UNPROVEN: usize = 96;
/// A flood of strays can push a rank's connection out.
const DIAL_ATTEMPTS: usize = 4;

const ADMITTED: u8 = 0;
const OTHER_JOB: u8 = 1;
const WRONG_TOKEN: u8 = 2;

#[derive(Debug, thiserror::Error)]
#[error("its token is not this job's")]
struct WrongToken;

pub(crate) fn is_wrong_token(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<WrongToken>())
}

fn wrong_token() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, WrongToken)
}

/// What admits a rank to one listener.
#[derive(Clone, Debug)]
pub(crate) struct Pass {
    pub token: Token,
    /// Tells this listener from one that had its port before. It is no secret.
    pub ticket: u64,
}

async fn take<const N: usize>(peer: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    peer.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn take_magic(peer: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
    if take(peer).await? == MAGIC { Ok(()) } else { Err(nonsense()) }
}

fn fresh_challenge(offers_tls: bool) -> io::Result<[u8; 16]> {
    let mut challenge = random_bytes()?;
    if offers_tls {
        challenge[..TLS_MARK.len()].copy_from_slice(TLS_MARK);
    }
    Ok(challenge)
}

fn agree_on_tls(challenges: [[u8; 16]; 2]) -> bool {
    challenges.iter().all(|challenge| challenge.starts_with(TLS_MARK))
}

impl Pass {
    /// What the `side` signs. A proof is good for one connection, in one direction.
    fn claim(&self, side: &str, challenges: [[u8; 16]; 2]) -> Vec<u8> {
        [side.as_bytes(), &self.ticket.to_le_bytes(), challenges.as_flattened()].concat()
    }

    /// Connects, and waits until the peer has accepted `greeting`.
    pub async fn greet(&self, address: SocketAddr, greeting: &Message) -> io::Result<Control> {
        let mut attempts = 1..DIAL_ATTEMPTS;
        loop {
            match self.enter(tcp::dial(address).await.map_err(explain)?, greeting).await {
                Ok(mut stream) => return greeting.deliver(&mut stream).await.map(|()| stream),
                Err(error) if tcp::is_departure(&error) && attempts.next().is_some() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Makes a dialled connection ready for `greeting`.
    pub async fn enter(&self, mut stream: TcpStream, greeting: &Message) -> io::Result<Control> {
        match self.present(&mut stream, HAS_TLS && !greeting.opens_data_link()).await? {
            #[cfg(feature = "quic")]
            true => Control::seal_dialled(stream, self).await,
            _ => Ok(Control::Plain(stream)),
        }
    }

    /// Takes an accepted connection as far as the dialler's greeting.
    async fn receive(&self, mut stream: TcpStream) -> io::Result<(Message, Control)> {
        let mut stream = match self.check(&mut stream).await? {
            #[cfg(feature = "quic")]
            true => Control::seal_accepted(stream, self).await?,
            _ => Control::Plain(stream),
        };
        Ok((Message::read(&mut stream, GREETING_LIMIT).await?, stream))
    }

    /// The dialler's side. Tells whether TLS follows.
    pub async fn present(
        &self,
        peer: &mut (impl AsyncRead + AsyncWrite + Unpin),
        offers_tls: bool,
    ) -> io::Result<bool> {
        take_magic(peer).await?;
        let challenges = [take(peer).await?, fresh_challenge(offers_tls)?];
        let proof = self.token.sign(&self.claim("dialler", challenges));
        peer.write_all(&[&MAGIC[..], &self.ticket.to_le_bytes(), &challenges[1], &proof].concat())
            .await?;
        match peer.read_u8().await? {
            ADMITTED => {}
            OTHER_JOB => {
                return Err(io::Error::new(ErrorKind::ConnectionRefused, "another job is there"));
            }
            WRONG_TOKEN => return Err(wrong_token()),
            _ => return Err(nonsense()),
        }
        let proof: [u8; 32] = take(peer).await?;
        let is_proven = self.token.has_signed(&self.claim("listener", challenges), &proof);
        if is_proven { Ok(agree_on_tls(challenges)) } else { Err(wrong_token()) }
    }

    /// The listener's side. Tells whether TLS follows.
    pub async fn check(
        &self,
        peer: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> io::Result<bool> {
        let local_challenge = fresh_challenge(HAS_TLS)?;
        peer.write_all(&[&MAGIC[..], &local_challenge].concat()).await?;
        take_magic(peer).await?;
        let (ticket, challenges) =
            (peer.read_u64_le().await?, [local_challenge, take(peer).await?]);
        let proof: [u8; 32] = take(peer).await?;
        if ticket != self.ticket {
            return peer.write_u8(OTHER_JOB).await.and(Err(nonsense()));
        }
        if !self.token.has_signed(&self.claim("dialler", challenges), &proof) {
            return peer.write_u8(WRONG_TOKEN).await.and(Err(wrong_token()));
        }
        let proof = self.token.sign(&self.claim("listener", challenges));
        peer.write_all(&[&[ADMITTED][..], &proof].concat()).await?;
        Ok(agree_on_tls(challenges))
    }
}

/// A listener that lets only the job's own ranks through.
pub(crate) struct Gate {
    listener: TcpListener,
    pass: Pass,
    handshakes: JoinSet<io::Result<(Message, Control)>>,
    /// Oldest first.
    unproven: VecDeque<AbortHandle>,
    pub wrong_tokens: usize,
}

impl Gate {
    pub fn new(listener: std::net::TcpListener, pass: Pass) -> io::Result<Self> {
        let (listener, handshakes) = (TcpListener::from_std(listener)?, JoinSet::new());
        Ok(Self { listener, pass, handshakes, unproven: VecDeque::new(), wrong_tokens: 0 })
    }

    /// The next rank's connection, and its greeting. Nothing is lost if this is cancelled.
    pub async fn admit(&mut self) -> io::Result<(Message, Control)> {
        loop {
            tokio::select! {
                biased;
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok(Ok(admitted)) => return Ok(admitted),
                    Ok(Err(error)) => self.wrong_tokens += usize::from(is_wrong_token(&error)),
                    Err(_) => {}
                },
                stream = tcp::accept(&self.listener) => {
                    self.challenge(stream.map_err(explain)?);
                    // The oldest is closed only once its task has run again.
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    fn challenge(&mut self, stream: TcpStream) {
        self.unproven.retain(|handshake| !handshake.is_finished());
        if self.unproven.len() == MOST_UNPROVEN
            && let Some(oldest) = self.unproven.pop_front()
        {
            oldest.abort();
        }
        let pass = self.pass.clone();
        let handshake = async move { timeout(GREETING_TIMEOUT, pass.receive(stream)).await? };
        self.unproven.push_back(self.handshakes.spawn(handshake));
    }
}
