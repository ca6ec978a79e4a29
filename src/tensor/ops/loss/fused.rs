//! The output layer and the cross-entropy as one operation, on chunks of rows.

use super::chunked_logits::{ChunkedLogits, LossGradients};
use super::chunks::Chunks;
use super::{IGNORED_TARGET, Targets};
use crate::error::ensure;
use crate::tensor::ops::check_floats;
use crate::tensor::ops::replaced_rows::{ColumnTerm, ReplacedRows};
use crate::tensor::ops::unary::check_soft_cap;
use crate::tensor::{Tensor, Weight, is_grad_enabled};
use crate::{DType, Result, no_grad};

const SUM: &str = "linear_cross_entropy_sum";
const EACH: &str = "linear_cross_entropy_each";

impl Tensor {
    /// The sum of the cross-entropies of `self.linear(weight, None)`, computed in chunks of rows so
    /// that the logits never exist whole. Rows with an [`IGNORED_TARGET`] get no logits at all.
    pub fn linear_cross_entropy_sum(&self, weight: &Self, targets: &Self) -> Result<Self> {
        let weight = &Weight::Dense(weight.clone());
        OutputWeight { weight, replaced: None, soft_cap: None }.cross_entropy_sum(self, targets)
    }

    /// Like [`linear_cross_entropy_sum`](Self::linear_cross_entropy_sum), but each row's loss,
    /// shaped like `targets`. It is 0 for an [`IGNORED_TARGET`].
    ///
    /// If `weight` needs a gradient, backward computes the logits a second time.
    pub fn linear_cross_entropy_each(&self, weight: &Self, targets: &Self) -> Result<Self> {
        let weight = &Weight::Dense(weight.clone());
        OutputWeight { weight, replaced: None, soft_cap: None }.cross_entropy_each(self, targets)
    }

    /// The [rows](Self::gather_rows) `taken`, in `shape`. No row is taken twice, and `places` has
    /// each one's place in the result, or an index past the last.
    fn regrouped_rows(&self, taken: &[u32], places: Vec<u32>, shape: &[usize]) -> Result<Self> {
        let (input_shape, width) = (self.shape().to_vec(), self.as_rows()?.shape()[1]);
        let rows = [taken.len(), width];
        let out = self.gather_rows(taken)?.reshape(shape)?;
        Ok(out.with_gradient("rows_with_targets", &[self], move |dy, inputs| {
            inputs.add(0, || dy.reshape(&rows)?.gather_rows(&places)?.reshape(&input_shape))
        }))
    }
}

/// An output layer's weight, with any rows that are used in place of its own.
#[derive(Clone, Copy)]
pub(crate) struct OutputWeight<'a> {
    pub weight: &'a Weight,
    pub replaced: Option<&'a ReplacedRows>,
    /// The logits pass through [`Tensor::soft_cap`] with this cap.
    pub soft_cap: Option<f32>,
}

impl OutputWeight<'_> {
    /// See [`Tensor::linear_cross_entropy_sum`].
    pub fn cross_entropy_sum(self, x: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.check_fits(SUM, x)?;
        match CountedRows::of(x, targets) {
            Some(counted) => self.operands(SUM, &counted.input(x)?, &counted.targets(x)?)?.sum(),
            None => self.operands(SUM, x, targets)?.sum(),
        }
    }

    /// See [`Tensor::linear_cross_entropy_each`].
    pub fn cross_entropy_each(self, x: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.check_fits(EACH, x)?;
        let Some(counted) = CountedRows::of(x, targets) else {
            return self.operands(EACH, x, targets)?.each()?.reshape(targets.shape());
        };
        let losses = self.operands(EACH, &counted.input(x)?, &counted.targets(x)?)?.each()?;
        losses.unsqueeze(1)?.regrouped_rows(&counted.places, counted.rows, targets.shape())
    }

    fn check_fits(self, name: &'static str, x: &Tensor) -> Result<()> {
        let weight = self.weight.stored();
        match self.weight {
            Weight::Dense(weight) => check_floats(name, &[x, weight])?,
            Weight::Blocks(_) => check_floats(name, &[x])?,
        }
        let fits = self.weight.width().is_some_and(|width| x.shape().last() == Some(&width));
        ensure!(fits, name, "the input {x:?} does not end in the width of {weight:?}");
        let whole_rows = weight.piece_along(1).is_none();
        ensure!(whole_rows, name, "the output layer is row-wise; make it column-wise");
        self.soft_cap.map_or(Ok(()), |cap| check_soft_cap(name, cap))
    }

    fn operands(self, name: &'static str, x: &Tensor, targets: &Tensor) -> Result<Operands> {
        let chunks = Chunks::new(targets.numel(), x.dtype, self.weight.stored());
        self.operands_in(chunks, name, x, targets)
    }

    fn operands_in(
        self,
        chunks: Chunks,
        name: &'static str,
        x: &Tensor,
        targets: &Tensor,
    ) -> Result<Operands> {
        let targets = Targets::new(name, targets, x, (self.weight.stored(), 0))?;
        Ok(Operands {
            targets: targets.past_padding(chunks.padding)?,
            term: self.replaced.map(|rows| rows.logit_changes(x, self.weight)).transpose()?,
            x: x.clone(),
            weight: self.weight.clone(),
            soft_cap: self.soft_cap,
            chunks,
        })
    }
}

