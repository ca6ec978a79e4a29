//! The low-rank adapter of a [`Linear`](super::Linear).

use super::Param;
use crate::tensor::{LinearTerm, is_grad_enabled};
use crate::{Result, Tensor};

/// Adds `scale·up·down` to its layer's weight.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub down: Param,
    pub up: Param,
    pub scale: f32,
    /// The probability of dropping each element of its own input.
    pub dropout: f32,
}

impl Adapter {
    /// The names of `down` and `up` within their layer.
    pub const NAMES: [&str; 2] = ["lora_A.weight", "lora_B.weight"];

    /// What it adds to its layer's output for `input`.
    pub(super) fn term(&self, input: &Tensor, training: bool) -> Result<LinearTerm> {
        // Generation records no gradients, and drops nothing in any mode.
        let drops = training && is_grad_enabled() && self.dropout > 0.0;
        let input = if drops { &input.dropout(self.dropout)? } else { input };
        let thin = input.linear(&self.down.value()?, None)?.scale(self.scale)?;
        LinearTerm::new(thin, self.up.value()?)
    }
}
