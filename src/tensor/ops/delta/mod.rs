//! The two operations of Gated DeltaNet: its short convolution, and the gated delta rule.
#![allow(dead_code)]

mod composed;

use super::check_floats;
use crate::Result;
use crate::accel::{DType, DeltaHeads, SampleBounds};
use crate::error::ensure;
use crate::tensor::Tensor;

impl Tensor {
    /// The SiLU of a causal depthwise convolution of `[batch, positions, channels]` with `weight`,
    /// `[channels, 1, taps]`. It sees zeros before the start of each row, or of each of `samples`.
    pub(crate) fn causal_conv_silu(
        &self,
        weight: &Self,
        samples: Option<&SampleBounds>,
    ) -> Result<Self> {
        const NAME: &str = "causal_conv_silu";
        check_floats(NAME, &[self, weight])?;
        let fits = matches!((self.shape(), weight.shape()), ([_, _, a], [b, 1, (1..)]) if a == b);
        ensure!(fits, NAME, "{self:?} and {weight:?} do not fit");
        composed::causal_conv_silu(self, weight, samples)
    }

    /// The gated delta rule on packed queries, keys and values, `[batch, positions, channels]`.
    pub(crate) fn gated_delta_rule(
        &self,
        heads: DeltaHeads,
        log_decay: &Self,
        beta: &Self,
        samples: Option<&SampleBounds>,
        state: Option<&mut Option<Self>>,
    ) -> Result<Self> {
        const NAME: &str = "gated_delta_rule";
        check_floats(NAME, &[self, log_decay, beta])?;
        let fits =
            matches!(self.shape(), &[_, _, c] if c == heads.channels().iter().sum::<usize>());
        ensure!(fits, NAME, "{self:?} does not fit {heads:?}");
        let shape = [self.shape()[0], heads.value_heads, heads.key_width, heads.value_width];
        let mut carried = match state.as_deref() {
            Some(Some(state)) => state.clone(),
            _ => Self::zeros(&self.device, &shape)?,
        };
        let gates = [log_decay.to_dtype(DType::F32)?, beta.to_dtype(DType::F32)?];
        let out = composed::gated_delta_rule(self, heads, gates.each_ref(), samples, &mut carried)?;
        if let Some(state) = state {
            *state = Some(carried.detach());
        }
        Ok(out)
    }
}
