//! A QUIC stream's two ends, as a ring's transfer thread uses them.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use quinn::{ConnectionError, ReadError, RecvStream, SendStream, WriteError};
use tokio::sync::oneshot;

use super::lock;
use crate::link::{Inlet, Outlet};

pub(crate) struct QuicOutlet {
    /// Shared with the task that finishes it, which a process's exit may cause at any time.
    pub(super) stream: Arc<Mutex<SendStream>>,
    /// Tells why the link broke, and by being dropped that it is no longer needed.
    pub(super) fate: Result<oneshot::Receiver<ErrorKind>, ErrorKind>,
}

pub(super) struct QuicInlet {
    pub stream: RecvStream,
    /// Dropping it tells the sender.
    pub _presence: oneshot::Receiver<()>,
}

/// As the same event would look on TCP.
pub(super) fn kind_of(error: &ConnectionError) -> ErrorKind {
    match error {
        ConnectionError::TimedOut => ErrorKind::TimedOut,
        ConnectionError::TransportError(_) | ConnectionError::VersionMismatch => {
            ErrorKind::InvalidData
        }
        _ => ErrorKind::ConnectionReset,
    }
}

/// Moves one part after another until one is cut short. What stops a later one can wait.
fn in_turn(
    lens: impl Iterator<Item = usize>,
    mut transfer: impl FnMut(usize) -> Poll<io::Result<usize>>,
) -> Poll<io::Result<usize>> {
    let mut total = 0;
    for (index, len) in lens.enumerate().filter(|(_, len)| *len > 0) {
        match transfer(index) {
            Poll::Ready(Ok(count)) if count == len => total += count,
            Poll::Ready(Ok(count)) => return Poll::Ready(Ok(total + count)),
            stopped if total == 0 => return stopped,
            _ => break,
        }
    }
    Poll::Ready(Ok(total))
}

impl Outlet for QuicOutlet {
    fn poll_write(&mut self, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        let mut stream = lock(&self.stream);
        in_turn(parts.iter().map(|part| part.len()), |index| {
            Pin::new(&mut *stream).poll_write(cx, &parts[index]).map_err(|error| match error {
                WriteError::ConnectionLost(error) => kind_of(&error).into(),
                _ => ErrorKind::BrokenPipe.into(),
            })
        })
    }

    fn poll_closed(&mut self, cx: &mut Context) -> Poll<io::Error> {
        let kind = match &mut self.fate {
            Ok(fate) => ready!(Pin::new(fate).poll(cx)).unwrap_or(ErrorKind::BrokenPipe),
            Err(kind) => *kind,
        };
        self.fate = Err(kind);
        Poll::Ready(kind.into())
    }
}

impl Inlet for QuicInlet {
    fn poll_read(&mut self, cx: &mut Context, parts: &mut [IoSliceMut]) -> Poll<io::Result<usize>> {
        let lens: Vec<usize> = parts.iter().map(|part| part.len()).collect();
        in_turn(lens.into_iter(), |index| {
            self.stream.poll_read(cx, &mut parts[index]).map(|outcome| match outcome {
                Ok(count @ 1..) => Ok(count),
                Err(ReadError::ConnectionLost(error)) => Err(kind_of(&error).into()),
                _ => Err(ErrorKind::UnexpectedEof.into()),
            })
        })
    }
}
