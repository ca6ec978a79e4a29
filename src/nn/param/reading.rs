//! Reads of a parameter for a computation, which backward can repeat.

use std::rc::Rc;

use super::{Inner, Param};
use crate::error::ensure;
use crate::nn::Storage;
use crate::tensor::{Source, Weight, is_grad_enabled};
use crate::{Result, Tensor};

/// The form in which a read gives a parameter.
#[derive(Clone, Copy)]
pub(super) enum Form {
    /// In the dtype of its precision.
    Converted,
    /// As floats of whichever dtype it is stored or gathered in.
    Unconverted,
    AsStored(Storage),
}

impl Param {
    /// Like [`value`](Self::value), but a frozen one comes as it is stored.
    pub(crate) fn weight(&self) -> Result<Weight> {
        let storage = self.storage();
        let value = self.read(Form::AsStored(storage))?;
        let blocks = storage.as_blocks(&value, &self.0.region.borrow());
        Ok(blocks.map_or(Weight::Dense(value), Weight::Blocks))
    }

    /// Like [`weight`](Self::weight), for a lookup, which converts only the rows that it takes.
    /// A layout's reader gets the dtype of its precision, in which it may send gradients.
    pub(crate) fn table(&self) -> Result<Weight> {
        match self.storage() {
            Storage::F32 if !self.has_reader() => self.read(Form::Unconverted).map(Weight::Dense),
            Storage::F32 | Storage::BF16 | Storage::Blocks(_) => self.weight(),
        }
    }

    pub(super) fn read(&self, form: Form) -> Result<Tensor> {
        let read = Read { param: Rc::clone(&self.0), version: self.0.version.get(), form };
        let value = self.0.read(form)?.with_source(Rc::new(read));
        let tracked = self.is_trainable() && is_grad_enabled();
        let value = if tracked { value.with_leaf(self.0.clone()) } else { value };
        match &*self.0.reader.borrow() {
            Some(reader) => reader(value),
            None => Ok(value),
        }
    }
}

impl Inner {
    fn read(&self, form: Form) -> Result<Tensor> {
        if self.device.is_skipping() {
            return self.stand_in(form);
        }
        self.check_readable()?;
        let served = self.handle()?.map(|(handle, slot)| handle.read(slot)).transpose()?;
        let served = served.flatten();
        let value = served.clone().map_or_else(|| self.stored_value(), Ok)?;
        match form {
            Form::Converted | Form::AsStored(Storage::F32) => match served {
                Some(gathered) => self.decode(&gathered, self.precision.get().read),
                None => self.converted_value(),
            },
            Form::Unconverted | Form::AsStored(Storage::BF16) => Ok(value),
            Form::AsStored(Storage::Blocks(_)) => {
                let is_quantized = !value.dtype().is_float();
                ensure!(is_quantized, "backward", "a quantised parameter was thawed after forward");
                Ok(value)
            }
        }
    }
}

/// One read of a parameter, which backward can repeat.
struct Read {
    param: Rc<Inner>,
    version: u64,
    form: Form,
}

impl Source for Read {
    fn reload(&self) -> Result<Tensor> {
        ensure!(
            self.param.version.get() == self.version,
            "backward",
            "a parameter of shape {:?} changed after forward read it; call backward before the \
             optimizer's step",
            self.param.shape
        );
        self.param.read(self.form)
    }
}
