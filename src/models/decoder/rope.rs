//! Rotary position settings, and the frequencies that they give.
//!
//! A frequency's error is multiplied by the position, so each step here rounds to f32 where
//! transformers does, in the same order.

use std::f64::consts::TAU;

use serde::Serialize;
use serde_json::{Value, json};

use crate::models::hf::config_keys::{Checked, ConfigKeys};

const SHARE: &str = "partial_rotary_factor";
const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// Keys that transformers does not read when they belong to another rope type.
const IGNORED_ELSEWHERE: &[&str] = &[
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "factor",
    "finetuned",
    "high_freq_factor",
    "low_freq_factor",
    // These give images three positions, which for text are equal.
    "mrope_interleaved",
    "mrope_section",
    ORIGINAL_LENGTH,
];

/// What attention needs to rotate queries and keys.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::models) struct RopeFrequencies {
    /// Radians per position, for each pair that is rotated.
    pub inverse: Vec<f32>,
    /// Multiplies both the cosines and the sines.
    pub attention_factor: f32,
}

/// A config's rotary settings.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::models) struct Rope {
    theta: f64,
    /// The share of each head that is rotated.
    share: f64,
    scaling: Option<Scaling>,
}

/// Serialises as `rope_scaling`. Every default is filled in, since versions of transformers
/// disagree on some of them.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    Linear {
        factor: f64,
    },
    Dynamic {
        factor: f64,
    },
    Llama3(Llama3),
    Yarn(Yarn),
    LongRope(LongRope),
    /// Pairs span the whole head, and those past the rotated share stand still.
    Proportional {
        factor: f64,
    },
}

/// How a family reads its rotary keys.
#[derive(Clone, Copy)]
pub(in crate::models) struct RopeRules {
    pub default_theta: f64,
    /// The default `partial_rotary_factor`. `None` if the family's attention takes whole heads.
    pub default_share: Option<f64>,
}

impl RopeRules {
    pub const LLAMA: Self = Self { default_theta: 10_000.0, default_share: None };
}

impl Rope {
    /// Reads and removes the keys of a family that has one rotation, with the precedence of
    /// transformers 5.
    pub fn take_from(
        config: &mut ConfigKeys,
        max_positions: usize,
        rules: RopeRules,
    ) -> Checked<Self> {
        let default_theta = config.positive("rope_theta")?.unwrap_or(rules.default_theta);
        let default_share = match rules.default_share {
            Some(default) => Some(config.positive(SHARE)?.unwrap_or(default)),
            None => None,
        };
        let outer_length = config.count(ORIGINAL_LENGTH)?;
        let keys = config.object("rope_scaling")?.or(config.object("rope_parameters")?);
        let mut keys = keys.map(flattened).transpose()?.unwrap_or_default();
        if let Some(length) = outer_length {
            keys.insert(ORIGINAL_LENGTH, length.into());
        }
        Self::from_object(keys, max_positions, RopeRules { default_theta, default_share })
    }

    /// Reads one object of settings, such as those of one type of layer.
    pub fn from_object(
        mut keys: ConfigKeys,
        max_positions: usize,
        rules: RopeRules,
    ) -> Checked<Self> {
        let theta = keys.positive("rope_theta")?.unwrap_or(rules.default_theta);
        let original = keys.count(ORIGINAL_LENGTH)?.unwrap_or(max_positions);
        let share = keys.positive(SHARE)?.or(rules.default_share).unwrap_or(1.0);
        let scaling = Scaling::take_from(&mut keys, original, max_positions)?;
        let is_proportional = matches!(scaling, Some(Scaling::Proportional { .. }));
        if share != 1.0 && rules.default_share.is_none() && !is_proportional {
            let key = keys.name(SHARE);
            return Err(format!("{key} is not supported; use a model that rotates whole heads"));
        }
        keys.discard(IGNORED_ELSEWHERE);
        match keys.into_unread().iter().find(|(_, value)| !value.is_null()) {
            Some((key, _)) => Err(format!(
                "the rotary setting `{key}` is not supported; remove it if the model does not \
                 depend on it"
            )),
            None => Ok(Self { theta, share, scaling }),
        }
    }

