//! A parameter's stored form, and the changes from one form to another.

use std::ops::Range;

use super::{Inner, Param, Stored};
use crate::accel::Quantization;
use crate::nn::{Recipe, Region, Storage};
use crate::{DType, Result, Tensor};

impl Param {
    pub(crate) fn storage(&self) -> Storage {
        if self.0.widens.get() { Storage::F32 } else { self.0.storage.get() }
    }

    /// Freezes it, in the smallest storage that is known to change none of its values.
    pub(crate) fn freeze_losslessly(&self) {
        self.set_trainable(false);
        // Norms and biases are small, and would be converted at each use.
        if let Stored::Unmade(recipe) = &*self.0.stored.borrow()
            && self.shape().len() > 1
        {
            self.0.storage.set(recipe.lossless);
            self.0.widens.set(false);
        }
    }

    /// The format of the blocks that it is yet to be read from, if it comes as blocks.
    pub(crate) fn format_in_file(&self) -> Option<Quantization> {
        match &*self.0.stored.borrow() {
            Stored::Unmade(Recipe { lossless: Storage::Blocks(format), .. }) => Some(*format),
            _ => None,
        }
    }

    /// Freezes it, and rounds its values to `storage`. It must not be sharded yet. One that comes as
    /// blocks keeps those, which are smaller than floats, and are not rounded twice.
    pub(crate) fn freeze_as(&self, storage: Storage) -> Result<()> {
        let storage = self.format_in_file().map_or(storage, Storage::Blocks);
        self.0.has_default_storage.set(false);
        self.set_trainable(false);
        if self.recipe_identity().is_none() && storage != self.storage() {
            let values = self.local_value()?;
            let encoded = storage
                .encode(self.device(), &self.region(), |_, sink| values.read_in_pieces(sink))?;
            self.0.store(Stored::Made(encoded));
        }
        self.0.storage.set(storage);
        self.0.widens.set(false);
        Ok(())
    }

    /// Makes it f32 from its next use on, with the values that it has.
    pub(crate) fn widen(&self) {
        self.0.widens.set(true);
    }

    /// [`widen`](Self::widen), unless its program chose how it is stored.
    pub(crate) fn widen_by_default(&self) {
        if self.0.has_default_storage.get() {
            self.widen();
        }
    }

    /// The tensor that stores this rank's box.
    pub(crate) fn stored_value(&self) -> Result<Tensor> {
        self.0.stored_value()
    }

    /// This rank's box as it is gathered: f32 in the dtype of its precision, and others as stored.
    pub(crate) fn value_to_send(&self) -> Result<Tensor> {
        let stored = self.stored_value()?;
        match self.storage() {
            Storage::F32 => self.0.converted_value(),
            Storage::BF16 | Storage::Blocks(_) => Ok(stored),
        }
    }

    /// The bytes that store the whole of it.
    pub(crate) fn stored_bytes(&self) -> usize {
        let shape = self.storage().shape(&Region::whole(self.shape()));
        shape.into_iter().fold(self.storage().dtype().size(), usize::saturating_mul)
    }

    /// These `rows` of a matrix that is not sharded, one after another. An unmade one stays so.
    pub(crate) fn rows_on_host(&self, rows: &[u32]) -> Result<Vec<f32>> {
        let stored = self.0.stored.borrow().clone();
        let Stored::Unmade(recipe) = stored else {
            return self.local_value()?.gather_rows(rows)?.to_vec();
        };
        let (mut values, width) = (Vec::new(), self.shape()[1]);
        for (index, &row) in rows.iter().enumerate() {
            let region =
                Region { offset: [row as usize, 0][..].into(), size: [1, width][..].into() };
            recipe.read(&region, &mut |piece| {
                values.extend_from_slice(piece);
                Ok(())
            })?;
            // A plan's recipe gives no values.
            values.resize((index + 1) * width, 0.0);
        }
        Ok(values)
    }

    /// Only `rows` of [`full_value`](Self::full_value), which may be left out unless they are wanted
    /// on this rank. If it is sharded, every rank must call this. Otherwise an unmade one stays so,
    /// and an export never holds more than these rows.
    pub(crate) fn full_rows(&self, rows: Range<usize>, are_wanted: bool) -> Result<Option<Tensor>> {
        if let (Stored::Unmade(recipe), None) = (&*self.0.stored.borrow(), self.scattered()) {
            return self.rows_made_from(recipe, self.0.storage.get(), rows).map(Some);
        }
        let (stored, region) = (self.stored_value()?, self.region());
        let local = |row: usize| row.saturating_sub(region.offset[0]).min(region.size[0]);
        let len = local(rows.end) - local(rows.start);
        let local_rows = stored.narrow(0, if len == 0 { 0 } else { local(rows.start) }, len)?;
        let local_rows = self.0.decode(&local_rows, DType::F32)?;
        let Some(scattered) = self.scattered() else { return Ok(Some(local_rows)) };
        let remade = are_wanted.then(|| self.rows_of_another_stage(rows.clone())).flatten();
        let gathered = scattered.gather_rows(local_rows, rows, are_wanted && remade.is_none())?;
        Ok(remade.or(gathered))
    }

    /// Those `rows` of the whole matrix, with the values that they have in `storage`.
    pub(super) fn rows_made_from(
        &self,
        recipe: &Recipe,
        storage: Storage,
        rows: Range<usize>,
    ) -> Result<Tensor> {
        let mut region = Region::whole(self.shape());
        (region.offset[0], region.size[0]) = (rows.start, rows.len());
        let stored = recipe.make(self.device(), &region, storage)?;
        storage.decode(&stored, &region, DType::F32)
    }
}

impl Inner {
    pub(super) fn stored_value(&self) -> Result<Tensor> {
        self.device.without_skipping(|| self.made_value())
    }

    fn made_value(&self) -> Result<Tensor> {
        let mut stored = self.stored.borrow_mut();
        let mut value = match &*stored {
            Stored::Made(value) => value.clone(),
            Stored::Unmade(recipe) => {
                self.made_from.replace(Some(recipe.identity.clone()));
                recipe.make(&self.device, &self.stored_region(), self.storage.get())?
            }
        };
        if self.widens.get() {
            value = self.decode(&value, DType::F32)?;
            self.storage.set(Storage::F32);
            self.widens.set(false);
        }
        *stored = Stored::Made(value.clone());
        Ok(value)
    }

    pub(super) fn decode(&self, stored: &Tensor, dtype: DType) -> Result<Tensor> {
        self.storage.get().decode(stored, &self.region.borrow(), dtype)
    }
}