/// The rows whose targets count.
struct CountedRows {
    rows: Vec<u32>,
    targets: Vec<u32>,
    /// Each row's place among them. An ignored row's is in no table, so it gathers zeros.
    places: Vec<u32>,
}

impl CountedRows {
    /// `None` if all rows are to be used: a graph runs again on other targets, and operands that do
    /// not fit are the loss's to refuse.
    fn of(x: &Tensor, targets: &Tensor) -> Option<Self> {
        let fits = x.shape().split_last().is_some_and(|(_, leading)| leading == targets.shape())
            && x.device == targets.device;
        let ids =
            targets.targets_on_host().filter(|_| fits && !x.device.is_recorded_for_replay())?;
        let mut counted = Self { rows: Vec::new(), targets: Vec::new(), places: Vec::new() };
        for (row, &id) in (0..).zip(ids) {
            if id == IGNORED_TARGET {
                counted.places.push(u32::MAX);
            } else {
                counted.places.push(counted.rows.len() as u32);
                counted.rows.push(row);
                counted.targets.push(id);
            }
        }
        Some(counted)
    }

    fn input(&self, x: &Tensor) -> Result<Tensor> {
        let shape = [self.rows.len(), x.shape()[x.ndim() - 1]];
        x.regrouped_rows(&self.rows, self.places.clone(), &shape)
    }

    fn targets(&self, x: &Tensor) -> Result<Tensor> {
        Tensor::from_ids(&x.device, &self.targets, &[self.targets.len()])
    }
}

/// The loss's checked operands, with their gradients' edges.
struct Operands {
    x: Tensor,
    weight: Weight,
    term: Option<ColumnTerm>,
    soft_cap: Option<f32>,
    targets: Targets,
    chunks: Chunks,
}

impl Operands {
    /// In the order of [`LossGradients`].
    fn inputs(&self) -> Vec<&Tensor> {
        let term = self.term.as_ref().map(|term| &term.values);
        [&self.x, self.weight.stored()].into_iter().chain(term).collect()
    }

    fn logits(&self) -> Result<ChunkedLogits> {
        let Self { x, weight, term, soft_cap, targets, chunks } = self;
        ChunkedLogits::new(x, weight, term.clone(), *soft_cap, targets.clone(), *chunks)
    }

    /// Each row's loss, and the gradients of their sum. Those are taken while a chunk's logits
    /// exist, rather than paying for a second product in backward.
    fn losses_with_gradients(&self) -> Result<(Tensor, LossGradients)> {
        let (logits, inputs) = (self.logits()?, self.inputs());
        let is_wanted =
            |index| inputs.get(index).is_some_and(|input: &&Tensor| needs_gradient(input));
        let gradients = logits.new_gradients(is_wanted)?;
        Ok((no_grad(|| logits.losses(&gradients, None))?, gradients))
    }

    fn sum(self) -> Result<Tensor> {
        let (losses, gradients) = self.losses_with_gradients()?;
        Ok(losses.sum()?.with_gradient(SUM, &self.inputs(), move |dy, inputs| {
            gradients.scale(&dy)?;
            gradients.add_to(inputs)
        }))
    }

    /// A vector of the rows' losses.
    fn each(self) -> Result<Tensor> {
        if needs_gradient(self.weight.stored()) {
            return self.each_with_second_product();
        }
        // Each row of the other gradients comes from one loss, so it can be scaled afterwards.
        let (losses, gradients) = self.losses_with_gradients()?;
        Ok(losses.with_gradient(EACH, &self.inputs(), move |dy, inputs| {
            gradients.scale(&dy.unsqueeze(1)?)?;
            gradients.add_to(inputs)
        }))
    }

