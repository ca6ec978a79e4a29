//! How the weights of an adapted model are stored.

use std::collections::HashSet;

use super::{NAME, Target};
use crate::accel::Quantization;
use crate::nn::{Layer, Storage};
use crate::{DType, Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct FrozenStorage {
    /// `None` keeps the dtype of each matrix's file.
    pub dtype: Option<DType>,
    pub quantization: Option<Quantization>,
}

impl FrozenStorage {
    /// Freezes `model`. Only the weights of `linears` are quantised.
    pub fn apply(self, model: &Layer, linears: &[Target]) -> Result<()> {
        let float = match self.dtype {
            None => None,
            Some(DType::F32) => Some(Storage::F32),
            Some(DType::BF16) => Some(Storage::BF16),
            Some(DType::U32) => {
                return Err(Error::invalid(NAME, "frozen weights must be f32 or bf16"));
            }
        };
        self.quantization.map(Quantization::check_encodable).transpose()?;
        let linear_weights: HashSet<_> =
            linears.iter().map(|target| target.layer.weight.id()).collect();
        for param in model.parameters() {
            let fits = |format: &Quantization| {
                linear_weights.contains(&param.id())
                    && param.shape()[1].is_multiple_of(format.block_len())
            };
            // Norms and biases are small, so rounding them would save nothing.
            let float = float.filter(|_| param.shape().len() > 1);
            match self.quantization.filter(fits).map(Storage::Blocks).or(float) {
                Some(storage) => param.freeze_as(storage)?,
                None => param.freeze_losslessly(),
            }
        }
        Ok(())
    }
}
