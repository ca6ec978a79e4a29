//! The values that flags take.

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use crate::accel::Quantization;
use crate::messages::SettingNames;
use crate::train::{ADAM_EPS_RANGE, MAX_BATCH_SIZE, MAX_STEPS};

/// The most samples in a batch, and the most tokens in a sample.
pub(super) const LARGEST_SIZE: u64 = MAX_BATCH_SIZE as u64;
pub(super) const MOST_STAGES: usize = 256;

/// The flags that the library's messages should name.
pub(super) const FLAG_NAMES: SettingNames = SettingNames {
    seq_len: "--seq-len",
    chat_template: "--chat-template",
    prompt: "--prompt",
    images: "--model cnn",
    columns: "--columns",
    preferences: "--objective dpo",
};

pub(super) fn steps() -> RangedU64ValueParser<u64> {
    RangedU64ValueParser::new().range(1..=MAX_STEPS)
}

pub(super) fn size() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=LARGEST_SIZE)
}

pub(super) fn stage_count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MOST_STAGES as u64)
}

pub(super) fn thread_count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1024)
}

pub(super) fn quantization() -> impl TypedValueParser<Value = Quantization> {
    let format =
        |name: String| if name == "q8_0" { Quantization::Q8_0 } else { Quantization::Q4_0 };
    PossibleValuesParser::new(["q8_0", "q4_0"]).map(format)
}

fn number_below(word: &str, end: f64, expected: &str) -> Result<f64, String> {
    let number = word.parse().ok().filter(|number| (0.0..end).contains(number));
    number.ok_or_else(|| format!("give {expected}"))
}

pub(super) fn not_negative(word: &str) -> Result<f64, String> {
    number_below(word, f32::MAX.into(), "a finite number, 0 or more, such as 0.5 or 3e-4")
}

pub(super) fn memory_size(word: &str) -> Result<u64, String> {
    let (number, unit) =
        word.trim().split_at(word.trim().find(char::is_alphabetic).unwrap_or(word.trim().len()));
    let unit = unit.to_lowercase();
    let power = ["k", "m", "g", "t"]
        .iter()
        .position(|prefix| unit.starts_with(prefix))
        .map(|index| index as i32 + 1);
    let factor = match (power, unit.get(1..)) {
        // A bare number this small is surely not meant as bytes.
        (None, _) if matches!(&*unit, "" | "b") => Some(1.0).filter(|_| number.trim().len() > 5),
        (Some(power), Some("" | "i" | "ib")) => Some(1024f64.powi(power)),
        (Some(power), Some("b")) => Some(1000f64.powi(power)),
        _ => None,
    };
    let bytes =
        number.trim().parse::<f64>().ok().zip(factor).map(|(number, factor)| number * factor);
    let bytes = bytes.filter(|bytes| (1.0..1e18).contains(bytes));
    bytes
        .map(|bytes| bytes as u64)
        .ok_or("give a size with its unit, such as 80GiB, 24GB or 512MiB".into())
}

pub(super) fn share(word: &str) -> Result<usize, String> {
    listed_count(word, "3,1")
}

pub(super) fn layer_count(word: &str) -> Result<usize, String> {
    listed_count(word, "10,20")
}

fn listed_count(word: &str, example: &str) -> Result<usize, String> {
    let count = word.trim().parse().ok().filter(|&count| count as u64 <= LARGEST_SIZE);
    count.ok_or_else(|| format!("give whole numbers up to {LARGEST_SIZE}, such as {example}"))
}

pub(super) fn probability(word: &str) -> Result<f64, String> {
    number_below(word, 1.0, "a number from 0 to less than 1")
}

pub(super) fn positive(word: &str) -> Result<f64, String> {
    let number = word.parse().ok().filter(|number| (1e-9..=1e9).contains(number));
    number.ok_or("give a number from 1e-9 to 1e9".into())
}

pub(super) fn fraction(word: &str) -> Result<f64, String> {
    let number = probability(word).ok().filter(|&number| number > 0.0);
    number.ok_or("give a number between 0 and 1, such as 0.05".into())
}

pub(super) fn adam_eps(word: &str) -> Result<f64, String> {
    let number = word.parse().ok().filter(|number| ADAM_EPS_RANGE.contains(number));
    number.ok_or("give a number from 1e-30 to 1".into())
}

pub(super) fn top_p(word: &str) -> Result<f32, String> {
    let number = word.parse().ok().filter(|&number| number > 0.0 && number <= 1.0);
    number.ok_or("give a number above 0 and up to 1, such as 0.9".into())
}
