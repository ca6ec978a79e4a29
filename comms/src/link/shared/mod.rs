//! Links through shared memory, between ranks of one machine.
//!
//! The link's TCP connection stays open. A byte on it wakes a side that sleeps, and its end shows
//! that a side is gone.

#[cfg_attr(target_os = "linux", path = "nameless.rs")]
#[cfg_attr(not(target_os = "linux"), path = "named.rs")]
mod handover;
mod region;

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::net::TcpStream;

use self::handover::Handover;
use self::region::{CAPACITY, Region};
use super::{Arrival, Inlet, Outlet};

/// Handed over at once, so that the reader starts while the writer goes on.
const MOST_AT_ONCE: usize = 256 << 10;
const WRITER: usize = 0;
const READER: usize = 1;

/// A link's memory, before the other rank has taken it.
pub(crate) struct Offer {
    /// What the other rank asks for.
    pub name: u64,
    region: Region,
    handover: Handover,
}

impl Offer {
    pub fn new() -> io::Result<Self> {
        let name = u64::from_le_bytes(crate::token::random_bytes()?);
        let handover = Handover::new(name, region::BYTES as u64)?;
        Ok(Self { name, region: Region::map(&handover.memory)?, handover })
    }

    /// Lets the other rank take the memory while `asking` tells it to, and gives the sending end.
    pub async fn hand_over(
        self,
        asking: impl Future<Output = io::Result<TcpStream>>,
    ) -> io::Result<Box<dyn Outlet>> {
        let bell = tokio::select! {
            bell = asking => bell?,
            served = self.handover.serve() => match served.map_err(crate::open_files::explain)? {},
        };
        Ok(Box::new(End::<WRITER> { region: self.region, bell, count: 0 }))
    }
}

/// The memory of another rank's [`Offer`].
pub(crate) struct Taken(Region);

impl Taken {
    /// It fails on another machine.
    pub async fn from_offer(name: u64) -> io::Result<Self> {
        Region::map(&handover::take(name).await?).map(Self)
    }

    /// The receiving end.
    pub fn into_arrival(self, bell: std::net::TcpStream) -> Arrival {
        Box::new(move || {
            let bell = TcpStream::from_std(bell)?;
            Ok(Box::new(End::<READER> { region: self.0, bell, count: 0 }))
        })
    }
}

struct End<const SIDE: usize> {
    region: Region,
    bell: TcpStream,
    /// The bytes that this side has written or read.
    count: usize,
}

impl<const SIDE: usize> End<SIDE> {
    /// The bytes that this side may use now. The other side touches none of them.
    fn usable(&self) -> (*mut u8, usize) {
        let ahead = self.region.sides()[1 - SIDE].count.load(SeqCst).wrapping_sub(self.count);
        let all = if SIDE == WRITER { ahead.wrapping_add(CAPACITY) } else { ahead };
        self.region.stretch(self.count, all.min(MOST_AT_ONCE))
    }

    fn advance(&mut self, count: usize) {
        self.count = self.count.wrapping_add(count);
        let sides = self.region.sides();
        sides[SIDE].count.store(self.count, SeqCst);
        if sides[1 - SIDE].waits.load(SeqCst) && sides[1 - SIDE].waits.swap(false, SeqCst) {
            // If it fails, the other side is gone, or has earlier rings to wake it.
            SockRef::from(&self.bell).send(&[0]).ok();
        }
    }

    /// Ready once the bell has rung.
    fn poll_bell(&mut self, cx: &mut Context) -> Poll<io::Result<usize>> {
        Inlet::poll_read(&mut self.bell, cx, &mut [IoSliceMut::new(&mut [0; 64])])
    }

    fn poll_usable(&mut self, cx: &mut Context) -> Poll<io::Result<(*mut u8, usize)>> {
        while self.usable().1 == 0 {
            // Either the other side sees this, or this side sees what it has just done.
            self.region.sides()[SIDE].waits.store(true, SeqCst);
            // What it wrote just before it left still counts.
            if self.usable().1 == 0
                && let Err(error) = ready!(self.poll_bell(cx))
                && self.usable().1 == 0
            {
                return Poll::Ready(Err(error));
            }
        }
        Poll::Ready(Ok(self.usable()))
    }
}

/// Copies as much as fits. For more than 2 KiB at once glibc takes `rep movsb`, which on AMD's cores
/// can run at half the speed, depending on how the two addresses are aligned.
fn copy(from: &[u8], to: &mut [u8]) -> usize {
    const PIECE: usize = 2048;
    let len = from.len().min(to.len());
    for (from, to) in from[..len].chunks(PIECE).zip(to[..len].chunks_mut(PIECE)) {
        to.copy_from_slice(from);
    }
    len
}

impl Outlet for End<WRITER> {
    fn poll_write(&mut self, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        let (start, len) = ready!(self.poll_usable(cx))?;
        // SAFETY: the bytes are mapped, and the reader leaves them alone until `advance`.
        let room = unsafe { std::slice::from_raw_parts_mut(start, len) };
        let count = parts.iter().fold(0, |done, part| done + copy(part, &mut room[done..]));
        self.advance(count);
        Poll::Ready(Ok(count))
    }

    fn poll_closed(&mut self, cx: &mut Context) -> Poll<io::Error> {
        loop {
            match ready!(self.poll_bell(cx)) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Poll::Ready(error),
                _ => {}
            }
        }
    }
}

impl Inlet for End<READER> {
    fn poll_read(&mut self, cx: &mut Context, parts: &mut [IoSliceMut]) -> Poll<io::Result<usize>> {
        ready!(self.poll_usable(cx))?;
        let arrived = self.peek();
        let count = parts.iter_mut().fold(0, |done, part| done + copy(&arrived[done..], part));
        self.advance(count);
        Poll::Ready(Ok(count))
    }

    fn is_dry(&self) -> bool {
        self.usable().1 == 0
    }

    fn peek(&self) -> &[u8] {
        let (start, len) = self.usable();
        // SAFETY: the bytes are mapped, and the writer leaves them alone until `advance`, which
        // this borrow rules out.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    fn skip(&mut self, count: usize) {
        self.advance(count.min(self.usable().1));
    }
}
