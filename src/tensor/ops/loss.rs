//! Losses.

mod chunks;

use chunks::Chunks;

use super::{check_devices, check_floats};
use crate::accel::{Binary, DType, Reduction};
use crate::error::ensure;
use crate::tensor::{ShardMark, Tensor, is_grad_enabled};
use crate::{Result, no_grad};

/// A target that adds nothing to a cross-entropy loss, like PyTorch's `ignore_index`.
pub const IGNORED_TARGET: u32 = u32::MAX;

const FUSED: &str = "linear_cross_entropy_sum";

/// The targets of some rows of logits.
struct Targets {
    ids: Tensor,
    /// 1 for each row that counts, and 0 for one that is ignored.
    counted: Tensor,
    /// Which of the classes the logits have, if not all.
    classes: Option<ShardMark>,
}

impl Targets {
    /// The classes are dimension `dim` of `holder`.
    fn new(
        name: &'static str,
        ids: &Tensor,
        input: &Tensor,
        (holder, dim): (&Tensor, usize),
    ) -> Result<Self> {
        check_devices(name, &[ids, input])?;
        let fits = input.shape().split_last().is_some_and(|(_, leading)| leading == ids.shape());
        ensure!(fits, name, "the targets {ids:?} are not one for each row of {input:?}");
        let classes = holder.piece_along(dim).cloned();
        ids.check_ids(name, classes.as_ref().map_or(holder.shape()[dim], ShardMark::total), true)?;
        let ids = ids.contiguous()?.reshape(&[ids.numel()])?;
        let counted = ids.less(&Tensor::full(ids.device(), IGNORED_TARGET as f32, &[])?)?;
        Ok(Self { ids, counted, classes })
    }

    fn rows(&self, first: usize, len: usize) -> Result<Self> {
        Ok(Self {
            ids: self.ids.narrow(0, first, len)?,
            counted: self.counted.narrow(0, first, len)?,
            classes: self.classes.clone(),
        })
    }

    /// For logits with `padding` more classes. A target of a later piece must not name one of those.
    fn past_padding(self, padding: usize) -> Result<Self> {
        let Some(piece) = self.classes.as_ref().filter(|_| padding > 0) else { return Ok(self) };
        let end = (piece.start() + piece.sizes[piece.index]) as f32;
        let ids = self.ids.to_dtype(DType::F32)?.clamp(0.0, end)?;
        let shifts = ids.equal(&Tensor::full(ids.device(), end, &[])?)?.scale(padding as f32)?;
        Ok(Self { ids: ids.add(&shifts)?.to_dtype(DType::U32)?, ..self })
    }

    fn first_class(&self) -> u32 {
        self.classes.as_ref().map_or(0, ShardMark::start) as u32
    }

    /// Each row's loss, and its log-sum-exp.
    fn losses(&self, logits: &Tensor) -> Result<(Tensor, Tensor)> {
        let rows = self.ids.numel();
        let statistics = Tensor::uninitialized(logits.device(), DType::F32, &[3, rows])?;
        let (kernels, first) = (logits.kernels(), self.first_class());
        kernels.cross_entropy_statistics(
            logits.view(),
            self.ids.view(),
            first,
            statistics.view(),
        )?;
        let row = |of: &Tensor, index: usize| of.narrow(0, index, 1)?.squeeze(0);
        let (mut largest, mut sums) = (row(&statistics, 0)?, statistics.narrow(0, 1, 2)?);
        if let Some(ShardMark { peers, .. }) = &self.classes {
            let overall = peers.reduce(largest.clone(), Reduction::Max)?;
            row(&sums, 0)?.update(Binary::Mul, &largest.sub(&overall)?.exp()?)?;
            (largest, sums) = (overall, peers.reduce(sums, Reduction::Sum)?);
        }
        let log_total = row(&sums, 0)?.log()?;
        let losses = largest.sub(&row(&sums, 1)?)?.add(&log_total)?;
        Ok((losses.combined("loss", Binary::Mask, &self.counted)?, largest.add(&log_total)?))
    }

    /// Overwrites `logits` with the gradient of the sum of each row's loss times its weight.
    fn differentiate(&self, logits: &Tensor, log_sum_exp: &Tensor, weights: &Tensor) -> Result<()> {
        let (ids, kernels) = (self.ids.view(), logits.kernels());
        kernels.cross_entropy_gradient(
            logits.view(),
            ids,
            self.first_class(),
            log_sum_exp.view(),
            weights.view(),
        )
    }
}

