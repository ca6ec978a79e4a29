//! A client for as much of PyTorch's `TCPStore` as it takes to publish one value.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::message::{GREETING_LIMIT, nonsense};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const VALIDATION_MAGIC: u32 = 0x3C85_F7CE;
const KEYS_EXIST: u8 = 0;

pub(crate) struct Store<S>(S);

/// The ticket and the address of a coordinator.
pub(crate) fn parse_entry(entry: &str) -> Option<(u64, SocketAddr)> {
    let (ticket, address) = entry.split_once(' ')?;
    Some((ticket.parse().ok()?, address.parse().ok()?))
}

impl<S: AsyncRead + AsyncWrite + Unpin> Store<S> {
    pub async fn open(mut connection: S) -> io::Result<Self> {
        connection.write_all(&[&[VALIDATE][..], &VALIDATION_MAGIC.to_le_bytes()].concat()).await?;
        Ok(Self(connection))
    }

    pub async fn set(&mut self, name: &str, value: &str) -> io::Result<()> {
        self.0.write_all(&[vec![SET], key(name), blob(value)].concat()).await?;
        // The store does not answer a set, so ask whether it happened.
        if self.contains(name).await? { Ok(()) } else { Err(nonsense()) }
    }

    pub async fn get(&mut self, name: &str) -> io::Result<Option<String>> {
        if !self.contains(name).await? {
            return Ok(None);
        }
        self.0.write_all(&[vec![GET], key(name)].concat()).await?;
        let len = self.0.read_u64_le().await?;
        if len > GREETING_LIMIT as u64 {
            return Err(nonsense());
        }
        let mut value = vec![0; len as usize];
        self.0.read_exact(&mut value).await?;
        String::from_utf8(value).map(Some).map_err(|_| nonsense())
    }

    async fn contains(&mut self, name: &str) -> io::Result<bool> {
        self.0.write_all(&[&[CHECK][..], &1u64.to_le_bytes(), &key(name)].concat()).await?;
        Ok(self.0.read_u8().await? == KEYS_EXIST)
    }
}

fn key(name: &str) -> Vec<u8> {
    blob(&format!("/{name}"))
}

fn blob(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}
