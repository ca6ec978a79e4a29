//! The yardstick for a ring's speed: bare TCP sockets between the same ranks.

use std::future::poll_fn;
use std::io::{self, IoSlice, IoSliceMut};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::Ring;
use super::engine::CHUNK;
use super::header::mix;
use super::peers::broken;
use crate::link::{Inlet, Outlet, Protocol};
use crate::{Error, Result, worker};

impl Ring {
    /// The time of each of `rounds`, in which every rank writes `bytes` to a plain socket to the
    /// next while it reads as many from the one before. Every rank calls it.
    #[doc(hidden)]
    pub fn time_raw_socket(&self, bytes: usize, rounds: usize) -> Result<Vec<Duration>> {
        let Some(queue) = &self.queue else { return Ok(Vec::new()) };
        let (node, next) = (queue.node.clone(), queue.members[(self.rank + 1) % self.size]);
        // No split has this number.
        let address = mix(queue.group, u64::MAX - 1);
        let mut mailbox = node.open_mailbox(address);
        self.host().barrier()?;
        worker::block_on("gradmesh-raw", async move || {
            let timing = async {
                let mut outlet = node.dial(address, next, Protocol::Tcp).await?;
                let (_, arrival) =
                    mailbox.links.recv().await.ok_or(io::ErrorKind::UnexpectedEof)?;
                let (mut inlet, mut chunk, mut times) = (arrival()?, vec![1; CHUNK], Vec::new());
                for _ in 0..rounds {
                    let started = Instant::now();
                    pass_on(&mut *outlet, &mut *inlet, &mut chunk, bytes).await?;
                    times.push(started.elapsed());
                }
                Ok(times)
            };
            tokio::select! {
                times = timing => times.map_err(|error| broken(next, error)),
                error = node.failed() => Err::<_, Error>(error),
            }
        })
    }
}

async fn pass_on(
    outlet: &mut dyn Outlet,
    inlet: &mut dyn Inlet,
    chunk: &mut [u8],
    bytes: usize,
) -> io::Result<()> {
    let (mut to_write, mut to_read) = (bytes, bytes);
    poll_fn(|cx| {
        while to_write + to_read > 0 {
            let before = to_write + to_read;
            if to_write > 0
                && let Poll::Ready(count) =
                    outlet.poll_write(cx, &[IoSlice::new(&chunk[..to_write.min(CHUNK)])])?
            {
                to_write -= count;
            }
            if to_read > 0
                && let Poll::Ready(count) =
                    inlet.poll_read(cx, &mut [IoSliceMut::new(&mut chunk[..to_read.min(CHUNK)])])?
            {
                to_read -= count;
            }
            if to_write + to_read == before {
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(()))
    })
    .await
}
