//! A table of rotary angles, which layers with the same rotation share.

use std::cell::RefCell;
use std::ops::Range;

use super::Rotation;
use crate::nn::{Context, SampleBounds};
use crate::{Device, Result, Tensor};

pub(super) struct RotaryEmbedding {
    rotation: Rotation,
    head_dim: usize,
    /// Every layer and every step asks for the same positions.
    range_table: LastTable<Range<usize>>,
    /// Every layer asks for the same samples.
    packed_table: LastTable<SampleBounds>,
}

impl RotaryEmbedding {
    pub fn new(rotation: Rotation, head_dim: usize) -> Self {
        let (range_table, packed_table) = (LastTable::empty(), LastTable::empty());
        Self { rotation, head_dim, range_table, packed_table }
    }

    pub fn serves(&self, rotation: &Rotation, head_dim: usize) -> bool {
        self.rotation == *rotation && self.head_dim == head_dim
    }

    /// The table that [`Tensor::rotary`] takes: for the samples of the current context, or else for
    /// the last `positions` of a text.
    pub fn cos_sin(&self, device: &Device, positions: Range<usize>) -> Result<Tensor> {
        let context = Context::current();
        let Some(samples) = context.samples() else {
            return self.cos_sin_of_range(device, positions);
        };
        self.packed_table.get_or_make(device, samples, || {
            // Rounding up leaves few distinct lengths, so most batches reuse the range's table.
            let len = if self.rotation.rope.depends_on_length() {
                samples.padded_len()
            } else {
                samples.padded_len().next_power_of_two()
            };
            let by_position = self.cos_sin_of_range(device, 0..len)?;
            let positions = context.positions().unwrap_or_default();
            let by_token = by_position.flatten(1)?.gather_rows(&positions)?;
            by_token.reshape(&[positions.len(), 2, by_position.shape()[2]])
        })
    }

    fn cos_sin_of_range(&self, device: &Device, positions: Range<usize>) -> Result<Tensor> {
        self.range_table.get_or_make(device, &positions, || {
            let Rotation { rope, max_positions } = &self.rotation;
            let rope = rope.frequencies(self.head_dim, *max_positions, positions.end);
            let mut values = Vec::with_capacity(positions.len() * self.head_dim);
            for position in positions.clone() {
                // Rounded to f32 as in transformers, whose models were trained on those angles.
                let angles = rope.inverse.iter().map(|frequency| position as f32 * frequency);
                values.extend(angles.clone().map(|angle| angle.cos() * rope.attention_factor));
                values.extend(angles.map(|angle| angle.sin() * rope.attention_factor));
            }
            Tensor::from_slice(device, &values, &[positions.len(), 2, rope.inverse.len()])
        })
    }
}

/// The table that was made last, with the key that it was made for. One that was made while the
/// device skipped its work has no values, and is kept apart.
struct LastTable<K>([RefCell<Option<(K, Tensor)>>; 2]);

impl<K: Clone + PartialEq> LastTable<K> {
    fn empty() -> Self {
        Self(Default::default())
    }

    fn get_or_make(
        &self,
        device: &Device,
        key: &K,
        make: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let last = &self.0[usize::from(device.is_skipping())];
        if let Some((last_key, table)) = &*last.borrow()
            && last_key == key
        {
            return Ok(table.clone());
        }
        let table = make()?;
        last.replace(Some((key.clone(), table.clone())));
        Ok(table)
    }
}
