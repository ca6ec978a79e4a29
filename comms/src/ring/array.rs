//! The bytes of a call, on loan from its buffers.

use std::ops::Range;

use crate::{Access, ElementType, Error, HostBuffer, Result, Span, Staged};

/// One of a call's arrays, with its memory held as `M`: a [`Loan`], and then a [`View`] of it.
pub(super) struct Array<M> {
    pub element: ElementType,
    /// The byte at which each piece of `whole` starts, and the last one's end.
    pub cuts: Vec<usize>,
    pub whole: M,
    /// Empty unless the call is an all-gather or a reduce-scatter.
    pub shard: M,
}

impl<M> Array<M> {
    /// The bytes of `whole` that are piece `index`: none, if there is no such piece.
    pub fn piece(&self, index: usize) -> Range<usize> {
        match self.cuts.get(index..) {
            Some(&[start, end, ..]) => start..end,
            _ => 0..0,
        }
    }
}

/// The bytes of a call's arrays.
pub(super) fn total_bytes<M>(arrays: &[Array<M>]) -> usize {
    arrays.iter().filter_map(|array| array.cuts.last()).sum()
}

impl Array<Loan> {
    /// Waits for the bytes to reach the host.
    pub fn view(&mut self) -> Result<Array<View<'_>>> {
        let (whole, shard) = (self.whole.view()?, self.shard.view()?);
        Ok(Array { element: self.element, cuts: std::mem::take(&mut self.cuts), whole, shard })
    }

    pub fn finish(self) -> Result<()> {
        self.whole.finish().and(self.shard.finish())
    }
}

/// The byte offsets that cut consecutive pieces of `counts` items, each of `item_size` bytes.
pub(super) fn cuts(counts: &[usize], item_size: usize) -> Vec<usize> {
    let ends = counts.iter().scan(0, |end, count| {
        *end += count * item_size;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

pub(super) enum Loan {
    Staged {
        staged: Box<dyn Staged>,
        len: usize,
        access: Access,
    },
    /// The ring's own bytes. An empty span is one of these too, and is never staged.
    Owned(Vec<u8>),
}

impl Loan {
    pub const EMPTY: Self = Self::Owned(Vec::new());

    pub fn stage<B: HostBuffer>(span: &Span<B>, access: Access) -> Result<Self> {
        let bytes = byte_range(span)?;
        if bytes.is_empty() {
            return Ok(Self::EMPTY);
        }
        Ok(Self::Staged { len: bytes.len(), staged: span.buffer.stage(bytes, access)?, access })
    }

    pub fn into_owned(self) -> Vec<u8> {
        match self {
            Self::Owned(bytes) => bytes,
            Self::Staged { staged, .. } => staged.bytes().to_vec(),
        }
    }

    fn view(&mut self) -> Result<View<'_>> {
        let (staged, len, access) = match self {
            Self::Owned(bytes) => return Ok(View::Mutable(bytes)),
            Self::Staged { staged, len, access } => (staged, *len, *access),
        };
        staged.arrive()?;
        let view = match access {
            Access::Read => View::Shared(staged.bytes()),
            _ => View::Mutable(staged.bytes_mut()),
        };
        match view.bytes().len() {
            lent if lent == len => Ok(view),
            lent => Err(Error::Staging(format!("a buffer asked for {len} bytes lent {lent}"))),
        }
    }

    fn finish(self) -> Result<()> {
        match self {
            Self::Staged { staged, .. } => staged.finish(),
            Self::Owned(_) => Ok(()),
        }
    }
}

pub(super) fn byte_range<B>(span: &Span<B>) -> Result<Range<usize>> {
    let (offset, len, size) = (span.offset, span.len, span.element.size());
    match offset.checked_add(len).and_then(|end| end.checked_mul(size)) {
        Some(end) if isize::try_from(end).is_ok() => Ok(offset * size..end),
        _ => Err(Error::InvalidCall(format!("no buffer has {len} elements from element {offset}"))),
    }
}

pub(super) enum View<'a> {
    Shared(&'a [u8]),
    Mutable(&'a mut [u8]),
}

impl View<'_> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Shared(bytes) => bytes,
            Self::Mutable(bytes) => bytes,
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Shared(_) => {
                unreachable!("a schedule writes only to what was staged for writing")
            }
            Self::Mutable(bytes) => bytes,
        }
    }
}
