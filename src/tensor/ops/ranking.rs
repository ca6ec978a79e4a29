//! Finding the largest elements and their positions.

use super::indexing::LARGEST_EXACT_INTEGER;
use crate::accel::{Binary, DType};
use crate::error::ensure;
use crate::tensor::{Dims, Tensor};
use crate::{Result, no_grad};

/// The result of [`Tensor::topk`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopK {
    /// The largest elements, in descending order. Their gradient goes to where they came from.
    pub values: Tensor,
    /// The position of each along the dimension, as u32.
    pub indices: Tensor,
}

impl Tensor {
    /// The u32 position of the largest element over dimension `dim` of a float tensor. The
    /// dimension is kept with size 1, so the result is an index for [`gather`](Self::gather).
    ///
    /// NaN counts as larger than any number, and the first of equals wins. The dimension has 1 to
    /// 2²⁴ elements.
    pub fn argmax(&self, dim: isize) -> Result<Self> {
        const NAME: &str = "argmax";
        let axis = resolve_ranked_dim(self, NAME, dim)?;
        let length = self.shape()[axis];
        ensure!(length > 0, NAME, "dimension {dim} of {self:?} is empty");
        let x = self.detach();
        let (is_largest, is_number) = (x.equal(&x.max_dim(dim)?)?, x.equal(&x)?);
        // Both hold for the largest number, and neither for NaN. Beside a NaN the maximum is NaN,
        // which no number equals.
        let wins = is_largest.equal(&is_number)?;

        // Counting down to 1 gives the first winner the highest score, and leaves 0 to the losers.
        let mut shape: Dims = smallvec::smallvec![1; self.ndim()];
        shape[axis] = length;
        let positions = Self::arange(&self.device, length)?.to_dtype(DType::F32)?;
        let countdown = positions.affine(-1.0, length as f32)?.reshape(&shape)?;
        let best_score = countdown.combined(NAME, Binary::Mask, &wins)?.max_dim(dim)?;
        Ok(best_score.affine(-1.0, length as f32)?.to_dtype(DType::U32)?.cut_as_resized(self))
    }

    /// The `k` largest elements over dimension `dim` of a float tensor, in descending order, and
    /// their positions. The dimension is kept with size `k`.
    ///
    /// NaN counts as larger than any number, and equals come in the order of their positions. The
    /// dimension has `k` to 2²⁴ elements. On WGPU its backward pass is slow for large inputs.
    pub fn topk(&self, k: usize, dim: isize) -> Result<TopK> {
        let axis = resolve_ranked_dim(self, "topk", dim)?;
        ensure!(
            k <= self.shape()[axis],
            "topk",
            "dimension {dim} of {self:?} has fewer than {k} elements"
        );
        let leading = self.detach().transpose(0, dim)?;
        let mut shape = Dims::from(leading.shape());
        shape[0] = k;
        let positions = if shape.contains(&0) {
            Self::zeros(&self.device, &shape)?
        } else {
            let columns: usize = shape[1..].iter().product();
            let matrix = leading.to_dtype(DType::F32)?.reshape(&[self.shape()[axis], columns])?;
            no_grad(|| top_rows(&matrix, k))?.reshape(&shape)?
        };
        let indices = positions.transpose(0, dim)?.to_dtype(DType::U32)?.cut_as_resized(self);
        let values = self.gather_unchecked("topk", dim, &indices)?;
        Ok(TopK { values, indices })
    }
}

/// The index of dimension `dim`, if f32 holds every position along it.
fn resolve_ranked_dim(x: &Tensor, name: &'static str, dim: isize) -> Result<usize> {
    let axis = x.resolve_whole_dim(name, dim)?;
    ensure!(
        x.shape()[axis] <= LARGEST_EXACT_INTEGER,
        name,
        "dimension {dim} of {x:?} is longer than the limit of {LARGEST_EXACT_INTEGER}"
    );
    Ok(axis)
}

/// The rows, as f32, of the `k` largest elements in each column of an f32 `matrix`. Neither `k` nor
/// a size is 0.
///
/// It is a bitonic merge sort that drops what cannot be among the first `k`. Its steps depend on
/// shapes alone, and its work on `n` elements grows as `n·log²k`.
fn top_rows(matrix: &Tensor, k: usize) -> Result<Tensor> {
    let (rows, columns) = (matrix.shape()[0], matrix.shape()[1]);
    // Each column of `runs` is sorted, and is drawn from column `index % columns` of the matrix.
    let mut runs = Candidates::padded(matrix)?.map(|all| all.reshape(&[1, all.numel()]))?;
    while runs.keys.shape()[1] > columns {
        runs = runs.merge_runs(k)?;
    }
    let tiebreaks = runs.tiebreaks.narrow(0, 0, k)?;
    let is_nan = tiebreaks.less(&Tensor::zeros(matrix.device(), &[])?)?;
    tiebreaks.add(&is_nan.scale(rows as f32)?)
}

