//! Matrix products.

use super::check_floats;
use crate::error::ensure;
use crate::tensor::autograd::stop_if_recomputed;
use crate::tensor::layout::broadcast_shapes;
use crate::tensor::{Dims, Gradients, Saved, Tensor};
use crate::{Error, Result, no_grad};

impl Tensor {
    /// Writes or adds `a·b` to this contiguous tensor. All are matrices, or batches of them.
    pub(super) fn write_product(&self, a: &Self, b: &Self, accumulate: bool) -> Result<()> {
        let batched =
            |x: &Self| if x.ndim() == 2 { x.detach().unsqueeze(0) } else { Ok(x.detach()) };
        self.kernels().matmul(
            batched(a)?.view(),
            batched(b)?.view(),
            batched(self)?.target(accumulate),
        )
    }

    fn transposed(&self) -> Result<Self> {
        self.detach().transpose(-2, -1)
    }

    /// The matrix product over the last two dimensions; the others broadcast. A vector on the left
    /// is a row, and on the right a column, and its dimension is not in the result.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        check_floats("matmul", &[self, other])?;
        let mismatch =
            || Error::invalid("matmul", format!("cannot multiply {self:?} by {other:?}"));
        match (self.shape(), other.shape()) {
            ([.., k], [depth]) if k == depth => self.matmul(&other.unsqueeze(1)?)?.squeeze(-1),
            ([.., k], [depth, _]) if k == depth => self.linear(&other.transpose(0, 1)?, None),
            ([k], [.., depth, _]) if k == depth => self.unsqueeze(0)?.matmul(other)?.squeeze(-2),
            ([left @ .., m, k], [right @ .., depth, n]) if k == depth => {
                let batch = broadcast_shapes(left, right).ok_or_else(mismatch)?;
                let flat = |x: &Self, rows: usize, columns: usize| {
                    let spread = x.broadcast_to(&[&batch[..], &[rows, columns]].concat())?;
                    spread.reshape(&[batch.iter().product(), rows, columns])
                };
                let product = flat(self, *m, *k)?.batched_product(&flat(other, *k, *n)?)?;
                product.reshape(&[&batch[..], &[*m, *n]].concat())
            }
            _ => Err(mismatch()),
        }
    }

    fn batched_product(&self, other: &Self) -> Result<Self> {
        let out = self.sibling(&[self.shape()[0], self.shape()[1], other.shape()[2]])?;
        out.write_product(self, other, false)?;
        let (a, b) = (self.save(), other.save());
        Ok(out.with_gradient("matmul", &[self, other], move |dy, inputs| {
            inputs.accumulate(0, |da, add| da.write_product(&dy, &b.get()?.transposed()?, add))?;
            inputs.accumulate(1, |db, add| db.write_product(&a.get()?.transposed()?, &dy, add))
        }))
    }

    /// `self·weightᵀ + bias` over the last dimension, for a `weight` of `[outputs, inputs]`.
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        let operands: Vec<&Self> = [self, weight].into_iter().chain(bias).collect();
        check_floats("linear", &operands)?;
        let outputs = match (self.shape(), weight.shape()) {
            ([.., width], &[outputs, inputs]) if *width == inputs => outputs,
            _ => {
                let problem = format!("the input {self:?} does not end in the width of {weight:?}");
                return Err(Error::invalid("linear", problem));
            }
        };
        let mut shape = Dims::from(self.shape());
        shape[self.ndim() - 1] = outputs;
        let rows = self.as_rows()?;
        let factors = SavedFactors::new(&rows, weight);
        stop_if_recomputed()?;
        let out = self.start_linear_output(&shape, bias)?;
        out.as_rows()?.write_product(&rows, &weight.transposed()?, bias.is_some())?;

        let has_bias = bias.is_some();
        Ok(out.with_gradient("linear", &operands, move |dy, inputs| {
            let dy = dy.as_rows()?;
            factors.backward(&dy, inputs)?;
            if has_bias {
                inputs.add(2, || dy.sum_to(&[outputs]))?;
            }
            Ok(())
        }))
    }

    /// The tensor for the output of a linear layer on this input. It holds `bias`, if there is one.
    pub(super) fn start_linear_output(&self, shape: &[usize], bias: Option<&Self>) -> Result<Self> {
        let piece = self.piece().filter(|piece| piece.dim + 1 < self.ndim()).cloned();
        let out = self.sibling(shape)?.with_piece(piece);
        if let Some(bias) = bias {
            let outputs = &shape[shape.len() - 1..];
            let fits = bias.shape() == outputs;
            ensure!(fits, "linear", "the bias {bias:?} does not fit {} outputs", outputs[0]);
            out.write_from(&no_grad(|| bias.broadcast_to(shape))?)?;
        }
        Ok(out)
    }
}

/// What the gradients of `rows·weightᵀ` need.
struct SavedFactors {
    /// Only the weight's gradient needs them.
    rows: Option<Saved>,
    weight: Saved,
}

impl SavedFactors {
    fn new(rows: &Tensor, weight: &Tensor) -> Self {
        Self { rows: weight.requires_grad().then(|| rows.save()), weight: weight.save() }
    }

    /// For an operation whose first two inputs are the factors. `dy` is a matrix.
    fn backward(self, dy: &Tensor, inputs: &mut Gradients) -> Result<()> {
        let Self { rows, weight } = self;
        inputs.accumulate(0, |dx, add| dx.as_rows()?.write_product(dy, &weight.get()?, add))?;
        let Some(rows) = rows else { return Ok(()) };
        inputs.accumulate(1, |dw, add| dw.write_product(&dy.transposed()?, &rows.get()?, add))
    }
}

/// `input·weightᵀ`, which is yet to be added into another tensor's memory.
///
/// It saves its factors when it is made, so recomputation can stop before that other tensor is.
pub(crate) struct LinearTerm {
    input: Tensor,
    weight: Tensor,
    factors: SavedFactors,
}

impl LinearTerm {
    pub fn new(input: Tensor, weight: Tensor) -> Result<Self> {
        check_floats("linear", &[&input, &weight])?;
        let fits = weight.ndim() == 2 && input.shape().last() == weight.shape().last();
        ensure!(fits, "linear", "the input {input:?} does not end in the width of {weight:?}");
        let factors = SavedFactors::new(&input.as_rows()?, &weight);
        Ok(Self { input, weight, factors })
    }

    /// The sum, in the memory of `base` if nothing else uses that.
    pub fn add_to(self, base: Tensor) -> Result<Tensor> {
        let Self { input, weight, factors } = self;
        let shape = [&input.shape()[..input.ndim() - 1], &weight.shape()[..1]].concat();
        ensure!(base.shape() == shape, "linear", "{base:?} is not of shape {shape:?}");
        let sum = if base.is_exclusive() { base.detach() } else { base.copied()?.cut_like(&base) };
        sum.as_rows()?.write_product(&input.as_rows()?, &weight.transposed()?, true)?;
        Ok(sum.with_gradient("linear", &[&input, &weight, &base], move |dy, inputs| {
            factors.backward(&dy.as_rows()?, inputs)?;
            inputs.add(2, || Ok(dy))
        }))
    }
}