    /// All its settings as one object, which [`from_object`](Self::from_object) reads.
    pub fn settings(&self) -> Value {
        let mut keys = json!(self.scaling);
        (keys["rope_theta"], keys[SHARE]) = (json!(self.theta), json!(self.share));
        keys
    }

    /// Writes the form of transformers 4, which 5 also reads.
    pub fn write_keys(&self, config: &mut Value) {
        config["rope_theta"] = json!(self.theta);
        config["rope_scaling"] = json!(self.scaling);
        if let Some(Scaling::Proportional { .. }) = self.scaling {
            config["rope_scaling"][SHARE] = json!(self.share);
        }
        if let Some(Scaling::LongRope(long)) = &self.scaling {
            // transformers 4 looks for it only here.
            config[ORIGINAL_LENGTH] = json!(long.original_max_position_embeddings);
        }
    }

    /// Whether a position's angles depend on the length of the whole sequence.
    pub fn depends_on_length(&self) -> bool {
        matches!(self.scaling, Some(Scaling::Dynamic { .. } | Scaling::LongRope(_)))
    }

    /// The longest sequence that has the short frequencies, if longer ones have others throughout.
    pub fn short_limit(&self) -> Option<usize> {
        match &self.scaling {
            Some(Scaling::LongRope(long)) => Some(long.original_max_position_embeddings),
            _ => None,
        }
    }

    /// The number of a head's first elements that its pairs span.
    fn span(&self, head_dim: usize) -> usize {
        match self.scaling {
            Some(Scaling::Proportional { .. }) => head_dim,
            _ => (head_dim as f64 * self.share) as usize,
        }
    }

    pub fn check(&self, head_dim: usize) -> Checked<()> {
        let span = self.span(head_dim);
        if !head_dim.is_multiple_of(2) {
            return Err(format!("`head_dim` is {head_dim}; make it even, for rotary positions"));
        }
        if self.share > 1.0 || span == 0 || !span.is_multiple_of(2) {
            return Err(format!(
                "`{SHARE}` is {}; make it rotate an even number of a head's {head_dim} elements",
                self.share
            ));
        }
        if self.theta <= 1.0 {
            return Err(format!("`rope_theta` is {}; make it a number above 1", self.theta));
        }
        match &self.scaling {
            Some(Scaling::Dynamic { .. }) if span == 2 => {
                Err("`head_dim` is 2; make it larger, for dynamic rotary scaling".into())
            }
            Some(Scaling::LongRope(long)) => long.check(span),
            _ => Ok(()),
        }
    }

    /// The frequencies for a sequence of `positions` tokens.
    pub fn frequencies(
        &self,
        head_dim: usize,
        max_positions: usize,
        positions: usize,
    ) -> RopeFrequencies {
        let span = self.span(head_dim);
        let mut base = self.theta as f32;
        if let Some(Scaling::Dynamic { factor }) = self.scaling
            && positions > max_positions
        {
            let stretch =
                factor as f32 * positions as f32 / max_positions as f32 - (factor - 1.0) as f32;
            base *= power(stretch, span as f64 / (span - 2) as f64);
        }
        let inverse = (0..span / 2).map(|pair| {
            let period = power(base, f64::from((2 * pair) as f32 / span as f32));
            match &self.scaling {
                None | Some(Scaling::Dynamic { .. }) => period.recip(),
                Some(Scaling::Linear { factor }) => period.recip() / *factor as f32,
                Some(Scaling::Proportional { factor }) => {
                    let is_rotated = pair < (self.share * span as f64 / 2.0) as usize;
                    if is_rotated { period.recip() / *factor as f32 } else { 0.0 }
                }
                Some(Scaling::Llama3(llama3)) => llama3.scale(period.recip()),
                Some(Scaling::Yarn(yarn)) => yarn.blend(period, pair, span, self.theta),
                Some(Scaling::LongRope(long)) => (long.stretch(pair, positions) * period).recip(),
            }
        });
        let attention_factor = match &self.scaling {
            Some(Scaling::Yarn(yarn)) => yarn.attention_factor as f32,
            Some(Scaling::LongRope(long)) => long.attention_factor as f32,
            _ => 1.0,
        };
        RopeFrequencies { inverse: inverse.collect(), attention_factor }
    }
}

