//! What ranks say to each other outside collectives: a line of words in a frame.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Protocol;

/// The longest message, other than a roster.
pub(crate) const GREETING_LIMIT: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Message {
    /// A rank asks the coordinator for the others' addresses, and will wait `patience_ms`. Its
    /// `terms` are settings that all must share, a line for each.
    Join { rank: usize, size: usize, address: SocketAddr, patience_ms: u64, terms: String },
    /// The message before was understood and acted on.
    Accepted,
    /// The coordinator lives, and waits for the ranks that this names.
    Waiting(String),
    /// Every rank has joined.
    Roster { job: u64, addresses: Vec<SocketAddr> },
    /// What a rank found when it tried the others' ports.
    Misses(Vec<Miss>),
    /// The job cannot start, since some did not arrive or a port is closed.
    Refusal(String),
    /// The job cannot start with these settings.
    Conflict(String),
    /// Asks for a link on which `from` sends within `group`. For TCP, it is this connection.
    Link { group: u64, from: usize, protocol: Protocol },
    /// The same, through the shared memory called `name`.
    SharedLink { group: u64, from: usize, name: u64 },
    /// Numbers that `from` passes to this rank's side of `group`, beside the group's links.
    Note { group: u64, from: usize, words: Vec<u64> },
    /// The rest of this connection is heartbeats, both ways.
    Watch { from: usize },
    /// A launcher, which listens on `port`, asks another for its reports. The rest of this
    /// connection is those, one way.
    Launcher { port: u16 },
    /// A launcher's report, where an empty one is a heartbeat. Between ranks, a beat or an answer.
    Report(String),
    /// The job has failed for want of `rank`.
    RankLost { rank: usize, reason: String },
    /// The job has failed because two calls differ.
    Mismatch(String),
    /// The job has failed because a link has.
    BrokenLink(String),
    /// The job has failed because nothing makes progress.
    Stalled(String),
    /// A rank's question to another, which answers with a `Report`.
    Question(String),
    /// The last of a rank's heartbeats, as it leaves the job.
    Goodbye,
}

/// Rank `from` did not get through to the port of rank `to`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Miss {
    pub from: usize,
    pub to: usize,
    pub obstacle: Obstacle,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Obstacle {
    Silence,
    Refusal,
    NoRoute,
    NoUdp,
}

impl Obstacle {
    /// In the order of their numbers on the wire.
    pub const ALL: [Self; 4] = [Self::Silence, Self::Refusal, Self::NoRoute, Self::NoUdp];

    pub fn protocol(self) -> &'static str {
        if self == Self::NoUdp { "UDP" } else { "TCP" }
    }

    pub fn symptom(self) -> &'static str {
        match self {
            Self::Silence => "no answer",
            Self::Refusal => "refused",
            Self::NoRoute => "unreachable",
            Self::NoUdp => "nothing arrives",
        }
    }
}

impl Message {
    pub async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let text = self.to_text();
        stream.write_all(&[&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()).await?;
        stream.flush().await
    }

    /// Whether the connection that this opens goes on as a data link, or as a link's bell.
    pub fn opens_data_link(&self) -> bool {
        matches!(self, Self::Link { protocol: Protocol::Tcp, .. } | Self::SharedLink { .. })
    }

