//! Links inside one process, as narrow as a test likes.

use std::io::{self, IoSlice, IoSliceMut};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};

use super::{Inlet, Outlet};

/// A link that holds at most `capacity` bytes.
pub(crate) fn link(capacity: usize) -> (Box<dyn Outlet>, Box<dyn Inlet>) {
    let (outlet, inlet) = tokio::io::duplex(capacity);
    (Box::new(outlet), Box::new(inlet))
}

impl Outlet for DuplexStream {
    fn poll_write(&mut self, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        Pin::new(self).poll_write_vectored(cx, parts)
    }

    fn poll_closed(&mut self, cx: &mut Context) -> Poll<io::Error> {
        let outcome = ready!(Inlet::poll_read(self, cx, &mut [IoSliceMut::new(&mut [0])]));
        Poll::Ready(outcome.expect_err("a link carries bytes one way"))
    }
}

impl Inlet for DuplexStream {
    fn poll_read(&mut self, cx: &mut Context, parts: &mut [IoSliceMut]) -> Poll<io::Result<usize>> {
        let mut bytes = vec![0; parts.iter().map(|part| part.len()).sum()];
        let mut buffer = ReadBuf::new(&mut bytes);
        ready!(AsyncRead::poll_read(Pin::new(self), cx, &mut buffer))?;
        Poll::Ready(match buffer.filled() {
            [] => Err(io::ErrorKind::UnexpectedEof.into()),
            mut filled => io::Read::read_vectored(&mut filled, parts),
        })
    }
}
