//! Runs one rank's schedule over a link in each direction.
//!
//! Each direction is one stream: the header, and then the pieces with nothing between them. Sending
//! and receiving take turns a chunk at a time, so that neither starves the other and a chunk is
//! still in the cache when it is next touched.

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::task::{Context, Poll, ready};

use super::array::{Array, View};
use super::header::{Header, Kind};
use super::reduce::{Operands, reduce};
use super::schedule::{Action, Schedule};
use crate::ReduceOp;
use crate::link::{Inlet, Outlet};
use crate::message::nonsense;

/// The most bytes moved in one turn, and the size of the scratch memory for reductions.
pub(super) const CHUNK: usize = 1 << 20;

#[derive(Debug)]
pub(super) enum Fault {
    Outlet(io::Error),
    Inlet(io::Error),
    /// The peer's call, which is not this one.
    Mismatch(Header),
}

/// A call in progress.
pub(super) struct Engine<'a> {
    header: Header,
    schedule: &'a Schedule,
    ranks: usize,
    arrays: Vec<Array<View<'a>>>,
    sent: Cursor,
    /// Counts bytes that are in their place, and so may be passed on.
    received: Cursor,
    local_header: [u8; Header::LEN],
    peer_header: [u8; Header::LEN],
    scratch: &'a mut [u8],
    /// The bytes at the start of `scratch` that are not yet a whole element.
    leftover: usize,
    /// What the outlet has taken, besides the header.
    pub bytes_sent: usize,
    /// Set while the caller will poll again unasked. A dry inlet is then left alone, as reading it
    /// would have the peer wake this side.
    pub lingers: bool,
}

/// A place in one direction's stream.
#[derive(Default)]
struct Cursor {
    header: usize,
    step: usize,
    /// Bytes into the step, counted through all arrays.
    offset: usize,
}

impl Cursor {
    /// Counts off the part of `count` bytes that belongs to the header, and gives the rest.
    fn pass_header(&mut self, count: usize) -> usize {
        let in_header = count.min(Header::LEN - self.header);
        self.header += in_header;
        count - in_header
    }

    /// Moves past steps that are finished or empty.
    fn settle(&mut self, step_len: impl Fn(usize) -> Option<usize>) {
        while step_len(self.step) == Some(self.offset) {
            (self.step, self.offset) = (self.step + 1, 0);
        }
    }
}

impl<'a> Engine<'a> {
    pub fn new(
        header: Header,
        schedule: &'a Schedule,
        ranks: usize,
        arrays: Vec<Array<View<'a>>>,
        scratch: &'a mut [u8],
    ) -> Self {
        let (mut sent, mut received) = (Cursor::default(), Cursor::default());
        match header.kind {
            Kind::Send { .. } => received.header = Header::LEN,
            Kind::Receive { .. } => sent.header = Header::LEN,
            _ => {}
        }
        let (local_header, peer_header, leftover) = (header.encode(), [0; Header::LEN], 0);
        Self {
            header,
            schedule,
            ranks,
            arrays,
            sent,
            received,
            local_header,
            peer_header,
            scratch,
            leftover,
            bytes_sent: 0,
            lingers: false,
        }
    }

