//! The two operations of Gated DeltaNet: its short convolution, and the gated delta rule.

mod composed;
#[cfg(test)]
mod tests;

use super::check_floats;
use crate::accel::{AnyBuffer, CausalConv, DType, DeltaHeads, DeltaInputs, SampleBounds};
use crate::error::ensure;
use crate::tensor::{Tensor, is_grad_enabled};
use crate::{Error, Result};

const RULE: &str = "gated_delta_rule";

fn delta_inputs([packed, log_decay, beta]: &[Tensor; 3]) -> DeltaInputs<'_, AnyBuffer> {
    DeltaInputs::new(packed.view(), log_decay.view(), beta.view())
}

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
        CausalConv::sizes(samples, self.view(), weight.view())?;
        let (x, weight, samples) = (self.contiguous()?, weight.contiguous()?, samples.cloned());
        let out = x.sibling(x.shape())?;
        match x.kernels().causal_conv_silu(samples.clone(), x.view(), weight.view(), out.view()) {
            Err(Error::Unsupported { .. }) => {
                return composed::causal_conv_silu(&x, &weight, samples.as_ref());
            }
            outcome => outcome?,
        }
        let saved = [x.save(), weight.save()];
        Ok(out.with_gradient(NAME, &[&x, &weight], move |dy, inputs| {
            let (x, weight, dy) = (saved[0].get()?, saved[1].get()?, dy.contiguous()?);
            let dx = x.sibling(x.shape())?;
            let dweight = Self::uninitialized(&x.device, DType::F32, weight.shape())?;
            let (x, weight, kernels) = (x.view(), weight.view(), dy.kernels());
            kernels.causal_conv_silu_backward(
                samples,
                x,
                weight,
                dy.view(),
                dx.view(),
                dweight.view(),
            )?;
            inputs.add(0, || Ok(dx))?;
            inputs.add(1, || Ok(dweight))
        }))
    }

    /// The [gated delta rule](crate::accel::Accelerator::gated_delta_rule) on packed queries, keys
    /// and values, `[batch, positions, channels]`. Backward keeps only the inputs.
    ///
    /// `state` is for generation: it holds `None` at first, and then the state after the last call.
    pub(crate) fn gated_delta_rule(
        &self,
        heads: DeltaHeads,
        log_decay: &Self,
        beta: &Self,
        samples: Option<&SampleBounds>,
        state: Option<&mut Option<Self>>,
    ) -> Result<Self> {
        check_floats(RULE, &[self, log_decay, beta])?;
        let operands = [self.contiguous()?, log_decay.contiguous()?, beta.contiguous()?];
        let [batch, positions] = delta_inputs(&operands).sizes(heads, samples)?;
        let state_shape = [batch, heads.value_heads, heads.key_width, heads.value_width];
        let zeros = || Self::zeros(&self.device, &state_shape);
        let mut carried = None;
        if let Some(state) = state {
            let needs_gradient = is_grad_enabled() && operands.iter().any(Self::requires_grad);
            ensure!(!needs_gradient, RULE, "a carried state has no gradient; use no_grad");
            ensure!(samples.is_none(), RULE, "a state cannot be carried through packed samples");
            if let Some(state) = state {
                ensure!(state.shape() == state_shape, RULE, "{state:?} is not {state_shape:?}");
            }
            let writable = state.take().map_or_else(zeros, Self::into_exclusive)?;
            carried = Some(state.insert(writable));
        }

        let out = self.sibling(&[batch, positions, heads.value_heads, heads.value_width])?;
        let (inputs, state) = (delta_inputs(&operands), carried.as_deref().map(Self::view));
        match self.kernels().gated_delta_rule(heads, samples.cloned(), inputs, state, out.view()) {
            Err(Error::Unsupported { .. }) => {
                let state = if let Some(state) = carried { state } else { &mut zeros()? };
                return composed::gated_delta_rule(&operands, heads, samples, state);
            }
            outcome => outcome?,
        }
        let (saved, samples) = (operands.each_ref().map(Self::save), samples.cloned());
        Ok(out.with_gradient(RULE, &operands.each_ref(), move |dy, inputs| {
            let (operands, dy) =
                ([saved[0].get()?, saved[1].get()?, saved[2].get()?], dy.contiguous()?);
            let [packed, log_decay, beta] = operands.each_ref().map(|x| x.sibling(x.shape()));
            let gradients = [packed?, log_decay?, beta?];
            let (read, written) = (delta_inputs(&operands), delta_inputs(&gradients));
            dy.kernels().gated_delta_rule_backward(heads, samples, read, dy.view(), written)?;
            let mut gradients = gradients.into_iter().enumerate();
            gradients.try_for_each(|(input, gradient)| inputs.add(input, || Ok(gradient)))
        }))
    }
}
