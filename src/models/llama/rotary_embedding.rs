//! The table of rotary angles that all layers share.

use std::cell::RefCell;
use std::ops::Range;

use super::LlamaConfig;
use crate::nn::{Context, SampleBounds};
use crate::{Device, Result, Tensor};

pub(super) struct RotaryEmbedding {
    config: LlamaConfig,
    /// Every layer and every step asks for the same positions.
    last: RefCell<Option<(Range<usize>, Tensor)>>,
    /// Every layer asks for the same samples.
    last_packed: RefCell<Option<(SampleBounds, Tensor)>>,
}

impl RotaryEmbedding {
    pub fn new(config: &LlamaConfig) -> Self {
        Self { config: config.clone(), last: RefCell::default(), last_packed: RefCell::default() }
    }

    /// The table that [`Tensor::rotary`] takes: for the samples of the current context, or else for
    /// the last `positions` of a text.
    pub fn cos_sin(&self, device: &Device, positions: Range<usize>) -> Result<Tensor> {
        let context = Context::current();
        let Some(samples) = context.samples() else {
            return self.cos_sin_of_range(device, positions);
        };
        if let Some((known, table)) = &*self.last_packed.borrow()
            && known == samples
        {
            return Ok(table.clone());
        }
        // Few lengths, so that batches find their angles made already.
        let len = match self.config.rotates_by_length() {
            true => samples.padded_len(),
            false => samples.padded_len().next_power_of_two(),
        };
        let (run, positions) =
            (self.cos_sin_of_range(device, 0..len)?, context.positions().unwrap_or_default());
        let table = run.flatten(1)?.gather_rows(&positions)?.reshape(&[
            positions.len(),
            2,
            run.shape()[2],
        ])?;
        self.last_packed.replace(Some((samples.clone(), table.clone())));
        Ok(table)
    }

    fn cos_sin_of_range(&self, device: &Device, positions: Range<usize>) -> Result<Tensor> {
        if let Some((known, table)) = &*self.last.borrow()
            && *known == positions
        {
            return Ok(table.clone());
        }
        let rope = self.config.rope(positions.end)?;
        let mut values = Vec::with_capacity(positions.len() * self.config.head_dim);
        for position in positions.clone() {
            // Rounded to f32 as in transformers, whose models were trained on those angles.
            let angles = rope.inverse.iter().map(|frequency| position as f32 * frequency);
            values.extend(angles.clone().map(|angle| angle.cos() * rope.attention_factor));
            values.extend(angles.map(|angle| angle.sin() * rope.attention_factor));
        }
        let table = Tensor::from_slice(device, &values, &[positions.len(), 2, rope.inverse.len()])?;
        self.last.replace(Some((positions, table.clone())));
        Ok(table)
    }
}
