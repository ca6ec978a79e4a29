//! Turns views into the slices that kernels are written for.
//!
//! [`Stored`] values are used in place, in either float type. An [`Input`] or an [`Output`] is plain
//! f32, for small operands and for images; in bf16 it passes through a copy from the pool.

use std::ops::{Deref, DerefMut};

use super::buffer::Claim;
use super::floats::{Floats, FloatsMut};
use super::{Cpu, CpuBuffer, CpuView};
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

pub(super) struct Stored {
    claim: Claim,
    is_bf16: bool,
}

impl Stored {
    fn new(view: CpuView, write: bool) -> Result<Self> {
        let is_bf16 = match view.dtype {
            DType::F32 => false,
            DType::BF16 => true,
            DType::U32 => return Err(Error::invalid("cpu", "a kernel for floats was given ids")),
        };
        Ok(Self { claim: claim(view, write)?, is_bf16 })
    }

    fn contiguous(view: CpuView, len: usize, write: bool) -> Result<Self> {
        check_len(view, len)?;
        let View { shape, strides, .. } = view;
        ensure!(view.is_contiguous(), "cpu", "shape {shape:?} is not contiguous with {strides:?}");
        Self::new(view, write)
    }

    pub fn floats(&self) -> Floats<'_> {
        match self.is_bf16 {
            true => Floats::Bf16(self.claim.elements()),
            false => Floats::F32(self.claim.elements()),
        }
    }

    pub fn floats_mut(&mut self) -> FloatsMut<'_> {
        match self.is_bf16 {
            true => FloatsMut::Bf16(self.claim.elements_mut()),
            false => FloatsMut::F32(self.claim.elements_mut()),
        }
    }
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
    fn allocate_floats(&self, len: usize) -> Result<CpuBuffer> {
        self.allocate(len.saturating_mul(size_of::<f32>()))
    }

    fn dense_copy(&self, view: CpuView) -> Result<CpuBuffer> {
        let copy = self.allocate_floats(view.numel())?;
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

    /// The `len` values of a contiguous `view`, to read.
    pub(super) fn floats(&self, view: CpuView, len: usize) -> Result<Stored> {
        Stored::contiguous(view, len, false)
    }

    /// The `len` values of a contiguous `view`, to write.
    pub(super) fn floats_mut(&self, view: CpuView, len: usize) -> Result<Stored> {
        Stored::contiguous(view, len, true)
    }

    /// The values from the first element of `view` to its last.
    pub(super) fn strided_floats(&self, view: CpuView) -> Result<Stored> {
        Stored::new(view, false)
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
        let copy = if keep { self.dense_copy(view)? } else { self.allocate_floats(len)? };
        Ok(Output { values: copy.claim(0..copy.len(), true)?, detour: Some((self, copy, view)) })
    }

    /// `len` values for a kernel's own use, with unspecified contents.
    pub(super) fn temporary(&self, len: usize) -> Result<Output<'_>> {
        let buffer = self.allocate_floats(len)?;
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
            *scratch = self.allocate_floats(needed)?;
        }
        let mut claim = scratch.claim(0..scratch.len(), true)?;
        let values = claim.elements_mut::<f32>();
        let shares = values.chunks_exact_mut(values.len() / threads);
        self.threads.each_with(shares, tasks, |share, task| run(&mut share[..len], task));
        Ok(())
    }
}