impl Tensor {
    /// The mean cross-entropy of these logits, whose last dimension is the classes.
    ///
    /// `targets` has one id for each row. Those that are [`IGNORED_TARGET`] count neither in the
    /// sum nor in the divisor, and if all are, the loss is 0.
    pub fn cross_entropy(&self, targets: &Self) -> Result<Self> {
        self.cross_entropy_each(targets)?.mean_over_targets(targets)
    }

    /// Its sum divided by the count of `targets` that are not ignored, or by 1 if none.
    pub(crate) fn mean_over_targets(&self, targets: &Self) -> Result<Self> {
        let ignored = Self::full(&self.device, IGNORED_TARGET as f32, &[])?;
        self.sum()?.div(&targets.less(&ignored)?.sum()?.clamp(1.0, f32::INFINITY)?)
    }

    /// The cross-entropy of each row, shaped like `targets`. It is 0 for an [`IGNORED_TARGET`].
    pub fn cross_entropy_each(&self, targets: &Self) -> Result<Self> {
        const NAME: &str = "cross_entropy";
        check_floats(NAME, &[self])?;
        let logits = self.as_dense_rows()?;
        let rows = Targets::new(NAME, targets, self, (self, self.ndim().saturating_sub(1)))?;
        let (losses, log_sum_exp) = no_grad(|| rows.losses(&logits))?;
        let (shape, logits, log_sum_exp) =
            (self.shape().to_vec(), logits.save(), log_sum_exp.save());
        Ok(losses.reshape(targets.shape())?.with_gradient(NAME, &[self], move |dy, inputs| {
            inputs.add(0, move || {
                let weights =
                    dy.reshape(&[dy.numel()])?.combined(NAME, Binary::Mask, &rows.counted)?;
                let gradient = logits.get()?;
                drop(logits);
                let gradient = gradient.into_exclusive()?;
                rows.differentiate(&gradient, &log_sum_exp.get()?, &weights)?;
                gradient.reshape(&shape)
            })
        }))
    }

    /// The sum of the cross-entropies of `self.linear(weight, None)`, computed in chunks of rows so
    /// that the logits never exist whole. Rows with an [`IGNORED_TARGET`] get no logits at all.
    pub fn linear_cross_entropy_sum(&self, weight: &Self, targets: &Self) -> Result<Self> {
        check_floats(FUSED, &[self, weight])?;
        let fits = weight.ndim() == 2 && self.shape().last() == weight.shape().last();
        ensure!(fits, FUSED, "the input {self:?} does not end in the width of {weight:?}");
        let whole_rows = weight.piece_along(1).is_none();
        ensure!(whole_rows, FUSED, "the output layer is row-wise; make it column-wise");
        let kept = self.rows_with_targets(targets)?;
        let [x, targets] = kept.as_ref().map_or([self, targets], <[Self; 2]>::each_ref);
        x.chunked_cross_entropy(weight, targets, Chunks::new(targets.numel(), x.dtype, weight))
    }

    /// The rows whose targets count, and those targets. `None` if all rows are to be used: a graph
    /// runs again on other targets, and operands that do not fit are the loss's to refuse.
    fn rows_with_targets(&self, targets: &Self) -> Result<Option<[Self; 2]>> {
        let fits = self.shape().split_last().is_some_and(|(_, leading)| leading == targets.shape())
            && self.dtype.is_float()
            && self.device == targets.device;
        let ids =
            targets.targets_on_host().filter(|_| fits && !self.device.is_recorded_for_replay());
        let Some(ids) = ids else { return Ok(None) };
        // An ignored row's place is in no table, so gathering by places gives it a gradient of 0.
        let (mut rows, mut counted, mut places) = (Vec::new(), Vec::new(), Vec::new());
        for (row, &id) in (0..).zip(ids) {
            places.push(if id == IGNORED_TARGET { u32::MAX } else { rows.len() as u32 });
            if id != IGNORED_TARGET {
                rows.push(row);
                counted.push(id);
            }
        }
        let shape = self.shape().to_vec();
        let kept = self.gather_rows(&rows)?.with_gradient(
            "rows_with_targets",
            &[self],
            move |dy, inputs| inputs.add(0, || dy.gather_rows(&places)?.reshape(&shape)),
        );
        Ok(Some([kept, Self::from_ids(&self.device, &counted, &[counted.len()])?]))
    }

    /// This matrix with `count` more rows of zeros, and no gradient.
    fn with_zero_rows(&self, count: usize) -> Result<Self> {
        let (rows, width) = (self.shape()[0], self.shape()[1]);
        let padded = self.sibling(&[rows + count, width])?;
        padded.narrow(0, 0, rows)?.write_from(self)?;
        padded.narrow(0, rows, count)?.write_constant(0.0)?;
        Ok(padded)
    }