/// Elements being sorted: by descending key, and then by ascending tiebreak.
struct Candidates {
    /// The values, with +∞ for NaN so that any two compare.
    keys: Tensor,
    /// The rows that they came from. A NaN's is lowered by the count of rows, to put it before +∞.
    tiebreaks: Tensor,
}

impl Candidates {
    /// The elements of `matrix`, with rows that lose to all others added up to a power of two.
    fn padded(matrix: &Tensor) -> Result<Self> {
        let (device, rows, columns) = (matrix.device(), matrix.shape()[0], matrix.shape()[1]);
        let is_nan = matrix.equal(matrix)?.affine(-1.0, 1.0)?;
        let keys = Tensor::full(device, f32::INFINITY, &[])?.select(&is_nan, matrix)?;
        let positions = Tensor::arange(device, rows)?.to_dtype(DType::F32)?.reshape(&[rows, 1])?;
        let tiebreaks = positions.add(&is_nan.scale(-(rows as f32))?)?;
        let pad = |tensor: Tensor, value: f32| -> Result<Tensor> {
            let padding = Tensor::full(device, value, &[rows.next_power_of_two() - rows, columns])?;
            Tensor::cat(&[tensor, padding], 0)
        };
        Ok(Self { keys: pad(keys, f32::NEG_INFINITY)?, tiebreaks: pad(tiebreaks, rows as f32)? })
    }

    fn map(&self, rearrange: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self { keys: rearrange(&self.keys)?, tiebreaks: rearrange(&self.tiebreaks)? })
    }

    fn followed_by(self, rest: Self, dim: isize) -> Result<Self> {
        let keys = Tensor::cat(&[self.keys, rest.keys], dim)?;
        let tiebreaks = Tensor::cat(&[self.tiebreaks, rest.tiebreaks], dim)?;
        Ok(Self { keys, tiebreaks })
    }

    /// The winner of each pair, and the loser.
    fn compare(&self, rival: &Self) -> Result<(Self, Self)> {
        let (is_tied, is_larger) = (self.keys.equal(&rival.keys)?, rival.keys.less(&self.keys)?);
        let is_earlier = self.tiebreaks.less(&rival.tiebreaks)?;
        let wins = is_larger.add(&is_earlier.combined("topk", Binary::Mask, &is_tied)?)?;
        let winners = Self {
            keys: self.keys.combined("topk", Binary::Max, &rival.keys)?,
            tiebreaks: self.tiebreaks.select(&wins, &rival.tiebreaks)?,
        };
        let losers = Self {
            keys: self.keys.combined("topk", Binary::Min, &rival.keys)?,
            tiebreaks: rival.tiebreaks.select(&wins, &self.tiebreaks)?,
        };
        Ok((winners, losers))
    }

    /// Merges each sorted column of the left half with its match in the right half. Columns double
    /// in length until they hold `k` elements, and from then on keep only the better half.
    fn merge_runs(self, k: usize) -> Result<Self> {
        let (run_length, half) = (self.keys.shape()[0], self.keys.shape()[1] / 2);
        let reversed: Vec<u32> = (0..run_length as u32).rev().collect();
        let left = self.map(|runs| runs.narrow(1, 0, half))?;
        let right = self.map(|runs| runs.narrow(1, half, half)?.gather_rows(&reversed))?;
        let (winners, losers) = left.compare(&right)?;
        let mut merged = if run_length < k { winners.followed_by(losers, 0)? } else { winners };

        // The winners and the losers are each bitonic, which comparing at halving distances sorts.
        let mut distance = run_length / 2;
        while distance > 0 {
            merged = merged.order_pairs(distance)?;
            distance /= 2;
        }
        Ok(merged)
    }

    /// In each block of `2·distance` rows, puts in order the elements that are `distance` apart.
    fn order_pairs(self, distance: usize) -> Result<Self> {
        let (rows, columns) = (self.keys.shape()[0], self.keys.shape()[1]);
        let blocks =
            self.map(|all| all.reshape(&[rows / (2 * distance), 2, distance * columns]))?;
        let upper = blocks.map(|pairs| pairs.narrow(1, 0, 1))?;
        let lower = blocks.map(|pairs| pairs.narrow(1, 1, 1))?;
        let (winners, losers) = upper.compare(&lower)?;
        winners.followed_by(losers, 1)?.map(|all| all.reshape(&[rows, columns]))
    }
}
