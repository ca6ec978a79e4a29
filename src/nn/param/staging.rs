//! A parameter of a pipeline, which only some stages hold.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use super::reading::Form;
use super::{Inner, Param, Stored};
use crate::error::ensure;
use crate::nn::{Recipe, Region, ShardedParam, Storage};
use crate::tensor::{is_grad_enabled, is_recomputing};
use crate::{Result, Tensor};

pub(super) struct Staging {
    is_held: bool,
    /// The box that a layer computes with. FSDP may store less.
    region_as_read: Region,
    /// Set while its model is being called.
    is_in_a_call: Rc<Cell<bool>>,
    /// What another stage's frozen one is made from, and in which form. An export reads that again, which is
    /// faster than a network.
    source: Option<(Recipe, Storage)>,
}

impl Param {
    /// Puts it in a pipeline. Unless it `is_held` here, its first dimension is stored empty.
    pub(crate) fn set_stage(
        &self,
        is_held: bool,
        scattered: Rc<dyn ShardedParam>,
        is_in_a_call: Rc<Cell<bool>>,
    ) -> Result<()> {
        let stored = self.0.stored.borrow().clone();
        let source = match stored {
            Stored::Unmade(recipe) if !is_held && !self.is_trainable() => {
                Some((recipe, self.0.storage.get()))
            }
            Stored::Made(value) if !is_held => {
                self.0.store(Stored::Made(value.narrow(0, 0, 0)?.copied()?));
                None
            }
            Stored::Unmade(_) | Stored::Made(_) => None,
        };
        let region_as_read = self.region();
        self.0.staging.replace(Some(Staging { is_held, region_as_read, is_in_a_call, source }));
        self.0.scattered.replace(Some(scattered));
        self.zero_grad();
        Ok(())
    }

    pub(crate) fn is_staged(&self) -> bool {
        self.0.staging.borrow().is_some()
    }

    /// False if it belongs to other stages of a pipeline.
    pub(crate) fn is_held(&self) -> bool {
        self.0.is_held()
    }

    /// Those `rows` of another stage's frozen matrix, made again here. `None` if they must come from
    /// that stage, as they must once their file has changed or cannot be read.
    pub(super) fn rows_of_another_stage(&self, rows: Range<usize>) -> Option<Tensor> {
        let (recipe, storage) = self.0.staging.borrow().as_ref()?.source.clone()?;
        self.rows_made_from(&recipe, storage, rows).ok().filter(|_| recipe.is_repeatable())
    }

    /// Its value is about to differ from its source's.
    pub(super) fn forget_source(&self) {
        if let Some(staging) = &mut *self.0.staging.borrow_mut() {
            staging.source = None;
        }
    }
}

impl Inner {
    fn is_held(&self) -> bool {
        self.staging.borrow().as_ref().is_none_or(|staging| staging.is_held)
    }

    pub(super) fn check_readable(&self) -> Result<()> {
        let Some(staging) = &*self.staging.borrow() else { return Ok(()) };
        // Every stage runs the code around a call, so each holder would add that gradient.
        let is_tracked = self.trainable.get() && is_grad_enabled() && !is_recomputing();
        ensure!(
            staging.is_in_a_call.get() || !is_tracked,
            "Pipeline",
            "a parameter of shape {:?} was read outside a call of its model. Use it within the \
             model's `forward` or `call`, or look at it with `full_value`",
            self.shape
        );
        ensure!(
            staging.is_held,
            "Pipeline",
            "a parameter of shape {:?} was read outside the stages that hold it. Go through the \
             model's `forward` or `call`, and list a module's parts in the order of their use",
            self.shape
        );
        Ok(())
    }

    pub(super) fn stored_region(&self) -> Region {
        let mut region = self.region.borrow().clone();
        if !self.is_held() {
            (region.offset[0], region.size[0]) = (0, 0);
        }
        region
    }

    /// A tensor with the shape and dtype of a read, for a device that skips its work.
    pub(super) fn stand_in(&self, form: Form) -> Result<Tensor> {
        let region = match &*self.staging.borrow() {
            Some(staging) => staging.region_as_read.clone(),
            None => self.region.borrow().clone(),
        };
        let (dtype, shape) = match form {
            Form::Converted | Form::AsStored(Storage::F32) => {
                (self.precision.get().read, region.size)
            }
            Form::Unconverted => (Storage::F32.dtype(), region.size),
            Form::AsStored(storage) => (storage.dtype(), storage.shape(&region)),
        };
        Tensor::uninitialized(&self.device, dtype, &shape)
    }
}
