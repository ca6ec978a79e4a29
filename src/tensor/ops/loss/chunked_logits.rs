//! An output layer's logits, made and differentiated one chunk of rows at a time.

use std::ops::Range;

use super::Targets;
use super::chunks::Chunks;
use crate::Result;
use crate::accel::{Binary, DType, Unary};
use crate::tensor::ops::replaced_rows::ColumnTerm;
use crate::tensor::{Dims, Gradients, Tensor, Weight};

pub(super) struct ChunkedLogits {
    /// The input, as a matrix.
    x: Tensor,
    input_shape: Dims,
    /// With the rows of zeros that `chunks` asks for.
    padded_weight: Weight,
    term: Option<ColumnTerm>,
    soft_cap: Option<f32>,
    targets: Targets,
    chunks: Chunks,
}

/// The logits of some rows, which their gradients then overwrite.
struct Chunk {
    logits: Tensor,
    /// The soft cap's derivative at each logit, if there is a cap and gradients are wanted.
    cap_slopes: Option<Tensor>,
}

/// The gradients that are wanted, in the order of the operation's inputs.
#[derive(Default)]
pub(super) struct LossGradients {
    input: Option<Tensor>,
    padded_weight: Option<Tensor>,
    term: Option<Tensor>,
    /// The weight's rows before its padding.
    classes: usize,
}

impl ChunkedLogits {
    pub fn new(
        x: &Tensor,
        weight: &Weight,
        term: Option<ColumnTerm>,
        soft_cap: Option<f32>,
        targets: Targets,
        chunks: Chunks,
    ) -> Result<Self> {
        let padded_weight = match chunks.padding {
            0 => weight.clone(),
            // Blocks whose bytes are zeros hold zeros.
            padding => weight.with_stored(with_zero_rows(weight.stored(), padding)?),
        };
        let input_shape = x.shape().into();
        Ok(Self { x: x.as_rows()?, input_shape, padded_weight, term, soft_cap, targets, chunks })
    }

    /// Room for the gradient of each input whose index `is_wanted`.
    pub fn new_gradients(&self, is_wanted: impl Fn(usize) -> bool) -> Result<LossGradients> {
        let room = |index: usize, dtype: DType, shape: &[usize]| {
            is_wanted(index)
                .then(|| Tensor::uninitialized(&self.x.device, dtype, shape))
                .transpose()
        };
        let term = self.term.as_ref().filter(|_| is_wanted(2));
        Ok(LossGradients {
            input: room(0, self.x.dtype, &self.input_shape)?,
            padded_weight: room(1, DType::F32, self.padded_weight.stored().shape())?,
            term: term.map(ColumnTerm::zero_gradient).transpose()?,
            classes: self.classes(),
        })
    }

    /// Each row's loss. It also writes the `gradients` of their sum, and each row's `log_sum_exp`.
    pub fn losses(
        &self,
        gradients: &LossGradients,
        log_sum_exp: Option<&Tensor>,
    ) -> Result<Tensor> {
        let losses = Tensor::uninitialized(&self.x.device, DType::F32, &self.x.shape()[..1])?;
        for rows in self.chunks.cut(self.x.shape()[0]) {
            let targets = self.targets.rows(rows.start, rows.len())?;
            let chunk = self.of_rows(&rows, gradients)?;
            let (chunk_losses, chunk_log_sum_exp) = targets.losses(&chunk.logits)?;
            part(&losses, &rows)?.write_from(&chunk_losses)?;
            if let Some(log_sum_exp) = log_sum_exp {
                part(log_sum_exp, &rows)?.write_from(&chunk_log_sum_exp)?;
            }
            if !gradients.is_empty() {
                targets.differentiate(&chunk.logits, &chunk_log_sum_exp, &targets.counted)?;
                self.pass_back(chunk, &rows, gradients)?;
            }
        }
        Ok(losses)
    }

    /// Writes the `gradients` of the sum of each row's loss times its weight.
    pub fn write_weighted_gradients(
        &self,
        gradients: &LossGradients,
        log_sum_exp: &Tensor,
        weights: &Tensor,
    ) -> Result<()> {
        let weights = weights.combined("loss", Binary::Mask, &self.targets.counted)?;
        for rows in self.chunks.cut(self.x.shape()[0]) {
            let targets = self.targets.rows(rows.start, rows.len())?;
            let chunk = self.of_rows(&rows, gradients)?;
            let (log_sum_exp, weights) = (part(log_sum_exp, &rows)?, part(&weights, &rows)?);
            targets.differentiate(&chunk.logits, &log_sum_exp, &weights)?;
            self.pass_back(chunk, &rows, gradients)?;
        }
        Ok(())
    }