    fn chunked_cross_entropy(&self, weight: &Self, targets: &Self, chunks: Chunks) -> Result<Self> {
        let (classes, padding) = (weight.shape()[0], chunks.padding);
        let targets = Targets::new(FUSED, targets, self, (weight, 0))?.past_padding(padding)?;
        let padded = if padding > 0 { &weight.with_zero_rows(padding)? } else { weight };

        // Each chunk's gradients are taken now, while its logits exist, rather than paying for a
        // second product in backward. Backward only scales them.
        let gradient_of = |x: &Self, dtype: DType, shape: &[usize]| {
            let wanted = is_grad_enabled() && x.requires_grad();
            wanted.then(|| Self::uninitialized(&x.device, dtype, shape)).transpose()
        };
        let dx = gradient_of(self, self.dtype, self.shape())?;
        let dweight = gradient_of(weight, DType::F32, padded.shape())?;
        let x = self.as_rows()?;
        let total = no_grad(|| {
            let losses = Self::uninitialized(&self.device, DType::F32, &x.shape()[..1])?;
            for rows in chunks.cut(x.shape()[0]) {
                let (first, len) = (rows.start, rows.len());
                let (x, targets) = (x.narrow(0, first, len)?, targets.rows(first, len)?);
                let logits = x.linear(padded, None)?;
                if padding > 0 {
                    logits.narrow(1, classes, padding)?.write_constant(f32::NEG_INFINITY)?;
                }
                let (local_losses, log_sum_exp) = targets.losses(&logits)?;
                losses.narrow(0, first, len)?.write_from(&local_losses)?;
                if dx.is_some() || dweight.is_some() {
                    targets.differentiate(&logits, &log_sum_exp, &targets.counted)?;
                }
                if let Some(dx) = &dx {
                    dx.as_rows()?.narrow(0, first, len)?.write_product(&logits, padded, false)?;
                }
                if let Some(dweight) = &dweight {
                    dweight.write_product(&logits.transpose(0, 1)?, &x, first > 0)?;
                }
            }
            losses.sum()
        })?;
        let dweight = dweight.map(|padded| padded.narrow(0, 0, classes)).transpose()?;
        Ok(total.with_gradient(FUSED, &[self, weight], move |dy, inputs| {
            for (input, gradient) in [dx, dweight].into_iter().enumerate() {
                if let Some(gradient) = gradient {
                    gradient.update(Binary::Mul, &dy)?;
                    inputs.add(input, || Ok(gradient))?;
                }
            }
            Ok(())
        }))
    }

    /// The mean of the squared differences from `target`, which has this shape.
    pub fn mean_squared_error(&self, target: &Self) -> Result<Self> {
        check_floats("mean_squared_error", &[self, target])?;
        let fits = self.shape() == target.shape();
        ensure!(fits, "mean_squared_error", "{self:?} and {target:?} differ in shape");
        self.sub(target)?.square()?.mean()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accel::{Cpu, Device};
    use crate::nn::{Init, Param};

    #[test]
    fn any_chunks_and_padding_give_the_unfused_loss_and_gradients() -> Result<()> {
        let device = Device::new(Cpu::with_threads(1)?);
        let params = [&[2, 5, 4][..], &[7, 4]].map(|x| Param::new(&device, x, Init::Normal(1.0)));
        let ids = [3, 0, IGNORED_TARGET, IGNORED_TARGET, 6, 6, 1, IGNORED_TARGET, 2, 5];
        let targets = Tensor::from_ids(&device, &ids, &[2, 5])?;
        let results = |loss: Tensor| -> Result<Vec<f32>> {
            params.iter().for_each(Param::zero_grad);
            loss.scale(0.3)?.backward()?;
            let mut results = loss.to_vec()?;
            for param in &params {
                results.extend(param.local_grad()?.unwrap().to_vec()?);
            }
            Ok(results)
        };
        let (x, weight) = (params[0].value()?, params[1].value()?);
        let expected = results(x.linear(&weight, None)?.cross_entropy_each(&targets)?.sum()?)?;
        for (most_rows, padding) in [(1, 0), (2, 1), (3, 0), (4, 9), (9, 0), (10, 1), (11, 0)] {
            let chunks = Chunks { most_rows, are_even: most_rows < 4, padding };
            let found = results(x.chunked_cross_entropy(&weight, &targets, chunks)?)?;
            assert_eq!(found.len(), expected.len());
            for (found, expected) in found.iter().zip(&expected) {
                assert!((found - expected).abs() < 1e-5, "{most_rows}: {found}, not {expected}");
            }
        }
        Ok(())
    }
}