/// The settings of a family with one rotation, from an object that may nest them by layer type.
/// Settings beside the nested ones come first, as in transformers.
fn flattened(mut keys: ConfigKeys) -> Checked<ConfigKeys> {
    let mut nested = Vec::new();
    for layer_type in ["full_attention", "sliding_attention", "linear_attention"] {
        nested.extend(keys.object(layer_type)?);
    }
    let is_flat = ["rope_type", "type", "rope_theta"].iter().any(|key| keys.peek(key).is_some());
    let Some(first) = nested.first().filter(|_| !is_flat) else { return Ok(keys) };
    if nested.iter().any(|other| other.clone().into_unread() != first.clone().into_unread()) {
        return Err("`rope_parameters` differ between layer types, but this family has one \
                    rotation; give it one set"
            .into());
    }
    Ok(first.clone())
}

impl Scaling {
    fn take_from(keys: &mut ConfigKeys, original: usize, longest: usize) -> Checked<Option<Self>> {
        let kind = keys.text("rope_type")?.or(keys.text("type")?);
        if original < 2 && matches!(kind.as_deref(), Some("llama3" | "yarn" | "longrope")) {
            return Err(format!("`{ORIGINAL_LENGTH}` is {original}; make it at least 2"));
        }
        let implied_factor = longest as f64 / original as f64;
        Ok(Some(match kind.as_deref() {
            None if keys.peek("factor").is_some() => {
                return Err(format!("{} is missing; add it", keys.name("rope_type")));
            }
            None | Some("default") => return Ok(None),
            Some("linear") => Self::Linear { factor: required(keys, "factor")? },
            Some("dynamic") => Self::Dynamic { factor: required(keys, "factor")? },
            Some("proportional") => {
                Self::Proportional { factor: keys.positive("factor")?.unwrap_or(1.0) }
            }
            Some("llama3") => Self::Llama3(Llama3::take_from(keys, original)?),
            Some("yarn") => Self::Yarn(Yarn::take_from(keys, original, implied_factor)?),
            Some("longrope") => {
                Self::LongRope(LongRope::take_from(keys, original, implied_factor)?)
            }
            Some(other) => {
                return Err(format!(
                    "{} is {other:?}, which is not supported; use a model with default, linear, \
                     dynamic, llama3, yarn, longrope or proportional",
                    keys.name("rope_type")
                ));
            }
        }))
    }
}

/// Slows the long wavelengths, keeps the short ones, and blends those between.
#[derive(Clone, Debug, PartialEq, Serialize)]
struct Llama3 {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: usize,
}

impl Llama3 {
    fn take_from(keys: &mut ConfigKeys, original: usize) -> Checked<Self> {
        let factor = required(keys, "factor")?;
        let low_freq_factor = required(keys, "low_freq_factor")?;
        let high_freq_factor = required(keys, "high_freq_factor")?;
        if high_freq_factor < low_freq_factor {
            return Err(format!(
                "{} is {high_freq_factor}; make it larger than `low_freq_factor`",
                keys.name("high_freq_factor")
            ));
        }
        Ok(Self {
            factor,
            low_freq_factor,
            high_freq_factor,
            original_max_position_embeddings: original,
        })
    }

    fn scale(&self, frequency: f32) -> f32 {
        let original = self.original_max_position_embeddings as f64;
        let (low, high) = (self.low_freq_factor, self.high_freq_factor);
        // PyTorch divides a number by a tensor as a product with the reciprocal.
        let wavelength = frequency.recip() * TAU as f32;
        if wavelength > (original / low) as f32 {
            frequency / self.factor as f32
        } else if wavelength < (original / high) as f32 || high == low {
            frequency
        } else {
            let smooth = (wavelength.recip() * original as f32 - low as f32) / (high - low) as f32;
            (1.0 - smooth) * frequency / self.factor as f32 + smooth * frequency
        }
    }
}

/// Slows the pairs that rotate few times in the original context, along a ramp.
#[derive(Clone, Debug, PartialEq, Serialize)]
struct Yarn {
    factor: f64,
    attention_factor: f64,
    beta_fast: f64,
    beta_slow: f64,
    original_max_position_embeddings: usize,
    #[serde(skip_serializing_if = "Clone::clone")]
    truncate: bool,
}