    /// The weight's gradient sums over the rows, so it must wait for the rows' own gradients.
    fn each_with_second_product(self) -> Result<Tensor> {
        let (logits, rows) = (self.logits()?, self.targets.ids.numel());
        let log_sum_exp = Tensor::uninitialized(&self.x.device, DType::F32, &[rows])?;
        let losses = no_grad(|| logits.losses(&LossGradients::default(), Some(&log_sum_exp)))?;
        let (x, weight, log_sum_exp) =
            (self.x.save(), self.weight.stored().save(), log_sum_exp.save());
        let term = self.term.as_ref().map(ColumnTerm::detach);
        let (soft_cap, targets, chunks) = (self.soft_cap, self.targets.clone(), self.chunks);
        Ok(losses.with_gradient(EACH, &self.inputs(), move |dy, inputs| {
            let (x, weight) = (x.get()?, Weight::Dense(weight.get()?));
            let logits = ChunkedLogits::new(&x, &weight, term, soft_cap, targets, chunks)?;
            let gradients = logits.new_gradients(|index| inputs.wants(index))?;
            logits.write_weighted_gradients(&gradients, &log_sum_exp.get()?, &dy)?;
            gradients.add_to(inputs)
        }))
    }
}

fn needs_gradient(input: &Tensor) -> bool {
    is_grad_enabled() && input.requires_grad()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accel::{Cpu, Device};
    use crate::nn::{Init, Param};

    /// The value of `loss`, and the gradients that it gives `params`.
    fn results(params: &[Param], loss: Tensor) -> Result<Vec<f32>> {
        params.iter().for_each(Param::zero_grad);
        loss.scale(0.3)?.backward()?;
        let mut results = loss.to_vec()?;
        for param in params.iter().filter(|param| param.is_trainable()) {
            results.extend(param.local_grad()?.unwrap().to_vec()?);
        }
        Ok(results)
    }

    #[test]
    fn any_chunks_padding_and_cap_give_the_unfused_loss_and_gradients() -> Result<()> {
        let device = Device::new(Cpu::with_threads(1)?);
        let ids = [3, 0, IGNORED_TARGET, IGNORED_TARGET, 6, 6, 1, IGNORED_TARGET, 2, 5];
        let targets = Tensor::from_ids(&device, &ids, &[2, 5])?;
        let factors = Tensor::randn(&device, 1, &[10])?;
        for case in 0..8 {
            let [weight_trains, replaces, is_capped] = [1, 2, 4].map(|bit| case & bit > 0);
            let soft_cap = is_capped.then_some(1.5);
            let shapes = [&[2, 5, 4][..], &[7, 4], &[3, 4]];
            let params = shapes.map(|shape| Param::new(&device, shape, Init::Normal(1.0)));
            params[1].set_trainable(weight_trains);
            params[2].set_trainable(replaces);
            let [x, weight, rows] = [params[0].value()?, params[1].value()?, params[2].value()?];
            let replaced = ReplacedRows { ids: [5, 6, 0].into(), values: rows.clone() };
            let replaced = replaces.then_some(&replaced);
            let dense = Weight::Dense(weight.clone());
            let output = OutputWeight { weight: &dense, replaced, soft_cap };
            let unfused = || {
                let pieces =
                    [rows.narrow(0, 2, 1)?, weight.narrow(0, 1, 4)?, rows.narrow(0, 0, 2)?];
                let whole = if replaces { Tensor::cat(&pieces, 0)? } else { weight.clone() };
                let logits = x.linear(&whole, None)?;
                let logits = soft_cap.map_or(Ok(logits.clone()), |cap| logits.soft_cap(cap))?;
                logits.cross_entropy_each(&targets)?.reshape(&[10])
            };
            let mut expected = results(&params, unfused()?.sum()?)?;
            expected.extend(results(&params, unfused()?.mul(&factors)?.sum()?)?);
            for (most_rows, padding) in [(1, 0), (2, 1), (3, 0), (4, 9), (9, 0), (10, 1), (11, 0)] {
                let chunks = Chunks { most_rows, are_even: most_rows < 4, padding };
                let operands = || output.operands_in(chunks, SUM, &x, &targets);
                let mut found = results(&params, operands()?.sum()?)?;
                found.extend(results(&params, operands()?.each()?.mul(&factors)?.sum()?)?);
                assert_eq!(found.len(), expected.len());
                for (found, expected) in found.iter().zip(&expected) {
                    assert!(
                        (found - expected).abs() < 1e-5,
                        "case {case}, {most_rows} rows: {found}, not {expected}"
                    );
                }
            }
        }
        Ok(())
    }
}
