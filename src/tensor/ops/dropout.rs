//! Dropout, keyed by each element's global position.

use super::check_floats;
use crate::Result;
use crate::accel::tap::Event;
use crate::accel::{DropoutMask, SampleBounds};
use crate::error::ensure;
use crate::tensor::{Context, ShardMark, Tensor};

/// Consecutive elements that one call of the kernel masks, as `[samples, rows, columns]`.
struct Run {
    mask: DropoutMask,
    shape: [usize; 3],
}

impl Tensor {
    /// Zeroes each element with `probability`, and scales the rest to keep the mean.
    ///
    /// The first dimension is taken for the samples, unless the [`Context`] has laid them end to
    /// end in the second. Which elements go depends on the seed, on
    /// [`Device::start_batch`](crate::Device::start_batch) and on their places in the whole batch,
    /// so it is the same on every device and layout.
    #[track_caller]
    pub fn dropout(&self, probability: f32) -> Result<Self> {
        check_floats("dropout", &[self])?;
        let Some(mask) = self.next_mask("dropout", probability)? else {
            return Ok(self.clone());
        };
        let runs = match Context::current().samples().filter(|samples| self.is_one_row_of(samples))
        {
            Some(samples) => self.runs_of_samples(mask, samples),
            None => vec![self.run_of_batch(mask)],
        };
        let masked = move |x: &Self| {
            let flat = [x.numel()];
            let (dense, out) = (x.detach().contiguous()?.reshape(&flat)?, x.sibling(&flat)?);
            let mut first = 0;
            for Run { mask, shape } in &runs {
                let len = shape.iter().product();
                let [x, out] =
                    [&dense, &out].map(|tensor| tensor.narrow(0, first, len)?.reshape(shape));
                dense.kernels().dropout(*mask, x?.view(), out?.view())?;
                first += len;
            }
            out.reshape(x.shape())
        };
        Ok(masked(self)?
            .cut_like(self)
            .with_gradient("dropout", &[self], move |dy, inputs| inputs.add(0, || masked(&dy))))
    }

    fn run_of_batch(&self, mut mask: DropoutMask) -> Run {
        let (&samples, sample) = self.shape().split_first().unwrap_or((&1, &[]));
        let cut = self.piece().filter(|piece| piece.dim > 0);
        let (outer, row) = sample.split_at(cut.map_or(0, |piece| piece.dim - 1));
        if let Some(piece) = cut {
            let inner: usize = row[1..].iter().product();
            (mask.first_column, mask.row_pitch) =
                ((piece.start() * inner) as u32, (piece.total() * inner) as u32);
        }
        Run { mask, shape: [samples, outer.iter().product(), row.iter().product()] }
    }

    /// Whether it is `[1, tokens, …]`, or a piece of that.
    fn is_one_row_of(&self, samples: &SampleBounds) -> bool {
        let &[1, held, ..] = self.shape() else { return false };
        self.piece_along(1).map_or(held, ShardMark::total) == samples.tokens()
    }

    /// A run for each sample that it holds tokens of, with the mask of that row in a padded batch.
    fn runs_of_samples(&self, mask: DropoutMask, samples: &SampleBounds) -> Vec<Run> {
        let Run { mask, shape: [_, rows, columns] } = self.run_of_batch(mask);
        let first_held = self.piece_along(1).map_or(0, ShardMark::start);
        let (held, token_len) = (self.shape()[1], self.shape()[2..].iter().product::<usize>());
        let mut runs = Vec::new();
        for (index, tokens) in samples.ranges().enumerate() {
            let (first, end) = (tokens.start.max(first_held), tokens.end.min(first_held + held));
            if first >= end {
                continue;
            }
            let mask =
                DropoutMask { first_sample: mask.first_sample.wrapping_add(index as u32), ..mask };
            runs.push(if self.piece().is_some_and(|piece| piece.dim > 1) {
                Run { mask, shape: [1, rows / held * (end - first), columns] }
            } else {
                let first_column = ((first - tokens.start) * token_len) as u32;
                Run {
                    mask: DropoutMask { first_column, ..mask },
                    shape: [1, 1, (end - first) * token_len],
                }
            });
        }
        runs
    }

    /// A new mask for this tensor's samples, or `None` if nothing is to be dropped.
    #[track_caller]
    pub(super) fn next_mask(
        &self,
        operation: &'static str,
        probability: f32,
    ) -> Result<Option<DropoutMask>> {
        let allowed = (0.0..=1.0).contains(&probability);
        ensure!(allowed, operation, "the probability {probability} is not from 0 to 1");
        let location = std::panic::Location::caller();
        Ok((probability > 0.0 && Context::uses_dropout()).then(|| {
            self.device.note(Event::Drawn(location));
            let (key, first_sample) = self.device.next_dropout();
            let first_sample = first_sample + self.piece_along(0).map_or(0, |piece| piece.start());
            DropoutMask {
                key,
                threshold: (f64::from(probability) * 2f64.powi(32)) as u32,
                scale: if probability < 1.0 { (1.0 - probability).recip() } else { 0.0 },
                first_sample: first_sample as u32,
                first_column: 0,
                row_pitch: 0,
            }
        }))
    }
}
