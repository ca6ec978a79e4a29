//! The boxes of one shard, and their values as a stream of bytes.

use std::ops::Range;

use super::boxes::Area;
use super::shard_writer::Feed;
use crate::{DType, Result, Tensor};

/// The bytes that are copied from the device, sent or written at once.
pub(super) const CHUNK_BYTES: usize = 8 << 20;

pub(super) struct ShardBox {
    /// The number of its tensor among all that are saved.
    pub tensor: usize,
    pub name: String,
    pub area: Area,
    pub dtype: DType,
}

impl ShardBox {
    pub fn byte_count(&self) -> usize {
        self.area.numel() * self.dtype.size()
    }
}

/// The boxes of one file, in their order there.
pub(super) struct Shard(Vec<ShardBox>);

impl Shard {
    pub fn new(mut boxes: Vec<ShardBox>) -> Self {
        // Wide types first, so that every box is aligned.
        boxes.sort_by_key(|stored| std::cmp::Reverse(stored.dtype.size()));
        Self(boxes)
    }

    pub fn boxes(&self) -> &[ShardBox] {
        &self.0
    }

    pub fn value_bytes(&self) -> usize {
        self.0.iter().map(ShardBox::byte_count).sum()
    }

    pub fn chunk_lengths(&self) -> impl Iterator<Item = usize> {
        let total = self.value_bytes();
        (0..total).step_by(CHUNK_BYTES).map(move |start| CHUNK_BYTES.min(total - start))
    }

    /// `values` has this rank's box of each tensor, among which are this shard's.
    pub fn reader<'a>(&'a self, values: &'a [Tensor]) -> ValueReader<'a> {
        ValueReader { boxes: self.0.iter(), values, current: None }
    }

    /// Returns once the last value has been copied, or the writer has failed.
    pub fn copy_values(&self, values: &[Tensor], feed: Feed) -> Result<()> {
        let mut reader = self.reader(values);
        for len in self.chunk_lengths() {
            if !feed.hand_over(len, |chunk| reader.fill(chunk))? {
                break;
            }
        }
        Ok(())
    }
}

/// Copies a shard's values to the host, in the file's order.
pub(super) struct ValueReader<'a> {
    boxes: std::slice::Iter<'a, ShardBox>,
    values: &'a [Tensor],
    /// A contiguous box, and its bytes that are left.
    current: Option<(Tensor, Range<usize>)>,
}

impl ValueReader<'_> {
    pub fn fill(&mut self, mut chunk: &mut [u8]) -> Result<()> {
        while !chunk.is_empty() {
            let Some((values, left)) = self.current.as_mut().filter(|(_, left)| !left.is_empty())
            else {
                let Some(next) = self.boxes.next() else { break };
                self.current = Some((self.values[next.tensor].contiguous()?, 0..next.byte_count()));
                continue;
            };
            let (now, later) = chunk.split_at_mut(left.len().min(chunk.len()));
            values.read_bytes(left.start, now)?;
            (left.start, chunk) = (left.start + now.len(), later);
        }
        Ok(())
    }
}
