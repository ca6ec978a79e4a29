//! Making tensors from host values, and reading them back.

use std::any::Any;
use std::panic::Location;
use std::rc::{Rc, Weak};

use super::layout::checked_numel;
use super::{IGNORED_TARGET, Origin, Tensor};
use crate::Result;
use crate::accel::tap::Event;
use crate::accel::{DType, Device, Skipping};
use crate::error::ensure;
use crate::random::Stream;

#[derive(Clone)]
pub(super) struct IdSummary {
    /// One more than the largest id that is not [`IGNORED_TARGET`].
    end: usize,
    any_ignored: bool,
    /// Kept only if some id is [`IGNORED_TARGET`].
    host_copy: Option<Rc<HostCopy>>,
}

struct HostCopy {
    ids: Vec<u32>,
    /// The buffer that has them in this order. A copy of it shares the summary, and may not.
    buffer: Weak<dyn Any>,
}

impl IdSummary {
    fn of(ids: &[u32]) -> Self {
        let counted = ids.iter().filter(|&&id| id != IGNORED_TARGET);
        let end = counted.max().map_or(0, |&largest| largest as usize + 1);
        Self { end, any_ignored: ids.contains(&IGNORED_TARGET), host_copy: None }
    }
}

impl Tensor {
    /// An f32 tensor of `values`, in row-major order.
    pub fn from_slice(device: &Device, values: &[f32], shape: &[usize]) -> Result<Self> {
        Self::from_words(device, DType::F32, bytemuck::cast_slice(values), shape)
    }

    /// A u32 tensor of token ids or class labels, in row-major order.
    pub fn from_ids(device: &Device, ids: &[u32], shape: &[usize]) -> Result<Self> {
        let tensor = Self::from_words(device, DType::U32, ids, shape)?;
        let mut summary = IdSummary::of(ids);
        summary.host_copy = summary
            .any_ignored
            .then(|| Rc::new(HostCopy { ids: ids.into(), buffer: Rc::downgrade(&tensor.buffer) }));
        Ok(Self { origin: Origin::Ids(summary), ..tensor })
    }

    /// Its targets, if some may be ignored and they are known with no read from the device.
    pub(super) fn targets_on_host(&self) -> Option<&[u32]> {
        let Origin::Ids(IdSummary { host_copy: Some(copy), .. }) = &self.origin else {
            return None;
        };
        let HostCopy { ids, buffer } = &**copy;
        let is_in_order =
            buffer.ptr_eq(&Rc::downgrade(&self.buffer)) && self.layout.is_contiguous();
        ids.get(self.layout.offset..)?.get(..self.numel()).filter(|_| is_in_order)
    }

    fn from_words(device: &Device, dtype: DType, words: &[u32], shape: &[usize]) -> Result<Self> {
        let (given, needed) = (words.len(), checked_numel("tensor", shape)?);
        ensure!(given == needed, "tensor", "shape {shape:?} takes {needed} values, not {given}");
        Self::from_bytes(device, dtype, bytemuck::cast_slice(words), shape)
    }

    /// `bytes` are exactly its elements, in row-major order.
    pub(crate) fn from_bytes(
        device: &Device,
        dtype: DType,
        bytes: &[u8],
        shape: &[usize],
    ) -> Result<Self> {
        let tensor = Self::uninitialized(device, dtype, shape)?;
        tensor.kernels().write(&tensor.buffer, 0, bytes)?;
        Ok(tensor)
    }

    /// An f32 tensor with every element `value`.
    pub fn full(device: &Device, value: f32, shape: &[usize]) -> Result<Self> {
        let tensor = Self::uninitialized(device, DType::F32, shape)?;
        tensor.write_constant(value)?;
        Ok(tensor)
    }

    /// An f32 tensor of zeros.
    pub fn zeros(device: &Device, shape: &[usize]) -> Result<Self> {
        Self::full(device, 0.0, shape)
    }

