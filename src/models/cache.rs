//! The keys and values that generation keeps, so that each new token costs one position's work.

use crate::error::ensure;
use crate::nn::{Layer, Module};
use crate::{Result, Tensor};

/// The attention keys and values of the tokens so far. It starts empty, and serves one model and
/// one batch of texts.
#[derive(Debug, Default)]
pub struct KvCache {
    layers: Vec<LayerCache>,
}

impl KvCache {
    /// The count of positions that it holds.
    pub fn positions(&self) -> usize {
        self.layers.first().map_or(0, LayerCache::positions)
    }

    /// Takes `x` through `blocks`, each with its part of the cache.
    pub(super) fn pass_through<B: Module>(
        &mut self,
        blocks: &[Layer<B>],
        x: Tensor,
        decode: fn(&B, &Tensor, Option<&mut LayerCache>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut layers = blocks.iter().zip(self.layers(blocks.len())?);
        layers.try_fold(x, |x, (block, cache)| block.call(&x, |own, x| decode(own, x, Some(cache))))
    }

    fn layers(&mut self, count: usize) -> Result<&mut [LayerCache]> {
        if self.layers.is_empty() {
            self.layers.resize_with(count, LayerCache::default);
        }
        let positions = self.positions();
        let whole = self.layers.iter().all(|layer| layer.positions == positions);
        let fits = self.layers.len() == count && whole;
        ensure!(fits, "KvCache", "it is another model's, or a call failed; start a new one");
        Ok(&mut self.layers)
    }
}

#[derive(Debug, Default)]
pub(super) struct LayerCache {
    /// Keys and values, `[batch, capacity, heads, width]`.
    room: Option<[Tensor; 2]>,
    positions: usize,
}

impl LayerCache {
    pub fn positions(&self) -> usize {
        self.positions
    }

    /// Appends keys and values, `[batch, positions, heads, width]`, and returns all so far.
    pub fn with_earlier(cache: Option<&mut Self>, new: [Tensor; 2]) -> Result<[Tensor; 2]> {
        match cache {
            Some(cache) => cache.extend(new.each_ref()),
            None => Ok(new),
        }
    }

    fn extend(&mut self, new: [&Tensor; 2]) -> Result<[Tensor; 2]> {
        let (start, added) = (self.positions, new[0].shape()[1]);
        let room = self.room_for(new[0], start + added)?;
        for (room, new) in room.iter().zip(new) {
            room.narrow(1, start, added)?.write_from(new)?;
        }
        self.positions += added;
        Ok([room[0].narrow(1, 0, self.positions)?, room[1].narrow(1, 0, self.positions)?])
    }

    fn room_for(&mut self, like: &Tensor, positions: usize) -> Result<[Tensor; 2]> {
        let mut shape = like.shape().to_vec();
        if let Some(room) = &self.room {
            shape[1] = room[0].shape()[1];
            let fits = shape == room[0].shape();
            ensure!(fits, "KvCache", "it holds {:?}, which {like:?} does not continue", room[0]);
            if positions <= shape[1] {
                return Ok(room.clone());
            }
        }
        shape[1] = positions.next_power_of_two();
        let grown = [like.sibling(&shape)?, like.sibling(&shape)?];
        for (grown, old) in grown.iter().zip(self.room.iter().flatten()) {
            grown.narrow(1, 0, self.positions)?.write_from(&old.narrow(1, 0, self.positions)?)?;
        }
        Ok(self.room.insert(grown).clone())
    }
}
