//! A file's rotary settings, of which some are keys and some are tensors, as `rope_parameters`.

use serde_json::{Value, json};

use super::config::ConfigReader;
use crate::models::gguf::architectures::rope::{
    FREQUENCY_DIVISORS, LONG_FACTORS, ORIGINAL_LENGTH, SHORT_FACTORS, llama3_divisors, yarn_gain,
};
use crate::models::gguf::reader::quoted;
use crate::models::gguf::text_config::TextConfig;
use crate::models::hf::config_file::{MAX_WIDTH, shortest_decimal};
use crate::models::hf::config_keys::Checked;

const SCALING_TYPE: &str = "rope.scaling.type";
/// A pair whose frequency has a larger divisor does not rotate in any context.
const UNROTATED: f64 = 1e20;

impl ConfigReader<'_> {
    /// For heads that rotate `width` values.
    pub(super) fn read_rope(&mut self, width: usize) -> Checked<Value> {
        let theta = self.keys.number("rope.freq_base")?.unwrap_or(10_000.0);
        let (kind, factor) = self.read_scaling()?;
        let divisors = self.take_divisors(FREQUENCY_DIVISORS, width)?;
        let short = self.take_divisors(SHORT_FACTORS, width)?;
        let long = self.take_divisors(LONG_FACTORS, width)?;
        let mut rope = match (kind, divisors, short, long) {
            (None, None, None, None) => json!({"rope_type": "default"}),
            (Some("linear"), None, None, None) => json!({"rope_type": "linear", "factor": factor}),
            (Some("yarn"), None, None, None) => self.read_yarn(factor)?,
            (None, Some(divisors), None, None) => self.rope_with(&divisors, theta),
            (None, None, Some(short), Some(long)) => json!({
                "rope_type": "longrope",
                "short_factor": short,
                "long_factor": long,
                "attention_factor": self.extra_gain()?,
                ORIGINAL_LENGTH: self.original_length()?,
            }),
            _ => return Err(self.unsupported(SCALING_TYPE)),
        };
        rope["rope_theta"] = json!(theta);
        Ok(rope)
    }

    /// Gemma 4's, whose divisors stop all but the first pairs.
    pub(super) fn read_proportional_rope(&mut self, width: usize) -> Checked<Value> {
        let divisors = self.take_divisors(FREQUENCY_DIVISORS, width)?.unwrap_or_default();
        let rotated = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
        if divisors[rotated..].iter().any(|&divisor| divisor < UNROTATED) {
            return Err(format!(
                "its `{FREQUENCY_DIVISORS}` is not that of proportional rotation; convert it again"
            ));
        }
        let mut rope = self.read_rope(width)?;
        if rotated < divisors.len() {
            if rope["rope_type"] != "default" && rope["rope_type"] != "linear" {
                return Err(self.unsupported(SCALING_TYPE));
            }
            rope["rope_type"] = json!("proportional");
            rope["partial_rotary_factor"] = json!(share_of(2 * rotated, width));
        }
        Ok(rope)
    }

    /// The kind of scaling that the keys ask for, if any, and its factor.
    fn read_scaling(&self) -> Checked<(Option<&'static str>, f64)> {
        let older = self.keys.number("rope.scale_linear")?;
        let factor = self.keys.number("rope.scaling.factor")?.or(older);
        let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
        let kind = match self.keys.text(SCALING_TYPE)? {
            Some("yarn") => Some("yarn"),
            Some("none") => None,
            None | Some("linear" | "longrope") => (factor != 1.0).then_some("linear"),
            Some(_) => return Err(self.unsupported(SCALING_TYPE)),
        };
        Ok((kind, factor))
    }

    fn read_yarn(&self, factor: f64) -> Checked<Value> {
        let gain = self.keys.number("rope.scaling.yarn_attn_factor")?;
        Ok(json!({
            "rope_type": "yarn",
            "factor": factor,
            "attention_factor": gain.unwrap_or(yarn_gain(factor)) * self.extra_gain()?,
            "beta_fast": self.keys.number("rope.scaling.yarn_beta_fast")?,
            "beta_slow": self.keys.number("rope.scaling.yarn_beta_slow")?,
            ORIGINAL_LENGTH: self.original_length()?,
        }))
    }

    /// Llama 3's scaling if that gives these `divisors`. LongRoPE can hold any others.
    fn rope_with(&self, divisors: &[f64], theta: f64) -> Value {
        let llama3 = json!({
            "rope_type": "llama3",
            "rope_theta": theta,
            "factor": divisors.iter().copied().fold(1.0, f64::max),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            ORIGINAL_LENGTH: 8192,
        });
        let expected = llama3_divisors(&TextConfig::new(llama3.clone()), 2 * divisors.len());
        // llama.cpp's converter computes them in f32.
        let is_close =
            |(expected, found): (f32, &f64)| (f64::from(expected) / found - 1.0).abs() < 1e-5;
        if expected.is_ok_and(|expected| expected.into_iter().zip(divisors).all(is_close)) {
            return llama3;
        }
        json!({
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "attention_factor": 1.0,
            ORIGINAL_LENGTH: self.size("max_position_embeddings"),
        })
    }

    fn extra_gain(&self) -> Checked<f64> {
        Ok(self.keys.number("rope.scaling.attn_factor")?.unwrap_or(1.0))
    }

    fn original_length(&self) -> Checked<usize> {
        let stated = self.keys.count("rope.scaling.original_context_length")?;
        Ok(stated.unwrap_or(self.size("max_position_embeddings")))
    }

    /// Reads the tensor `name`, which divides the frequency of each pair, if the file has it.
    fn take_divisors(&mut self, name: &str, width: usize) -> Checked<Option<Vec<f64>>> {
        let Some(tensor) = self.tensors.remove(name) else { return Ok(None) };
        let pairs = width / 2;
        let wrong =
            || format!("its {} is not {pairs} positive numbers; convert it again", quoted(name));
        if tensor.info.shape != [pairs] || width > MAX_WIDTH {
            return Err(wrong());
        }
        let divisors = tensor.read_whole().map_err(|error| error.to_string())?;
        if !divisors.iter().all(|divisor| divisor.is_finite() && *divisor > 0.0) {
            return Err(wrong());
        }
        Ok(Some(divisors.into_iter().map(shortest_decimal).collect()))
    }
}

/// The `partial_rotary_factor` for `width` values of a head. transformers multiplies the head's
/// width by it, and rounds down.
pub(super) fn share_of(width: usize, head_dim: usize) -> f64 {
    let share = width as f64 / head_dim as f64;
    if share * (head_dim as f64) < width as f64 { share.next_up() } else { share }
}
