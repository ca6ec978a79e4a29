//! Turns views into the plain f32 slices that kernels are written for.
//!
//! A contiguous f32 view is used in place. Any other passes through a copy from the pool.

use std::ops::{Deref, DerefMut};

use super::buffer::Claim;
use super::{Cpu, CpuBuffer, CpuView};
use crate::accel::shapes::dims;
use crate::accel::{Accelerator, DType, View, row_major_strides};
use crate::error::ensure;
use crate::{Error, Result};

/// Claims every byte from a view's first element to its last.
pub(super) fn claim(view: CpuView, write: bool) -> Result<Claim> {
    let View { shape, strides, .. } = view;
    let malformed =
        || Error::invalid("cpu", format!("shape {shape:?} cannot have strides {strides:?}"));
    view.buffer.claim(view.byte_range().ok_or_else(malformed)?, write)
}

fn check_len(view: CpuView, len: usize) -> Result<()> {
    ensure!(view.numel() == len, "cpu", "shape {:?} does not have {len} elements", view.shape);
    Ok(())
}

pub(super) struct Input(Claim);

impl Deref for Input {
    type Target = [f32];
    fn deref(&self) -> &[f32] {
        self.0.elements()
    }
}

pub(super) struct Ids(Claim);

impl Deref for Ids {
    type Target = [u32];
    fn deref(&self) -> &[u32] {
        self.0.elements()
    }
}

/// Values on their way to a view, which has them only after [`finish`](Self::finish).
#[must_use]
pub(super) struct Output<'a> {
    values: Claim,
    detour: Option<(&'a Cpu, CpuBuffer, CpuView<'a>)>,
}

impl Output<'_> {
    pub fn finish(self) -> Result<()> {
        drop(self.values);
        let Some((cpu, copy, view)) = self.detour else { return Ok(()) };
        with_dense(&copy, view.shape, |copy| cpu.copy(copy, view))
    }
}

impl Deref for Output<'_> {
    type Target = [f32];
    fn deref(&self) -> &[f32] {
        self.values.elements()
    }
}

impl DerefMut for Output<'_> {
    fn deref_mut(&mut self) -> &mut [f32] {
        self.values.elements_mut()
    }
}

fn with_dense<R>(buffer: &CpuBuffer, shape: &[usize], run: impl FnOnce(CpuView) -> R) -> R {
    run(View { buffer, dtype: DType::F32, offset: 0, shape, strides: &row_major_strides(shape) })
}

fn is_dense(view: CpuView) -> bool {
    view.dtype == DType::F32 && view.is_contiguous()
}

impl Cpu {
    fn floats(&self, len: usize) -> Result<CpuBuffer> {
        self.allocate(len.saturating_mul(size_of::<f32>()))
    }

    fn dense_copy(&self, view: CpuView) -> Result<CpuBuffer> {
        let copy = self.floats(view.numel())?;
        with_dense(&copy, view.shape, |copy| self.copy(view, copy))?;
        Ok(copy)
    }

    /// The `len` values of `view`, in row-major order.
    pub(super) fn input(&self, view: CpuView, len: usize) -> Result<Input> {
        check_len(view, len)?;
        if is_dense(view) {
            return claim(view, false).map(Input);
        }
        let copy = self.dense_copy(view)?;
        copy.claim(0..copy.len(), false).map(Input)
    }

    /// The values of `view` from its first element on, and the strides that address them.
    pub(super) fn strided_input<const RANK: usize>(
        &self,
        view: CpuView,
    ) -> Result<(Input, [usize; RANK])> {
        let shape = dims::<_, RANK>(view)?;
        if view.dtype == DType::F32 {
            let values = Input(claim(view, false)?);
            return Ok((values, std::array::from_fn(|dim| view.strides[dim])));
        }
        // Widening in the order of storage is much faster than gathering a transposed view.
        let span = view.byte_range().map_or(usize::MAX, |bytes| bytes.len() / view.dtype.size());
        if span <= view.numel() {
            let values = self.input(View { shape: &[span], strides: &[1], ..view }, span)?;
            return Ok((values, std::array::from_fn(|dim| view.strides[dim])));
        }
        let strides = row_major_strides(&shape);
        Ok((self.input(view, view.numel())?, std::array::from_fn(|dim| strides[dim])))
    }

    pub(super) fn ids(&self, view: CpuView, len: usize) -> Result<Ids> {
        check_len(view, len)?;
        ensure!(view.dtype == DType::U32 && view.is_contiguous(), "cpu", "ids are contiguous u32");
        claim(view, false).map(Ids)
    }

    /// Room for the `len` values of `view`. If `keep`, it starts with their present values.
    pub(super) fn output<'a>(
        &'a self,
        view: CpuView<'a>,
        len: usize,
        keep: bool,
    ) -> Result<Output<'a>> {
        check_len(view, len)?;
        if is_dense(view) {
            return Ok(Output { values: claim(view, true)?, detour: None });
        }
        let copy = if keep { self.dense_copy(view)? } else { self.floats(len)? };
        Ok(Output { values: copy.claim(0..copy.len(), true)?, detour: Some((self, copy, view)) })
    }

    /// `len` values for a kernel's own use, with unspecified contents.
    pub(super) fn temporary(&self, len: usize) -> Result<Output<'_>> {
        let buffer = self.floats(len)?;
        Ok(Output { values: buffer.claim(0..buffer.len(), true)?, detour: None })
    }

    /// Runs `tasks` in parallel, lending each thread `len` values that start on a cache line.
    ///
    /// The same memory serves every kernel, so it stays in each core's cache.
    pub(super) fn each_with_scratch<T>(
        &self,
        len: usize,
        tasks: impl ExactSizeIterator<Item = T> + Send,
        run: impl Fn(&mut [f32], T) + Sync,
    ) -> Result<()> {
        let threads = self.threads.count();
        let mut scratch = self.scratch.borrow_mut();
        let needed = len.max(1).next_multiple_of(16) * threads;
        if scratch.len() < needed * size_of::<f32>() {
            *scratch = self.floats(needed)?;
        }
        let mut claim = scratch.claim(0..scratch.len(), true)?;
        let values = claim.elements_mut::<f32>();
        let shares = values.chunks_exact_mut(values.len() / threads);
        self.threads.each_with(shares, tasks, |share, task| run(&mut share[..len], task));
        Ok(())
    }
}
