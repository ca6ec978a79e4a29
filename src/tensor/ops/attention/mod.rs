//! Attention.

mod biased;
mod composed;
mod config;

pub use config::AttentionConfig;

use super::check_floats;
use crate::accel::{
    AnyBuffer, Attention, AttentionGradients, AttentionOptions, DType, DropoutMask,
    check_attention_options,
};
use crate::error::ensure;
use crate::tensor::Tensor;
use crate::{Error, Result};

const NAME: &str = "attention";

/// What the kernels are told besides their operands.
struct Settings {
    scale: f32,
    causal: bool,
    dropout: Option<DropoutMask>,
    options: AttentionOptions,
}

impl Settings {
    fn operands<'a>(&self, tensors: [&'a Tensor; 5]) -> Attention<'a, AnyBuffer> {
        let [query, key, value, output, log_sum_exp] = tensors.map(Tensor::view);
        let Self { scale, causal, dropout, .. } = *self;
        Attention { query, key, value, output, log_sum_exp, scale, causal, dropout }
    }

    /// `None` if the kernels that every back end has will do.
    fn needed_options(&self) -> Option<AttentionOptions> {
        (self.options != AttentionOptions::default()).then(|| self.options.clone())
    }

    fn forward(&self, tensors: [&Tensor; 5]) -> Result<()> {
        let (kernels, operands) = (tensors[0].kernels(), self.operands(tensors));
        match self.needed_options() {
            Some(options) => kernels.attention_with_options(operands, options),
            None => kernels.attention(operands),
        }
    }

    /// The gradients of the queries, the keys and the values.
    fn backward(&self, tensors: [&Tensor; 5], dy: &Tensor) -> Result<[Tensor; 3]> {
        let [dquery, dkey, dvalue] =
            [0, 1, 2].map(|index| tensors[index].sibling(tensors[index].shape()));
        let results = [dquery?, dkey?, dvalue?];
        let [query, key, value] = results.each_ref().map(Tensor::view);
        let gradients = AttentionGradients { output: dy.view(), query, key, value };
        let (kernels, operands) = (dy.kernels(), self.operands(tensors));
        match self.needed_options() {
            Some(options) => {
                kernels.attention_with_options_backward(operands, options, gradients)?
            }
            None => kernels.attention_backward(operands, gradients)?,
        }
        Ok(results)
    }
}

impl Tensor {
    /// Scaled dot-product attention of these queries, `[batch, queries, heads, width]`, in memory
    /// linear in the sequence. The result is shaped like them.
    ///
    /// `key` and `value` are `[batch, keys, kv_heads, width]`, and each of their heads serves
    /// `heads / kv_heads` consecutive query heads. If `causal`, the queries are the last positions
    /// of the keys' sequence, and each sees the keys up to its own.
    pub fn attention(&self, key: &Self, value: &Self, causal: bool) -> Result<Self> {
        self.attention_with(key, value, &AttentionConfig::new(causal))
    }

    /// [`attention`](Self::attention) with [`dropout`](Self::dropout) on its weights.
    #[track_caller]
    pub fn attention_with_dropout(
        &self,
        key: &Self,
        value: &Self,
        causal: bool,
        probability: f32,
    ) -> Result<Self> {
        self.attention_with(key, value, &AttentionConfig::new(causal).dropout(probability))
    }

    /// [`attention`](Self::attention) with a window, samples that lie end to end, a scale, a soft
    /// cap or dropout. Keys that a block of queries does not see cost no time.
    #[track_caller]
    pub fn attention_with(
        &self,
        key: &Self,
        value: &Self,
        config: &AttentionConfig,
    ) -> Result<Self> {
        let settings = self.attention_settings(key, value, config)?;
        let (query, key, value) = (self.contiguous()?, key.contiguous()?, value.contiguous()?);
        let (out, shape) = (self.sibling(self.shape())?, [0, 2, 1].map(|dim| self.shape()[dim]));
        let log_sum_exp = Self::uninitialized(&self.device, DType::F32, &shape)?;
        let tensors = [&query, &key, &value, &out, &log_sum_exp];
        match settings.forward(tensors) {
            Err(Error::Unsupported { .. }) => {
                return composed::attention([&query, &key, &value], None, &settings);
            }
            outcome => outcome?,
        }
        let saved = tensors.map(Self::save);
        Ok(out.with_gradient(NAME, &[&query, &key, &value], move |dy, inputs| {
            let [query, key, value, out, log_sum_exp] = saved.map(|saved| saved.get());
            let tensors = [&query?, &key?, &value?, &out?, &log_sum_exp?];
            let mut gradients =
                settings.backward(tensors, &dy.contiguous()?)?.into_iter().enumerate();
            gradients.try_for_each(|(input, gradient)| inputs.add(input, || Ok(gradient)))
        }))
    }

    /// Checks the operands, and draws dropout's mask.
    #[track_caller]
    fn attention_settings(
        &self,
        key: &Self,
        value: &Self,
        config: &AttentionConfig,
    ) -> Result<Settings> {
        check_floats(NAME, &[self, key, value])?;
        let mismatch = |why: &str| {
            Error::invalid(NAME, format!("query {self:?}, key {key:?}, value {value:?}: {why}"))
        };
        let (&[batch, queries, heads, width], &[key_batch, keys, kv_heads, key_width]) =
            (self.shape(), key.shape())
        else {
            return Err(mismatch("each must be [batch, positions, heads, width]"));
        };
        let (causal, mut options) = (config.causal, config.options.clone());
        if (batch, width) != (key_batch, key_width) || key.shape() != value.shape() || width == 0 {
            return Err(mismatch("the batches and widths must agree, and keys must match values"));
        } else if !heads.is_multiple_of(kv_heads) {
            return Err(mismatch("the query heads must be a multiple of the key heads"));
        } else if keys < if causal { queries } else { queries.min(1) } {
            return Err(mismatch("some query has no key to see"));
        }
        check_attention_options(&options, [batch, queries, keys], causal)?;
        options.window.take_if(|window| *window >= keys);
        let scale = config.scale.unwrap_or((width as f64).powf(-0.5) as f32);
        ensure!(
            scale > 0.0 && scale.is_finite(),
            NAME,
            "the scale {scale} is not a positive number"
        );

        let padded_len = options.samples.as_ref().map(|samples| samples.padded_len());
        let [rows, columns] = padded_len.map_or([queries, keys], |len| [len, len]);
        let first_row = self.piece_along(2).map_or(0, |heads| heads.start() * rows);
        let dropout = self.next_mask(NAME, config.dropout)?.map(|mask| DropoutMask {
            first_column: first_row.wrapping_mul(columns) as u32,
            row_pitch: columns as u32,
            ..mask
        });
        Ok(Settings { scale, causal, dropout, options })
    }
}
