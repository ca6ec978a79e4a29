//! 2-D pooling to a given output size.

use super::check_floats;
use crate::accel::{DType, PerAxis};
use crate::error::ensure;
use crate::{Result, Tensor};

/// Uneven windows are pooled one row or column of them at a time, and the list of those must fit
/// in memory.
const MOST_WINDOWS: usize = 1 << 16;

/// Pools images with windows of the given height and width that lie side by side.
type Pool = fn(&Tensor, [usize; 2]) -> Result<Tensor>;

impl Tensor {
    /// Averages these images, `[batch, channels, height, width]`, or one with no batch, to a height
    /// and width of `output_size`. On an axis of `n` elements and `m` results, result `i` covers
    /// those from `⌊i·n/m⌋` to before `⌈(i + 1)·n/m⌉`.
    pub fn adaptive_avg_pool2d(&self, output_size: impl PerAxis) -> Result<Self> {
        let pool: Pool = |images, kernel| images.avg_pool2d(kernel);
        self.pooled_to("adaptive_avg_pool2d", output_size.per_axis(), pool)
    }

    /// The largest in each window of [`adaptive_avg_pool2d`](Self::adaptive_avg_pool2d). A NaN
    /// wins, and the first of equals gets the gradient.
    pub fn adaptive_max_pool2d(&self, output_size: impl PerAxis) -> Result<Self> {
        let pool: Pool = |images, kernel| images.max_pool2d(kernel);
        self.pooled_to("adaptive_max_pool2d", output_size.per_axis(), pool)
    }

    fn pooled_to(&self, name: &'static str, output_size: [usize; 2], pool: Pool) -> Result<Self> {
        check_floats(name, &[self])?;
        ensure!(
            matches!(self.ndim(), 3 | 4),
            name,
            "{self:?} is not [batch, channels, height, width] or [channels, height, width]"
        );
        let (leading, image) = self.shape().split_at(self.ndim() - 2);
        ensure!(!image.contains(&0), name, "the images of {self:?} are empty");
        ensure!(
            output_size.iter().all(|size| (1..=MOST_WINDOWS).contains(size)),
            name,
            "cannot pool {self:?} to {output_size:?}, only to sizes from 1 to {MOST_WINDOWS}"
        );
        if self.numel() == 0 {
            return self.reshape(&[leading, &output_size[..]].concat());
        }
        let ([rows, columns], height, width) = (output_size, image[0], image[1]);
        if height.is_multiple_of(rows) && width.is_multiple_of(columns) {
            return pool(self, [height / rows, width / columns]);
        }
        // In f32, so that two passes round once. Along each row first, so that the winner among
        // equals is the first in row-major order.
        let narrower = pool_axis(&self.to_dtype(DType::F32)?, 1, columns, pool)?;
        pool_axis(&narrower, 0, rows, pool)?.to_dtype(self.dtype)
    }
}

/// Pools the height (`axis` 0) or the width (1) of `images` to `count` results.
fn pool_axis(images: &Tensor, axis: usize, count: usize, pool: Pool) -> Result<Tensor> {
    let dim = images.ndim() - 2 + axis;
    let size = images.shape()[dim];
    let kernel = |len: usize| if axis == 0 { [len, 1] } else { [1, len] };
    if size.is_multiple_of(count) {
        return pool(images, kernel(size / count));
    }
    // Split up so that no product can overflow.
    let (quotient, remainder) = (size / count, size % count);
    let mut results = Vec::with_capacity(count);
    for index in 0..count {
        let start = index * quotient + index * remainder / count;
        let end = (index + 1) * quotient + ((index + 1) * remainder).div_ceil(count);
        let strip = images.narrow(dim as isize, start, end - start)?;
        results.push(pool(&strip, kernel(end - start))?);
    }
    Tensor::cat(&results, dim as isize)
}
