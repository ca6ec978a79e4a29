//! Dropout, keyed by each element's global position.

use super::check_floats;
use crate::Result;
use crate::accel::DropoutMask;
use crate::accel::tap::Event;
use crate::error::ensure;
use crate::tensor::Tensor;

impl Tensor {
    /// Zeroes each element with `probability`, and scales the rest to keep the mean.
    ///
    /// The first dimension is taken for the samples. Which elements go depends on the seed, on
    /// [`Device::start_batch`](crate::Device::start_batch) and on their places in the whole batch,
    /// so it is the same on every device and layout.
    #[track_caller]
    pub fn dropout(&self, probability: f32) -> Result<Self> {
        check_floats("dropout", &[self])?;
        let Some(mut mask) = self.next_mask("dropout", probability)? else {
            return Ok(self.clone());
        };
        let (&samples, sample) = self.shape().split_first().unwrap_or((&1, &[]));
        let cut = self.piece().filter(|piece| piece.dim > 0);
        let (outer, row) = sample.split_at(cut.map_or(0, |piece| piece.dim - 1));
        if let Some(piece) = cut {
            let inner: usize = row[1..].iter().product();
            (mask.first_column, mask.row_pitch) =
                ((piece.start() * inner) as u32, (piece.total() * inner) as u32);
        }
        let shape = [samples, outer.iter().product(), row.iter().product()];
        let masked = move |x: &Self| {
            let (dense, out) = (x.detach().contiguous()?.reshape(&shape)?, x.sibling(&shape)?);
            x.kernels().dropout(mask, dense.view(), out.view())?;
            out.reshape(x.shape())
        };
        Ok(masked(self)?
            .cut_like(self)
            .with_gradient("dropout", &[self], move |dy, inputs| inputs.add(0, || masked(&dy))))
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
        Ok((probability > 0.0).then(|| {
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
