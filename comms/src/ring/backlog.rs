//! What has been read from a link before a call asked for it.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut, Read};
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::link::Inlet;
use crate::node::ledger::Gauge;
use crate::{Error, Result};

/// A backlog grows and shrinks by blocks of this size, so it never copies what it holds.
const BLOCK_BYTES: usize = 64 << 10;

/// An inlet with its backlog.
pub(super) struct Backlogged {
    link: Box<dyn Inlet>,
    gauge: Arc<Gauge>,
    /// Each has unread bytes.
    blocks: VecDeque<Block>,
    /// What followed the backlog. It matters only if a call reads that far.
    end: Option<io::Error>,
}

struct Block {
    bytes: Vec<u8>,
    unread: Range<usize>,
}

impl Block {
    fn new() -> Result<Self> {
        let mut bytes = Vec::new();
        let room = bytes.try_reserve_exact(BLOCK_BYTES);
        room.map_err(|cause| Error::system("hold a message sent early", cause))?;
        bytes.resize(BLOCK_BYTES, 0);
        Ok(Self { bytes, unread: 0..0 })
    }
}

impl Backlogged {
    pub fn new(link: Box<dyn Inlet>, gauge: Arc<Gauge>) -> Self {
        Self { link, gauge, blocks: VecDeque::new(), end: None }
    }

    /// Reads once from the link, unless that takes a new block and the backlog has `limit` bytes.
    /// If it gives false for want of bytes, `cx` is woken when more come.
    pub fn read_ahead(&mut self, cx: &mut Context, limit: usize) -> Result<bool> {
        if self.end.is_some() {
            return Ok(false);
        }
        let mut block = match self.blocks.pop_back_if(|last| last.unread.end < BLOCK_BYTES) {
            Some(last) => last,
            None if self.blocks.len() * BLOCK_BYTES >= limit => return Ok(false),
            None => Block::new()?,
        };
        let room = IoSliceMut::new(&mut block.bytes[block.unread.end..]);
        let read = self.link.poll_read(cx, &mut [room]);
        let has_read = matches!(read, Poll::Ready(Ok(_)));
        match read {
            Poll::Ready(Ok(count)) => {
                block.unread.end += count;
                self.gauge.add(count);
            }
            Poll::Ready(Err(error)) => self.end = Some(error),
            Poll::Pending => {}
        }
        if !block.unread.is_empty() {
            self.blocks.push_back(block);
        }
        Ok(has_read)
    }
}

impl Inlet for Backlogged {
    fn poll_read(&mut self, cx: &mut Context, parts: &mut [IoSliceMut]) -> Poll<io::Result<usize>> {
        if let Some(Block { bytes, unread }) = self.blocks.front_mut() {
            let count = (&bytes[unread.clone()]).read_vectored(parts)?;
            unread.start += count;
            if unread.start == unread.end {
                self.blocks.pop_front();
            }
            return Poll::Ready(Ok(count));
        }
        match &self.end {
            Some(error) => Poll::Ready(Err(io::Error::new(error.kind(), error.to_string()))),
            None => {
                self.gauge.set_starved(false);
                let read = self.link.poll_read(cx, parts);
                match read {
                    Poll::Ready(Ok(count)) => self.gauge.add(count),
                    Poll::Ready(Err(_)) => {}
                    Poll::Pending => self.gauge.set_starved(true),
                }
                read
            }
        }
    }

    fn is_dry(&self) -> bool {
        self.blocks.is_empty() && self.link.is_dry()
    }

    fn peek(&self) -> &[u8] {
        if self.blocks.is_empty() { self.link.peek() } else { &[] }
    }

    fn skip(&mut self, count: usize) {
        self.gauge.set_starved(false);
        self.gauge.add(count);
        self.link.skip(count);
    }
}
