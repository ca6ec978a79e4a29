//! Samples that lie end to end, sorted into buckets of like lengths.
//!
//! cuBLAS batches only products of one shape, and a product for each sample would take many
//! launches. So each bucket is copied to a padded batch, much as other operands are to matrices.

use std::cmp::Reverse;

use super::blocks::CAUSAL_QUERIES;
use crate::Result;
use crate::accel::cuda::matmul::Operand;
use crate::accel::cuda::operand::{Argument, lanes};
use crate::accel::cuda::runtime::{Grid, kernel};
use crate::accel::cuda::{Cuda, CudaBuffer};
use crate::accel::{Accelerator, SampleBounds};

#[derive(Clone, Copy)]
struct Sample {
    /// Its place among all samples, which dropout goes by.
    index: usize,
    start: usize,
    len: usize,
}

/// Groups the samples, longest first. Padding at most doubles a group, so memory stays linear. A
/// group ends only at a sample under half as long as its first, so there are few groups.
fn group_by_length(bounds: &SampleBounds, causal: bool) -> Vec<Vec<Sample>> {
    let mut samples: Vec<_> = (bounds.ranges().enumerate())
        .map(|(index, tokens)| Sample { index, start: tokens.start, len: tokens.len() })
        .collect();
    samples.sort_by_key(|sample| Reverse(sample.len));

    let (mut groups, mut tokens) = (Vec::<Vec<Sample>>::new(), 0);
    for sample in samples {
        tokens += sample.len;
        let has_room = |group: &&mut Vec<Sample>| {
            let longest = group[0].len;
            // Only causal blocks leave out the padding that follows a short sample.
            let is_cheap = causal || longest <= CAUSAL_QUERIES.max(2 * sample.len);
            is_cheap && (group.len() + 1) * longest <= 2 * tokens
        };
        match groups.last_mut().filter(has_room) {
            Some(group) => group.push(sample),
            None => {
                groups.push(vec![sample]);
                tokens = sample.len;
            }
        }
    }
    groups
}

/// The samples and the positions of each padded batch.
pub(super) fn padded_shapes(bounds: &SampleBounds, causal: bool) -> Vec<[usize; 2]> {
    group_by_length(bounds, causal).iter().map(|group| [group.len(), group[0].len]).collect()
}

/// `Padding` of `attention.cu`.
#[repr(C)]
struct Padding {
    samples: u64,
    count: usize,
    kv_heads: usize,
    positions: usize,
    packs: usize,
    lanes: u32,
}

impl Argument for Padding {}

pub(super) struct Bucket {
    /// Of its samples, longest first.
    pub lengths: Vec<usize>,
    /// A `Sample` of `attention.cu` for each.
    pub table: CudaBuffer,
}

impl Bucket {
    pub fn all(gpu: &Cuda, bounds: &SampleBounds, causal: bool) -> Result<Vec<Self>> {
        group_by_length(bounds, causal).iter().map(|samples| Self::new(gpu, samples)).collect()
    }

    fn new(gpu: &Cuda, samples: &[Sample]) -> Result<Self> {
        let entry = |&Sample { index, start, len }| [index, start, len].map(|number| number as u32);
        let entries: Vec<_> = samples.iter().map(entry).collect();
        let table = gpu.allocate(size_of_val(&entries[..]))?;
        gpu.write(&table, 0, bytemuck::cast_slice(entries.as_flattened()))?;
        Ok(Self { lengths: samples.iter().map(|sample| sample.len).collect(), table })
    }

    /// The samples and the positions of its padded batch.
    pub fn shape(&self) -> [usize; 2] {
        [self.lengths.len(), self.lengths[0]]
    }

    /// Copies its samples from `packed`, `[1, kv_heads, tokens, group, width]`, to `matrices`, and
    /// pads them with zeros.
    pub fn pad(&self, gpu: &Cuda, packed: &Operand, matrices: &Operand) -> Result<()> {
        self.copy(gpu, "attention_pad", packed, matrices)
    }

    /// The reverse of [`pad`](Self::pad).
    pub fn unpad(&self, gpu: &Cuda, packed: &Operand, matrices: &Operand) -> Result<()> {
        self.copy(gpu, "attention_unpad", packed, matrices)
    }

    fn copy(
        &self,
        gpu: &Cuda,
        name: &'static str,
        packed: &Operand,
        matrices: &Operand,
    ) -> Result<()> {
        let arrays = [gpu.strided(packed.view())?, gpu.strided(matrices.view())?];
        let group_width = packed.shape[3] * packed.shape[4];
        let lanes = lanes(group_width, &arrays);
        let padding = Padding {
            samples: self.table.address(),
            count: matrices.numel() / lanes,
            kv_heads: packed.shape[1],
            positions: self.lengths[0],
            packs: group_width / lanes,
            lanes: lanes as u32,
        };
        let grid = Grid::items(padding.count);
        gpu.runtime.launch(kernel!("attention", name), grid, &[&padding, &arrays[0], &arrays[1]])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_few_and_at_most_half_padding() {
        let spread: Vec<_> = (0..500).map(|index| 1 + index * 389 % 2048).collect();
        let one_long = [vec![1; 5000], vec![8192]].concat();
        let halving: Vec<_> = (0..14).flat_map(|power| vec![8192 >> power; 1 << power]).collect();
        for lengths in [spread, one_long, halving] {
            let bounds = SampleBounds::from_lengths(lengths.iter().copied()).unwrap();
            for causal in [false, true] {
                let groups = group_by_length(&bounds, causal);
                assert!(groups.len() <= 1 + bounds.padded_len().ilog2() as usize);
                assert_eq!(groups.iter().map(Vec::len).sum::<usize>(), lengths.len());
                for group in groups {
                    let tokens: usize = group.iter().map(|sample| sample.len).sum();
                    assert!(group.len() * group[0].len <= 2 * tokens);
                }
            }
        }
    }
}
