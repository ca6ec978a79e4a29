//! The yardstick for a ring's speed: bare TCP sockets between the same ranks.

use std::future::poll_fn;
use std::io::{IoSlice, IoSliceMut};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::Ring;
use super::engine::CHUNK;
use super::header::mix;
use super::peers::Peers;
use crate::link::Protocol;
use crate::node::ledger::End;
use crate::{Result, worker};

impl Ring {
    /// The time of each of `rounds`, in which every rank writes `bytes` to a plain socket to the
    /// next while it reads as many from the one before. Every rank calls it.
    #[doc(hidden)]
    pub fn time_raw_socket(&self, bytes: usize, rounds: usize) -> Result<Vec<Duration>> {
        let Some(queue) = &self.queue else { return Ok(Vec::new()) };
        let node = queue.node.clone();
        let [next, previous] =
            [1, self.size - 1].map(|step| queue.members[(self.rank + step) % self.size]);
        // No split has this number.
        let address = mix(queue.group, u64::MAX - 1);
        let mailbox = node.open_mailbox(address);
        let ledger = node.open_ledger(address, self.rank, queue.members.clone());
        self.host().barrier()?;
        worker::block_on("gradmesh-raw", async move || {
            let mut peers = Peers::new(node.clone(), Protocol::Tcp, ledger, mailbox.links);
            let timing = async {
                peers.open_outlet(next).await?;
                peers.await_inlet(previous).await?;
                let (mut chunk, mut times) = (vec![1; CHUNK], Vec::new());
                for _ in 0..rounds {
                    let started = Instant::now();
                    pass_on(&mut peers, [next, previous], &mut chunk, bytes).await?;
                    times.push(started.elapsed());
                }
                Ok(times)
            };
            tokio::select! {
                times = timing => times,
                error = node.failed() => Err(error),
            }
        })
    }
}

async fn pass_on(
    peers: &mut Peers,
    [next, previous]: [usize; 2],
    chunk: &mut [u8],
    bytes: usize,
) -> Result<()> {
    let (Some(outlet), Some(inlet)) = peers.links(Some(next), Some(previous)) else {
        unreachable!("both links have been opened")
    };
    let (mut to_write, mut to_read) = (bytes, bytes);
    let passing = poll_fn(|cx| {
        while to_write + to_read > 0 {
            let before = to_write + to_read;
            if to_write > 0 {
                let written = outlet.poll_write(cx, &[IoSlice::new(&chunk[..to_write.min(CHUNK)])]);
                if let Poll::Ready(count) = written {
                    to_write -= count.map_err(|error| (End::Outlet, next, error))?;
                }
            }
            if to_read > 0 {
                let room = IoSliceMut::new(&mut chunk[..to_read.min(CHUNK)]);
                if let Poll::Ready(count) = inlet.poll_read(cx, &mut [room]) {
                    to_read -= count.map_err(|error| (End::Inlet, previous, error))?;
                }
            }
            if to_write + to_read == before {
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(()))
    });
    match passing.await {
        Ok(()) => Ok(()),
        Err((end, peer, error)) => Err(peers.diagnose(end, peer, error).await),
    }
}
