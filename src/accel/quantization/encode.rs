//! Rounds values to Q8_0 and Q4_0. The other formats are only ever read from files.

use half::f16;

use super::{Quantization, RUN_LEN};
use crate::{Error, Result};

/// Writes the codes of a block, and returns its scale.
type Encoder = fn(&[f32; RUN_LEN], &mut [u8]) -> f32;

impl Quantization {
    /// Refuses a format that [`quantize`](Self::quantize) cannot write.
    pub(crate) fn check_encodable(self) -> Result<()> {
        self.encoder().map(drop)
    }

    /// Rounds the whole blocks of `values` into the start of `bytes`, to the same bits as ggml.
    pub(crate) fn quantize(self, values: &[f32], bytes: &mut [u8]) -> Result<()> {
        let (encode, blocks) = (self.encoder()?, bytes.chunks_exact_mut(self.block_bytes()));
        for (values, block) in values.as_chunks().0.iter().zip(blocks) {
            let (scale_bytes, codes) = block.split_at_mut(2);
            scale_bytes.copy_from_slice(&f16::from_f32(encode(values, codes)).to_le_bytes());
        }
        Ok(())
    }

    fn encoder(self) -> Result<Encoder> {
        match self {
            Self::Q8_0 => Ok(encode_q8_0),
            Self::Q4_0 => Ok(encode_q4_0),
            Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q4K | Self::Q5K | Self::Q6K => {
                let problem = format!(
                    "gradmesh reads {self} from GGUF files, but cannot round weights to it; use \
                     q8_0 or q4_0"
                );
                Err(Error::invalid("quantize", problem))
            }
        }
    }
}

/// The first value of the largest magnitude, or NaN if there is one, so that none is hidden.
fn extreme(values: &[f32; RUN_LEN]) -> f32 {
    let magnitude = |value: &f32| value.abs().to_bits();
    let largest = values.iter().map(magnitude).max();
    values.iter().copied().find(|value| Some(magnitude(value)) == largest).unwrap_or_default()
}

fn reciprocal_or_zero(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

fn encode_q8_0(values: &[f32; RUN_LEN], codes: &mut [u8]) -> f32 {
    let scale = extreme(values).abs() / 127.0;
    let factor = reciprocal_or_zero(scale);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = ((value * factor).round() as i8).cast_unsigned();
    }
    scale
}

fn encode_q4_0(values: &[f32; RUN_LEN], codes: &mut [u8]) -> f32 {
    let scale = extreme(values) / -8.0;
    let factor = reciprocal_or_zero(scale);
    let nibble = |value: f32| ((value * factor + 8.5) as u8).min(15);
    let (first, second) = values.split_at(RUN_LEN / 2);
    for (code, (&low, &high)) in codes.iter_mut().zip(first.iter().zip(second)) {
        *code = nibble(low) | nibble(high) << 4;
    }
    scale
}