    /// Moves all the bytes that the links will. A send has no inlet, and a receive no outlet.
    pub fn poll(
        &mut self,
        cx: &mut Context,
        mut outlet: Option<&mut (dyn Outlet + 'static)>,
        mut inlet: Option<&mut (dyn Inlet + 'static)>,
    ) -> Poll<Result<(), Fault>> {
        loop {
            self.settle();
            let sending =
                self.sent.header < Header::LEN || self.sent.step < self.schedule.sends.len();
            let receiving = self.received.header < Header::LEN
                || self.received.step < self.schedule.receives.len();
            if !sending && !receiving {
                return Poll::Ready(Ok(()));
            }
            let mut moved = false;
            if let Some(outlet) = outlet.as_deref_mut().filter(|_| sending) {
                moved |= self.poll_send(cx, outlet).map_err(Fault::Outlet)?.is_ready();
            }
            if let Some(inlet) = inlet.as_deref_mut().filter(|_| receiving)
                && !(self.lingers && inlet.is_dry())
            {
                moved |= self.poll_receive(cx, inlet)?.is_ready();
            }
            if !moved {
                return Poll::Pending;
            }
        }
    }

    fn settle(&mut self) {
        let Schedule { sends, receives, .. } = self.schedule;
        self.sent.settle(|step| Some(piece_len(&self.arrays, *sends.get(step)?)));
        self.received.settle(|step| Some(piece_len(&self.arrays, receives.get(step)?.0)));
    }

    /// Pending also while the next bytes to send have yet to arrive.
    fn poll_send(&mut self, cx: &mut Context, outlet: &mut dyn Outlet) -> Poll<io::Result<()>> {
        // A write would succeed even if the peer had left.
        if let Poll::Ready(error) = outlet.poll_closed(cx) {
            return Poll::Ready(Err(error));
        }
        let Cursor { header, step, offset } = self.sent;
        let from_shard = step == 0 && self.schedule.starts_from_shard;
        let available = match step.checked_sub(1) {
            Some(source) if source > self.received.step => 0,
            Some(source) if source == self.received.step => self.received.offset,
            _ => usize::MAX,
        };
        let mut slices = Vec::with_capacity(self.arrays.len() + 1);
        if header < Header::LEN {
            slices.push(IoSlice::new(&self.local_header[header..]));
        }
        let piece = self.schedule.sends.get(step).copied();
        if let Some(piece) = piece {
            let window = offset..available.min(offset + self.scratch.len());
            slices.extend(parts(&self.arrays, piece, window).map(|(array, part)| {
                IoSlice::new(if from_shard {
                    &array.shard.bytes()[part.in_piece]
                } else {
                    &array.whole.bytes()[part.in_whole]
                })
            }));
        }
        if slices.is_empty() {
            return Poll::Pending;
        }
        let count = self.sent.pass_header(ready!(outlet.poll_write(cx, &slices))?);
        self.sent.offset += count;
        self.bytes_sent += count;
        if let Some(piece) = piece.filter(|_| from_shard) {
            for (array, part) in parts(&mut self.arrays, piece, offset..offset + count) {
                let source = &array.shard.bytes()[part.in_piece];
                array.whole.bytes_mut()[part.in_whole].copy_from_slice(source);
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Reads the header together with the first data: a call that fails leaves its buffers
    /// unspecified anyway, and nothing is passed on before the header has been checked.
    fn poll_receive(&mut self, cx: &mut Context, inlet: &mut dyn Inlet) -> Poll<Result<(), Fault>> {
        let Cursor { header, step, offset } = self.received;
        let receive = self.schedule.receives.get(step).copied();
        if let Some((piece, action)) = receive.filter(|(_, action)| *action != Action::Store)
            && (header, self.leftover) == (Header::LEN, 0)
            && let used @ 1.. = self.reduce(piece, action, inlet.peek())
        {
            inlet.skip(used);
            self.received.offset += used;
            return Poll::Ready(Ok(()));
        }
        let mut slices = Vec::with_capacity(self.arrays.len() + 1);
        if header < Header::LEN {
            slices.push(IoSliceMut::new(&mut self.peer_header[header..]));
        }
        match receive {
            Some((piece, Action::Store)) => {
                let parts = parts(&mut self.arrays, piece, offset..offset + self.scratch.len());
                slices.extend(parts.map(|(array, part)| {
                    IoSliceMut::new(&mut array.whole.bytes_mut()[part.in_whole])
                }));
            }
            Some((piece, _)) => {
                let end = self.scratch.len().min(piece_len(&self.arrays, piece) - offset);
                slices.push(IoSliceMut::new(&mut self.scratch[self.leftover..end]));
            }
            None => {}
        }
        let count = ready!(inlet.poll_read(cx, &mut slices)).map_err(Fault::Inlet)?;
        let count = self.received.pass_header(count);
        if header < Header::LEN && self.received.header == Header::LEN {
            let theirs =
                Header::decode(self.peer_header).ok_or_else(|| Fault::Inlet(nonsense()))?;
            if !self.header.accepts(&theirs) {
                return Poll::Ready(Err(Fault::Mismatch(theirs)));
            }
        }
        self.received.offset += match receive {
            Some((_, Action::Store)) | None => count,
            Some((piece, action)) => self.reduce_scratch(piece, action, self.leftover + count),
        };
        Poll::Ready(Ok(()))
    }

    /// Reduces the whole elements among the first `filled` bytes of scratch, and counts their bytes.
    fn reduce_scratch(&mut self, piece: usize, action: Action, filled: usize) -> usize {
        let scratch = std::mem::take(&mut self.scratch);
        let used = self.reduce(piece, action, &scratch[..filled]);
        scratch.copy_within(used..filled, 0);
        (self.scratch, self.leftover) = (scratch, filled - used);
        used
    }

    /// Reduces the whole elements of this step that `received` starts with, and counts their bytes.
    fn reduce(&mut self, piece: usize, action: Action, received: &[u8]) -> usize {
        let op = match self.header.kind {
            Kind::AllReduce(op) | Kind::ReduceScatter(op) => op,
            _ => ReduceOp::Sum,
        };
        let ranks = if action == Action::Accumulate { 1 } else { self.ranks };
        let start = self.received.offset;
        let mut used = 0;
        for (array, part) in parts(&mut self.arrays, piece, start..start + received.len()) {
            let len = part.in_whole.len() - part.in_whole.len() % array.element.size();
            let operands = if action == Action::CompleteIntoShard {
                let local = &array.whole.bytes()[part.in_whole][..len];
                Operands::Apart {
                    local,
                    results: &mut array.shard.bytes_mut()[part.in_piece][..len],
                }
            } else {
                Operands::InPlace(&mut array.whole.bytes_mut()[part.in_whole][..len])
            };
            reduce(array.element, op, ranks, &received[used..used + len], operands);
            used += len;
        }
        used
    }
}

/// Some consecutive bytes of one array's piece.
struct Part {
    in_piece: Range<usize>,
    in_whole: Range<usize>,
}

fn piece_len(arrays: &[Array<View>], piece: usize) -> usize {
    arrays.iter().map(|array| array.piece(piece).len()).sum()
}

/// What lies in `window` when `piece` of every array is laid end to end.
fn parts<'a, A: std::ops::Deref<Target = Array<View<'a>>>>(
    arrays: impl IntoIterator<Item = A>,
    piece: usize,
    window: Range<usize>,
) -> impl Iterator<Item = (A, Part)> {
    let mut passed = 0;
    arrays.into_iter().filter_map(move |array| {
        let bytes = array.piece(piece);
        let [start, end] =
            [window.start, window.end].map(|at| at.saturating_sub(passed).min(bytes.len()));
        passed += bytes.len();
        let part = Part { in_piece: start..end, in_whole: bytes.start + start..bytes.start + end };
        (start < end).then_some((array, part))
    })
}