    /// Standard normal values, which depend on `seed` and the shape alone.
    pub fn randn(device: &Device, seed: u64, shape: &[usize]) -> Result<Self> {
        let (stream, tensor) =
            (Stream::new(seed, 0), Self::uninitialized(device, DType::F32, shape)?);
        if !device.holds_values() {
            return Ok(tensor);
        }
        let values: Vec<f32> =
            (0..tensor.numel() as u64).map(|index| stream.normal(index)).collect();
        tensor.write_values(0, &values)?;
        Ok(tensor)
    }

    /// Its values as f32, in row-major order. This waits for the device.
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        if self.device.skipping() == Skipping::RefusingReads {
            // The real kernels refuse a tensor that has no values.
            return self.device.without_skipping(|| self.to_vec());
        }
        let dense = self.detach().to_dtype(DType::F32)?.contiguous()?;
        let mut values = vec![0.0; self.numel()];
        dense.read_values(0, &mut values)?;
        Ok(values)
    }

    /// The values of a u32 tensor, in row-major order. This waits for the device.
    #[track_caller]
    pub fn to_ids(&self) -> Result<Vec<u32>> {
        ensure!(self.dtype == DType::U32, "to_ids", "{self:?} does not hold ids");
        let dense = self.contiguous()?;
        let mut ids = vec![0; self.numel()];
        dense.read_values(0, bytemuck::cast_slice_mut(&mut ids))?;
        Ok(ids)
    }

    /// The value of a tensor with one element. This waits for the device.
    #[track_caller]
    pub fn item(&self) -> Result<f32> {
        ensure!(self.numel() == 1, "item", "{self:?} does not have exactly one element");
        Ok(self.to_vec()?[0])
    }

    /// Overwrites elements of a contiguous f32 tensor, from element `first` on.
    pub(crate) fn write_values(&self, first: usize, values: &[f32]) -> Result<()> {
        self.write_bytes(first * size_of::<f32>(), bytemuck::cast_slice(values))
    }

    /// Overwrites bytes of a contiguous tensor, from its byte `first` on.
    pub(crate) fn write_bytes(&self, first: usize, bytes: &[u8]) -> Result<()> {
        self.kernels().write(&self.buffer, self.layout.offset * self.dtype.size() + first, bytes)
    }

    /// Gives `sink` the values of an f32 tensor in row-major order, a piece at a time.
    #[track_caller]
    pub(crate) fn read_in_pieces(&self, sink: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        const PIECE: usize = 1 << 20;
        let (dense, len) = (self.contiguous()?, self.numel());
        let mut values = vec![0.0; len.min(PIECE)];
        for first in (0..len).step_by(PIECE) {
            let values = &mut values[..PIECE.min(len - first)];
            dense.read_values(first, values)?;
            sink(values)?;
        }
        Ok(())
    }

    /// Reads elements of a contiguous f32 tensor, from element `first` on.
    #[track_caller]
    pub(crate) fn read_values(&self, first: usize, values: &mut [f32]) -> Result<()> {
        self.read_bytes(first * size_of::<f32>(), bytemuck::cast_slice_mut(values))
    }

    /// Reads bytes of a contiguous tensor, from its byte `first` on.
    #[track_caller]
    pub(crate) fn read_bytes(&self, first: usize, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.device.note(Event::Break("a value is read back to the host", Location::caller()));
        self.kernels().read(&self.buffer, self.layout.offset * self.dtype.size() + first, bytes)
    }

    /// Checks that it holds ids below `count`, or [`IGNORED_TARGET`] where that is allowed.
    #[track_caller]
    pub(crate) fn check_ids(
        &self,
        operation: &'static str,
        count: usize,
        may_ignore: bool,
    ) -> Result<()> {
        ensure!(self.dtype == DType::U32, operation, "{self:?} does not hold ids; use from_ids");
        self.device.note(Event::IdsChecked(&self.buffer, count, may_ignore));
        let fits = |ids: &IdSummary| ids.end <= count && (may_ignore || !ids.any_ignored);
        if matches!(&self.origin, Origin::Ids(summary) if fits(summary)) {
            return Ok(());
        }
        let summary = IdSummary::of(&self.to_ids()?);
        let id = if summary.end > count { summary.end - 1 } else { IGNORED_TARGET as usize };
        ensure!(fits(&summary), operation, "id {id} in {self:?} is not below {count}");
        Ok(())
    }
}
