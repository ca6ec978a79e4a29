//! Losses.

mod chunked_logits;
mod chunks;
mod fused;

pub(crate) use fused::OutputWeight;

use super::{check_devices, check_floats};
use crate::accel::{Binary, DType, Reduction};
use crate::error::ensure;
use crate::tensor::{ShardMark, Tensor};
use crate::{Result, no_grad};

/// A target that adds nothing to a cross-entropy loss, like PyTorch's `ignore_index`.
pub const IGNORED_TARGET: u32 = u32::MAX;

/// The targets of some rows of logits.
#[derive(Clone)]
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

    /// The mean of the squared differences from `target`, which has this shape.
    pub fn mean_squared_error(&self, target: &Self) -> Result<Self> {
        check_floats("mean_squared_error", &[self, target])?;
        let fits = self.shape() == target.shape();
        ensure!(fits, "mean_squared_error", "{self:?} and {target:?} differ in shape");
        self.sub(target)?.square()?.mean()
    }
}