    fn classes(&self) -> usize {
        self.padded_weight.stored().shape()[0] - self.chunks.padding
    }

    fn of_rows(&self, rows: &Range<usize>, gradients: &LossGradients) -> Result<Chunk> {
        let logits = self.padded_weight.linear(&part(&self.x, rows)?, None)?;
        if let Some(term) = &self.term {
            term.columns.add(&part(&term.values.as_rows()?, rows)?, &logits)?;
        }
        let cap_slopes = match self.soft_cap {
            Some(cap) => soft_cap_in_place(&logits, cap, !gradients.is_empty())?,
            None => None,
        };
        // After the cap, which would make −∞ finite.
        if self.chunks.padding > 0 {
            let padding = logits.narrow(1, self.classes(), self.chunks.padding)?;
            padding.write_constant(f32::NEG_INFINITY)?;
        }
        Ok(Chunk { logits, cap_slopes })
    }

    /// Takes the gradient of the logits of `rows` on to the operands.
    fn pass_back(
        &self,
        chunk: Chunk,
        rows: &Range<usize>,
        gradients: &LossGradients,
    ) -> Result<()> {
        let dlogits = &chunk.logits;
        if let Some(slopes) = chunk.cap_slopes {
            dlogits.update(Binary::Mul, &slopes)?;
        }
        if let Some(dx) = &gradients.input {
            self.padded_weight.write_product(dlogits, &part(&dx.as_rows()?, rows)?)?;
        }
        if let Some(dweight) = &gradients.padded_weight {
            dweight.write_product(
                &dlogits.transpose(0, 1)?,
                &part(&self.x, rows)?,
                rows.start > 0,
            )?;
        }
        if let Some((dterm, term)) = gradients.term.as_ref().zip(self.term.as_ref()) {
            term.columns.copy(dlogits, &part(&dterm.as_rows()?, rows)?)?;
        }
        Ok(())
    }
}

impl LossGradients {
    fn is_empty(&self) -> bool {
        self.input.is_none() && self.padded_weight.is_none() && self.term.is_none()
    }

    fn unpadded(&self) -> Result<[Option<Tensor>; 3]> {
        let weight = self.padded_weight.as_ref().map(|padded| padded.narrow(0, 0, self.classes));
        Ok([self.input.clone(), weight.transpose()?, self.term.clone()])
    }

    /// Multiplies each gradient, as a matrix, by `factors`.
    pub fn scale(&self, factors: &Tensor) -> Result<()> {
        for gradient in self.unpadded()?.iter().flatten() {
            gradient.as_rows()?.update(Binary::Mul, factors)?;
        }
        Ok(())
    }

    pub fn add_to(self, inputs: &mut Gradients) -> Result<()> {
        let gradients = self.unpadded()?;
        // A gradient that nothing else refers to can be added to in place.
        drop(self);
        for (index, gradient) in gradients.into_iter().enumerate() {
            if let Some(gradient) = gradient {
                inputs.add(index, || Ok(gradient))?;
            }
        }
        Ok(())
    }
}

fn part(tensor: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    tensor.narrow(0, rows.start, rows.len())
}

/// Overwrites `logits` with their [`Tensor::soft_cap`], and returns its slopes if they are wanted.
fn soft_cap_in_place(logits: &Tensor, cap: f32, wants_slopes: bool) -> Result<Option<Tensor>> {
    let apply = |op: Unary| logits.kernels().unary(op, logits.view(), logits.view());
    apply(Unary::Affine { scale: cap.recip(), shift: 0.0 })?;
    let slopes = wants_slopes.then(|| logits.sibling(logits.shape())).transpose()?;
    if let Some(slopes) = &slopes {
        let ones = Tensor::full(&logits.device, 1.0, &[])?.broadcast_to(logits.shape())?;
        logits.kernels().unary_backward(Unary::Tanh, logits.view(), ones.view(), slopes.view())?;
    }
    apply(Unary::Tanh)?;
    apply(Unary::Affine { scale: cap, shift: 0.0 })?;
    Ok(slopes)
}

/// `matrix` with `count` more rows of zeros, and no gradient.
fn with_zero_rows(matrix: &Tensor, count: usize) -> Result<Tensor> {
    let (rows, width) = (matrix.shape()[0], matrix.shape()[1]);
    let padded = matrix.sibling(&[rows + count, width])?;
    padded.narrow(0, 0, rows)?.write_from(matrix)?;
    padded.narrow(0, rows, count)?.write_constant(0.0)?;
    Ok(padded)
}
