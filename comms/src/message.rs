//! What ranks say to each other outside collectives: a line of words in a frame.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Ends in the protocol's version.
const MAGIC: &[u8; 8] = b"gradmsh1";
/// The most that a peer may send before it has shown that it belongs to the job.
pub(crate) const GREETING_LIMIT: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Message {
    /// A rank asks the coordinator for the others' addresses, and will wait `patience_ms`.
    Join { ticket: u64, rank: usize, size: usize, address: SocketAddr, patience_ms: u64 },
    /// The message before was understood and acted on.
    Accepted,
    /// Every rank has joined.
    Roster { job: u64, addresses: Vec<SocketAddr> },
    /// The job cannot start.
    Refusal(String),
    /// The rest of this connection is the bytes that `from` sends within `group`.
    Link { job: u64, group: u64, from: usize },
    /// Numbers that `from` passes to this rank's side of `group`, beside the group's links.
    Note { job: u64, group: u64, from: usize, words: Vec<u64> },
    /// The job has failed for want of `rank`.
    RankLost { job: u64, rank: usize, reason: String },
    /// The job has failed because two calls differ.
    Mismatch { job: u64, calls: String },
}

impl Message {
    pub async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let text = self.to_text();
        let len = u32::try_from(text.len()).map_err(io::Error::other)?;
        stream.write_all(&[MAGIC, &len.to_le_bytes()[..], text.as_bytes()].concat()).await
    }

    /// Reads one message of at most `limit` bytes, and nothing beyond it.
    pub async fn read(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Self> {
        let mut magic = [0; MAGIC.len()];
        stream.read_exact(&mut magic).await?;
        if &magic != MAGIC {
            return Err(nonsense());
        }
        let len = stream.read_u32_le().await? as usize;
        if len > limit {
            return Err(nonsense());
        }
        let mut text = vec![0; len];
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
            Self::Join { ticket, rank, size, address, patience_ms } => {
                format!("join {ticket} {rank} {size} {address} {patience_ms}")
            }
            Self::Accepted => "accepted".into(),
            Self::Roster { job, addresses } => format!("roster {job} {}", spaced(addresses)),
            Self::Note { job, group, from, words } => {
                format!("note {job} {group} {from} {}", spaced(words))
            }
            Self::Refusal(reason) => format!("refusal {reason}"),
            Self::Link { job, group, from } => format!("link {job} {group} {from}"),
            Self::RankLost { job, rank, reason } => format!("lost {job} {rank} {reason}"),
            Self::Mismatch { job, calls } => format!("mismatch {job} {calls}"),
        }
    }

    fn from_text(text: &str) -> Option<Self> {
        let mut words = Words(text);
        Some(match &*words.next::<String>()? {
            "join" => Self::Join {
                ticket: words.next()?,
                rank: words.next()?,
                size: words.next()?,
                address: words.next()?,
                patience_ms: words.next()?,
            },
            "accepted" => Self::Accepted,
            "roster" => Self::Roster { job: words.next()?, addresses: words.rest()? },
            "note" => Self::Note {
                job: words.next()?,
                group: words.next()?,
                from: words.next()?,
                words: words.rest()?,
            },
            "refusal" => Self::Refusal(words.0.into()),
            "link" => Self::Link { job: words.next()?, group: words.next()?, from: words.next()? },
            "lost" => {
                Self::RankLost { job: words.next()?, rank: words.next()?, reason: words.0.into() }
            }
            "mismatch" => Self::Mismatch { job: words.next()?, calls: words.0.into() },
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn messages_survive_the_wire() {
        let address = "[::1]:7".parse().unwrap();
        for message in [
            Message::Join { ticket: 1, rank: 2, size: 3, address, patience_ms: 4 },
            Message::Accepted,
            Message::Roster { job: u64::MAX, addresses: vec![address; 2] },
            Message::Refusal("two words".into()),
            Message::Link { job: 1, group: 2, from: 3 },
            Message::Note { job: 1, group: 2, from: 3, words: vec![4, 5] },
            Message::RankLost { job: 1, rank: 2, reason: "it left".into() },
            Message::Mismatch { job: 1, calls: "one, another".into() },
        ] {
            let mut wire = Vec::new();
            message.write(&mut wire).await.unwrap();
            assert_eq!(Message::read(&mut &wire[..], 100).await.unwrap(), message);
        }
    }

    #[tokio::test]
    async fn a_huge_frame_is_refused_unread() {
        let wire = [&MAGIC[..], &[0xff; 4]].concat();
        let error = Message::read(&mut &wire[..], GREETING_LIMIT).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
