//! Arithmetic on batches of f32 matrices, `[count, rows, columns]`, in scratch.

use crate::Result;
use crate::accel::gpu::operand::{GpuBuffer, Operand};
use crate::accel::{Accelerator, Binary, DType, Reduction, Target};

pub(super) struct Matrices<'a, G>(pub &'a G);

pub(super) fn transposed<B: GpuBuffer>(x: &Operand<B>) -> Operand<B> {
    x.clone().swapped(1, 2)
}

/// `x`, `[count, a, b]`, with each dimension of size 1 repeated to fit `shape`.
pub(super) fn spread<B: GpuBuffer>(x: &Operand<B>, shape: &[usize]) -> Operand<B> {
    let strides =
        x.shape.iter().zip(&x.strides).map(|(&size, &stride)| if size == 1 { 0 } else { stride });
    Operand { shape: shape.into(), strides: strides.collect(), ..x.clone() }
}

impl<B: GpuBuffer, G: Accelerator<Buffer = B>> Matrices<'_, G> {
    pub fn empty(&self, shape: &[usize]) -> Result<Operand<B>> {
        Operand::scratch(self.0, DType::F32, shape)
    }

    pub fn full(&self, value: f32, shape: &[usize]) -> Result<Operand<B>> {
        let out = self.empty(shape)?;
        self.0.fill(value, out.view()).map(|()| out)
    }

    pub fn zeros(&self, shape: &[usize]) -> Result<Operand<B>> {
        self.full(0.0, shape)
    }

    pub fn copy_of(&self, x: &Operand<B>) -> Result<Operand<B>> {
        let out = self.empty(&x.shape)?;
        self.0.copy(x.view(), out.view()).map(|()| out)
    }

    pub fn product(&self, a: &Operand<B>, b: &Operand<B>) -> Result<Operand<B>> {
        let out = self.empty(&[a.shape[0], a.shape[1], b.shape[2]])?;
        self.write_product(&out, a, b).map(|()| out)
    }

    pub fn write_product(&self, out: &Operand<B>, a: &Operand<B>, b: &Operand<B>) -> Result<()> {
        self.0.matmul(a.view(), b.view(), Target { view: out.view(), accumulate: false })
    }

    pub fn add_product(&self, out: &Operand<B>, a: &Operand<B>, b: &Operand<B>) -> Result<()> {
        self.0.matmul(a.view(), b.view(), Target { view: out.view(), accumulate: true })
    }

    /// `x` times `factors`, which are [spread](spread) over it.
    pub fn scaled(&self, x: &Operand<B>, factors: &Operand<B>) -> Result<Operand<B>> {
        let out = self.empty(&x.shape)?;
        self.0.binary(Binary::Mul, x.view(), spread(factors, &x.shape).view(), out.view())?;
        Ok(out)
    }

    /// Multiplies `x` by `factors`, which are [spread](spread) over it.
    pub fn scale(&self, x: &Operand<B>, factors: &Operand<B>) -> Result<()> {
        self.0.binary(Binary::Mul, x.view(), spread(factors, &x.shape).view(), x.view())
    }

    /// Adds `terms`, which are [spread](spread) over `x`.
    pub fn add(&self, x: &Operand<B>, terms: &Operand<B>) -> Result<()> {
        self.0.binary(Binary::Add, x.view(), spread(terms, &x.shape).view(), x.view())
    }

    /// `[count, rows, 1]`
    pub fn row_sums(&self, x: &Operand<B>) -> Result<Operand<B>> {
        let (count, rows, columns) = (x.shape[0], x.shape[1], x.shape[2]);
        let (x, out) = (x.reshaped(&[count * rows, columns, 1]), self.empty(&[count * rows, 1])?);
        self.0.reduce(Reduction::Sum, x.view(), out.view())?;
        Ok(out.reshaped(&[count, rows, 1]))
    }

    /// `[count, rows, 1]`: the dot products of the rows of `a` and `b`. It overwrites `a`.
    pub fn row_dots(&self, a: Operand<B>, b: &Operand<B>) -> Result<Operand<B>> {
        self.scale(&a, b)?;
        self.row_sums(&a)
    }
}