impl Yarn {
    fn take_from(keys: &mut ConfigKeys, original: usize, implied_factor: f64) -> Checked<Self> {
        let factor = keys.positive("factor")?.unwrap_or(implied_factor);
        let gain = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        let default_gain = match (nonzero(keys, "mscale")?, nonzero(keys, "mscale_all_dim")?) {
            (Some(above), Some(below)) => gain(above) / gain(below),
            _ => gain(1.0),
        };
        Ok(Self {
            factor,
            attention_factor: keys.positive("attention_factor")?.unwrap_or(default_gain),
            beta_fast: nonzero(keys, "beta_fast")?.unwrap_or(32.0),
            beta_slow: nonzero(keys, "beta_slow")?.unwrap_or(1.0),
            original_max_position_embeddings: original,
            // Python reads a null here as false.
            truncate: !keys.contains("truncate") || keys.flag("truncate")? == Some(true),
        })
    }

    fn blend(&self, period: f32, pair: usize, head_dim: usize, theta: f64) -> f32 {
        let original = self.original_max_position_embeddings as f64;
        let pair_with_rotations = |rotations: f64| {
            head_dim as f64 * (original / (rotations * TAU)).ln() / (2.0 * theta.ln())
        };
        let (mut first, mut last) =
            (pair_with_rotations(self.beta_fast), pair_with_rotations(self.beta_slow));
        if self.truncate {
            (first, last) = (first.floor(), last.ceil());
        }
        (first, last) = (first.max(0.0), last.min((head_dim - 1) as f64));
        if first == last {
            last += 0.001;
        }
        let kept = 1.0 - ((pair as f32 - first as f32) / (last - first) as f32).clamp(0.0, 1.0);
        (self.factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
    }
}

/// One stretch for each pair, from one of two lists according to the sequence's length.
#[derive(Clone, Debug, PartialEq, Serialize)]
struct LongRope {
    factor: f64,
    attention_factor: f64,
    short_factor: Vec<f64>,
    long_factor: Vec<f64>,
    original_max_position_embeddings: usize,
}

impl LongRope {
    fn take_from(keys: &mut ConfigKeys, original: usize, implied_factor: f64) -> Checked<Self> {
        let factor = keys.positive("factor")?.unwrap_or(implied_factor);
        let default_gain = (1.0 + factor.max(1.0).ln() / (original as f64).ln()).sqrt();
        Ok(Self {
            factor,
            attention_factor: keys.positive("attention_factor")?.unwrap_or(default_gain),
            short_factor: keys.positives("short_factor")?.unwrap_or_default(),
            long_factor: keys.positives("long_factor")?.unwrap_or_default(),
            original_max_position_embeddings: original,
        })
    }

    fn check(&self, head_dim: usize) -> Checked<()> {
        for (key, list) in
            [("short_factor", &self.short_factor), ("long_factor", &self.long_factor)]
        {
            if list.len() != head_dim / 2 {
                return Err(format!(
                    "`{key}` has {} numbers; give it {}, half of a head's rotated elements",
                    list.len(),
                    head_dim / 2
                ));
            }
        }
        Ok(())
    }

    fn stretch(&self, pair: usize, positions: usize) -> f32 {
        let is_long = positions > self.original_max_position_embeddings;
        (if is_long { self.long_factor[pair] } else { self.short_factor[pair] }) as f32
    }
}

/// Goes through f64, so that the result does not depend on the platform's `powf`.
fn power(base: f32, exponent: f64) -> f32 {
    f64::from(base).powf(exponent) as f32
}

fn required(keys: &mut ConfigKeys, key: &str) -> Checked<f64> {
    keys.positive(key)?.ok_or_else(|| format!("{} is missing; add it", keys.name(key)))
}

/// A positive number, where 0 asks for the default.
fn nonzero(keys: &mut ConfigKeys, key: &str) -> Checked<Option<f64>> {
    if keys.peek(key).is_some_and(|value| value == 0.0) {
        keys.discard(&[key]);
    }
    keys.positive(key)
}

#[cfg(test)]
mod tests;
