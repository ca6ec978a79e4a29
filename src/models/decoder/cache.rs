//! The keys, values and states that generation keeps, so that each new token costs one position's work.

use crate::error::ensure;
use crate::{Result, Tensor};

const NAME: &str = "KvCache";
const NOT_THIS_MODELS: &str = "the cache is another model's, or a call failed; start a new one";

/// The attention keys and values of the tokens so far. A cache starts empty, and serves one model
/// and one batch of texts.
#[derive(Debug, Default)]
pub struct KvCache {
    layers: Vec<LayerCache>,
    /// The ids so far, `[batch, positions]`, for a model that keeps no keys and values.
    ids: Option<Tensor>,
    /// The same, for a decoder that may have to make its keys again.
    history: Option<Tensor>,
}

impl KvCache {
    /// The number of positions in the cache.
    pub fn positions(&self) -> usize {
        match &self.ids {
            Some(ids) => ids.shape()[1],
            None => self.layers.first().map_or(0, LayerCache::positions),
        }
    }

    /// Appends one layer's new keys and values, both `[batch, positions, heads, width]`, and returns
    /// that layer's keys and values so far, without gradients.
    ///
    /// Call it for layers 0, 1, … in turn. [`positions`](Self::positions) grows with layer 0.
    pub fn append(&mut self, layer: usize, keys: &Tensor, values: &Tensor) -> Result<[Tensor; 2]> {
        ensure!(self.ids.is_none(), NAME, "{NOT_THIS_MODELS}");
        ensure!(
            keys.ndim() == 4 && keys.shape() == values.shape() && keys.dtype() == values.dtype(),
            NAME,
            "the keys {keys:?} and values {values:?} are not both [batch, positions, heads, width]"
        );
        let known = self.layers.len();
        ensure!(layer <= known, NAME, "layer {layer} came before layer {known}");
        if layer == known {
            self.layers.push(LayerCache::default());
        }
        self.layers[layer].append([keys.detach(), values.detach()])
    }

    /// Appends `ids`, and returns all the ids so far.
    pub(in crate::models) fn append_ids(&mut self, ids: &Tensor) -> Result<Tensor> {
        ensure!(self.layers.is_empty(), NAME, "{NOT_THIS_MODELS}");
        ensure!(ids.ndim() == 2, NAME, "the ids {ids:?} are not [batch, positions]");
        Ok(self.ids.insert(continued(self.ids.as_ref(), ids)?).clone())
    }

    /// Appends `ids` to the history, and returns the ids that a decoder must now run. If the cached
    /// keys `are_stale`, they are dropped, and those are all the ids so far.
    pub(super) fn ids_to_run(&mut self, ids: &Tensor, are_stale: bool) -> Result<Tensor> {
        let history = self.history.insert(continued(self.history.as_ref(), ids)?);
        if !are_stale {
            return Ok(ids.clone());
        }
        self.layers.clear();
        Ok(history.clone())
    }

    /// The caches of a decoder with `count` layers.
    pub(super) fn layers_mut(&mut self, count: usize) -> Result<&mut [LayerCache]> {
        ensure!(self.ids.is_none(), NAME, "{NOT_THIS_MODELS}");
        if self.layers.is_empty() {
            self.layers.resize_with(count, LayerCache::default);
        }
        let positions = self.positions();
        let are_in_step = self.layers.iter().all(|layer| layer.positions == positions);
        ensure!(self.layers.len() == count && are_in_step, NAME, "{NOT_THIS_MODELS}");
        Ok(&mut self.layers)
    }
}

/// The positions of `earlier`, and then those of `new`.
fn continued(earlier: Option<&Tensor>, new: &Tensor) -> Result<Tensor> {
    let Some(earlier) = earlier else { return Ok(new.clone()) };
    let fits = earlier.shape()[0] == new.shape()[0] && earlier.shape()[2..] == new.shape()[2..];
    ensure!(fits, NAME, "the cache holds {earlier:?}, which {new:?} does not continue");
    Tensor::cat(&[earlier.clone(), new.clone()], 1)
}

#[derive(Debug, Default)]
pub(super) struct LayerCache {
    /// Keys and values, `[batch, capacity, heads, width]`.
    buffers: Option<[Tensor; 2]>,
    /// A convolution's last inputs, `[batch, positions, channels]`.
    recent: Option<Tensor>,
    recurrent_state: Option<Tensor>,
    positions: usize,
}

impl LayerCache {
    pub fn positions(&self) -> usize {
        self.positions
    }

    /// Counts `positions` for which the layer keeps nothing.
    pub fn advance(&mut self, positions: usize) {
        self.positions += positions;
    }

    /// Returns the recent inputs followed by the `new` ones, and keeps the last `kept` of those.
    pub fn append_recent(&mut self, new: &Tensor, kept: usize) -> Result<Tensor> {
        let inputs = continued(self.recent.as_ref(), new)?;
        let (len, kept) = (inputs.shape()[1], kept.min(inputs.shape()[1]));
        self.recent = Some(inputs.narrow(1, len - kept, kept)?.copied()?);
        self.positions += new.shape()[1];
        Ok(inputs)
    }

    pub fn recurrent_state(&mut self) -> &mut Option<Tensor> {
        &mut self.recurrent_state
    }

    /// Appends keys and values, `[batch, positions, heads, width]`, and returns all so far.
    pub fn append(&mut self, new: [Tensor; 2]) -> Result<[Tensor; 2]> {
        let (start, added) = (self.positions, new[0].shape()[1]);
        let buffers = self.reserve(&new[0], start + added)?;
        for (buffer, new) in buffers.iter().zip(&new) {
            buffer.narrow(1, start, added)?.write_from(new)?;
        }
        self.positions += added;
        let [keys, values] = buffers;
        Ok([keys.narrow(1, 0, self.positions)?, values.narrow(1, 0, self.positions)?])
    }

    /// The buffers, grown if need be to hold `positions` of keys like `new_keys`.
    fn reserve(&mut self, new_keys: &Tensor, positions: usize) -> Result<[Tensor; 2]> {
        let mut shape = new_keys.shape().to_vec();
        if let Some(buffers @ [keys, _]) = &self.buffers {
            shape[1] = keys.shape()[1];
            let fits = shape == keys.shape();
            ensure!(fits, NAME, "the cache holds {keys:?}, which {new_keys:?} does not continue");
            if positions <= shape[1] {
                return Ok(buffers.clone());
            }
        }
        shape[1] = positions.next_power_of_two();
        let grown = [new_keys.sibling(&shape)?, new_keys.sibling(&shape)?];
        if let Some(buffers) = &self.buffers {
            for (new, old) in grown.iter().zip(buffers) {
                new.narrow(1, 0, self.positions)?.write_from(&old.narrow(
                    1,
                    0,
                    self.positions,
                )?)?;
            }
        }
        self.buffers = Some(grown.clone());
        Ok(grown)
    }
}
