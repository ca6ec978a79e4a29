//! An f32 parameter's copy in the dtype in which it is read.
//!
//! Where the device prefers large calls, the copy is kept from forward until the gradient is
//! complete. Gradients grow as the copies go, so the two never exist whole together, unless
//! gradients accumulate. Recomputation is chosen to save memory, so its matrices are kept only from
//! the second run on. On other devices each read converts again, which takes no lasting memory.

use super::{Inner, Param};
use crate::nn::Storage;
use crate::tensor::{is_grad_enabled, is_recomputing, will_be_recomputed};
use crate::{DType, Device, Result, Tensor};

impl Param {
    /// Makes in one call the copies that earlier passes made one by one, of the `params` on `device`.
    pub(in crate::nn) fn convert_ahead(device: &Device, params: &[Self]) -> Result<()> {
        let is_due = |param: &&Inner| {
            param.device == *device
                && param.converts_ahead.get()
                && param.converted.borrow().is_none()
                && param.may_use_copy()
                && param.keeps_copy()
        };
        let due = Vec::from_iter(params.iter().map(|param| &*param.0).filter(is_due));
        if due.is_empty() {
            return Ok(());
        }
        let (mut sources, mut copies) = (Vec::new(), Vec::new());
        for param in &due {
            let stored = param.stored_value()?;
            copies.push(Tensor::uninitialized(device, param.precision.get().read, stored.shape())?);
            sources.push(stored);
        }
        let [from, to] =
            [&sources, &copies].map(|all| Vec::from_iter(all.iter().map(Tensor::view)));
        device.kernels().convert_each(&from, &to)?;
        drop(to);
        for (param, copy) in due.into_iter().zip(copies) {
            param.converted.replace(Some(copy));
        }
        Ok(())
    }
}

impl Inner {
    /// This rank's box, in the dtype of its precision.
    pub(super) fn converted_value(&self) -> Result<Tensor> {
        let (stored, dtype) = (self.stored_value()?, self.precision.get().read);
        if !self.may_use_copy() {
            return self.decode(&stored, dtype);
        }
        if let Some(copy) = &*self.converted.borrow() {
            return Ok(copy.clone());
        }
        let copy = stored.to_dtype(dtype)?;
        if self.keeps_copy() {
            self.converts_ahead.set(self.is_small() || !is_recomputing());
            self.converted.replace(Some(copy.clone()));
        }
        Ok(copy)
    }

    /// A graph that is to run again must hold the conversion itself, to see later values.
    fn may_use_copy(&self) -> bool {
        self.storage.get() == Storage::F32
            && self.precision.get().read != DType::F32
            && self.device.kernels().prefers_large_calls()
            && !self.device.is_recorded_for_replay()
    }

    /// Only backward frees a copy, so one that no gradient follows is kept only if it is small.
    fn keeps_copy(&self) -> bool {
        if !self.trainable.get() {
            return self.is_small();
        }
        is_grad_enabled() && (self.is_small() || !will_be_recomputed())
    }

    fn is_small(&self) -> bool {
        self.shape.len() < 2
    }
}