    /// Reads one message of at most `limit` bytes, and nothing beyond it.
    pub async fn read(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Self> {
        let len = usize::try_from(stream.read_u64_le().await?).ok().filter(|&len| len <= limit);
        let mut text = vec![0; len.ok_or_else(nonsense)?];
        stream.read_exact(&mut text).await?;
        str::from_utf8(&text).ok().and_then(Self::from_text).ok_or_else(nonsense)
    }

    /// Writes this message, and waits until the peer has accepted it.
    pub async fn deliver(
        &self,
        peer: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> io::Result<()> {
        self.write(peer).await?;
        match Self::read(peer, GREETING_LIMIT).await? {
            Self::Accepted => Ok(()),
            _ => Err(nonsense()),
        }
    }

    fn to_text(&self) -> String {
        match self {
            Self::Join { rank, size, address, patience_ms, terms } => {
                format!("join {rank} {size} {address} {patience_ms} {terms}")
            }
            Self::Accepted => "accepted".into(),
            Self::Waiting(absent) => format!("waiting {absent}"),
            Self::Misses(misses) => {
                let numbers = |miss: &Miss| [miss.from, miss.to, miss.obstacle as usize];
                format!("misses {}", spaced(&Vec::from_iter(misses.iter().flat_map(numbers))))
            }
            Self::Roster { job, addresses } => format!("roster {job} {}", spaced(addresses)),
            Self::Note { group, from, words } => format!("note {group} {from} {}", spaced(words)),
            Self::Refusal(reason) => format!("refusal {reason}"),
            Self::Link { group, from, protocol } => {
                format!("link {group} {from} {}", protocol.name())
            }
            Self::SharedLink { group, from, name } => format!("shared {group} {from} {name}"),
            Self::Conflict(reason) => format!("conflict {reason}"),
            Self::Watch { from } => format!("watch {from}"),
            Self::Launcher { port } => format!("launcher {port}"),
            Self::Report(text) => format!("report {text}"),
            Self::RankLost { rank, reason } => format!("lost {rank} {reason}"),
            Self::Mismatch(calls) => format!("mismatch {calls}"),
            Self::BrokenLink(link) => format!("broken {link}"),
            Self::Stalled(waits) => format!("stalled {waits}"),
            Self::Question(question) => format!("question {question}"),
            Self::Goodbye => "goodbye".into(),
        }
    }

    fn from_text(text: &str) -> Option<Self> {
        let mut words = Words(text);
        Some(match &*words.next::<String>()? {
            "join" => Self::Join {
                rank: words.next()?,
                size: words.next()?,
                address: words.next()?,
                patience_ms: words.next()?,
                terms: words.0.into(),
            },
            "accepted" => Self::Accepted,
            "waiting" => Self::Waiting(words.0.into()),
            "misses" => {
                let mut misses = Vec::new();
                while !words.0.is_empty() {
                    let (from, to) = (words.next()?, words.next()?);
                    let obstacle = *Obstacle::ALL.get(words.next::<usize>()?)?;
                    misses.push(Miss { from, to, obstacle });
                }
                Self::Misses(misses)
            }
            "roster" => Self::Roster { job: words.next()?, addresses: words.rest()? },
            "note" => {
                Self::Note { group: words.next()?, from: words.next()?, words: words.rest()? }
            }
            "refusal" => Self::Refusal(words.0.into()),
            "link" => Self::Link {
                group: words.next()?,
                from: words.next()?,
                protocol: Protocol::named(&words.next::<String>()?)?,
            },
            "shared" => {
                Self::SharedLink { group: words.next()?, from: words.next()?, name: words.next()? }
            }
            "conflict" => Self::Conflict(words.0.into()),
            "watch" => Self::Watch { from: words.next()? },
            "launcher" => Self::Launcher { port: words.next()? },
            "report" => Self::Report(words.0.into()),
            "lost" => Self::RankLost { rank: words.next()?, reason: words.0.into() },
            "mismatch" => Self::Mismatch(words.0.into()),
            "broken" => Self::BrokenLink(words.0.into()),
            "stalled" => Self::Stalled(words.0.into()),
            "question" => Self::Question(words.0.into()),
            "goodbye" => Self::Goodbye,
            _ => return None,
        })
    }
}

pub(crate) fn nonsense() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the peer does not speak this version's protocol")
}

fn spaced(words: &[impl ToString]) -> String {
    words.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

/// The words of a line that have not been read yet.
struct Words<'a>(&'a str);

impl Words<'_> {
    fn next<T: std::str::FromStr>(&mut self) -> Option<T> {
        let (word, rest) = self.0.split_once(' ').unwrap_or((self.0, ""));
        self.0 = rest;
        word.parse().ok()
    }

    fn rest<T: std::str::FromStr>(self) -> Option<Vec<T>> {
        self.0.split(' ').map(|word| word.parse().ok()).collect()
    }
}
